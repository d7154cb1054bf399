"""In DP a training hook runs once and sees one shard, so what it computes must not pass for the global batch's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dpx.autograd.all_reduce import fingerprint, walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.autograd import EngineCall, inside_torch_func, outside_torch_func
from lightning_dpx.compat.patches import replaced
from lightning_dpx.compat.results import Entry
from lightning_dpx.nested import tensors_in

#: The hooks that run between the clearing of the gradients and the update.
HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
#: The hooks that get replica 0's shard or outputs, and in how many of their first arguments.
BATCH_HOOKS = {"on_train_batch_start": 1, "on_train_batch_end": 2}

_READING = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})


@contextmanager
def watching(passes: BackwardInterceptor, hook: str) -> Iterator[None]:
    """A hook may edit the gradients or take derivatives for the parameters, but do both only under `local()`."""
    gradients = [parameter.grad for parameter in passes.parameters]  # a hook that clears them may put them back
    before: str | None = None

    def note(call: EngineCall) -> None:
        nonlocal before
        if before is None and reaches_parameters(passes, call):
            before = _imprint(gradients)

    with replaced(passes, "inspect_hook", note):
        yield
    if before is not None and before != _imprint(parameter.grad for parameter in passes.parameters):
        raise RuntimeError(
            f"`{hook}` differentiates the model and changes the gradients, but in DP a hook runs once and sees one"
            " shard. Make a pass over the batch in `training_step`, under manual optimization. Put any other, such as"
            " that of a penalty on the weights, under `with lightning_dpx.local():`."
        )


def _imprint(gradients: Iterable[Tensor | None]) -> str:
    """As text, so that an overflow's NaN equals itself."""
    with outside_torch_func():
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None]
        return repr(fingerprint(values)) if values else ""


def reaches_parameters(passes: BackwardInterceptor, call: EngineCall) -> bool:
    seen = walk_graph(call.outputs)
    return seen.hidden or inside_torch_func() or any(passes.position(leaf) is not None for leaf in seen.leaves)


class ShardTracker(TorchFunctionMode):
    """Follows what a batch hook computes from the shard and the outputs that it was given, so that `vet` can keep it
    from being logged. Once it has read a Python number off them, anything that it logs may hold that."""

    def __init__(self, hook: str, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        *outputs, batch, _ = arguments
        own = [
            value for output in outputs if isinstance(output, Mapping) for key, value in output.items() if key != "loss"
        ]
        self._hook, self._was_read = hook, False
        self._derived = {id(tensor): tensor for tensor in tensors_in([batch, own])}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(id(tensor) in self._derived for tensor in tensors_in([args, kwargs])):
            self._was_read |= getattr(func, "__name__", "") in _READING
            self._derived.update({id(tensor): tensor for tensor in tensors_in(result)})
        return result

    def vet(self, entry: Entry) -> None:
        if (
            entry.rank_zero_only
            or (current.replica and current.replica.local_depth)
            or not isinstance(entry.value, Tensor)
        ):
            return
        if self._was_read or id(entry.value) in self._derived:
            raise RuntimeError(
                f"`{self._hook}` logs {entry.name!r} after computing on the batch or the step's outputs, but in DP it"
                " sees only the first replica's. Log that in `training_step`, or pass `rank_zero_only=True` if one"
                " shard's value will do."
            )
