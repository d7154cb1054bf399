"""The course of a run, in a bounded number of points."""

from typing import Any

import numpy as np

from lightning_dpx.profiler.rows import IN_STEP, STEP
from lightning_dpx.report.phases import PHASES

POINTS = 120


class History:
    """Each point sums up a run of steps, and runs double in length whenever the points are used up."""

    def __init__(self, ranks: int, own_phases: list[int], window_size: int) -> None:
        """`own_phases` are those in which a rank works, and waits for no other."""
        self._own_phases, self._batch = own_phases, 1 / window_size
        #: For each point, the sums of the phases and then of each rank's own work; and where it ends.
        self._sums, self._ends = np.zeros((POINTS, IN_STEP + ranks)), np.zeros(POINTS)
        self._stride, self._steps, self._first = 1, 0, 0.0

    def keep(self, kept: list[int]) -> None:
        self._sums = self._sums[:, [*range(IN_STEP), *(IN_STEP + k for k in kept)]]

    def add(self, rows: np.ndarray) -> None:
        numbers = self._steps + np.arange(rows.shape[1])
        self._first = self._first if self._steps else rows[0, 0, STEP]
        self._steps += rows.shape[1]
        while self._steps > self._stride * POINTS:
            halved, ends = self._sums.reshape(POINTS // 2, 2, -1).sum(1), self._ends.reshape(-1, 2).max(1)
            self._sums, self._ends = np.concatenate([halved, 0 * halved]), np.concatenate([ends, 0 * ends])
            self._stride *= 2
        values = np.column_stack([rows[:, :, :IN_STEP].mean(0), rows[:, :, self._own_phases].sum(-1).T])
        np.add.at(self._sums, numbers // self._stride, values)
        np.maximum.at(self._ends, numbers // self._stride, rows[0, :, STEP] + self._batch)

    def points(self) -> dict[str, Any]:
        counts = np.diff(np.minimum(np.arange(0, self._steps + self._stride, self._stride), self._steps))
        means = (self._sums[: len(counts)] / counts[:, None] * 1000).T
        work = means[IN_STEP:]
        return {
            "first_step": float(self._first),
            "steps": [int(end) if end.is_integer() else end for end in np.round(self._ends[: len(counts)], 3).tolist()],
            "phases_ms": {name: np.round(column, 4).tolist() for name, column in zip(PHASES, means) if column.any()},
            # By rank and point: how many percent of the step it has worked longer than the median rank.
            "lag_percent": np.round(100 * (work - _low_median(work)) / np.maximum(means[:IN_STEP].sum(0), 1e-9))
            .astype(int)
            .tolist(),
        }


def _low_median(work: np.ndarray) -> np.ndarray:
    return np.sort(work, 0)[(len(work) - 1) // 2]
