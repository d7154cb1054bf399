"""Data parallelism for PyTorch Lightning that gives one device's result and says where the time went."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_dpx.registry import register_names

if TYPE_CHECKING:
    from lightning_dpx import optim
    from lightning_dpx.autograd.collectives import gather
    from lightning_dpx.autograd.derivatives import grad, hvp
    from lightning_dpx.autograd.replica import local, loss_weight
    from lightning_dpx.parallel.function import parallelize
    from lightning_dpx.profiler.monitor import PhaseMonitor
    from lightning_dpx.strategy.curvature import CurvatureMonitor
    from lightning_dpx.strategy.strategy import DPXStrategy

__all__ = [
    "CurvatureMonitor",
    "DPXStrategy",
    "PhaseMonitor",
    "gather",
    "grad",
    "hvp",
    "local",
    "loss_weight",
    "optim",
    "parallelize",
]

# Loaded on first use, because TensorBoard and `dpx report` import this package and must not import torch.
HOMES = {
    "CurvatureMonitor": "strategy.curvature",
    "DPXStrategy": "strategy.strategy",
    "PhaseMonitor": "profiler.monitor",
    "gather": "autograd.collectives",
    "grad": "autograd.derivatives",
    "hvp": "autograd.derivatives",
    "local": "autograd.replica",
    "loss_weight": "autograd.replica",
    "parallelize": "parallel.function",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return import_module(f"{__name__}.optim")
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_names()
