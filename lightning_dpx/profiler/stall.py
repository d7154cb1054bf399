"""Finding the one step that took far longer than any other, as a recompilation or a full garbage collection does."""

from typing import Any

import numpy as np

from lightning_dpx.profiler.rows import IN_STEP, STEP, WIDTH
from lightning_dpx.profiler.timeline import WAIT
from lightning_dpx.report.phases import PHASES

# A stall takes this many times as long as the next slowest step, and this share of all the steps' time.
_STANDS_OUT, _MATTERS = 3, 0.05


class Slowest:
    """Each rank's own slowest step, since a rank may wait out in its next step what has held another up."""

    def __init__(self, ranks: int) -> None:
        self.rows = np.zeros((ranks, WIDTH))
        #: The seconds of the next slowest step, and of the slowest.
        self._top = np.zeros((ranks, 2))

    def keep(self, kept: list[int]) -> None:
        self.rows, self._top = self.rows[kept], self._top[kept]

    def add(self, rows: np.ndarray) -> None:
        seconds = rows[:, :, :IN_STEP].sum(-1)
        slower = seconds.max(1) > self._top[:, 1]
        worst = seconds.argmax(1)[slower]
        self.rows[slower] = rows[slower, worst]
        self._top = np.partition(np.column_stack([self._top, seconds]), -2)[:, -2:].copy()

    def stall(self, others: np.ndarray, steps: int) -> dict[str, Any] | None:
        """The stall's step, length and phase, if there was one. `others` has the means of the other `steps`."""
        excess = (self.rows - others)[:, :IN_STEP]
        seconds = excess.sum(1)
        excess[:, WAIT] = 0
        rank, phase = np.unravel_index(excess.argmax(), excess.shape)
        runner_up, slowest = self._top[rank]
        if (
            not runner_up
            or slowest <= _STANDS_OUT * runner_up
            or seconds[rank] < _MATTERS * steps * others[rank, :IN_STEP].sum()
        ):
            return None
        return {"step": int(self.rows[rank, STEP]), "seconds": float(seconds[rank]), "phase": PHASES[phase]}
