"""The gradients that accumulate between two all-reduces."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dpx.autograd.weights import LossWeight, Number, is_one, ratio
from lightning_dpx.compat.autograd import scale_all

#: Gradients by the position of their parameter.
Gradients = dict[int, Tensor]


def take_gradients(parameters: Sequence[Tensor]) -> Gradients:
    taken = {i: gradient for i, p in enumerate(parameters) if (gradient := p.grad) is not None}
    for i in taken:
        parameters[i].grad = None
    return taken


def put_gradients(parameters: Sequence[Tensor], gradients: Gradients, factor: Number = 1.0) -> None:
    """The gradients are scaled in place, unless they have a graph."""
    if gradients and not is_one(factor):
        if any(gradient.requires_grad for gradient in gradients.values()):
            with torch.enable_grad():
                gradients = {i: gradient * factor for i, gradient in gradients.items()}
        else:
            scale_all(list(gradients.values()), factor)
    for i, gradient in gradients.items():
        parameters[i].grad = gradient


class WindowWeights:
    """What the batches of an accumulation window weigh beside each other, under `loss_weight`.

    Lightning divides each loss by the number of batches. The divisor should be the window's total of items, which is
    known only at its end, so until then batches are weighed against the first.
    """

    def __init__(self) -> None:
        #: What the window's sum has to be multiplied by.
        self.factor: Number = 1.0
        #: Whether `loss_weight` is in use, once a batch has had a loss.
        self.by_items: bool | None = None
        self._first_items: Number = 0.0
        self._items: Number = 0.0

    def add_batch(self, weights: Sequence[LossWeight], items: Number, window_size: int) -> Number:
        """Count in a global batch of this many items, and return what it weighs."""
        if not any(weight.samples for weight in weights):
            return 1.0
        weighted = any(weight.samples and weight.items is not None for weight in weights)
        if self.by_items not in (None, weighted):
            raise RuntimeError(
                "`loss_weight` was called for only some batches of an accumulation window. Call it for every batch."
            )
        self.by_items = weighted
        if not weighted:
            return 1.0
        self._first_items = self._first_items + items * (self._first_items == 0)
        self._items = self._items + items
        self.factor = ratio(window_size * self._first_items, self._items, 1.0)
        return ratio(items, self._first_items, 1.0)


class GradAccumulator:
    """Holds gradients that are already global aside, so that `.grad` has only what is still this replica's own."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._held = {parameters[i]: gradient for i, gradient in take_gradients(parameters).items()}
        self._factor: float | None = None
        self.has_graph = False

    def note_graph(self) -> None:
        self.has_graph = True

    def set_factor(self, parameters: Sequence[Tensor], factor: float) -> None:
        """Rescale `.grad`, so that from now on it has to be multiplied by `factor` to give this replica's part."""
        if self._factor not in (None, factor):
            put_gradients(parameters, take_gradients(parameters), self._factor / factor)
        self._factor = factor

    def close(self, parameters: Sequence[Tensor], sums: Gradients, factor: Number = 1.0) -> None:
        """Make `.grad` what was held, plus `factor` times the sums."""
        put_gradients(parameters, sums, factor)
        with torch.set_grad_enabled(self.has_graph):
            for parameter, held in self._held.items():
                if (total := parameter.grad) is None:
                    parameter.grad = held
                elif self.has_graph or (held.is_sparse and not total.is_sparse):
                    parameter.grad = total + held
                else:
                    parameter.grad = held.add_(total)
