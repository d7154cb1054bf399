"""Collective calls on tensors, for any group."""

import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_dpx.autograd.all_reduce import all_reduce_values
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.distributed.messages import pickled
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.nested import mapped, moved

Gathered = TypeVar("Gathered", Tensor, list[Any])

_SUMMABLE = {torch.bool: torch.uint8, torch.int16: torch.int32}


def _shapes(replica: Replica, purpose: str, x: Tensor) -> tuple[Tensor, list[tuple[int, ...]]]:
    """Every replica's shape, and `x`, which now requires a gradient if any replica's does."""
    replica.note_gather()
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
def gather(x: Gathered) -> Gathered:
    """The rows of `x` from all replicas, concatenated in the global batch's order. Differentiable.

    Replicas may hold different numbers of rows, and a scalar counts as one row. With no other replicas, it returns `x`.
    Given a list, it returns all replicas' items, rank by rank. Those may be anything, and pass no gradient.

    >>> keys = gather(self.encode(batch))  # doctest: +SKIP
    """
    if replica := current.replica:
        replica.note_gather()
    if current.part_of_batch:
        x = current.part_of_batch.whole(x)
    if isinstance(x, list):
        return _gather_items(replica, x) if replica is not None and replica.has_peers else x
    if not isinstance(x, Tensor):
        raise TypeError(f"`gather` takes a tensor or a list, not a {type(x).__name__}. Put it in a list.")
    x = torch.atleast_1d(x)
    if replica is None or not replica.has_peers:
        return x
    x, shapes = _shapes(replica, "`gather`", x)
    if len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"`gather` got shapes {shapes}, which differ past the first dimension. Pad them to one size.")
    return concatenate(replica, x, [shape[0] if real else 0 for shape, real in zip(shapes, replica.peers.counts)])


def _gather_items(replica: Replica, items: list[Any]) -> list[Any]:
    own = mapped(list(items), Tensor, Tensor.detach) if replica.samples else []
    if isinstance(replica.group, ProcessGroup):
        return [
            item for rank in replica.group.all_gather_checked("`gather`", pickled(own)) for item in pickle.loads(rank)
        ]
    ranks = replica.group.all_gather_checked("`gather`", (own, replica.device))
    return [item for rank, device in ranks for item in moved(rank, device, replica.device)]


def stack(replica: Replica, x: Tensor) -> Tensor:
    """Every replica's `x` along a new first dimension, leaving dummy batches out.

    In a hook, tensors of different lengths become one, so that flattening the result still gives every row once.
    """
    x, shapes = _shapes(replica, "`all_gather`", x)
    counts = replica.peers.counts
    if not replica.stepping and len(set(shapes)) > 1 and all(shapes) and len({shape[1:] for shape in shapes}) == 1:
        return concatenate(replica, x, [shape[0] if real else 0 for shape, real in zip(shapes, counts)])[None]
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
