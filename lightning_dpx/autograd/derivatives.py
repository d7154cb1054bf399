"""Derivatives of the global batch's loss, inside a Trainer or outside one."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.autograd.all_reduce import fingerprint, walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor, route
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.compat.autograd import EngineCall, EnginePatch
from lightning_dpx.distributed.processes import world
from lightning_dpx.profiler.timeline import count, phase


class _Scope(threading.local):
    local_depth = 0
    #: Stands for this process when it is a rank of `torch.distributed` outside a Trainer.
    standalone: Replica | None = None


_scope = _Scope()


@contextmanager
def local() -> Iterator[None]:
    """Keep the derivatives taken in this block the replica's own: nothing is weighted and nothing is sent.

    >>> with local():  # doctest: +SKIP
    ...     inner = torch.autograd.grad(task_loss, weights, create_graph=True)
    """
    holders = [_scope] if current.replica is None else [_scope, current.replica]
    for holder in holders:
        holder.local_depth += 1  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for holder in holders:
            holder.local_depth -= 1  # type: ignore[attr-defined]


@contextmanager
def _global(inputs: Sequence[Any]) -> Iterator[BackwardInterceptor | None]:
    """The passes through which derivatives for `inputs` become global, or None if they stay local here."""
    replica = current.replica
    if _scope.local_depth or (replica is None and not (dist.is_initialized() and dist.get_world_size() > 1)):
        yield None
    elif replica is not None:
        ours = replica.passes and any(replica.passes.position(x) is not None for x in inputs)
        yield replica.passes if ours and replica.stepping else None
    else:
        group = world()
        if _scope.standalone is None or _scope.standalone.group is not group:
            _scope.standalone = Replica(inputs[0].device, group)
            BackwardInterceptor(_scope.standalone, Reducer(group))
        replica = current.replica = _scope.standalone
        replica.items = current.items
        assert replica.passes is not None
        replica.passes.track([x for x in inputs if isinstance(x, Tensor) and x.is_leaf])
        try:
            with EnginePatch(route):
                yield replica.passes
        finally:
            current.replica = None
            replica.joints.clear()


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
    with _global(inputs) as passes:
        if passes is None:
            return torch.autograd.grad(outputs, inputs, grad_outputs, *args, **kwargs)
        before, passes.second_order = passes.second_order, True
        try:
            return torch.autograd.grad(outputs, inputs, grad_outputs, *args, **kwargs)
        finally:
            passes.second_order = before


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
    with _global(params) as passes:
        key = (passes is None, *map(id, params))
        kept = vars(loss).setdefault("dpx_gradients", {})
        if key not in kept:
            call = EngineCall([loss], [torch.ones_like(loss)], True, True, params, True, False)
            with phase["backward"], torch.enable_grad():
                kept[key] = call.run() if passes is None else passes.run(call, reduce=False)
        return _products(passes, kept[key], params, vectors, own=True)


def products(gradients: Sequence[Tensor | None], params: Sequence[Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
    """∂(gradients · vectors)/∂params in one message, for global gradients and vectors that all replicas share."""
    with _global(params) as passes:
        return list(_products(passes, gradients, params, vectors, own=False))


def _products(
    passes: BackwardInterceptor | None,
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
        if passes is None or (passes.group.size == 1 and passes.driver is None):
            results = call.run() if live else [None] * len(params)
        else:
            if passes.driver is None:
                passes.replicated = set() if own else set(walk_graph(call.outputs, through_joints=False).joints)
            try:
                results = passes.run(call, check=("`hvp`", fingerprint(vectors)) if own else None)
            finally:
                passes.replicated = None
    return tuple(torch.zeros_like(p) if result is None else result for p, result in zip(params, results))
