"""The door to torch's autograd engine."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_dpx.patching import replaced

_run_engine = torch.autograd.graph._engine_run_backward


@dataclass
class EngineCall:
    """One call of `backward` or `autograd.grad`, after torch has checked and completed its arguments."""

    outputs: Sequence[Any]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    allow_unreachable: bool
    accumulate_grad: bool

    def run(self) -> Any:
        return _run_engine(
            tuple(self.outputs),
            tuple(self.seeds),
            self.retain_graph,
            self.create_graph,
            tuple(self.inputs),
            allow_unreachable=self.allow_unreachable,
            accumulate_grad=self.accumulate_grad,
        )


class Interception:
    """While entered, sends every `backward` and `autograd.grad` to `handler`, except those made inside another one."""

    def __init__(self, handler: Callable[[EngineCall], Any]) -> None:
        self._calls = 0

        @torch.compiler.disable
        def door(*args: Any, **kwargs: Any) -> Any:
            self._calls += 1
            if inside_backward():
                return _run_engine(*args, **kwargs)
            return handler(EngineCall(*args, **kwargs))

        self._door = door
        self._patch = replaced(torch.autograd, "_engine_run_backward", door)

    def __enter__(self) -> "Interception":
        self._patch.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._patch.__exit__(*exception)

    def require(self) -> None:
        """Raise unless backward passes still come to the handler, be it through someone else's wrapper."""
        if torch.autograd._engine_run_backward is self._door:
            return
        before = self._calls
        with torch.inference_mode(False), torch.enable_grad():
            probe = torch.zeros((), requires_grad=True, device="cpu")
            torch.autograd.grad(probe + 1, probe)
        if self._calls == before:
            raise RuntimeError(
                "Something has replaced `torch.autograd._engine_run_backward`, through which `DPXStrategy` weighs and"
                " sums gradients. `torch.compiler._patch_engine_backward` does that. Run such code before or after the"
                " Trainer's call, or have it put back the function that it found."
            )


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def inside_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def outside_torch_func() -> AbstractContextManager[Any]:
    """Compute on plain tensors: inside a transform, results are wrappers that may have no values to read."""
    return torch._C._DisableFuncTorch()


def inside_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def sequence_number(node: Node) -> int:
    """The engine runs nodes from the highest number to the lowest."""
    return node._sequence_nr()


def result_shape(node: Node, position: int) -> list[int]:
    """The shape of one result of the forward operation that made `node`."""
    return node._input_metadata[position].shape


def gives_sparse_gradient(node: Node) -> bool:
    return type(node).__name__.startswith("Embedding") and getattr(node, "_saved_sparse", False)


def version(tensor: Tensor) -> int:
    """A count of in-place edits. Tensors made in inference mode keep none."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> Collection[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if any(map(Tensor.is_conj, targets)):  # which the fused copy refuses
        for target, source in zip(targets, sources):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], sources: Sequence[Tensor], factor: float = 1) -> None:
    if targets:
        torch._foreach_add_(list(targets), list(sources), alpha=factor)


def scale_all(targets: Sequence[Tensor], factor: float) -> None:
    if targets:
        torch._foreach_mul_(list(targets), factor)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))
