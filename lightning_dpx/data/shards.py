"""One global batch, as the replicas of this process hold it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from lightning_dpx.compat.modules import tree_flatten, tree_map, tree_unflatten
from lightning_dpx.data.pieces import Pieces
from lightning_dpx.data.plan import Sharing, groups, proportional
from lightning_dpx.nested import guess_size


class Shards:
    """What a sharded loader yields."""

    __slots__ = ("batches", "counts", "counts_are_planned", "equalized", "indices", "padded_sizes", "pieces")

    def __init__(
        self,
        counts: Sequence[int],
        batches: list[Any],
        indices: list[Any] | None = None,
        equalized: Callable[[], "Shards"] | None = None,
    ) -> None:
        #: The real samples of every replica, in all processes.
        self.counts = tuple(counts)
        #: A batch for each replica of this process that runs the step. It is a dummy batch if that replica's count is
        #: zero.
        self.batches = batches
        #: The dataset indices of each of those batches, where they are known.
        self.indices = indices
        #: Fetches the batch again in equal shards, if it can be cut anew. All processes make that call.
        self.equalized = equalized
        #: Whether the counts are those of the indices, while another process's shard may have come out as None.
        self.counts_are_planned = False
        #: Under `micro_batch`, each of those shards in its micro-batches, of which `batches` holds the first.
        self.pieces: list[Pieces] | None = None
        #: Under `lengths`, the padded size of each, if it is whole.
        self.padded_sizes: list[float] | None = None

    def with_counts(self, counts: Sequence[int]) -> "Shards":
        """The same batches, which can no longer be cut anew."""
        shards = Shards(counts, self.batches, self.indices)
        shards.pieces, shards.padded_sizes = self.pieces, self.padded_sizes
        return shards

    def without_empty(self) -> "Shards":
        """For a process that holds every shard: leave out those that `collate_fn` has turned into None."""
        kept = [rank for rank, batch in enumerate(self.batches) if batch is not None]
        if len(kept) == len(self.batches):
            return self
        counts = [self.counts[rank] for rank in kept] + [0] * (len(self.counts) - len(kept))
        shards = Shards(counts, [self.batches[r] for r in kept], self.indices and [self.indices[r] for r in kept])
        shards.pieces = self.pieces and [self.pieces[r] for r in kept]
        return shards


def equalized(tree: Any) -> Any:
    """Several loaders' shards, each cut anew if it can be and they differ in size."""
    return tree_map(
        lambda each: each.equalized() if each and each.equalized and is_unequal(each.counts) else each, tree
    )


def is_unequal(counts: Sequence[int]) -> bool:
    """Among the replicas that have samples."""
    return len(set(counts) - {0}) > 1


def combine(tree: Any) -> Shards:
    """Turn several loaders' shards, in whatever structure the user gave the loaders, into shards of that structure."""
    if isinstance(tree, Shards):
        return tree
    entries, structure = tree_flatten(tree)
    present = [leaf for leaf in entries if leaf is not None]
    parts = [leaf for leaf in present if any(leaf.counts)]
    if not parts:
        return present[0]
    if len(entries) == 1 and (parts[0].pieces or parts[0].padded_sizes):
        shards = parts[0].with_counts(parts[0].counts)
        wrap = partial(tree_unflatten, treespec=structure)
        shards.batches = [wrap([batch]) for batch in shards.batches]
        for pieces in shards.pieces or ():
            pieces.wrap(lambda batch: wrap([batch]))
        return shards
    if not all(proportional(parts[0].counts, part.counts) for part in parts):
        raise RuntimeError(
            f"The loaders' batches came out in shards of {' and '.join(str(list(part.counts)) for part in parts)}"
            " samples, so no one weight fits a replica's loss. Set `drop_last=True` on each loader, give each the"
            " same number of batches on every replica, and have no `collate_fn` return None."
        )
    batches = [
        tree_unflatten([leaf.batches[i] if leaf in parts else None for leaf in entries], structure)
        for i in range(len(parts[0].batches))
    ]
    return Shards(parts[0].counts, batches)


def whole_batches(batches: Iterable[Any], sharing: Sharing) -> Iterator[Shards]:
    """Give each replica one of a loader's batches as it comes."""
    for group in groups(batches, sharing.replicas, sharing.drop_last):
        yield Shards([*map(guess_size, group), *[0] * (sharing.replicas - len(group))], group).without_empty()
