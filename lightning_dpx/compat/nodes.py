"""The insides of autograd's nodes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.decorators import skip
from torch.autograd.graph import Node

from lightning_dpx.compat.patches import Patch

_OPERANDS = "dpx_operands"
_NARROWEST = {
    True: torch.zeros((), dtype=torch.half, device="cpu"),
    False: torch.tensor(0, dtype=torch.uint8, device="cpu"),
}


class UnreadableError(Exception):
    """A node no longer holds what it had saved, or would have to compute it again."""


@lru_cache(maxsize=1024)
def _operation(kind: type) -> str:
    return kind.__name__.partition("Backward")[0]


def operation(node: Node) -> str:
    """Such as "Mean" for a `MeanBackward0`."""
    return _operation(type(node))


def children(node: Node) -> list[Any]:
    """The node of each input, or None for an input that needs no gradient."""
    return [child for child, _ in node.next_functions]


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in node._input_metadata]


def reduction_of(loss: Any) -> int:
    return loss._saved_reduction


def saved(node: Node, name: str) -> Any:
    """What the node has saved under this name, or None."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw and getattr(getattr(raw, "unpack_hook", None), "__module__", None) == "torch.utils.checkpoint":
        raise UnreadableError
    try:
        value = getattr(node, f"_saved_{name}", None)
    except RuntimeError as error:
        raise UnreadableError from error
    return _signed(value) if name in ("dim", "index", "start", "end", "ignore_index") else value


def _signed(value: Any) -> Any:
    """Negative integers come out as unsigned ones."""
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return value - (1 << 64) if isinstance(value, int) and value >= 1 << 63 else value


def is_python_number(operand: Any) -> bool:
    """Whether a saved operand was one. torch wraps those in tensors that, unlike others, never widen a result."""
    if not isinstance(operand, Tensor):
        return True
    narrowest = _NARROWEST[operand.is_floating_point()]
    wide = operand.dtype in (torch.int64, torch.float64) and operand.is_cpu and not operand.dim()
    return wide and torch.result_type(operand, narrowest) == narrowest.dtype


def operands(node: Node) -> tuple[Any, Any] | None:
    """The two numbers that an addition or a subtraction has taken, if `keeping_operands` saw it."""
    return node.metadata.get(_OPERANDS)  # type: ignore[attr-defined]


def keeping_operands() -> ExitStack:
    """Until the stack is closed, `+` and `-` of single numbers with a graph leave their operands on their node."""
    stack = ExitStack()
    for name in ("__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"):
        stack.enter_context(Patch.OPERANDS.set(Tensor, name, _keeping(getattr(Tensor, name), "__i" in name)))
    return stack


def _keeping(stock: Callable[[Any, Any], Any], in_place: bool) -> Callable[[Any, Any], Any]:
    def keep(own: Tensor, other: Any) -> Any:
        if type(own) is not Tensor or own.dim() > 1 or own.numel() != 1:
            return stock(own, other)
        first = own.detach().clone() if in_place and (own.requires_grad or _tracked(other)) else own
        result = stock(own, other)
        if type(result) is Tensor and result.grad_fn is not None and result.numel() == 1:
            node: Any = result.grad_fn
            node.metadata[_OPERANDS] = first.detach(), other.detach() if _tracked(other) else other
        return result

    return skip(keep)  # or `torch.compile` would compile it wherever it runs between two graphs


def _tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
