"""Telling when an optimizer needs second derivatives, and refusing what cannot give them."""

from collections.abc import Iterable
from typing import Any

import lightning.pytorch as pl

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


def _candidates(trainer: pl.Trainer) -> Iterable[Any]:
    """The Trainer's optimizers, and those that the module keeps as attributes because Lightning will not take them."""
    yield from trainer.optimizers
    for value in vars(trainer.lightning_module).values():
        yield from value[:8] if isinstance(value, list | tuple) else [value]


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
