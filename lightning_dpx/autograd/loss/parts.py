"""A loss as a few parts, each of which has one weight on each replica."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import chain
from operator import add, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.autograd.loss.terms import Scale, Term
from lightning_dpx.autograd.weights import Number, is_one

#: The names of the part that is summed over the replicas, and of the one that is weighed by their samples. Any other
#: part is a mean, and is weighed by its divisor.
SUMMED, BY_SAMPLES = "sum", "rest"
#: Ends the name of a mean whose count is a tensor's size and no more, so that it may have nothing to do with the batch.
MAYBE_CONSTANT = "?"

#: What a replica tells the others of a loss: each part's name, divisor and coefficient, or None for one on a GPU.
Outline = tuple[tuple[str, float | None, float | None], ...]


class Part(NamedTuple):
    """Terms that have the same divisor."""

    name: str
    terms: list[Term]
    divisor: Number = 1.0
    #: What else they are multiplied by. If that differs by replica, the user may be weighing the replicas already.
    coefficient: Number = 1.0


class Loss:
    """One replica's loss."""

    def __init__(self, parts: list[Part], value: Tensor) -> None:
        self.parts, self.value = parts, value
        self.outline: Outline = tuple([(p.name, _on_host(p.divisor), _on_host(p.coefficient)) for p in parts])

    @property
    def may_be_flawed(self) -> bool:
        return len(self.parts) > 1 or self.parts[0].name == BY_SAMPLES or "S" in self.parts[0].name

    def values(self) -> list[Tensor]:
        """Of its parts."""
        if len(self.parts) == 1:
            return [self.value]
        zero = torch.zeros_like(self.value, dtype=torch.promote_types(self.value.dtype, torch.float32))
        known = ([term for term in part.terms if term.value is not None] for part in self.parts)
        return [sum((_value_of(term) for term in terms), zero).reshape(()) for terms in known]

    def reweigh(self, ratios: Sequence[Number], hooks: ExitStack) -> None:
        """Until `hooks` is closed, have backward passes multiply each of several parts' gradients by its ratio, and
        take none from a mean of nothing."""
        forks: dict[Any, dict[int, Number]] = {}
        for part, ratio in zip(self.parts, ratios):
            for term in part.terms if len(ratios) > 1 and not is_one(ratio) else ():
                if term.edge and term.top:
                    forks.setdefault(term.edge[0], {})[term.edge[1]] = ratio
            for node, divisor in dict(chain.from_iterable(term.quotients for term in part.terms)).items():
                if isinstance(divisor, Tensor) or not divisor:
                    hooks.callback(node.register_hook(partial(_zero_unless, divisor != 0)).remove)
        for node, factors in forks.items():
            hooks.callback(node.register_hook(partial(_scaled, factors)).remove)


def _scaled(factors: dict[int, Number], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
    return tuple(g if g is None or k not in factors else (g * factors[k]).to(g) for k, g in enumerate(gradients))


def _zero_unless(counts: Any, gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
    """A mean of nothing is 0/0, which even a weight of zero would pass on."""
    return tuple(g if g is None else torch.zeros_like(g) if counts is False else g.where(counts, 0) for g in gradients)


def _on_host(number: Number) -> float | None:
    return None if isinstance(number, Tensor) else number


def _value_of(term: Term) -> Any:
    value = term.value
    for scale in term.outer_scales:
        value = value / scale.number if scale.divides else value * scale.number
    return value


def _product(numbers: Sequence[Number]) -> Number:
    """With no more kernels than it takes."""
    on_host = math.prod(x for x in numbers if not isinstance(x, Tensor))
    on_device = [x for x in numbers if isinstance(x, Tensor)]
    if len(on_device) > 1 or on_host != 1:
        on_device = [x.double() for x in on_device]
    return reduce(mul, on_device + [on_host] * (on_host != 1)) if on_device else float(on_host)


def is_mean(term: Term) -> bool:
    """Whether it has passed one of torch's own means."""
    return "M" in term.reductions or "L" in term.reductions


def divisors_of(term: Term, samples: int) -> list[Scale]:
    """The scales that count what the term is a mean of."""
    scales = [scale for scale in term.scales if not scale.learned]
    counted = not is_mean(term) or term.masks or term.sums_rows
    if (divisors := [s for s in scales if s.divides and (s.literal or counted)]) or is_mean(term):
        return divisors
    return [s for s in scales if s.literal and math.isclose(abs(float(s.number)) * samples, 1)][:1] or scales


def mean_part(terms: list[Term], samples: int) -> Part:
    first, divisors = terms[0], divisors_of(terms[0], samples)
    divisor = _product([first.count, *(s.number if s.divides else _reciprocal(s.number) for s in divisors)])
    if divisors:
        divisor = divisor.abs() if isinstance(divisor, Tensor) else abs(divisor)
        if not all(scale.literal for scale in divisors) or (divisor == 1 and samples > 1):
            divisor = _unclamped(divisor, terms)
    coefficients = [
        _product([_reciprocal(s.number) if s.divides else s.number for s in rest])
        for term in terms
        for counts in [divisors_of(term, samples)]
        if (rest := [s for s in term.scales if not (s.learned or any(s is count for count in counts))])
    ]
    return Part(name_of(first, divisors), terms, divisor, reduce(add, coefficients or [1.0]))


def name_of(term: Term, divisors: list[Scale]) -> str:
    if not is_mean(term):
        return "S"
    return term.reductions + MAYBE_CONSTANT * (not term.selected and all(scale.literal for scale in divisors))


def _reciprocal(number: Number) -> Number:
    return number.double().reciprocal() if isinstance(number, Tensor) else 1 / number if number else 0.0


def _unclamped(divisor: Number, terms: list[Term]) -> Number:
    """0 in place of a divisor of 1 or less, as from `count.clamp(min=1)`, if there is nothing to count."""
    if not isinstance(divisor, Tensor) and divisor > 1:
        return divisor
    counts: Any = False
    for term in terms:
        if 0 not in term.shape:
            if not term.masks:
                return divisor
            mask, inverted = term.masks[0]
            counts = (~mask.all() if inverted else mask.any()) | counts
    if isinstance(counts, Tensor) and not counts.is_cpu:
        return (counts | (divisor > 1)) * divisor
    return divisor if counts else 0.0
