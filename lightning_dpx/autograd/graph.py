"""Reading the autograd graph."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from lightning_dpx.autograd.replica import AllReduceKey
from lightning_dpx.compat.autograd import gives_sparse_gradient, sequence_number


class Graph(NamedTuple):
    """What lies behind some outputs."""

    #: In the order in which their gradients will be complete.
    leaves: list[Tensor]
    all_reduces: list[AllReduceKey]
    #: Whether a reentrant checkpoint hides a part of the graph.
    has_hidden_part: bool
    nodes: set[Node]


def walk_graph(outputs: Iterable[Any], past_all_reduces: bool = True) -> Graph:
    outputs = list(outputs)
    stack = [out.node if isinstance(out, GradientEdge) else out.grad_fn for out in outputs]
    seen = set(stack)
    last_use: dict[Tensor, float] = {out: 0 for out in outputs if isinstance(out, Tensor) and out.is_leaf}
    all_reduces, hidden = [], False
    while stack:
        if (node := stack.pop()) is None:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            hidden |= "Checkpoint" in type(node).__name__
            if key := getattr(node, "all_reduce_key", None):
                all_reduces.append(key)
                if not past_all_reduces:
                    continue
        for child, _ in node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None:
                last_use[leaf] = min(last_use.get(leaf, float("inf")), sequence_number(node))
            elif child not in seen:
                seen.add(child)
                stack.append(child)
    seen.discard(None)
    return Graph(sorted(last_use, key=last_use.__getitem__, reverse=True), sorted(all_reduces), hidden, seen)


def zero_gradients(graph: Graph, leaves: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """What the leaves get from a graph whose loss has no weight. Each is sparse if a real gradient would be."""
    sparse = {
        getattr(node.next_functions[0][0], "variable", None) for node in filter(gives_sparse_gradient, graph.nodes)
    }
    return {leaf: _no_rows(leaf) if leaf in sparse else torch.zeros_like(leaf) for leaf in leaves}


def _no_rows(table: Tensor) -> Tensor:
    indices, values = table.new_zeros(1, 0, dtype=torch.int64), table.new_zeros(0, *table.shape[1:])
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)
