"""Losses that evaluation logs for the epoch, merged batch by batch without a message for each batch."""

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.autograd.weights import Number
from lightning_dpx.distributed.group import Group

_BLOCK_ROWS = 1024
# Leaves room in a row's number for the calls that log one key in one batch.
_CALLS_PER_BATCH = 1 << 20


class BatchMeans:
    """One rank's shard of each batch, for one key."""

    def __init__(self) -> None:
        self._numbers: list[int] = []
        self._weights: list[float] = []
        #: Each row has a mean and its divisor. They stay on the device, so that nothing waits for it.
        self._blocks: list[Tensor] = []

    def add(self, batch: int, mean: Tensor, divisor: Number, weight: float) -> None:
        """`weight` is this shard's part of what the batch weighs in the epoch."""
        if not (row := len(self._numbers) % _BLOCK_ROWS):
            with torch.inference_mode(False):
                self._blocks.append(torch.zeros(_BLOCK_ROWS, 2, dtype=torch.float64, device=mean.device))
        self._blocks[-1][row, 0], self._blocks[-1][row, 1] = mean, divisor
        self._numbers.append(max(batch * _CALLS_PER_BATCH, self._numbers[-1] + 1 if self._numbers else 0))
        self._weights.append(weight)

    def rows(self) -> np.ndarray:
        """For each call: its number, its weight, the mean and the divisor."""
        values = torch.cat([block.cpu() for block in self._blocks]).numpy()[: len(self._numbers)]
        return np.column_stack([self._numbers, self._weights, values])


def own_totals(group: Group, means: dict[str, BatchMeans]) -> dict[str, float]:
    """By key, the sum of the global batches' means, each times this rank's weight. All ranks make this call."""
    own = {key: each.rows() for key, each in means.items()}
    ranks, totals = group.all_gather_checked("the end of an epoch", own), {}
    for key, rows in own.items():
        numbers, _, values, divisors = np.concatenate([rank[key] for rank in ranks if key in rank]).T
        calls, call_of_row = np.unique(numbers, return_inverse=True)
        with np.errstate(invalid="ignore"):  # a mean of nothing is NaN, as on one device
            sums = np.bincount(call_of_row, np.where(divisors > 0, values * divisors, 0))
            merged = sums / np.bincount(call_of_row, divisors)
        totals[key] = float(rows[:, 1] @ merged[np.searchsorted(calls, rows[:, 0])])
    return totals
