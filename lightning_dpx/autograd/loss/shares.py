"""Each replica's share of each part of the global loss.

A summed part counts whole. A mean's share is its divisor over all replicas' divisors. Anything else goes by samples, as
does a mean whose divisors add up to nothing or cannot be trusted.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from lightning_dpx.autograd.loss.parts import BY_SAMPLES, MAYBE_CONSTANT, SUMMED, Loss, Outline

#: A row for one part on one replica holds its samples, its divisor, its coefficient and its value.
ROW = 4

#: By replica. Most steps have the same as the one before, so what follows from them is cached.
Outlines = tuple[Outline | None, ...]
Samples = tuple[float, ...]


@lru_cache(maxsize=64)
def common_names(outlines: Outlines, samples: Samples) -> list[str] | None:
    """The parts' names, if the replicas with samples all have the same."""
    first, *others = [outline and [name for name, _, _ in outline] for outline, n in zip(outlines, samples) if n] or [
        None
    ]
    return first if first and all(other == first for other in others) else None


@lru_cache(maxsize=64)
def host_shares(outlines: Outlines, samples: Samples) -> list[list[float]] | None:
    """By part and replica, given common names. None if a number is on a GPU."""
    shares = []
    for cells in zip(*(outline for outline, n in zip(outlines, samples) if outline and n)):
        (name, *_), divisors, coefficients = zip(*cells)
        if None in divisors or None in coefficients:
            return None
        constant = name.endswith(MAYBE_CONSTANT) and len(set(divisors)) == 1
        trusted = name != BY_SAMPLES and sum(divisors) > 0 and len(set(coefficients)) == 1 and not constant
        own = iter(divisors)
        weights = [(next(own) if trusted else n) if n else 0.0 for n in samples]
        total = 1 if name == SUMMED else sum(weights)
        shares.append([weight / total for weight in weights])
    return shares


def fill_rows(rows: Tensor, loss: Loss, samples: float, with_values: bool) -> None:
    """Write one replica's row for each part, without waiting for the device."""
    values = loss.values() if with_values else [0.0] * len(loss.parts)
    for row, part, value in zip(rows, loss.parts, values):
        for cell, number in zip(row, (samples, part.divisor, part.coefficient, value)):
            if isinstance(number, Tensor) or number:
                cell.fill_(number.to(cell.device) if isinstance(number, Tensor) and number.is_cuda else number)


def device_shares(names: Sequence[str], table: Tensor, samples: Sequence[float]) -> list[Tensor]:
    """The same as `host_shares`, from rows by replica and part. A replica without samples has rows of zeros."""
    first, shares = next(rank for rank, n in enumerate(samples) if n), []
    for name, column in zip(names, table.unbind(1)):
        counts, divisors, coefficients, _ = column.unbind(1)
        if name == SUMMED:
            shares.append(divisors)
            continue
        if name != BY_SAMPLES:
            absent = counts == 0
            trusted = ((coefficients == coefficients[first]) | absent).all() & divisors.any()
            if name.endswith(MAYBE_CONSTANT):
                trusted &= ~((divisors == divisors[first]) | absent).all()
            counts = torch.where(trusted, divisors, counts)
        shares.append(counts / counts.sum())
    return shares


def device_value(names: Sequence[str], table: Tensor, samples: Sequence[float]) -> Tensor:
    shares = torch.stack(device_shares(names, table, samples), 1)
    return torch.where(shares > 0, shares * table[:, :, 3], 0).sum()


def host_value(shares: Sequence[Sequence[float]], values: Sequence[Sequence[float | Tensor]]) -> float | Tensor:
    """`values` is by replica and part."""
    return sum(sum(own[k] * share for own, share in zip(values, part) if share) for k, part in enumerate(shares))


def global_value(losses: Sequence[Loss | None], samples: Sequence[float], device: torch.device) -> Tensor | None:
    """For replicas of one process. None if their losses do not have the same parts."""
    outlines, samples = tuple([loss.outline if loss else None for loss in losses]), tuple(samples)
    if not any(losses) or (names := common_names(outlines, samples)) is None:
        return None
    own = next(loss for loss, n in zip(losses, samples) if loss and n).value
    dtype = torch.promote_types(own.dtype, torch.float32)
    if (shares := host_shares(outlines, samples)) is not None:
        values = [[_to(value, device, dtype) for value in loss.values()] if loss else [] for loss in losses]
        return torch.as_tensor(host_value(shares, values), dtype=dtype, device=device)
    table = torch.zeros(len(losses), len(names), ROW, dtype=torch.float64, device=device)
    for rows, loss, n in zip(table, losses, samples):
        if loss and n:
            fill_rows(rows, loss, n, with_values=True)
    return device_value(names, table, samples).to(dtype)


def _to(value: Tensor, device: torch.device, dtype: torch.dtype) -> float | Tensor:
    return float(value) if device.type == "cpu" else value.to(device, dtype)
