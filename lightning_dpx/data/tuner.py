"""From measured times to the `Tuning` that batches are planned with."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from lightning_dpx.data.planner import Tuning

# The first calls are slow from cold caches.
_WARMUP_STEPS = 2
# Speeds change after this many steps have shown a replica to be this much later than the mean in most of them.
_WINDOW_STEPS, _NOTICEABLE = 5, 1.05
# Speeds that are no further apart than this count as equal.
_ALIKE = 1.12
_FITTED_CALLS, _FIT_EVERY_STEPS = 96, 4


class Call(NamedTuple):
    """One call of a step, with its backward pass."""

    padded_size: float
    seconds: float


class Reading(NamedTuple):
    """What a replica tells the others."""

    #: For each step since its last reading: its padded size, its calls and its seconds.
    steps: list[tuple[float, int, float]]
    #: Its latest estimate of what a call costs, as a padded size.
    call_cost: float | None


class Meter:
    """Collects one replica's times."""

    def __init__(self, fits_call_cost: bool) -> None:
        self._fits_call_cost, self._steps = fits_call_cost, 0
        self._unsent: list[tuple[float, int, float]] = []
        self._calls: deque[Call] = deque(maxlen=_FITTED_CALLS)
        self._call_cost: float | None = None

    def add_step(self, calls: Sequence[Call]) -> None:
        self._steps += 1
        if self._steps > _WARMUP_STEPS:
            self._unsent.append((sum(call.padded_size for call in calls), len(calls), sum(c.seconds for c in calls)))
            self._calls.extend(calls)
            # Often at first, and then ever more rarely.
            if self._fits_call_cost and self._steps % max(_FIT_EVERY_STEPS, 1 << (self._steps // 8).bit_length()) == 0:
                self._call_cost = fitted_call_cost(self._calls) or self._call_cost

    def read(self) -> Reading:
        steps, self._unsent = self._unsent, []
        return Reading(steps, self._call_cost)


def fitted_call_cost(calls: Sequence[Call]) -> float | None:
    """The a / b of the line `seconds = a + b * padded_size`, fitted to relative errors. None if there is no slope.

    >>> round(fitted_call_cost([Call(size, 0.003 + size * 1e-5) for size in (100, 400, 2000)]))
    300
    """
    sizes, seconds = np.array(calls, dtype=float).T
    if sizes.max() < 1.1 * sizes.min() or not seconds.min() > 0:
        return None
    slope, intercept = np.polyfit(sizes, seconds, 1, w=1 / seconds)
    # Attention's cost grows faster than the size, which can pull the intercept below zero.
    return float(max(intercept / slope, sizes.min() / 8)) if slope > 0 else None


class Tuner:
    """Every process has one, and gives it the same readings, so all come to the same tuning."""

    def __init__(self, replicas: int, balances: bool, tuning: Tuning) -> None:
        self.tuning, self._balances = tuning, balances
        self._rates: list[deque[float]] = [deque(maxlen=4 * _WINDOW_STEPS) for _ in range(replicas)]

    def update(self, readings: Sequence[Reading]) -> None:
        if costs := [reading.call_cost for reading in readings if reading.call_cost]:
            self.tuning = self.tuning._replace(call_cost=median(costs))
        if self._balances:
            call_cost = self.tuning.call_cost or 0
            for rates, reading in zip(self._rates, readings):
                rates.extend((size + calls * call_cost) / seconds for size, calls, seconds in reading.steps if seconds)
            if min(map(len, self._rates)) >= _WINDOW_STEPS:
                self._rebalance()

    def _rebalance(self) -> None:
        """Speeds move towards the measured rates. Since a step also has costs that do not grow with its shard, the
        rates then change again, until all replicas take the same time."""
        speeds = np.array(self.tuning.speeds or [1.0] * len(self._rates))
        slow, typical, fast = np.array([np.percentile(rates, [25, 50, 75]) for rates in self._rates]).T
        for rates in self._rates:
            rates.clear()
        times = speeds / typical
        last, first = times.argmax(), times.argmin()
        if times[last] < _NOTICEABLE * times.mean() or speeds[last] / fast[last] < speeds[first] / slow[first]:
            return
        speeds = typical if times[last] > 1.25 * times.mean() else np.sqrt(speeds * typical)
        alike = speeds.max() < _ALIKE * speeds.min()
        self.tuning = self.tuning._replace(speeds=None if alike else tuple((speeds / speeds.max()).tolist()))
