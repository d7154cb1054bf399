"""In DP a training hook runs once and sees one shard, so what it computes must not pass for the global batch's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lightning_dpx.autograd.graph import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.compat.autograd import EngineCall, inside_torch_func, outside_torch_func
from lightning_dpx.distributed.drift import checksums

#: The hooks that run between the clearing of the gradients and the update.
HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")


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
