"""The top eigenvalue and the trace of a symmetric matrix that is known only by its products with vectors."""

import math
from collections.abc import Callable
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

_MOST_ITERATIONS, _EIGENVALUE_ERROR = 100, 0.003
_FEWEST_PROBES, _TRACE_ERROR = 10, 0.04


def top_eigenvalue(times: Product, start: Tensor) -> float:
    """The largest, by Lanczos's method, which holds three vectors. It ends when the residual bounds the error."""
    vector, before = start / start.norm(), 0 * start
    diagonal: list[float] = []
    beside: list[float] = []
    for _ in range(_MOST_ITERATIONS):
        image = times(vector)
        diagonal.append(float(image @ vector))
        image = image - diagonal[-1] * vector - (beside[-1] if beside else 0) * before
        if not math.isfinite(norm := float(image.norm())):
            return math.nan
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
        if norm * abs(vectors[-1, -1]) <= _EIGENVALUE_ERROR * max(abs(values[-1]), 1e-3 * abs(values[0])):
            break
        beside.append(norm)
        vector, before = image / norm, vector
    return float(values[-1])


def trace(times: Product, like: Tensor, generator: torch.Generator, most_probes: int) -> float:
    """Hutchinson's estimate, which ends when its standard error is small. Exact if that takes no more products."""
    if len(like) <= most_probes:
        return sum(float(times(row) @ row) for row in torch.eye(len(like), device="cpu").to(like))
    samples: list[float] = []
    for _ in range(most_probes):
        signs = 2 * torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu").to(like) - 1
        samples.append(float(times(signs) @ signs))
        if not math.isfinite(samples[-1]):
            return math.nan
        if (
            len(samples) >= _FEWEST_PROBES
            and stdev(samples) <= _TRACE_ERROR * abs(fmean(samples)) * len(samples) ** 0.5
        ):
            break
    return fmean(samples)
