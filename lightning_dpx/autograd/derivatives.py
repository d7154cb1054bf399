"""Derivatives of the global batch's loss, inside a Trainer or outside one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.autograd.graph import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor, current_interceptor, route
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers, Replica, current
from lightning_dpx.compat.autograd import EngineCall, EnginePatch
from lightning_dpx.distributed.drift import fingerprint
from lightning_dpx.distributed.group import Group
from lightning_dpx.distributed.processes import world
from lightning_dpx.profiler.timeline import count, phase


@lru_cache(maxsize=1)
def _standalone(group: Group, device: torch.device) -> BackwardInterceptor:
    """Stands for this process when it is a rank of `torch.distributed` outside a Trainer."""
    return BackwardInterceptor(Replica(device, Peers.of(group)), Reducer())


@contextmanager
def _global(inputs: Sequence[Any]) -> Iterator[BackwardInterceptor | None]:
    """The interceptor through which derivatives for `inputs` become global, or None if they stay local here."""
    interceptor = current_interceptor()
    if current.local_depth or (interceptor is None and not (dist.is_initialized() and dist.get_world_size() > 1)):
        yield None
    elif interceptor is not None:
        of_parameters = any(interceptor.reducer.position(x) is not None for x in inputs)
        yield interceptor if of_parameters and interceptor.replica.stepping else None
    else:
        interceptor = _standalone(world(), inputs[0].device)
        interceptor.replica.set_items(current.items)
        interceptor.reducer.track([x for x in inputs if isinstance(x, Tensor) and x.is_leaf])
        try:
            with interceptor.active(), EnginePatch(route):
                yield interceptor
        finally:
            interceptor.replica.all_reduces.clear()


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@torch.compiler.disable
def grad(outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """`torch.autograd.grad` of the global batch's loss: Σᵣ wᵣ ∂outputsᵣ/∂inputs, where wᵣ is replica r's share.

    `.grad` stays as it was. With `create_graph=True` the result can be passed to `grad` again.

    >>> x = torch.tensor(3.0, requires_grad=True)
    >>> grad(x**2, x)
    (tensor(6.),)
    """
    inputs = _listed(inputs)
    with _global(inputs) as interceptor, interceptor.all_derivatives_global() if interceptor else nullcontext():
        return torch.autograd.grad(outputs, inputs, grad_outputs, *args, **kwargs)


@torch.compiler.disable
def hvp(loss: Tensor, params: Tensor | Iterable[Tensor], vectors: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    """H·v, where H is the Hessian of the global batch's loss with respect to `params`.

    `vectors` holds a tensor for each parameter, the same on every replica. The gradient's graph stays with `loss`, so
    each further product costs one pass and one message.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> hvp((x**3).sum(), x, torch.ones(2))
    (tensor([ 6., 12.]),)
    """
    params, vectors = _listed(params), _listed(vectors)
    if len(vectors) != len(params) or not all(map(Tensor.is_same_size, vectors, params)):
        raise ValueError(
            f"`hvp` needs one vector for each parameter, in its shape, but got {[tuple(v.shape) for v in vectors]} for"
            f" {[tuple(p.shape) for p in params]}."
        )
    if loss.numel() != 1 or loss.grad_fn is None:
        raise ValueError("`hvp` needs a scalar loss that still has its graph. Pass it before detaching it.")
    with _global(params) as interceptor:
        key = (interceptor is None, *map(id, params))
        kept = vars(loss).setdefault("dpx_gradients", {})
        if key not in kept:
            call = EngineCall([loss], [torch.ones_like(loss)], True, True, params, True, False)
            with phase["backward"], torch.enable_grad():
                kept[key] = call.run() if interceptor is None else interceptor.run(call, reduce=False)
        return _products(interceptor, kept[key], params, vectors, own=True)


def products(gradients: Sequence[Tensor | None], params: Sequence[Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
    """∂(gradients · vectors)/∂params in one message, for global gradients and vectors that all replicas share."""
    with _global(params) as interceptor:
        return list(_products(interceptor, gradients, params, vectors, own=False))


def _products(
    interceptor: BackwardInterceptor | None,
    gradients: Sequence[Tensor | None],
    params: Sequence[Tensor],
    vectors: Sequence[Tensor],
    own: bool,
) -> tuple[Tensor, ...]:
    """`own` says that the gradients are this replica's weighted part, and that the vectors come from the user."""
    live = [(g, v) for g, v in zip(gradients, vectors) if g is not None and g.requires_grad]
    call = EngineCall(
        [g for g, _ in live], [v if v.dtype is g.dtype else v.to(g) for g, v in live], True, False, params, True, False
    )
    count(products=1)
    with phase["hvp"]:
        if interceptor is None or (interceptor.group.size == 1 and not interceptor.replica.peers.run_on_all):
            results = call.run() if live else [None] * len(params)
        elif own:
            results = interceptor.run(call, replicated=(), vectors_fingerprint=fingerprint(vectors))
        else:
            results = interceptor.run(call, replicated=walk_graph(call.outputs, past_all_reduces=False).all_reduces)
    return tuple(torch.zeros_like(p) if result is None else result for p, result in zip(params, results))
