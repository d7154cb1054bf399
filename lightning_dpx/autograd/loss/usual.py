"""The loss that a run's plain steps have, which spares the replicas a message before each backward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_dpx.autograd.loss.parts import BY_SAMPLES, MAYBE_CONSTANT, SUMMED, Loss
from lightning_dpx.autograd.loss.shares import Outlines, Samples, common_names
from lightning_dpx.autograd.weights import Number
from lightning_dpx.distributed.group import Group


class UsualLoss(NamedTuple):
    """A loss of one part. With one divisor, a replica can weigh its gradient first, and learn the total afterwards."""

    name: str
    coefficient: float
    #: The divisor for each sample, in the first batch. None if it is on a GPU.
    per_sample: float | None

    @classmethod
    def of(cls, outlines: Outlines, samples: Samples) -> "UsualLoss | None":
        """None unless the replicas' losses are of one such kind."""
        if len(common_names(outlines, samples) or ()) != 1:
            return None
        (name, *_), divisors, coefficients = zip(*(each[0] for each, n in zip(outlines, samples) if each and n))
        if None in coefficients or len(set(coefficients)) > 1 or not (None in divisors or any(divisors)):
            return None
        return cls(name, coefficients[0], None if None in divisors else sum(divisors) / sum(samples))

    def weight_of(self, loss: Loss | None, samples: int, equal_shards: bool) -> float | None:
        """What a replica's loss weighs, counted in samples. None if it is not a usual one."""
        if loss is None or len(loss.outline) > 1:
            return None
        name, divisor, coefficient = loss.outline[0]
        if (name, coefficient, divisor is None) != (self.name, self.coefficient, self.per_sample is None):
            return None
        if name in (SUMMED, BY_SAMPLES) or divisor is None or self.per_sample is None:
            return samples
        weight = divisor / self.per_sample
        return (
            weight
            if weight == samples or (weight > 0 and (equal_shards or not name.endswith(MAYBE_CONSTANT)))
            else None
        )

    def device_ratio(self, loss: Loss | None, group: Group, device: torch.device, share: float) -> Number:
        """The share that a divisor on a GPU gives a loss, over its `share` of the samples. All replicas call this."""
        total = torch.zeros((), dtype=torch.float64, device=device)
        divisor = loss.parts[0].divisor if loss else 0.0
        group.all_reduce([total.add_(divisor) if isinstance(divisor, Tensor) else total])
        return torch.where(total > 0, divisor / (total * share), 1.0) if loss else 1.0
