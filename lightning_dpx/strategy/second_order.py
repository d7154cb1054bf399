"""Telling when an optimizer needs second derivatives, and refusing what cannot give them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import lightning.pytorch as pl
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from lightning_dpx.autograd.interceptor import current_interceptor
from lightning_dpx.compat.patches import Patch
from lightning_dpx.strategy.closures import split_step
from lightning_dpx.strategy.options import Options, shown

# Optimizers that differentiate gradients but do not say so, by package and class.
_KNOWN = {
    ("torch_optimizer", "Adahessian"),
    ("pytorch_optimizer", "AdaHessian"),
    ("pytorch_optimizer", "SophiaH"),
    *(("CGDs", name) for name in ("BCGD", "ACGD", "GACGD")),
}


def _needs_curvature(candidate: Any) -> bool:
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(candidate).__mro__}
    declared = hasattr(type(candidate), "step") and getattr(candidate, "is_second_order", False) is True
    return declared or not classes.isdisjoint(_KNOWN)


def _is_optimizer(candidate: Any) -> bool:
    return hasattr(type(candidate), "step") and not isinstance(candidate, nn.Module | LRScheduler)


def _held_by(owner: Any) -> Iterable[Any]:
    for value in getattr(owner, "__dict__", {}).values():
        yield from filter(_is_optimizer, value[:8] if isinstance(value, list | tuple) else [value])


def _candidates(trainer: pl.Trainer) -> Iterable[Any]:
    """The Trainer's optimizers, those that the module keeps as attributes because Lightning will not take them, and any
    that one of these wraps."""
    found = [*trainer.optimizers, *_held_by(trainer.lightning_module)]
    for candidate in found:
        found += [inner for inner in _held_by(candidate) if not any(inner is known for known in found)]
    return found


@contextmanager
def own_steps_marked(trainer: pl.Trainer) -> Iterator[None]:
    """Have the interceptor know when a second-order optimizer that Lightning does not step is running. Its class is
    patched, since DP's replicas have copies of it."""
    classes = {type(each) for each in _candidates(trainer) if _needs_curvature(each)}
    with ExitStack() as stack:
        for cls in classes - set(map(type, trainer.optimizers)):
            stack.enter_context(Patch.OPTIMIZER.set(cls, "step", _marked(cls.step)))
        yield


def _marked(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def marked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        call, closure = split_step(MethodType(step, optimizer), args, kwargs)
        if (interceptor := current_interceptor()) is None:
            return call(closure)

        def users_own(*args: Any, **kwargs: Any) -> Any:
            with interceptor.in_closure():
                return closure and closure(*args, **kwargs)

        with interceptor.in_optimizer():
            return call(closure and users_own)

    return marked


def is_wanted(trainer: pl.Trainer, options: Options, replicas: int) -> bool:
    found = next((type(c).__name__ for c in _candidates(trainer) if _needs_curvature(c)), None)
    if not (options.second_order or (options.second_order is None and found)):
        return False
    cause = f"`{found}`" if found else "`DPXStrategy(second_order=True)`"
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise ValueError(
            f'{cause} needs second derivatives, which the loss scaling of `precision="16-mixed"` would multiply by its'
            ' scale. Use `precision="bf16-mixed"` or `"32-true"`.'
        )
    for name, default in (("reducer", "dpx"), ("compression", None)):
        if replicas > 1 and getattr(options, name) != default:
            raise ValueError(
                f"{cause} needs global second derivatives, which `DPXStrategy({shown(name, getattr(options, name))})`"
                f" cannot give. Use `{shown(name, default)}`."
            )
    return True
