"""One global batch, as the replicas of this process hold it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_dpx._private.modules import tree_flatten, tree_unflatten
from lightning_dpx.batching.split import proportional


class Shards:
    __slots__ = ("batches", "counts", "indices")

    def __init__(self, counts: Sequence[int], batches: list[Any], indices: list[Any] | None = None) -> None:
        #: The real samples of every replica, in all processes.
        self.counts = tuple(counts)
        #: A batch for each replica of this process that runs the step. It is filler if that replica's count is zero.
        self.batches = batches
        #: The dataset indices of each of those batches, where they are known.
        self.indices = indices


def combine(tree: Any) -> Shards:
    """Turn several loaders' shards, in whatever structure the user gave the loaders, into shards of that structure."""
    if isinstance(tree, Shards):
        return tree
    leaves, structure = tree_flatten(tree)
    parts = [leaf for leaf in leaves if leaf is not None]
    if not all(proportional(parts[0].counts, part.counts) for part in parts):
        raise RuntimeError(
            f"The loaders' batches came out in shards of {' and '.join(str(list(part.counts)) for part in parts)}"
            " samples, so no one weight fits a replica's loss. Set `drop_last=True` on each loader, and give each the"
            " same number of batches on every replica."
        )
    batches = [
        tree_unflatten([None if leaf is None else leaf.batches[i] for leaf in leaves], structure)
        for i in range(len(parts[0].batches))
    ]
    return Shards(parts[0].counts, batches)


def leaves(batch: Any, depth: int = 8) -> list[Any]:
    """Everything in a batch that is not a container, in order."""
    if isinstance(batch, Tensor | str | bytes | type) or not depth:
        return [batch]
    if isinstance(batch, Mapping):
        parts: Any = batch.values()
    elif isinstance(batch, list | tuple):
        parts = batch
    elif getattr(batch, "__dict__", None):
        parts = vars(batch).values()
    else:
        return [batch]
    return [leaf for part in parts for leaf in leaves(part, depth - 1)]


def guess_size(batch: Any) -> int:
    """The samples in a batch that came ready-made: the length of its first array, as Lightning assumes."""
    for leaf in leaves(batch):
        if shape := getattr(leaf, "shape", None):
            return max(1, shape[0])
    return len(batch) if isinstance(batch, list) and batch else 1
