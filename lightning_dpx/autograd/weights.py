"""What each replica's loss weighs in the global batch's, and reducing values by such weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: A number on the host, or one on a GPU, where reading it would make the host wait.
Number = float | Tensor
#: In a message between hosts, says that the number of items is still on the GPU.
UNREAD = -1.0


class LossWeight(NamedTuple):
    """What a replica's loss stands for."""

    #: Its real samples; zero if it has none, or has no loss.
    samples: int
    #: The items that its loss is a mean over, if `loss_weight` was called.
    items: float | None = None

    @property
    def value(self) -> float:
        """An unread number counts as 1, since it may be positive."""
        return self.samples if self.items is None or not self.samples else abs(self.items)

    @property
    def is_unread(self) -> bool:
        return self.samples > 0 and self.items == UNREAD


def checked_items(items: float) -> float:
    if not 0 <= items < math.inf:
        raise ValueError(f"You called `loss_weight({items})`. Pass how many items the loss averages over: 0 or more.")
    return items


def values_of(weights: Sequence[LossWeight], summed: bool) -> list[float]:
    """What each replica's loss counts for, before any normalizing."""
    kinds = {weight.items is None for weight in weights if weight.samples}
    if len(kinds) > 1:
        raise RuntimeError("Only some replicas called `loss_weight` in this step. Call it in every `training_step`.")
    if summed and False in kinds:
        raise RuntimeError(
            'You set `DPXStrategy(loss_reduction="sum")`, but `loss_weight` says that the loss is a mean. Drop one.'
        )
    return [float(weight.samples > 0) if summed else weight.value for weight in weights]


def is_one(number: Number) -> bool:
    return not isinstance(number, Tensor) and number == 1


def ratio(part: Number, whole: Number, otherwise: float) -> Number:
    """`otherwise` if the whole is 0."""
    if isinstance(whole, Tensor):
        return torch.where(whole > 0, part / whole, otherwise)
    return part / whole if whole else otherwise


def reduce_values(reduction: str, values: Sequence[Any], weights: Sequence[Number]) -> Any:
    """The replicas' losses or logged values as one. A value without weight is left out, even if it is NaN."""
    if isinstance(weights[0], Tensor):
        terms = [torch.where(torch.as_tensor(w) > 0, _widened(value) * w, 0) for value, w in zip(values, weights)]
        return torch.stack(terms).sum(0) / sum(weights)
    kept, weights = zip(*[(value, weight) for value, weight in zip(values, weights) if weight] or [(values[0], 1.0)])
    if len(kept) == 1:
        return kept[0]
    if reduction == "mean":
        return sum(_widened(value) * weight for value, weight in zip(kept, weights)) / sum(weights)
    if reduction == "sum":
        return sum(map(_widened, kept))
    if isinstance(kept[0], Tensor):
        return getattr(torch.stack(kept), reduction)()
    return max(kept) if reduction == "max" else min(kept)


def _widened(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float32)) if isinstance(value, Tensor) else value
