"""The kernels behind torch's losses. Where there is no graph, only their arguments show what a mean has divided by."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import trace_rules

from lightning_dpx.compat.patches import Patch

_MEAN = 1


def _elements(input: Tensor, *_: Any) -> float:
    return float(input.numel())


def _labels(input: Tensor, target: Tensor, weight: Tensor | None, _: int, ignore_index: int, *rest: Any) -> Any:
    if target.is_floating_point():  # a distribution over the classes
        return input.numel() / max(1, input.shape[input.dim() > 1])
    counted = (labels := target.long()) != ignore_index
    return counted.sum() if weight is None else (weight.detach()[labels * counted].double() * counted).sum()


#: Each kernel's owner and name, the position of its `reduction`, and its divisor.
_KERNELS: list[tuple[Any, str, int, Callable[..., Any]]] = [
    *((torch._C._nn, name, 3, _labels) for name in ("cross_entropy_loss", "nll_loss_nd")),
    *((torch._C._nn, name, 2, _elements) for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")),
    (torch._C._nn, "binary_cross_entropy", 3, _elements),
    (torch, "binary_cross_entropy_with_logits", 4, _elements),
]


def noting_divisors(note: Callable[[Tensor, Any], None]) -> ExitStack:
    """Until the stack is closed, `note` gets each mean that one of these losses returns, and its divisor."""

    def noting(stock: Any, position: int, divisor: Callable[..., Any]) -> Any:
        @wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if _is_real(result) and args[position : position + 1] == (_MEAN,) and not kwargs:
                note(result, divisor(*args))
            return result

        return call

    trace_rules.get_torch_obj_rule_map()  # Dynamo lists torch's kernels once, and must find the real ones
    stack = ExitStack()
    for owner, name, position, divisor in _KERNELS:
        stack.enter_context(Patch.MEAN_LOSSES.set(owner, name, noting(getattr(owner, name), position, divisor)))
    return stack


def _is_real(value: Any) -> bool:
    """As opposed to one that `torch.compile` or `torch.func` is tracing with."""
    return (
        not torch.compiler.is_compiling()
        and type(value) is Tensor
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )
