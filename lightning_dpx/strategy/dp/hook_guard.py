"""In DP a training hook runs once and sees one shard, so what it computes must not pass for the global batch's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dpx.autograd.graph import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.autograd import EngineCall, inside_torch_func, outside_torch_func, version
from lightning_dpx.compat.results import Entry
from lightning_dpx.distributed.drift import checksums
from lightning_dpx.nested import leaves, tensors_in

#: The hooks that run between the clearing of the gradients and the update.
HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
#: The hooks that get replica 0's shard or outputs, and in how many of their first arguments.
BATCH_HOOKS = {"on_train_batch_start": 1, "on_train_batch_end": 2}

_READING = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})


@contextmanager
def watching(interceptor: BackwardInterceptor, hook: str) -> Iterator[None]:
    """A hook may edit the gradients or take derivatives for the parameters, but do both only under `local()`."""
    gradients = [parameter.grad for parameter in interceptor.parameters]  # a hook that clears them may put them back
    before: str | None = None

    def note(call: EngineCall) -> None:
        nonlocal before
        if before is None and (inside_torch_func() or interceptor.may_reach_parameters(walk_graph(call.outputs))):
            before = _checksums(gradients)

    with interceptor.observed_by(note):
        yield
    if before is not None and before != _checksums(parameter.grad for parameter in interceptor.parameters):
        raise RuntimeError(
            f"`{hook}` differentiates the model and changes the gradients, but in DP a hook runs once and sees one"
            " shard. Make a pass over the batch in `training_step`, under manual optimization. Put any other, such as"
            " that of a penalty on the weights, under `with lightning_dpx.local():`."
        )


def _checksums(gradients: Iterable[Tensor | None]) -> str:
    """As text, so that an overflow's NaN equals itself."""
    with outside_torch_func():
        return repr(checksums(gradients))


class BatchWatch:
    """Notices an edit of a batch."""

    def __init__(self, batch: Any) -> None:
        self._parts = list(leaves(batch))  # kept alive, so that their ids stay theirs
        self._state = [(id(part), version(part) if isinstance(part, Tensor) else 0) for part in self._parts]

    def require_unchanged(self, batch: Any) -> None:
        if self._state != BatchWatch(batch)._state:  # noqa: SLF001
            raise RuntimeError(
                "`on_train_batch_start` edited the batch, but in DP it sees only the first replica's shard. Make the"
                " edit in `on_after_batch_transfer`, which runs for every shard."
            )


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
        if entry.rank_zero_only or current.local_depth or not isinstance(entry.value, Tensor):
            return
        if self._was_read or id(entry.value) in self._derived:
            raise RuntimeError(
                f"`{self._hook}` logs {entry.name!r} after computing on the batch or the step's outputs, but in DP it"
                " sees only the first replica's. Log that in `training_step`, or pass `rank_zero_only=True` if one"
                " shard's value will do."
            )
