"""What to change, given the run's own settings, and what to expect of it."""

import math
from collections.abc import Callable, Iterator
from statistics import harmonic_mean
from typing import Any, NamedTuple

from lightning_dpx.report.costs import COMPUTE, Costs
from lightning_dpx.report.text import number

_WORTHWHILE = 1.05
# A lossy remedy has to promise more.
_WORTH_A_LOSS = 1.2
# Bytes of gradient that a device compresses and restores in a millisecond, roughly.
_COMPRESSION_SPEED = {
    ("bf16", "cpu"): 1.2e6,
    ("powersgd", "cpu"): 6e5,
    ("bf16", "cuda"): 1e8,
    ("powersgd", "cuda"): 1e7,
}
# A smaller message takes its time in latency, which compression does not shorten.
_WORTH_COMPRESSING_BYTES = 1e6
_FACTOR = 4


class Remedy(NamedTuple):
    """One piece of advice."""

    text: str
    #: The samples per second to expect, over this run's.
    gain: float
    #: The settings to change, where the remedy is only that.
    change: dict[str, Any]
    bound: str = "about"
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.text}: expect {self.bound} {self.gain:.1f}× the current speed.{self.remark}"


def _saving(costs: Costs, saved: float) -> float:
    return costs.step / max(costs.step - saved, costs.step / 100)


def _progress(costs: Costs, factor: int) -> str:
    """What a batch `factor` times as large is worth. A step's progress goes as 1 / (1 + noise scale / batch)."""
    if not (noise_scale := costs.report.get("noise_scale")):
        return ""
    batch = costs.report["global_batch"] * costs.settings.get("accumulate_grad_batches", 1)
    share = ((1 + noise_scale / batch) / (1 + noise_scale / batch / factor) - 1) / (factor - 1)
    return (
        f" The gradient noise scale is {number(noise_scale)} samples, so with a learning rate to match, about"
        f" {share:.0%} of the added samples should turn into progress."
    )


def _larger_batch(costs: Costs) -> Remedy:
    batch = costs.settings.get("batch_size")
    grows = costs.compute + costs.phases["data"] + costs.phases["transfer"] + costs.phases["scatter"]
    gain = _FACTOR * costs.step / (costs.step + (_FACTOR - 1) * (grows - costs.contention))
    what = f"`batch_size` from {batch} to {batch * _FACTOR}" if batch else f"the batch {_FACTOR}-fold"
    change = {"batch_size": batch * _FACTOR} if batch else {}
    return Remedy(
        f"Raise {what}, if memory and the learning rate allow", gain, change, "at least", _progress(costs, _FACTOR)
    )


def _accumulate(costs: Costs) -> Iterator[Remedy]:
    if not costs.settings.get("automatic", True):
        return
    batches = costs.settings.get("accumulate_grad_batches", 1) * _FACTOR
    once = costs.phases["communication"] + costs.phases["optimizer"]
    text = f"Set `accumulate_grad_batches={batches}`, which makes the effective batch {_FACTOR} times as large"
    yield Remedy(text, _saving(costs, once * (1 - 1 / _FACTOR)), {"accumulate_grad_batches": batches})


def _one_device(costs: Costs) -> Iterator[Remedy]:
    if costs.speedup_bounds and 0 < (speedup := costs.speedup or costs.speedup_bounds[1]) < 1:
        yield Remedy("Use `devices=1`", 1 / speedup, {"devices": 1}, "about" if costs.speedup else "at least")


def _input(costs: Costs) -> Iterator[Remedy]:
    settings, data, step = costs.settings, costs.phases["data"], costs.step
    if costs.phases["transfer"] > data:
        if settings.get("device") == "cuda" and settings.get("pin_memory") is False:
            gain = _saving(costs, costs.phases["transfer"] / 2)
            yield Remedy("Set `pin_memory=True` on the DataLoader", gain, {"pin_memory": True})
        text = "Move work out of the transfer hooks and into the dataset, or send smaller types such as uint8"
        yield Remedy(text, _saving(costs, costs.phases["transfer"]), {}, "up to")
        return
    workers, typical = settings.get("num_workers"), costs.report.get("median_ms", {}).get("data", data)
    if workers and not settings.get("persistent_workers") and typical < data / 2:
        text = "Set `persistent_workers=True`, since most of the wait comes as each epoch starts its workers"
        yield Remedy(text, _saving(costs, data - typical), {"persistent_workers": True})
    if workers is not None:
        rest = max(step - data, step / 100)
        work = step * workers if workers else data
        cores = settings.get("cores", 1) / settings.get("local_processes", 1)
        wanted = max(workers + 1, min(math.ceil(work / rest), max(4, 2 * workers, int(cores))))
        after = max(rest, work / wanted, costs.report.get("cpu_ms", 0) / cores)
        yield Remedy(f"Raise `num_workers` from {workers} to {wanted}", step / after, {"num_workers": wanted})
    yield Remedy("Prepare the samples once, ahead of training, and load them ready", _saving(costs, data), {}, "up to")


def _communication(costs: Costs) -> Iterator[Remedy]:
    yield from _accumulate(costs)
    settings, traffic = costs.settings, costs.report.get("communication", {})
    if settings.get("can_compress") and traffic.get("bytes", 0) >= _WORTH_COMPRESSING_BYTES:
        exposed = costs.phases["communication"]
        for name, saved in (("bf16", (traffic["hidden_ms"] + exposed) / 2), ("powersgd", exposed)):
            gain = _saving(costs, min(saved, exposed) - traffic["bytes"] / _COMPRESSION_SPEED[name, settings["device"]])
            if gain >= _WORTH_A_LOSS:
                yield Remedy(f'Set `compression="{name}"`, which is lossy', gain, {"compression": name})
    yield _larger_batch(costs)
    yield from _one_device(costs)


def _straggler(costs: Costs) -> Iterator[Remedy]:
    rank = costs.slow_rank
    if costs.jitter > costs.lag:
        if not costs.shapes_vary:
            text = "Find out what holds up one rank in one step and another in the next: other jobs, or costly samples"
            yield Remedy(text, _saving(costs, costs.phases["wait"]), {}, "up to")
        return
    name, time = costs.report.get("slowest_hook") or ("", 0)  # which is rank 0's
    hook = f", above all `{name}`" * (not rank and time > costs.lag / 2)
    text = {
        "data": f"Find out why rank {rank} loads slowly: its disk, its share of the cores, or costlier samples",
        "hooks": f"Make the callbacks and logging that only rank {rank} runs cheaper or rarer{hook}",
    }.get(
        costs.slow_phase,
        f"Check whether rank {rank} has a slower or shared device, or more work in `{costs.slow_phase}`",
    )
    yield Remedy(text, _saving(costs, costs.lag), {})


def _planning(costs: Costs) -> Iterator[Remedy]:
    """These are worth saying under any verdict."""
    settings = costs.settings
    if "lengths" not in settings or costs.devices == 1:  # another strategy
        return
    if costs.shapes_vary and costs.jitter > costs.lag and not settings["lengths"]:
        text = "Pass each sample's length as `DPXStrategy(lengths=...)`, so that ranks get equal work and less padding"
        can_cut = settings.get("automatic", True) and not settings.get("micro_batch")
        remark = ' `micro_batch="auto"` beside it saves more padding.' * can_cut
        yield Remedy(text, _saving(costs, costs.phases["wait"]), {}, "at least", remark)
    elif costs.lag > costs.jitter and costs.slow_phase in COMPUTE and not settings["balance"]:
        times = [sum(rank["phases_ms"][name] for name in COMPUTE) for rank in costs.report["ranks"]]
        text = f"Set `DPXStrategy(balance=True)`, so that rank {costs.slow_rank} takes less of each batch"
        yield Remedy(text, _saving(costs, min(costs.lag, max(times) - harmonic_mean(times))), {"balance": True})


def _overhead(costs: Costs) -> Iterator[Remedy]:
    yield from _one_device(costs)
    if costs.report.get("starved_share", 0) > 0.5:
        text = "The device waits for Python to launch its work. Raise the batch, or use `torch.compile` under DDP"
        yield Remedy(text, _FACTOR, {}, "up to")
    else:
        yield _larger_batch(costs)
    if costs.in_threads:
        gain = _saving(costs, costs.step - costs.scalable - costs.fixed - costs.phases["communication"])
        yield Remedy('Use `mode="ddp"`, whose processes do not share the GIL', gain, {"mode": "ddp"}, "up to")


def _optimizer(costs: Costs) -> Iterator[Remedy]:
    yield from _accumulate(costs)
    if costs.settings.get("can_fuse"):
        text = f"Pass `fused=True` to `{costs.settings['optimizer']}`"
        yield Remedy(text, _saving(costs, costs.phases["optimizer"] / 2), {"fused": True})
    yield _larger_batch(costs)


def _hooks(costs: Costs) -> Iterator[Remedy]:
    name, time = costs.report.get("slowest_hook") or ("", 0)
    if time > costs.phases["hooks"] / 2:
        yield Remedy(f"Make `{name}` cheaper, or do its work less often", _saving(costs, time), {}, "up to")
    else:
        text = "Log less often, and keep `.item()` and file writes out of the hooks that run for every batch"
        yield Remedy(text, _saving(costs, costs.phases["hooks"]), {}, "up to")


def _curvature(costs: Costs) -> Iterator[Remedy]:
    text = f"Halve the {number(costs.products)} products a step, with fewer iterations or probes, or rarer updates"
    if costs.report.get("curvature"):
        text = f"Double `CurvatureMonitor`'s `every_n_steps`, to halve the {number(costs.products)} products a step"
    yield Remedy(text, _saving(costs, costs.by_kind()["curvature"] / 2), {})


def _compute(costs: Costs) -> Iterator[Remedy]:
    settings = costs.settings
    cores_needed = 2 * costs.replicas_on_node * settings.get("threads", 1) if settings.get("device") == "cpu" else 0
    if not costs.blind and cores_needed <= settings.get("cores", 0):
        more = costs.phases["communication"] / (2 * costs.devices - 2) if costs.devices > 1 else 0.0
        more += costs.phases["data"] + costs.phases["replicate"] + costs.phases["scatter"] if costs.in_threads else 0.0
        text = f"Go to {2 * costs.devices} devices at this per-device batch"
        yield Remedy(
            text, 2 * costs.step / (costs.step + more), {"devices": 2 * costs.devices}, "up to", _progress(costs, 2)
        )


_BY_KIND: dict[str, Callable[[Costs], Iterator[Remedy]]] = {
    "input": _input,
    "communication": _communication,
    "straggler": _straggler,
    "overhead": _overhead,
    "optimizer": _optimizer,
    "hooks": _hooks,
    "curvature": _curvature,
    "compute": _compute,
}


def remedies(kind: str, costs: Costs) -> list[Remedy]:
    return [remedy for remedy in (*_planning(costs), *_BY_KIND[kind](costs)) if remedy.gain >= _WORTHWHILE]
