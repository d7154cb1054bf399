"""Measuring the squared norms of gradients for the noise scale, without waiting for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dpx.compat.autograd import flatten
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.profiler.timeline import active

# A small model is measured at every other update until the estimate has settled, and any model this often.
_SMALL_BYTES, _SETTLED, _EVERY = 1 << 18, 512, 16


def is_due(update: int, parameters: Sequence[Tensor]) -> bool:
    if active.timeline is None or update % 2:
        return False
    return update % _EVERY == 6 or (
        update < _SETTLED and len(parameters) < 64 and sum(p.nbytes for p in parameters) < _SMALL_BYTES
    )


class SquaredNorm:
    """Of all the gradients that are added."""

    def __init__(self) -> None:
        self._norms: list[Tensor] = []

    def add(self, gradients: Sequence[Tensor]) -> None:
        for run in pieces(gradients, 1 << 20):
            flat = gradients[run[0]] if len(run) == 1 else flatten([gradients[i] for i in run])
            wide = torch.promote_types(flat.dtype, torch.float32)
            self._norms.append(torch.linalg.vector_norm(flat.detach(), dtype=wide).double())

    def on_host(self, factor: float = 1.0) -> Tensor | float:
        """From a GPU, it has arrived by the end of the step's work there."""
        return (
            (torch.stack(self._norms).square().sum() * factor**2).to("cpu", non_blocking=True) if self._norms else 0.0
        )
