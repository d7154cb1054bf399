"""The global batch that is under way, as this process holds it."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, TypeVar

from lightning_dpx.compat.results import LogReducer
from lightning_dpx.data.shards import Shards

T = TypeVar("T")


class Batch:
    """Its *inputs* are what calls of the step get: this process's shards, or under `micro_batch` their
    micro-batches."""

    def __init__(self, shards: Shards, local_ranks: range, logs: LogReducer, before: tuple[int, int] = (0, 0)) -> None:
        """`before` holds how many shards and samples have come before it in the loader's pass."""
        self.counts, self.shards, self.local_ranks, self._logs = shards.counts, shards.batches, local_ranks, logs
        self.pieces, self._indices, self._padded_sizes = shards.pieces, shards.indices, shards.padded_sizes
        self._before = before
        self.outputs: list[Any] = []
        #: Which of the inputs the running hook has.
        self.input_in_hook = 0

    def inputs(self) -> list[Any]:
        return [piece.batch for shard in self.pieces for piece in shard.pieces] if self.pieces else self.shards

    def indices(self) -> list[Any] | None:
        """Each input's dataset indices, where they are known."""
        if self.pieces and self._indices:
            return [piece.items for shard in self.pieces for piece in shard.pieces]
        return self._indices

    def calls_by_shard(self) -> list[int]:
        return [len(shard.pieces) for shard in self.pieces] if self.pieces else [1] * len(self.shards)

    def padded_sizes(self, position: int) -> list[float]:
        """Of the inputs of one of this process's shards."""
        if position >= len(self.shards) or not (samples := self.counts[self.local_ranks[position]]):
            return []
        if self.pieces:
            return [piece.padded_size for piece in self.pieces[position].pieces]
        return [self._padded_sizes[position] if self._padded_sizes else samples]

    def _sizes(self) -> list[int]:
        if self.pieces:
            return [len(piece.items) for shard in self.pieces for piece in shard.pieces]
        return [self.counts[rank] for rank in self.local_ranks]

    def numbers(self) -> list[int]:
        """Each input's `batch_idx` in prediction. Shards are counted. How other ranks cut theirs is not known, so a
        micro-batch has the position of its first sample."""
        earlier = self.counts[: self.local_ranks[0]]
        if self.pieces:
            return list(accumulate(self._sizes()[:-1], initial=self._before[1] + sum(earlier)))
        return [self._before[0] + sum(map(bool, earlier)) + k for k in range(len(self.shards))]

    def each_input(self, items: Iterable[T]) -> Iterator[T]:
        """Go through one item for each input, with `self.log` weighing by that input."""
        before = self._logs.samples
        for position, (samples, item) in enumerate(zip(self._sizes(), items)):
            self.input_in_hook = position
            self._logs.stand_for(samples)
            yield item
        self._logs.stand_for(before)
        self.input_in_hook = 0
