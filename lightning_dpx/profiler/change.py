"""Noticing that steps have become slower or faster for good, so that the verdict can go by those since."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from lightning_dpx.profiler.rows import IN_STEP, STEP, WIDTH
from lightning_dpx.profiler.stall import Slowest

# Steps are compared in blocks of whole accumulation windows that take at least this long, over this many blocks.
_BLOCK_S, _BLOCKS = 0.05, 256
# A change lasts if it holds for this many steps and blocks, and for these seconds at this ratio of step times.
_FEWEST_STEPS, _FEWEST_BLOCKS = 8, 4
_LASTING = ((1.0, 1.3), (3.0, 1.15))
# Steps whose times vary, as on batches of uneven lengths, must differ by this much more than chance would have it.
_STANDARD_ERRORS = 6


class _Block(NamedTuple):
    """Some steps in a row."""

    first_step: float
    steps: int
    seconds: float
    #: The sum of their rows, by rank.
    totals: np.ndarray


class Regime:
    """The steps since the latest lasting change."""

    def __init__(self, ranks: int, window_size: int) -> None:
        self._window_size = window_size
        self._blocks: deque[_Block] = deque(maxlen=_BLOCKS)
        self._unblocked = np.zeros((ranks, 0, WIDTH))
        self.totals, self.steps, self.slowest = np.zeros((ranks, WIDTH)), 0, Slowest(ranks)
        #: The first step and the mean time of a step before it, once there has been a change.
        self.change: dict[str, Any] | None = None

    def keep(self, kept: list[int]) -> None:
        self.totals, self._unblocked = self.totals[kept], self._unblocked[kept]
        self._blocks = deque((block._replace(totals=block.totals[kept]) for block in self._blocks), _BLOCKS)
        self.slowest.keep(kept)

    def add(self, rows: np.ndarray) -> None:
        self.totals, self.steps = self.totals + rows.sum(1), self.steps + rows.shape[1]
        self.slowest.add(rows)
        rows = np.concatenate([self._unblocked, rows], 1)
        elapsed, start = np.concatenate([[0], rows[:, :, :IN_STEP].sum(-1).mean(0).cumsum()]), 0
        while True:
            steps = max(1, int(np.searchsorted(elapsed, elapsed[start] + _BLOCK_S)) - start)
            if (end := start + steps + -steps % self._window_size) > rows.shape[1]:
                break
            block = _Block(rows[0, start, STEP], end - start, elapsed[end] - elapsed[start], rows[:, start:end].sum(1))
            self._blocks.append(block)
            start = end
        self._unblocked = rows[:, start:]
        while (position := self._changed_at()) is not None:
            self._begin_at(position)

    def _changed_at(self) -> int | None:
        """The position of the first block that is unlike those before it, if all from there on are."""
        if len(self._blocks) < 2 * _FEWEST_BLOCKS:
            return None
        steps, seconds = np.array([(block.steps, block.seconds) for block in self._blocks]).T
        if (older := self.steps - self._unblocked.shape[1] - steps.sum()) > steps.sum():  # a slow drift
            ratio = np.median(seconds / steps) * older / (self.totals[:, :IN_STEP].sum(-1).mean() - seconds.sum())
            if ratio > _LASTING[0][1]:
                return 0
        times = raw = np.log(np.maximum(seconds / steps, 1e-9))
        times = np.median([times[[0, *range(len(times) - 1)]], times, times[[*range(1, len(times)), -2]]], axis=0)
        sizes = np.arange(1, len(times))
        before, after = times.cumsum()[:-1] / sizes, times[::-1].cumsum()[-2::-1] / sizes[::-1]
        steps_after, seconds_after = steps[::-1].cumsum()[-2::-1], seconds[::-1].cumsum()[-2::-1]
        possible = (np.minimum(sizes, sizes[::-1]) >= _FEWEST_BLOCKS) & (steps_after >= _FEWEST_STEPS)
        possible &= steps.sum() - steps_after >= _FEWEST_STEPS
        # Where two flat lines fit the times best.
        best = int((possible * sizes * sizes[::-1] * (after - before) ** 2).argmax())
        old, new = np.median(times[: best + 1]), np.median(times[best + 1 :])
        nearer_new = np.abs(times - new) < np.abs(times - old)
        holds = nearer_new[best + 1 :].mean() >= 0.85 and nearer_new[-2:].all() and nearer_new[: best + 1].mean() < 0.3
        lasts = any(seconds_after[best] >= least_s and abs(new - old) >= np.log(ratio) for least_s, ratio in _LASTING)
        noise = 1.5 * np.median(np.abs(raw - np.where(np.arange(len(raw)) > best, new, old)))
        stands_out = abs(new - old) > _STANDARD_ERRORS * noise * np.sqrt(1 / sizes[best] + 1 / sizes[::-1][best])
        return best + 1 if possible[best] and holds and lasts and stands_out else None

    def _begin_at(self, position: int) -> None:
        for _ in range(position):
            self._blocks.popleft()
        totals = sum((block.totals for block in self._blocks), self._unblocked.sum(1))
        steps = sum(block.steps for block in self._blocks) + self._unblocked.shape[1]
        before_s = (self.totals - totals)[:, :IN_STEP].sum(-1).mean() / (self.steps - steps)
        self.change = {"step": int(self._blocks[0].first_step), "earlier_step_ms": float(before_s * 1000)}
        self.totals, self.steps, self.slowest = totals, steps, Slowest(len(totals))
