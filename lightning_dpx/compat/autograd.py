"""The insides of torch's autograd, and its fused operations on lists of tensors."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_dpx.compat.patches import Patch

_run_engine = torch.autograd.graph._engine_run_backward


@dataclass
class EngineCall:
    """One call of `backward` or `autograd.grad`, after torch has checked and completed its arguments."""

    outputs: Sequence[Any]
    grad_outputs: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    allow_unreachable: bool
    accumulate_grad: bool

    def run(self) -> Any:
        try:
            return self._run(tuple(self.grad_outputs))
        except RuntimeError as error:
            if re.search("derivative for aten::_(scaled_dot_product|flash_attention|efficient_attention)", str(error)):
                error.args = (
                    "The fused attention kernels have no second derivative. Set `DPXStrategy(second_order=True)`, or"
                    " compute the loss under `with torch.nn.attention.sdpa_kernel(SDPBackend.MATH):`. torch said:"
                    f" {error}",
                )
            raise

    def _run(self, grad_outputs: tuple[Tensor | None, ...]) -> Any:
        return _run_engine(
            tuple(self.outputs),
            grad_outputs,
            self.retain_graph,
            self.create_graph,
            tuple(self.inputs),
            allow_unreachable=self.allow_unreachable,
            accumulate_grad=self.accumulate_grad,
        )


class VectorizedCall(EngineCall):
    """Its `grad_outputs` and its results have a leading dimension, for many products in one pass."""

    def _run(self, grad_outputs: tuple[Tensor | None, ...]) -> Any:
        def reached(row: tuple[Tensor | None, ...]) -> dict[int, Tensor]:  # `vmap` cannot return None
            return {k: result for k, result in enumerate(EngineCall._run(self, row)) if result is not None}

        return tuple(map(torch.func.vmap(reached)(grad_outputs).get, range(len(self.inputs))))


class EnginePatch:
    """While entered, sends every `backward` and `autograd.grad` to `handler`, except those made inside another one."""

    def __init__(self, handler: Callable[[EngineCall], Any]) -> None:
        self._calls = 0

        @torch.compiler.disable
        def patched_run_backward(*args: Any, **kwargs: Any) -> Any:
            self._calls += 1
            call = EngineCall(*args, **kwargs)
            return call.run() if inside_backward() else handler(call)

        self._patched = patched_run_backward
        self._patch = Patch.ENGINE.set(torch.autograd, "_engine_run_backward", patched_run_backward)

    def __enter__(self) -> "EnginePatch":
        self._patch.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._patch.__exit__(*exception)

    def require(self) -> None:
        """Raise unless backward passes still come to the handler, be it through someone else's wrapper."""
        if torch.autograd._engine_run_backward is self._patched:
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


def gives_sparse_gradient(node: Node) -> bool:
    return type(node).__name__.startswith("Embedding") and getattr(node, "_saved_sparse", False)


def version(tensor: Tensor) -> int:
    """A count of in-place edits. Tensors made in inference mode keep none."""
    return 0 if tensor.is_inference() else tensor._version


class OwnHook(partial[Any]):
    """One of this package's hooks on a tensor. Pickling the tensor drops it without a warning."""

    __torch_unserializable__ = True


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """The user's hooks from `register_hook`."""
    hooks = tensor._backward_hooks
    return [hook for hook in hooks.values() if not isinstance(hook, OwnHook)] if hooks else []


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def is_last_accumulation_hook(tensor: Tensor, handle: RemovableHandle) -> bool:
    return next(reversed(tensor._post_accumulate_grad_hooks or {}), None) == handle.id


def splitting_compiled_graphs(bucket_bytes: float) -> AbstractContextManager[None]:
    """Have `torch.compile` cut a graph at the buckets' edges, so that the first gradients come out before the backward
    pass is over. It does that inside a `DistributedDataParallel`, of which it reads nothing but the bucket size."""
    active = SimpleNamespace(bucket_bytes_cap=max(int(bucket_bytes), 1 << 20))  # it refuses any smaller
    return Patch.COMPILE.set(DistributedDataParallel, "_active_ddp_module", active)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if len(targets) == 1 or any(map(Tensor.is_conj, targets)):  # the fused copy refuses the latter
        for target, source in zip(targets, sources):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], sources: Sequence[Tensor], factor: float = 1) -> None:
    if targets:
        torch._foreach_add_(list(targets), list(sources), alpha=factor)


def scale_all(targets: Sequence[Tensor], factor: float | Tensor) -> None:
    if isinstance(factor, Tensor) and all(target.dtype == torch.float32 for target in targets):
        factor = factor.float()  # or torch would launch a kernel for each target
    if targets and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(list(targets), factor)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))
