"""Derivatives of the global batch's loss, inside a Trainer or outside one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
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
from lightning_dpx.autograd.weights import LossWeight
from lightning_dpx.compat.autograd import EngineCall, EnginePatch, VectorizedCall
from lightning_dpx.compat.transport import is_missing_peer
from lightning_dpx.distributed.drift import fingerprint
from lightning_dpx.distributed.group import Group
from lightning_dpx.distributed.processes import world
from lightning_dpx.profiler.timeline import count, phase

_ALL_RANKS = (
    "Outside a Trainer's run, `grad` and `hvp` span all ranks of `torch.distributed`. Call them on all ranks, or for"
    " this rank's own derivative, under `with lightning_dpx.local():`."
)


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
        try:
            interceptor = _standalone(world(f"DPX: this rank waits for the others. {_ALL_RANKS}"), inputs[0].device)
            interceptor.replica.set_items(current.items)
            interceptor.reducer.track([x for x in inputs if isinstance(x, Tensor) and x.is_leaf])
            with interceptor.active(), EnginePatch(route):
                yield interceptor
        except RuntimeError as error:
            if is_missing_peer(error):
                error.args = (f"Another rank has not joined this derivative. {_ALL_RANKS} The transport said: {error}",)
            raise
        finally:
            if interceptor:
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
def hvp(
    loss: Tensor,
    params: Tensor | Iterable[Tensor],
    vectors: Tensor | Iterable[Tensor],
    create_graph: bool = False,
    batched: bool = False,
) -> tuple[Tensor, ...]:
    """H·v, where H is the Hessian of the global batch's loss with respect to `params`.

    `vectors` holds a tensor for each parameter, the same on every replica. A frozen parameter counts as a constant,
    and gets zeros. The gradient's graph stays with `loss`, so each further call costs one pass and one message.

    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> hvp((x**3).sum(), x, torch.ones(2))
    (tensor([ 6., 12.]),)
    >>> hvp((x**3).sum(), x, torch.eye(2), batched=True)[0].tolist()
    [[6.0, 0.0], [0.0, 12.0]]

    Args:
        create_graph: Whether the result can be differentiated, as a penalty on it needs.
        batched: Whether each vector, and so each result, has a leading dimension, for many products at once.
    """
    params, vectors = _listed(params), _listed(vectors)
    rows = vectors[0].shape[:1] if batched and vectors else ()
    if [v.shape for v in vectors] != [(*rows, *p.shape) for p in params] or (batched and not any(rows)):
        raise ValueError(
            f"`hvp` needs one vector for each parameter, in its shape{' after one leading dimension' * batched}, but"
            f" got {[tuple(v.shape) for v in vectors]} for {[tuple(p.shape) for p in params]}."
        )
    if loss.numel() != 1 or loss.grad_fn is None:
        raise ValueError(
            "`hvp` needs a scalar loss that still has its graph. Pass it before detaching it. In validation and tests,"
            " compute it under `torch.enable_grad()`, with `Trainer(inference_mode=False)`."
        )
    if not (free := [k for k, p in enumerate(params) if p.requires_grad]):
        raise ValueError("`hvp` got no parameter that requires a gradient. Unfreeze one, and compute the loss again.")
    inputs = [params[k] for k in free]
    with _global(inputs) as interceptor:
        key = (interceptor is None, *map(id, inputs))
        kept = vars(loss).setdefault("dpx_gradients", {})
        if key not in kept:
            with phase["backward"]:
                kept[key] = OwnGradient(interceptor, loss, inputs)
        found = dict(zip(free, kept[key].times(interceptor, [vectors[k] for k in free], create_graph, *rows)))
    return tuple(
        found[k] if k in found else torch.zeros_like(vectors[k], device=p.device) for k, p in enumerate(params)
    )


class OwnGradient:
    """This replica's weighted part of the global gradient, with its graph. A replica without a loss has a part too."""

    def __init__(self, interceptor: BackwardInterceptor | None, loss: Tensor | None, params: Sequence[Tensor]) -> None:
        outputs, self._params = [] if loss is None else [loss], params
        call = EngineCall(outputs, list(map(torch.ones_like, outputs)), True, True, params, True, False)
        with torch.enable_grad():
            weight = None if outputs else LossWeight(0)
            found = call.run() if interceptor is None else interceptor.run(call, weight, reduce=False)
        self._gradients = found or [None] * len(params)

    def times(
        self, interceptor: BackwardInterceptor | None, vectors: Sequence[Tensor], create_graph: bool, rows: int = 0
    ) -> Sequence[Tensor]:
        """The global H·v, or with `rows`, that many."""
        if rows and interceptor and not interceptor.can_vectorize():
            each = [self.times(interceptor, row, create_graph) for row in zip(*vectors)]
            return list(map(torch.stack, zip(*each)))
        call = _product_call(self._gradients, self._params, vectors, create_graph, rows)
        return _product(
            interceptor, call, rows, lambda: {"replicated": (), "vectors_fingerprint": fingerprint(vectors)}
        )


def products(gradients: Sequence[Tensor | None], params: Sequence[Tensor], vectors: Sequence[Tensor]) -> list[Tensor]:
    """∂(gradients · vectors)/∂params in one message, for global gradients and vectors that all replicas share."""
    call = _product_call(gradients, params, vectors, create_graph=False, rows=0)
    with _global(params) as interceptor:
        return _product(
            interceptor, call, 0, lambda: {"replicated": walk_graph(call.outputs, past_all_reduces=False).all_reduces}
        )


def _product_call(
    gradients: Sequence[Tensor | None],
    params: Sequence[Tensor],
    vectors: Sequence[Tensor],
    create_graph: bool,
    rows: int,
) -> EngineCall:
    live = [(g, v.to(g)) for g, v in zip(gradients, vectors) if g is not None and g.requires_grad]
    kind = VectorizedCall if rows else EngineCall
    return kind([g for g, _ in live], [v for _, v in live], True, create_graph, params, True, False)


def _product(
    interceptor: BackwardInterceptor | None, call: EngineCall, rows: int, options: Callable[[], dict[str, Any]]
) -> list[Tensor]:
    """`options` gives those for a pass among several replicas."""
    count(products=rows or 1)
    with phase["hvp"]:
        if interceptor is None or interceptor.is_alone:
            results = call.run() if call.outputs else [None] * len(call.inputs)
        else:
            results = interceptor.run(call, rows=rows, **options())
    return [p.new_zeros((rows,) * bool(rows) + p.shape) if x is None else x for p, x in zip(call.inputs, results)]
