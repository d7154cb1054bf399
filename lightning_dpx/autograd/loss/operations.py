"""What torch's operations mean for a loss, by the names of their nodes."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from lightning_dpx.compat.nodes import UnreadableError, children, operation, output_shapes, saved


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These pass on their input's values, or all but a few that are no numbers.
RESHAPES = _names("View UnsafeView ReshapeAlias Squeeze Unsqueeze T Transpose Permute Clone Alias ToCopy NanToNum")
ADDITIONS = _names("Add Sub Rsub")
MASKS = _names("Where MaskedFill")
SELECTIONS = _names("Index MaskedSelect IndexSelect")
SUMS = _names("Sum Nansum")
#: Functions of each element alone that are not linear.
CURVES = _names(
    "Pow Sqrt Rsqrt Reciprocal Abs Exp Expm1 Log Log2 Log10 Log1P Relu Clamp ClampMin ClampMax Softplus Sigmoid"
    " LogSigmoid Tanh Maximum Minimum"
)
NORMS = _names("Norm LinalgVectorNorm")
#: Reductions that are neither a sum nor a mean.
STATISTICS = NORMS | _names("Max Min Amax Amin Median Std Var Logsumexp Prod")
#: torch's losses that are one node, with a `reduction`.
FUSED_LOSSES = _names(
    "NllLoss NllLoss2D MseLoss SmoothL1Loss HuberLoss SoftMarginLoss MultiMarginLoss MultilabelMarginLoss"
    " BinaryCrossEntropy BinaryCrossEntropyWithLogits"
)
#: The values of that `reduction`.
NONE, MEAN, SUM = range(3)

_ELEMENTWISE = ADDITIONS | MASKS | CURVES | FUSED_LOSSES | _names("Mul Div Neg")
_WITHOUT_DATA = RESHAPES | SUMS | STATISTICS | _names("Mean Stack Cat Select Slice Unbind Expand Diagonal Trace")
_LOOKUPS = SELECTIONS | _names("Embedding EmbeddingBag Gather")
_NEARBY = 16


def depends_on_shard(top: Node, *, quickly: bool = False, communicated: bool = False) -> bool:
    """Whether the replica's own samples reach a node, as opposed to only the weights and what all replicas share.

    Data needs no gradient, so it shows as a constant that a layer takes, or that a weight is broadcast against.
    `quickly`, any layer counts, which saves following the whole model. If the step has `communicated`, a custom
    function may be what has gathered the batch.
    """
    stack, seen = [top], {top}
    while stack:
        name, inputs = operation(node := stack.pop()), children(node)
        if (leaf := getattr(node, "variable", None)) is not None:
            if leaf.dim() and not isinstance(leaf, nn.Parameter):
                return True
        elif isinstance(node, torch.autograd.function.BackwardCFunction):
            if communicated or hasattr(node, "all_reduce_key"):
                continue
            if quickly or None in inputs:
                return True
        elif name in _ELEMENTWISE:
            if None in inputs and _broadcasts(node, inputs):
                return True
        elif name not in _WITHOUT_DATA and (quickly or name in _LOOKUPS or None in inputs[:2]):
            return True
        new = [child for child in inputs if child is not None and child not in seen]
        seen.update(new)
        stack += new
    return False


def _broadcasts(node: Node, inputs: list[Any]) -> bool:
    shape = output_shapes(node)[0]
    return bool(shape) and all(shape not in output_shapes(child) for child in inputs if child is not None)


def row_taken(top: Node, samples: int) -> int | None:
    """Which one row of the shard is picked out a few operations before a node, as by a Python loop over the samples."""
    for node, output in islice(_edges_before(top), _NEARBY):
        try:
            name = operation(node)
            if name == "Unbind" and not saved(node, "dim") and len(output_shapes(node)) == samples:
                return output
            one_row = name == "Select" or (name == "Slice" and output_shapes(node)[0][0] == 1)
            if one_row and not saved(node, "dim") and saved(node, "self_sym_sizes")[0] == samples:
                return saved(node, "index" if name == "Select" else "start")
        except UnreadableError:
            break
    return None


def _edges_before(top: Node) -> Iterator[tuple[Node, int]]:
    queue = [top]
    for node in queue:
        for child, output in node.next_functions:
            if child is not None:
                yield child, output
                queue.append(child)
