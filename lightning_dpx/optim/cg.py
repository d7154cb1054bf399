"""The conjugate-gradient solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Solution(NamedTuple):
    """What `solve` has found, and in how many products."""

    x: Tensor
    #: b - A·x
    residual: Tensor
    products: int


def solve(
    apply: Callable[[Tensor], Tensor], b: Tensor, max_iter: int, tolerance: float, start: Tensor | None = None
) -> Solution:
    """Minimize ½ xᵀAx − bᵀx for a symmetric A, until the residual's norm is at most `tolerance`·‖b‖.

    Along a direction of negative curvature there is no minimum, so the solver stops there with what it has, which still
    goes downhill. If that happens at once, it moves along b by ‖b‖²/|bᵀAb|, or by b itself where A is flat.

    >>> solve(lambda v: torch.tensor([2.0, 4.0]) * v, torch.tensor([2.0, 2.0]), max_iter=2, tolerance=0).x
    tensor([1.0000, 0.5000])
    """
    x, residual, products = torch.zeros_like(b), b, 0
    if start is not None:
        from_start, products = b - apply(start), 1
        if from_start @ from_start < b @ b:
            x, residual = start, from_start
    direction, squared, enough = residual, float(residual @ residual), tolerance**2 * float(b @ b)
    for iteration in range(max_iter):
        if squared <= enough:
            break
        image = apply(direction)
        products += 1
        curvature = float(direction @ image)
        if curvature <= 0 and iteration:
            break
        length = squared / abs(curvature) if curvature else 1.0
        x, residual = x + length * direction, residual - length * image
        if curvature <= 0:
            break
        before, squared = squared, float(residual @ residual)
        direction = residual + (squared / before) * direction
    return Solution(x, residual, products)


def as_vector(tensors: Sequence[Tensor]) -> Tensor:
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def shaped_like(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(x.shape).to(x.dtype) for part, x in zip(vector.split([x.numel() for x in like]), like)]


def check_positive(optimizer: str, zero_too: bool = False, **values: float) -> None:
    for name, value in values.items():
        if not (value >= 0 if zero_too else value > 0):
            raise ValueError(
                f"You set `{optimizer}({name}={value})`. Use {'0 or more' if zero_too else 'more than 0'}."
            )
