"""The gradients that gather between two reductions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dpx.autograd.replica import LossWeight
from lightning_dpx.compat.autograd import scale_all

#: A number on the host, or one on the device that must not be read.
Number = float | Tensor


def is_one(number: Number) -> bool:
    return not isinstance(number, Tensor) and number == 1


def ratio(part: Number, whole: Number) -> Number:
    """1 if the whole is 0."""
    if isinstance(whole, Tensor):
        return torch.where(whole > 0, part / whole, 1)
    return part / whole if whole else 1.0


def take_gradients(parameters: Sequence[Tensor]) -> dict[int, Tensor]:
    taken = {i: gradient for i, p in enumerate(parameters) if (gradient := p.grad) is not None}
    for i in taken:
        parameters[i].grad = None
    return taken


def put_gradients(parameters: Sequence[Tensor], gradients: dict[int, Tensor]) -> None:
    for i, gradient in gradients.items():
        parameters[i].grad = gradient


class WindowWeights:
    """What the batches of an accumulation window weigh beside each other."""

    def __init__(self) -> None:
        #: What the window's sum has to be multiplied by.
        self.factor: Number = 1.0
        #: Whether the batches are weighed by `loss_weight`, once one has had a loss.
        self.by_items: bool | None = None
        self._first_items: Number = 0.0
        self._items: Number = 0.0

    def admit(self, claims: list[LossWeight], items: Number, batches: int) -> Number:
        """Count in one global batch of this many items, and return what it weighs beside the others of the window.

        Lightning divides each loss by `batches`. Under `loss_weight` the divisor should be the window's total, which
        is known only at its end, so until then batches are weighed against the first.
        """
        if not any(claim.samples for claim in claims):
            return 1.0
        weighted = any(claim.samples and claim.items is not None for claim in claims)
        if self.by_items not in (None, weighted):
            raise RuntimeError(
                "`loss_weight` was called for only some batches of an accumulation window. Call it for every batch."
            )
        self.by_items = weighted
        if not weighted:
            return 1.0
        self._first_items = self._first_items + items * (self._first_items == 0)
        self._items = self._items + items
        self.factor = ratio(batches * self._first_items, self._items)
        return ratio(items, self._first_items)


class GradAccumulator:
    """Holds earlier gradients aside, so that `.grad` has only what is still this replica's own."""

    def __init__(self, parameters: Sequence[Tensor], hold: bool = True) -> None:
        self._held = {parameters[i]: gradient for i, gradient in take_gradients(parameters if hold else ()).items()}
        self.has_graph = False
        #: What the sum has to be multiplied by.
        self.factor: Number = 1.0
        #: Gradients gather at this many times their weight, so that what a hook adds on every rank counts once.
        self.spread = 1

    def close(self, parameters: Sequence[Tensor], sums: dict[int, Tensor]) -> None:
        """Make `.grad` what it was before the window, plus the scaled sums, which are given by position."""
        put_gradients(parameters, scaled(sums, self.factor / self.spread))
        with torch.set_grad_enabled(self.has_graph):
            for parameter, held in self._held.items():
                if (total := parameter.grad) is None:
                    parameter.grad = held
                elif self.has_graph or (held.is_sparse and not total.is_sparse):
                    parameter.grad = total + held
                else:
                    parameter.grad = held.add_(total)


def scaled(gradients: dict[int, Tensor], factor: Number) -> dict[int, Tensor]:
    """In place, unless the gradients have a graph."""
    if not gradients or is_one(factor):
        return gradients
    if any(gradient.requires_grad for gradient in gradients.values()):
        with torch.enable_grad():
            return {i: gradient * factor for i, gradient in gradients.items()}
    if isinstance(factor, Tensor) and all(gradient.dtype == torch.float32 for gradient in gradients.values()):
        factor = factor.float()  # or torch would launch a kernel for each gradient
    scale_all(list(gradients.values()), factor)
    return gradients
