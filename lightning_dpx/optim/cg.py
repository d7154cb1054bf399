"""The conjugate-gradient solver."""

import math
from collections.abc import Callable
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
    apply: Callable[[Tensor], Tensor],
    b: Tensor,
    max_iter: int,
    tolerance: float,
    start: Tensor | None = None,
    radius: float = math.inf,
) -> Solution:
    """Minimize ½ xᵀAx − bᵀx for a symmetric A, until the residual's norm is at most `tolerance`·‖b‖.

    Along a direction of negative curvature there is no minimum, so the solver stops there with what it has, which still
    goes downhill. If that happens at once, it moves along b by ‖b‖²/|bᵀAb|, or by b itself where A is flat. It also
    stops where ‖x‖ reaches `radius` (Steihaug, 1983). It begins at the best point on the way to `start`.

    >>> solve(lambda v: torch.tensor([2.0, 4.0]) * v, torch.tensor([2.0, 2.0]), max_iter=2, tolerance=0).x
    tensor([1.0000, 0.5000])
    """
    x, residual, products = torch.zeros_like(b), b, 0
    if start is not None and (slope := float(start @ b)) > 0:
        image, products = apply(start), 1
        if (curvature := float(start @ image)) > 0:
            length = min(slope / curvature, 1.0, radius / float(start.norm()))
            x, residual = length * start, b - length * image
    moved = residual is not b
    direction, squared, enough = residual, float(residual @ residual), tolerance**2 * float(b @ b)
    for iteration in range(max_iter):
        if squared <= enough:
            break
        image = apply(direction)
        products += 1
        curvature = float(direction @ image)
        if curvature <= 0 and (iteration or moved):
            break
        length = squared / abs(curvature) if curvature else 1.0
        room = _room(x, direction, radius)
        x, residual = x + min(length, room) * direction, residual - min(length, room) * image
        if curvature <= 0 or length >= room:
            break
        before, squared = squared, float(residual @ residual)
        direction = residual + (squared / before) * direction
    return Solution(x, residual, products)


def _room(x: Tensor, direction: Tensor, radius: float) -> float:
    """How far x can go along `direction` before its norm is `radius`."""
    if radius == math.inf:
        return radius
    xx, xd, dd = torch.stack([x @ x, x @ direction, direction @ direction]).tolist()
    return (math.sqrt(max(0.0, xd * xd + dd * (radius * radius - xx))) - xd) / dd if dd else 0.0


def check_positive(optimizer: str, zero_too: bool = False, **values: float) -> None:
    for name, value in values.items():
        if not (value >= 0 if zero_too else value > 0):
            raise ValueError(
                f"You set `{optimizer}({name}={value})`. Use {'0 or more' if zero_too else 'more than 0'}."
            )
