"""The arithmetic of sharing batches out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice
from typing import Any


def shard_sizes(samples: int, replicas: int, full: int | None = None, singles: bool = False) -> list[int]:
    """Share `samples` out evenly. Unless `singles` will do, a batch short of `full` goes to fewer replicas rather than
    leave one of them a single sample, which BatchNorm cannot take, except if that is all that was ever asked for.

    >>> shard_sizes(8, 3, full=8), shard_sizes(5, 3, full=8), shard_sizes(5, 3, full=8, singles=True)
    ([3, 3, 2], [3, 2, 0], [2, 2, 1])
    """
    singles |= full is not None and (samples >= full or full <= replicas)
    used = max(1, min(replicas, samples if singles else samples // 2))
    size, extra = divmod(samples, used)
    return [size + (rank < extra) for rank in range(used)] + [0] * (replicas - used)


def proportional(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(x * sum(b) == y * sum(a) for x, y in zip(a, b))


def joint_sizes(batches: Sequence[tuple[int, int]], replicas: int, singles: bool = False) -> list[list[int]]:
    """Shard sizes for the batches of several loaders, each given as its size and its full size.

    A replica's loss has one weight, so it must hold the same share of every batch. Where even sharing does not give
    that, fewer replicas take equal shards.
    """
    sizes = [shard_sizes(samples, replicas, full, singles) for samples, full in batches]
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
    #: Whether a short batch may leave a replica a single sample.
    singles: bool = False

    @property
    def full(self) -> int | None:
        return None if self.batch_size is None else self.batch_size * self.factor

    def sizes(self, samples: int) -> list[int]:
        return shard_sizes(samples, self.replicas, self.full, self.singles)

    def equal_shards(self, items: list[Any]) -> list[list[Any]]:
        """For a step that needs equal shards: as many as divide the batch, if those are no larger than a full batch's.
        Otherwise one for each replica, with the first items repeated, as `DistributedSampler` pads.

        >>> sharing = Sharing(replicas=2, factor=2, batch_size=4, drop_last=False)
        >>> sharing.equal_shards([0, 1, 2]), sharing.equal_shards([0, 1, 2, 3, 4])
        ([[0, 1, 2], []], [[0, 1, 2], [3, 4, 0]])
        """
        assert self.full is not None
        most = sum(map(bool, self.sizes(len(items))))
        used = max(n for n in range(1, most + 1) if len(items) % n == 0)
        if len(items) // used > math.ceil(self.full / self.replicas):
            used, items = most, items + items[: -len(items) % most]
        return cut(items, [len(items) // used] * used + [0] * (self.replicas - used))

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
            yield cut(indices, sizes_at(step) if sizes_at else self.sizes(len(indices)))
