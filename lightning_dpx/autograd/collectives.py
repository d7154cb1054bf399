"""Collective calls on tensors, for any group."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.all_reduce import all_reduce_values
from lightning_dpx.autograd.replica import Replica, current

_SUMMABLE = {torch.bool: torch.uint8, torch.int16: torch.int32}


def _shapes(replica: Replica, purpose: str, x: Tensor) -> tuple[Tensor, list[tuple[int, ...]]]:
    """Every replica's shape, and `x`, which now requires a gradient if any replica's does."""
    tracked = x.requires_grad and torch.is_grad_enabled()
    shapes, dtypes, tracking = zip(*replica.group.all_gather_checked(purpose, (tuple(x.shape), str(x.dtype), tracked)))
    if len(set(dtypes)) > 1:
        raise ValueError(f"{purpose} got tensors of different types: {', '.join(dtypes)}. Convert them to one type.")
    return (x.detach().requires_grad_() if any(tracking) and not tracked else x), list(shapes)


def concatenate(replica: Replica, x: Tensor, lengths: list[int]) -> Tensor:
    """Join the first `lengths[rank]` rows of each replica's `x`."""
    rank = replica.group.rank
    own = x[: lengths[rank]].to(replica.device, _SUMMABLE.get(x.dtype, x.dtype))
    before, after = (own.new_zeros(sum(part), *x.shape[1:]) for part in (lengths[:rank], lengths[rank + 1 :]))
    return all_reduce_values(replica, torch.cat([before, own, after])).to(x.device, x.dtype)


@torch.compiler.disable
def gather(x: Tensor) -> Tensor:
    """The rows of `x` from all replicas, concatenated in the global batch's order. Differentiable.

    Replicas may hold different numbers of rows, and a scalar counts as one row. With no other replicas, it returns `x`.

    >>> keys = gather(self.encode(batch))  # doctest: +SKIP
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"`gather` takes a tensor, not a {type(x).__name__}. Call it once for each tensor.")
    x = torch.atleast_1d(x)
    replica = current.replica
    if replica is None or not replica.has_peers:
        return x
    x, shapes = _shapes(replica, "`gather`", x)
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"`gather` got shapes {shapes}, which differ past the first dimension. Pad them to one size.")
    return concatenate(replica, x, [shape[0] if real else 0 for shape, real in zip(shapes, replica.peers.counts)])


def stack(replica: Replica, x: Tensor) -> Tensor:
    """Every replica's `x` along a new first dimension, leaving dummy batches out."""
    x, shapes = _shapes(replica, "`all_gather`", x)
    counts = replica.peers.counts
    per_sample = all(shape[:1] == (count,) for shape, count in zip(shapes, counts) if count)
    if len(set(shapes)) > 1 or (per_sample and 0 in counts):
        shown = [shape if count else "no samples" for shape, count in zip(shapes, counts)]
        raise ValueError(
            f"`all_gather` needs the same shape on every replica, but got {shown}. A short last batch does this: set"
            " `drop_last=True` on the DataLoader, or call `lightning_dpx.gather`, which takes unequal shards."
        )
    return concatenate(replica, x[None], [int(count > 0) for count in counts])


def reduce(replica: Replica, x: Tensor, op: Any) -> Tensor:
    """Reduce over the replicas that hold real samples. A mean of integers is a float."""
    name = "sum" if op is None else str(getattr(op, "name", op)).lower()
    if name not in ("sum", "mean", "avg", "min", "max", "product"):
        raise ValueError(f'`reduce_op={op!r}` is not supported. Use "sum", "mean", "min", "max" or "product".')
    x, shapes = _shapes(replica, "`strategy.reduce`", x.detach())
    if len(set(shapes)) > 1:
        raise ValueError(f"`strategy.reduce` needs the same shape on every replica, but got {shapes}.")
    real = [int(count > 0) for count in replica.peers.counts]
    if name in ("min", "max", "product"):
        rows = concatenate(replica, x[None], real)
        return rows.prod(0) if name == "product" else rows.amin(0) if name == "min" else rows.amax(0)
    own = x.to(replica.device, torch.int64 if x.dtype == torch.bool else x.dtype, copy=True)
    replica.group.all_reduce([own if replica.samples else own.zero_()])
    return (own if name == "sum" else own / sum(real)).to(x.device)
