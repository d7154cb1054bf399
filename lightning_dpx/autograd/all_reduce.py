"""Sums over replicas that can be differentiated any number of times.

Each replica's backward pass starts from its own share of the global loss, so the derivative of a sum over replicas is
again a plain sum over replicas.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from lightning_dpx.autograd.replica import Replica
from lightning_dpx.compat.autograd import gives_sparse_gradient, inside_backward, sequence_number
from lightning_dpx.distributed.group import Group

#: An input of every sum that we make ourselves. It gives the sum a place in the graph even on a replica whose own
#: part is constant, and a pass that lists it among its inputs visits all such sums.
ANCHOR = torch.zeros((), requires_grad=True, device="cpu")


class Terms(NamedTuple):
    replica: Replica
    group: Group
    filler: bool
    #: Whether the terms are gradients of the parameters.
    gradients: bool
    note: Any
    notes: list[Any]


class DifferentiableAllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Terms, anchor: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        sums = [tensor.detach().clone() for tensor in tensors]
        terms.notes.extend(terms.group.all_reduce(sums, terms.note))
        ctx.terms = terms
        ctx.save_for_backward(ANCHOR)
        return tuple(sums)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        terms: Terms = ctx.terms
        passes = terms.replica.passes
        if passes is not None and getattr(ctx, "key", None) in (passes.replicated or ()):
            return None, None, *seeds
        if not terms.gradients:
            # Under activation checkpointing, this makes the block's own sums run again first, as on every replica.
            _ = ctx.saved_tensors
        if terms.filler:
            seeds = tuple(seed * 0 for seed in seeds)
        # A summed loss gives every replica the whole seed of a term that all of them compute alike.
        note = fingerprint(seeds) if terms.gradients and passes is not None and passes.summed else None
        again = terms._replace(note=note, notes=[])
        sums = _apply(again, ANCHOR, seeds, record=True)
        marks = [mark for mark in again.notes if note is not None and any(mark)]
        if len(marks) > 1 and all(mark == marks[0] for mark in marks):
            return None, None, *seeds
        return None, None, *sums


def _apply(terms: Terms, anchor: Tensor | None, tensors: Sequence[Tensor], record: bool) -> list[Tensor]:
    sums = DifferentiableAllReduce.apply(terms, anchor, *tensors)
    replica = terms.replica
    if record and sums[0].grad_fn is not None:
        replica.joints_made[terms.gradients] += 1
        key = (replica.steps, terms.gradients, replica.joints_made[terms.gradients])
        sums[0].grad_fn.key = key
        replica.joints[key] = sums[0].view_as(sums[0])  # a handle that outlives the user's in-place edits
    return list(sums)


def all_reduce_values(replica: Replica, tensor: Tensor) -> Tensor:
    """The sum of `tensor` over the replicas that run this step."""
    terms = Terms(replica, replica.group, replica.filler, False, None, [])
    replica.entangled = True
    return _apply(terms, None, [tensor], record=not inside_backward())[0]


def all_reduce_gradients(
    replica: Replica, group: Group, tensors: Sequence[Tensor], note: Any
) -> tuple[list[Tensor], list[Any]]:
    """The sums of the replicas' gradients, in one message, and the notes sent with it."""
    terms = Terms(replica, group, False, True, note, [])
    with torch.enable_grad():
        return _apply(terms, ANCHOR, tensors, record=True), terms.notes


def root_at(handle: Tensor) -> tuple[GradientEdge, Tensor]:
    """Where a replica starts a pass only to take part in a sum, and with what."""
    assert handle.grad_fn is not None
    node, position = handle.grad_fn.next_functions[0]
    return GradientEdge(node, position), torch.zeros_like(handle)  # type: ignore[arg-type]


def fingerprint(tensors: Iterable[Tensor]) -> list[float]:
    """A few numbers that differ if the tensors do."""
    parts = []
    for tensor in tensors:
        flat = tensor.detach().reshape(-1).abs() if tensor.is_complex() else tensor.detach().reshape(-1)
        parts += [flat.sum(), flat[::3].sum(), flat[1::7].sum()]
    return torch.stack([part.double() for part in parts]).view(-1, 3).cumsum(0).sum(0).tolist()


class Graph(NamedTuple):
    """What lies behind some outputs in the autograd graph."""

    #: The leaves, in the order in which their gradients will be complete.
    leaves: list[Tensor]
    joints: list[tuple[int, bool, int]]
    #: Whether a reentrant checkpoint hides a part of the graph.
    hidden: bool
    nodes: set[Any]


def zero_gradients(seen: Graph, leaves: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """What the leaves get from a graph whose loss has no weight. Each is sparse if a real gradient would be."""
    lookups = filter(gives_sparse_gradient, seen.nodes)
    sparse = {getattr(node.next_functions[0][0], "variable", None) for node in lookups}
    return {leaf: _no_rows(leaf) if leaf in sparse else torch.zeros_like(leaf) for leaf in leaves}


def _no_rows(table: Tensor) -> Tensor:
    indices, values = table.new_zeros(1, 0, dtype=torch.int64), table.new_zeros(0, *table.shape[1:])
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def walk_graph(outputs: Iterable[Any], through_joints: bool = True) -> Graph:
    outputs = list(outputs)
    stack = [out.node if isinstance(out, GradientEdge) else out.grad_fn for out in outputs]
    seen = set(stack)
    last_use: dict[Tensor, float] = {out: 0 for out in outputs if isinstance(out, Tensor) and out.is_leaf}
    joints, hidden = [], False
    while stack:
        if (node := stack.pop()) is None:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            hidden |= "Checkpoint" in type(node).__name__
            if isinstance(getattr(node, "terms", None), Terms) and hasattr(node, "key"):
                joints.append(node.key)
                if not through_joints:
                    continue
        for child, _ in node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None:
                last_use[leaf] = min(last_use.get(leaf, float("inf")), sequence_number(node))
            elif child not in seen:
                seen.add(child)
                stack.append(child)
    seen.discard(None)
    return Graph(sorted(last_use, key=last_use.__getitem__, reverse=True), sorted(joints), hidden, seen)
