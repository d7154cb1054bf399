"""The arithmetic of sharing batches out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice
from typing import Any


def shard_sizes(samples: int, replicas: int, full: int | None = None) -> list[int]:
    """Share `samples` out evenly. A batch short of `full` goes to fewer replicas rather than leave one of them a single
    sample, which BatchNorm cannot take, unless a single sample each is all that was ever asked for.

    >>> shard_sizes(8, 3, full=8), shard_sizes(5, 3, full=8), shard_sizes(2, 3, full=3)
    ([3, 3, 2], [3, 2, 0], [1, 1, 0])
    """
    singles = full is not None and (samples >= full or full <= replicas)
    used = max(1, min(replicas, samples if singles else samples // 2))
    size, extra = divmod(samples, used)
    return [size + (rank < extra) for rank in range(used)] + [0] * (replicas - used)


def proportional(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(x * sum(b) == y * sum(a) for x, y in zip(a, b))


def joint_sizes(batches: Sequence[tuple[int, int]], replicas: int) -> list[list[int]]:
    """Shard sizes for the batches of several loaders, each given as its size and its full size.

    A replica's loss has one weight, so it must hold the same share of every batch. Where even sharing does not give
    that, fewer replicas take equal shards.
    """
    sizes = [shard_sizes(samples, replicas, full) for samples, full in batches]
    if all(proportional(a, b) for a in sizes for b in sizes):
        return sizes
    common = math.gcd(*(samples for samples, _ in batches))
    most = min(sum(map(bool, shards)) for shards in sizes if any(shards))
    used = max(n for n in range(1, most + 1) if common % n == 0)
    return [[samples // used] * used + [0] * (replicas - used) for samples, _ in batches]


def cut(items: Any, sizes: Sequence[int]) -> list[Any]:
    return [items[end - size : end] for size, end in zip(sizes, accumulate(sizes))]


def groups(items: Iterable[Any], size: int, drop_last: bool = False) -> Iterator[list[Any]]:
    iterator = iter(items)
    while (group := list(islice(iterator, size))) and not (drop_last and len(group) < size):
        yield group


@dataclass(frozen=True)
class Sharing:
    """How a loader's batches become global batches, and those become shards."""

    replicas: int
    #: How many of the loader's batches make one global batch: `replicas` under "per_device", 1 under "global".
    factor: int
    #: The loader's batch size if it cuts a plain sequence of samples at that size; None if it composes its batches.
    batch_size: int | None
    drop_last: bool

    @property
    def full(self) -> int | None:
        return None if self.batch_size is None else self.batch_size * self.factor

    def steps(self, batches: int) -> int:
        return batches // self.factor if self.drop_last else -(-batches // self.factor)

    def shard(
        self, batches: Iterable[Any], sizes_at: Callable[[int], Sequence[int]] | None = None
    ) -> Iterator[list[Any]]:
        """For each step, every replica's indices. `sizes_at` overrides the shard sizes of a step."""
        for step, group in zip(count(), groups(batches, self.factor, self.drop_last)):
            if self.batch_size is None and self.factor > 1:
                # A composed batch, such as a bucket of one length, stays whole.
                yield group + [[]] * (self.replicas - len(group))
                continue
            indices = group[0] if len(group) == 1 else list(chain(*group))
            yield cut(indices, sizes_at(step) if sizes_at else shard_sizes(len(indices), self.replicas, self.full))
