"""Any number of steps, summed up in bounded memory."""

from typing import Any

import numpy as np

from lightning_dpx.profiler import rows as r
from lightning_dpx.profiler.change import Regime
from lightning_dpx.profiler.history import POINTS, History
from lightning_dpx.profiler.noise import NoiseScale
from lightning_dpx.profiler.stall import Slowest
from lightning_dpx.profiler.timeline import BACKWARD, CHECKPOINT, COMMUNICATION, VALIDATION, WAIT
from lightning_dpx.report.phases import PHASES

WARMUP_STEPS = 5
_SAMPLED_STEPS = 2048


def _named(seconds: np.ndarray, names: tuple[str, ...] = PHASES) -> dict[str, float]:
    return dict(zip(names, np.round(seconds * 1000, 6).tolist()))


class Summary:
    """The totals, percentiles and history of all ranks' steps."""

    def __init__(self, ranks: list[int], threads: bool, sees_communication: bool, window_size: int = 1) -> None:
        self.ranks, self._threads, self._sees_communication = ranks, threads, sees_communication
        self.steps = 0
        self._warmup = np.zeros((len(ranks), 0, r.WIDTH))
        self._totals = np.zeros((len(ranks), r.WIDTH))
        self._slowest = Slowest(len(ranks))
        self._largest_batch = 0
        self._noise = NoiseScale()
        self._noise_history: list[tuple[int, float]] = []
        #: Summed over steps: by what share the ranks' mean sample was smaller than the largest rank's.
        self._shape_spread = 0.0
        self._solo: tuple[float, float] | None = None
        self._sample = np.zeros((_SAMPLED_STEPS, r.IN_STEP))
        self._random = np.random.default_rng(0)
        waiting = (COMMUNICATION, WAIT, *[BACKWARD] * (not sees_communication))
        self._history = History(len(ranks), [phase for phase in range(r.IN_STEP) if phase not in waiting], window_size)
        self._regime = Regime(len(ranks), window_size)

    def keep(self, ranks: list[int]) -> None:
        """Go on with only these ranks."""
        kept = [self.ranks.index(rank) for rank in ranks]
        self.ranks, self._warmup, self._totals = ranks, self._warmup[kept], self._totals[kept]
        for part in (self._slowest, self._history, self._regime):
            part.keep(kept)

    def add(self, rows: np.ndarray) -> dict[str, float]:
        """Take rows indexed by rank, step and column, and return the scalars to log for them."""
        rows = r.attribute(rows, self._threads, self._sees_communication)
        self._largest_batch = max(self._largest_batch, int(rows[:, :, r.SAMPLES].sum(0).max()))
        self._note_solo(rows)
        self._noise.add(rows[:, :, r.OWN_NORM], rows[0, :, r.TOTAL_NORM], rows[:, :, r.SAMPLES] * rows[:, :, r.BATCHES])
        rows[:, :, r.OWN_NORM : r.BATCHES] = 0  # under loss scaling they may be infinite
        missing = WARMUP_STEPS - self._warmup.shape[1]
        self._warmup, rows = np.concatenate([self._warmup, rows[:, :missing]], 1), rows[:, missing:]
        if not rows.shape[1]:
            return {}
        self._totals += rows.sum(1)
        sizes = rows[:, :, r.ELEMENTS] / np.maximum(rows[:, :, r.SAMPLES], 1)
        whole = rows[:, :, r.SAMPLES].all(0) & sizes.any(0)
        self._shape_spread += float((1 - sizes[:, whole].mean(0) / sizes[:, whole].max(0)).sum())
        for part in (self._slowest, self._history, self._regime):
            part.add(rows)
        phases = rows[:, :, : r.IN_STEP].mean(0)
        numbers = self.steps + np.arange(len(phases))
        self.steps += len(phases)

        slots = np.where(numbers < _SAMPLED_STEPS, numbers, self._random.integers(0, numbers + 1))
        self._sample[slots[slots < _SAMPLED_STEPS]] = phases[slots < _SAMPLED_STEPS]
        window = scalars(_named(phases.mean(0)), float(rows[:, :, r.SAMPLES].sum()) / len(phases))
        if (noise_scale := self._noise.value) is not None:
            window["dpx/noise_scale"] = noise_scale
            self._noise_history.append((int(rows[0, -1, r.STEP]), noise_scale))
            if len(self._noise_history) > POINTS:
                del self._noise_history[1::2]
        return window

    @property
    def empty(self) -> bool:
        return not self._warmup.shape[1]

    def figures(self, device_clock: bool) -> dict[str, Any]:
        """The report's measured keys. A run that ended during warm-up gets the means of what there is."""
        warmup = self._warmup
        means = self._totals / self.steps if self.steps else warmup.mean(1)
        sample = self._sample[: self.steps] if self.steps else warmup[:, :, : r.IN_STEP].mean(0)
        sample = np.column_stack([sample, sample.sum(1)])
        median, p95 = np.percentile(sample, [50, 95], axis=0)
        return {
            "global_batch": self._largest_batch,
            "steps": self.steps,
            "warmup_steps": warmup.shape[1],
            **self._of_means(means, device_clock),
            "median_ms": _named(median, (*PHASES, "step")),
            "p95_ms": _named(p95, (*PHASES, "step")),
            "stall": (stall := self._stall(self._totals, self.steps, self._slowest, device_clock)),
            "since": self._since(device_clock),
            "step_spread": _spread(np.sort(sample[:, -1])[: -1 if stall else None]),
            "aside_s": {
                "warmup": float(warmup[0, :, : r.IN_STEP].sum()),
                "validation": float(self._totals[0, VALIDATION] + warmup[0, :, VALIDATION].sum()),
                "checkpoint": float(self._totals[0, CHECKPOINT] + warmup[0, :, CHECKPOINT].sum()),
            },
            "shape_spread": self._shape_spread / max(1, self.steps),
            "noise_scale": self._noise.value,
            "noise_history": [list(point) for point in self._noise_history],
            "history": self._history.points(),
        }

    def _of_means(self, means: np.ndarray, device_clock: bool) -> dict[str, Any]:
        mean = means.mean(0)
        phases = _named(mean[: r.IN_STEP])
        step_ms, samples = sum(phases.values()), float(means[:, r.SAMPLES].sum())
        link_s = mean[r.HIDDEN] + mean[COMMUNICATION]
        figures = {
            "step_ms": step_ms,
            "samples_per_s": samples / step_ms * 1000,
            "phases_ms": phases,
            "host_phases_ms": _named(mean[r.HOST : r.HOST + r.IN_STEP]) if device_clock else None,
            "ranks": [{"rank": rank, "phases_ms": _named(row[: r.IN_STEP])} for rank, row in zip(self.ranks, means)],
            "communication": {
                **_named(mean[[r.HIDDEN, COMMUNICATION, WAIT]], ("hidden_ms", "exposed_ms", "wait_ms")),
                "bytes": round(mean[r.BYTES]),
                "bytes_per_s": round(mean[r.BYTES] / link_s) if link_s else 0,
            },
            "products_per_step": float(means[0, r.PRODUCTS]),
            "starved_share": float(mean[r.STARVED]),
        }
        if self._threads:
            figures["handover_ms"] = float(mean[r.HANDOVER] * 1000)
        if self._solo and self._solo[0]:
            figures["uncontended_compute_ms"] = float(self._solo[1] * 1000 * samples / -self._solo[0])
        return figures

    def _stall(self, totals: np.ndarray, steps: int, slowest: Slowest, device_clock: bool) -> dict[str, Any] | None:
        if steps < 2:
            return None
        others = (totals - slowest.rows) / (steps - 1)
        stall = slowest.stall(others, steps - 1)
        return stall and {**stall, "without": self._of_means(others, device_clock)}

    def _since(self, device_clock: bool) -> dict[str, Any] | None:
        """The figures of the steps since a lasting change."""
        if not (regime := self._regime).change:
            return None
        stall = self._stall(regime.totals, regime.steps, regime.slowest, device_clock)
        return {
            **regime.change,
            "steps": regime.steps,
            "stall": stall,
            **self._of_means(regime.totals / regime.steps, device_clock),
        }

    def _note_solo(self, rows: np.ndarray) -> None:
        """Keep the fastest of the fullest steps in which each replica ran alone."""
        solo = rows[:, rows[0, :, r.SOLO] > 0]
        for samples, seconds in zip(solo[:, :, r.SAMPLES].sum(0), solo[:, :, r.COMPUTE].sum(-1).mean(0)):
            self._solo = min(self._solo or (0, 0), (-samples, seconds))


def _spread(times: np.ndarray) -> float:
    """The standard deviation over the mean."""
    return float(times.std() / times.mean()) if times.any() else 0.0


def scalars(phases_ms: dict[str, float], samples: float) -> dict[str, float]:
    step_ms = sum(phases_ms.values())
    values = {f"{name}_ms": time for name, time in phases_ms.items()}
    return {
        f"dpx/{name}": v
        for name, v in {**values, "step_ms": step_ms, "samples_per_s": samples / step_ms * 1000}.items()
    }
