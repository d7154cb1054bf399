"""In DP a hook runs once and sees one shard, so a derivative that it takes of that shard must not reach the update."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.autograd.graph import Node

from lightning_dpx._private.autograd import EngineCall, inside_torch_func, outside_torch_func, result_shape
from lightning_dpx.gradients.joints import ANCHOR, Reach, fingerprint, reach
from lightning_dpx.gradients.passes import Passes
from lightning_dpx.patching import replaced

#: The hooks that run between the clearing of the gradients and the update.
HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")

# The graph shows no edge for indices, so these nodes hide their other operand.
_LOOKUPS = ("Embedding", "Index", "Gather", "Take", "NllLoss")
_ELEMENTWISE = tuple(f"{name}Backward" for name in ("Add", "Sub", "Rsub", "Mul", "Div", "Where", "Maximum", "Minimum"))
_DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss")


@contextmanager
def watching(passes: Passes, hook: str) -> Iterator[None]:
    """A hook may edit the gradients, and may look at derivatives of its shard, but not edit them after looking."""
    gradients = [parameter.grad for parameter in passes.parameters]  # a hook that clears them may put them back
    before: str | None = None

    def note(call: EngineCall) -> None:
        nonlocal before
        if before is None and trains_on_data(passes, call):
            before = _imprint(gradients)

    with replaced(passes, "inspect_hook", note):
        yield
    if before is not None and before != _imprint(parameter.grad for parameter in passes.parameters):
        raise RuntimeError(
            f"`{hook}` differentiates the model on data and changes the gradients, but in DP a hook runs once and sees"
            " one shard. Make that pass in `training_step`, under manual optimization. If it is not about the batch,"
            " or not meant for the update, put it under `with lightning_dpx.local():`."
        )


def _imprint(gradients: Iterable[Tensor | None]) -> str:
    """As text, so that an overflow's NaN equals itself."""
    with outside_torch_func():
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None]
        return repr(fingerprint(values)) if values else ""


def trains_on_data(passes: Passes, call: EngineCall) -> bool:
    """Whether the pass is a derivative of data with respect to the parameters."""

    def is_weight(leaf: Tensor) -> bool:
        return inside_torch_func() or passes.position(leaf) is not None

    seen = reach(call.outputs)
    return (seen.hidden or any(map(is_weight, seen.leaves))) and takes_data(seen, is_weight)


def takes_data(seen: Reach, is_weight: Callable[[Tensor], bool]) -> bool:
    """False for a penalty on the weights: a graph in which constants only meet the weights element by element."""
    return not all(is_weight(leaf) or leaf is ANCHOR for leaf in seen.leaves) or any(map(_admits_data, seen.nodes))


def _admits_data(node: Node) -> bool:
    name = type(node).__name__
    if name.startswith(_LOOKUPS):
        return True
    if all(child is not None for child, _ in node.next_functions) or name.startswith(_DISTANCES):
        return False
    operands = [result_shape(child, position) for child, position in node.next_functions if child is not None]
    return not name.startswith(_ELEMENTWISE) or result_shape(node, 0) not in operands
