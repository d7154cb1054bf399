"""The options `micro_batch`, `lengths` and `balance`, as they apply to a stage of the run and to one loader."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from lightning_dpx.data.planner import Tuning, cut_to_fit, plan_batch
from lightning_dpx.data.tuner import Meter, Tuner

# The cost of a call, as a padded size, where it must not depend on a clock.
_FIXED_CALL_COST = 256.0


class Planning:
    """For the training or for the evaluation of one run."""

    def __init__(
        self, micro_batch: int | str | None, lengths: Any, balance: bool, replicas: int, local: range, repeatable: bool
    ) -> None:
        """`local` holds this process's replicas. If the run has to be `repeatable`, nothing is measured."""
        self.micro_batch, self.lengths, self.balances = micro_batch, lengths, balance and replicas > 1
        self.most = micro_batch if isinstance(micro_batch, int) else None
        self.is_auto = micro_batch == "auto"
        weighs_padding = self.is_auto and lengths is not None
        self.tuner = Tuner(
            replicas, self.balances, Tuning(None, _FIXED_CALL_COST if weighs_padding and repeatable else None)
        )
        self.measures = self.balances or (weighs_padding and not repeatable)
        self.meters = {rank: Meter(weighs_padding and not repeatable) for rank in local}
        #: By rank: the padded size that a micro-batch has to keep within, once that replica has run out of memory.
        self.limits: dict[int, float] = {}


class Planner:
    """Plans the batches of one loader."""

    def __init__(self, planning: Planning, lengths: np.ndarray | None, ranks: range, least: int) -> None:
        """`ranks` are the replicas that share its batches, and a shard should have at `least` so many samples."""
        self.planning, self._lengths, self._ranks, self._least = planning, lengths, ranks, least

    def longest(self, items: list[Any]) -> float:
        return 1 if self._lengths is None else max(1, self._lengths[items].max().item())

    def plan(self, shards: Sequence[Sequence[Any]]) -> list[list[list[Any]]]:
        """Each replica's micro-batches, given the shards of an even split."""
        planning, items = self.planning, list(chain(*shards))
        tuning = planning.tuner.tuning
        tuning = tuning if len(self._ranks) > 1 else tuning._replace(speeds=None)
        lengths = None if self._lengths is None else self._lengths_at(items)
        planned = plan_batch(list(map(len, shards)), lengths, planning.most, tuning, self._least)
        return [self._fitted([[items[k] for k in run] for run in runs], r) for r, runs in zip(self._ranks, planned)]

    def plan_each(self, shards: Sequence[Sequence[Any]]) -> list[list[list[Any]]]:
        """The same for shards that have to keep their samples."""
        planners = (Planner(self.planning, self._lengths, range(r, r + 1), self._least) for r in self._ranks)
        return [planner.plan([shard])[0] for planner, shard in zip(planners, shards)]

    def _fitted(self, runs: list[list[Any]], rank: int) -> list[list[Any]]:
        limit = self.planning.limits.get(rank)
        return [part for run in runs for part in cut_to_fit(run, self.longest(run), limit)] if limit else runs

    def _lengths_at(self, indices: list[Any]) -> np.ndarray:
        assert self._lengths is not None
        positions = np.asarray(indices)
        if positions.ndim != 1 or (len(positions) and positions.dtype.kind not in "iu"):
            raise ValueError(
                f"You set `DPXStrategy(lengths=...)`, but the sampler yields {indices[0]!r}, which is no position in"
                " `lengths`. Have it yield integers, or drop `lengths`."
            )
        return self._lengths[positions.astype(np.int64)]


def lengths_of(lengths: Any, dataset: Any) -> np.ndarray:
    """Checked, from the option."""
    found = lengths(dataset) if callable(lengths) else lengths
    source = "Your `lengths` function gave" if callable(lengths) else "You set `DPXStrategy(lengths=...)` to"
    try:
        array = np.asarray(found.cpu() if isinstance(found, Tensor) else found)
    except ValueError:  # it is ragged
        array = np.zeros(())
    if array.ndim != 1 or array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{source} a {type(found).__name__} that is not one number of 0 or more for each sample.")
    if len(array) != len(dataset):
        raise ValueError(
            f"{source} {len(array):,} lengths, but the loader's `{type(dataset).__name__}` has {len(dataset):,}"
            " samples. Give one for each sample, in the dataset's order. After a split, pass a function that takes"
            " the dataset."
        )
    return array.astype(np.float64)
