"""The gradients that gather between two reductions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dpx._private.autograd import scale_all
from lightning_dpx.gradients.replica import Claim


def take_gradients(parameters: Sequence[Tensor]) -> dict[int, Tensor]:
    taken = {i: gradient for i, p in enumerate(parameters) if (gradient := p.grad) is not None}
    for i in taken:
        parameters[i].grad = None
    return taken


def put_gradients(parameters: Sequence[Tensor], gradients: dict[int, Tensor]) -> None:
    for i, gradient in gradients.items():
        parameters[i].grad = gradient


class Window:
    """Holds earlier gradients aside, so that `.grad` has only what is still this replica's own."""

    def __init__(self, parameters: Sequence[Tensor], hold: bool = True) -> None:
        self._parameters = parameters
        self._held = take_gradients(parameters) if hold else {}
        self.has_graph = False
        #: What the sum has to be multiplied by.
        self.factor = 1.0
        #: Gradients gather at this many times their weight, so that what a hook adds on every rank counts once.
        self.spread = 1
        self._weighted: bool | None = None
        self._first_items = self._items = 0.0

    def admit(self, claims: list[Claim], batches: int) -> float:
        """Count one global batch in, and return what it weighs beside the others of the window.

        Lightning divides each loss by `batches`. Under `loss_weight` the divisor should be the window's total, which
        is known only at its end, so until then batches are weighed against the first.
        """
        if not any(claim.samples for claim in claims):
            return 1.0
        weighted = any(claim.samples and claim.items is not None for claim in claims)
        if self._weighted not in (None, weighted):
            raise RuntimeError(
                "`loss_weight` was called for only some batches of an accumulation window. Call it for every batch."
            )
        self._weighted = weighted
        items = sum(claim.weight for claim in claims)
        if not weighted or not items:
            return 1.0
        self._first_items = self._first_items or items
        self._items += items
        self.factor = batches * self._first_items / self._items
        return items / self._first_items

    def close(self, sums: dict[int, Tensor]) -> None:
        """Make `.grad` what it was before the window, plus the scaled sums."""
        factor = self.factor / self.spread
        if factor != 1 and self.has_graph:
            with torch.enable_grad():
                sums = {i: total * factor for i, total in sums.items()}
        elif factor != 1:
            scale_all(list(sums.values()), factor)
        with torch.set_grad_enabled(self.has_graph):
            for i, held in self._held.items():
                if i not in sums:
                    sums[i] = held
                elif self.has_graph or (held.is_sparse and not sums[i].is_sparse):
                    sums[i] = sums[i] + held
                else:
                    sums[i] = held.add_(sums[i])
        put_gradients(self._parameters, sums)
