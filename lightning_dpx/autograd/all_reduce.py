"""An all-reduce that can be differentiated any number of times.

Each replica's backward pass starts from its own share of the global loss, so the derivative of a sum over replicas is
again a plain sum over replicas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_dpx.autograd.replica import Replica
from lightning_dpx.compat.autograd import flatten, inside_backward, unflatten
from lightning_dpx.distributed.drift import fingerprint
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import Group

#: An input of every all-reduce of gradients. It gives the node a place in the graph even on a replica whose own part is
#: constant, and a backward pass that lists it among its inputs visits all such nodes.
ANCHOR = torch.zeros((), requires_grad=True, device="cpu")


class _Context(NamedTuple):
    """Who takes part in an all-reduce, and what its tensors are."""

    replica: Replica
    group: Group
    on_dummy_batch: bool
    of_gradients: bool


class DifferentiableAllReduce(torch.autograd.Function):
    """Takes a context, a list with the header, which is replaced by all ranks' headers, `ANCHOR` or None, and
    tensors."""

    @staticmethod
    def forward(ctx: Any, context: _Context, headers: list[Any], anchor: Tensor | None, *tensors: Tensor) -> Any:
        sums = [tensor.detach().clone() for tensor in tensors]
        headers[:] = context.group.all_reduce(sums, headers[0])
        ctx.context = context
        ctx.save_for_backward(ANCHOR)
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        context: _Context = ctx.context
        if getattr(ctx, "all_reduce_key", None) in context.replica.replicated:
            return None, None, None, *grad_outputs
        if not context.of_gradients:
            # Under activation checkpointing, this makes the block's all-reduces run again first, as on every replica.
            _ = ctx.saved_tensors
        if context.on_dummy_batch:
            grad_outputs = tuple(gradient * 0 for gradient in grad_outputs)
        # A summed loss gives every replica the whole gradient of a term that all of them compute alike.
        own = fingerprint(grad_outputs) if context.of_gradients and context.replica.summed else None
        sums, fingerprints = _apply(context, ANCHOR, grad_outputs, own, record=True)
        nonzero = [each for each in fingerprints if own is not None and any(each)]
        alike = len(nonzero) > 1 and all(each == nonzero[0] for each in nonzero)
        return None, None, None, *(grad_outputs if alike else sums)


def _apply(
    context: _Context, anchor: Tensor | None, tensors: Sequence[Tensor], header: Any, record: bool
) -> tuple[list[Tensor], list[Any]]:
    sums = DifferentiableAllReduce.apply(context, headers := [header], anchor, *tensors)
    if record and sums[0].grad_fn is not None:
        sums[0].grad_fn.all_reduce_key = context.replica.record_all_reduce(sums[0], context.of_gradients)
    return list(sums), headers


def all_reduce_values(replica: Replica, tensor: Tensor) -> Tensor:
    """The sum of `tensor` over the replicas that run this step."""
    replica.note_collective()
    context = _Context(replica, replica.group, not replica.samples, False)
    return _apply(context, None, [tensor], None, record=not inside_backward())[0][0]


def all_reduce_gradients(replica: Replica, tensors: Sequence[Tensor], header: Any) -> tuple[list[Tensor], list[Any]]:
    """The sums of the replicas' gradients, in one message, and the headers sent with it."""
    with torch.enable_grad():
        return _apply(
            _Context(replica, replica.peers.gradient_group, False, True), ANCHOR, tensors, header, record=True
        )


def all_reduce_copies(group: Group, tensors: Sequence[Tensor], header: Any) -> tuple[list[Tensor], list[Any]]:
    """The same without a graph, as views of one flat copy."""
    runs = [(run, [tensors[i].detach() for i in run]) for run in pieces(tensors, float("inf"))]
    flats = [flatten(parts) if parts[1:] else parts[0].reshape(-1).clone() for _, parts in runs]
    headers = group.all_reduce(flats, header)
    sums = {i: part for (run, parts), flat in zip(runs, flats) for i, part in zip(run, unflatten(flat, parts))}
    return [sums[i] for i in range(len(tensors))], headers


def root_at(handle: Tensor) -> tuple[GradientEdge, Tensor]:
    """Where a replica starts a backward pass only to take part in an all-reduce, and with what gradient."""
    assert handle.grad_fn is not None
    node, position = handle.grad_fn.next_functions[0]
    return GradientEdge(node, position), torch.zeros_like(handle)  # type: ignore[arg-type]
