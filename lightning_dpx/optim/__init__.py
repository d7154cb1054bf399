"""Second-order optimizers that work on any number of devices."""

from lightning_dpx.optim.cgd import CGD
from lightning_dpx.optim.newton import NewtonCG

__all__ = ["CGD", "NewtonCG"]
