"""A shard's loss, from those of its micro-batches as they come.

A micro-batch's backward pass runs before the later ones' divisors are known. So each is weighed against the first, and
the sum is corrected at the end. That is exact for one divisor, and for several that keep their proportions.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.loss.parts import BY_SAMPLES, MAYBE_CONSTANT, SUMMED, Loss, Part
from lightning_dpx.autograd.weights import Number, ratio


class PiecewiseLoss:
    """For one shard."""

    def __init__(self, samples: int, global_samples: int, summed: bool) -> None:
        """`summed` is for a loss that has not been read."""
        self._samples, self._global_samples, self._summed = samples, global_samples, summed
        self._first: Loss | None = None
        #: The first micro-batch's divisor and samples, and the divisor that it suggests for the shard.
        self._divisor: Number = 0.0
        self._first_samples = 0
        self._expected: Number = 1.0
        self._total: Number = 0.0
        self._counted = self._pieces = 0
        self._value: Any = 0.0
        self._is_constant, self._by_items = True, False
        #: For each micro-batch with several parts: their names, and their divisors over the one that it was weighed by.
        self.proportions: list[tuple[tuple[str, ...], list[Number]]] = []

    def add(self, value: Tensor, loss: Loss | None, samples: int, items: Number | None = None) -> list[Number]:
        """What each part of a micro-batch's loss is multiplied by, or the whole if it is unread. `items` is its
        `loss_weight`."""
        if not self._pieces:
            self._first, self._first_samples, self._by_items = loss, samples, items is not None
            self._summed = self._summed if loss is None else any(part.name == SUMMED for part in loss.parts)
            self._divisor = items if items is not None else _leading_divisor(loss, samples)
            self._expected = (self._divisor + samples * (self._divisor == 0)) * (self._samples / samples)
        elif self._by_items != (items is not None):
            raise RuntimeError(
                "`loss_weight` was called for only some micro-batches. Call it in every `training_step`."
            )
        self._pieces, self._counted = self._pieces + 1, self._counted + samples
        parts = loss.parts if loss else [Part(SUMMED if self._summed else BY_SAMPLES, [])]
        weight: Number = samples
        if self._summed:
            ratios: list[Number] = [1.0 if part.name == SUMMED else samples / self._global_samples for part in parts]
        else:
            weight = items if items is not None else self._weight(loss, samples)
            self._total, ratios = self._total + weight, [weight / self._expected] * len(parts)
        if loss and self._first and (len(parts) > 1 or _names(loss) != _names(self._first)):
            self._note_proportions(loss, samples, weight)
        for own, factor in zip(loss.values() if loss and self._summed else [value], ratios):
            wide = own.detach().reshape(()).to(torch.promote_types(own.dtype, torch.float32))
            if isinstance(factor, Tensor):
                self._value = self._value + torch.where(factor > 0, wide * factor.to(wide), 0)
            else:
                self._value = self._value + (wide * factor if factor else torch.zeros_like(wide))
        return ratios

    def _weight(self, loss: Loss | None, samples: int) -> Number:
        """Its own divisor, or if that cannot be set against the first one's, as many for each sample as that had."""
        first, divisor = self._first, _leading_divisor(loss, samples)
        by_samples = self._expected * (samples / self._samples)
        if loss is None or first is None or _names(loss) != _names(first):
            return divisor if loss is first else by_samples
        (name, own, _), (_, first_divisor, _) = loss.outline[0], first.outline[0]
        self._is_constant &= name.endswith(MAYBE_CONSTANT) and own == first_divisor
        alike = loss.parts[0].coefficient == first.parts[0].coefficient
        if isinstance(alike, Tensor) and not self._is_constant:
            return torch.where(alike, _on_device(divisor, alike), _on_device(by_samples, alike))
        return by_samples if self._is_constant or not alike else divisor

    def _note_proportions(self, loss: Loss, samples: int, weight: Number) -> None:
        assert self._first is not None
        shared = [all(term.oddity == "shared" for term in part.terms) for part in loss.parts]
        counts = [
            samples if p.name == BY_SAMPLES else p.divisor
            for p, s in zip(loss.parts, shared)
            if p.name != SUMMED and not s
        ]
        counts += [samples] * (_names(loss) != _names(self._first))
        if isinstance(weight, Tensor) or weight or any(isinstance(count, Tensor) or count for count in counts):
            self.proportions.append((_names(loss), [ratio(count, weight, math.inf) for count in counts]))

    @property
    def correction(self) -> Number:
        """What the sum of the micro-batches' weighted gradients has to be multiplied by."""
        return 1.0 if self._summed else ratio(self._expected, self._total, 0.0)

    @property
    def items(self) -> Number | None:
        """The shard's `loss_weight`."""
        return self._total if self._by_items else None

    def result(self) -> Loss | None:
        """The shard's loss, as one part. None if no micro-batch had one."""
        if not self._pieces:
            return None
        correction = self.correction
        value = self._value * (correction.to(self._value) if isinstance(correction, Tensor) else correction)
        name, _, _, coefficient = self._first.parts[0] if self._first else Part(BY_SAMPLES, [])
        if self._summed:
            return Loss([Part(SUMMED, [])], value)
        if name == BY_SAMPLES or (self._is_constant and self._pieces > 1):
            return Loss([Part("N", [], float(self._counted))], value)
        return Loss([Part(name, [], self._total, coefficient)], value)


def _names(loss: Loss) -> tuple[str, ...]:
    return tuple(name for name, _, _ in loss.outline)


def _on_device(number: Number, like: Tensor) -> Tensor:
    return number if isinstance(number, Tensor) else torch.full_like(like, number, dtype=torch.float64)


def _leading_divisor(loss: Loss | None, samples: int) -> Number:
    """That of the first part, which is a mean if any is."""
    if loss is None or loss.parts[0].name in (BY_SAMPLES, SUMMED):
        return float(samples)
    return divisor.double() if isinstance(divisor := loss.parts[0].divisor, Tensor) else divisor
