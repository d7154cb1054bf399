"""Damped Hessian-free Newton."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lightning_dpx.autograd.derivatives import products
from lightning_dpx.autograd.trials import trials
from lightning_dpx.autograd.vectors import as_vector, shaped_like
from lightning_dpx.optim.cg import check_positive, solve

_HALVINGS = 8
_DAMPING_RANGE, _DAMPING_FACTOR = (1e-10, 1e10), 1.5
# λ stays as it is while the slope at the end of a step is this much of that at its start, and uphill. With no such
# allowance for noise, λ would grow until learning stalls.
_OVERSHOOT = 0.05
_MAX_STEP = 0.25
_GAIN = 1.5


class NewtonCG(Optimizer):
    """Solves (H + λI)·d = −g by conjugate gradients and moves by `lr`·d (Martens, 2010). H is never formed.

    The solver starts from the previous step, and stops at a bound on the step's norm. Each new gradient judges the
    previous step, on a batch that it has not seen: λ grows if that step went too far, and shrinks if it fell short.

    Under `DPXStrategy`, return it from `configure_optimizers`. Elsewhere the closure has to keep the gradient's graph:

    >>> x = torch.tensor([3.0, -2.0], requires_grad=True)
    >>> def closure():
    ...     loss = (x[0] - 1) ** 2 + 5 * x[1] ** 2
    ...     (x.grad,) = torch.autograd.grad(loss, x, create_graph=True)
    ...     return loss
    >>> _ = NewtonCG([x], damping=0).step(closure)
    >>> torch.allclose(x, torch.tensor([1.0, 0.0]), atol=1e-5)
    True

    Args:
        damping: The first λ. With 0 this is Newton's method itself, which suits only a convex loss without noise.
        max_iter: The most iterations of the solver in a step. Each costs a Hessian-vector product, as does its start.
        tolerance: The solver stops when its residual is this small, relative to the gradient.
        adaptive: Whether to evaluate the closure again at the new point, and halve a step until the loss has not risen.
            Without that safeguard, λ never falls below `damping`.
        max_step: The bound on ‖d‖, which widens as λ falls below `damping`. By default it is 0.25, and with
            `damping=0` there is none.

    All but `lr` are read from the first parameter group.
    """

    is_second_order = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        damping: float = 1.0,
        max_iter: int = 10,
        tolerance: float = 1e-6,
        adaptive: bool = True,
        max_step: float | None = None,
    ) -> None:
        max_step = (_MAX_STEP if damping else math.inf) if max_step is None else max_step
        check_positive("NewtonCG", max_iter=max_iter, max_step=max_step)
        check_positive("NewtonCG", zero_too=True, lr=lr, damping=damping, tolerance=tolerance)
        given = {"lr": lr, "damping": damping, "max_iter": max_iter, "tolerance": tolerance, "adaptive": adaptive}
        super().__init__(params, {**given, "max_step": max_step, "first_damping": damping, "slope": 0.0})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """What a state lacks, as one of version 0.1.0 does, stays as the constructor has set it."""
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        settings = self.param_groups[0]
        rated = [(p, group["lr"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        if not rated:
            return loss
        params = [p for p, _ in rated]
        gradients = [p.grad for p in params]
        if not any(gradient.requires_grad for gradient in gradients):
            raise RuntimeError(
                "`NewtonCG` needs the gradient's graph. Train with `DPXStrategy` and leave `second_order` at None, or"
                " call `backward(create_graph=True)`."
            )
        gradient = as_vector(gradients)
        previous = as_vector([self.state[p].get("direction", torch.zeros_like(p)) for p in params])
        damping = self._tuned_damping(float(gradient @ previous))

        def damped(v: Tensor) -> Tensor:
            return as_vector(products(gradients, params, shaped_like(v, params))) + damping * v

        radius = settings["max_step"]
        if damping:  # where the loss is convex, the solution is within ‖g‖/λ anyway
            radius = min(radius * max(1.0, settings["first_damping"] / damping), float(gradient.norm()) / damping)
        direction = solve(damped, -gradient, settings["max_iter"], settings["tolerance"], previous, radius).x
        moves = [move * lr for move, (_, lr) in zip(shaped_like(direction, params), rated)]
        _detach_gradients(params)
        gradients.clear()  # frees the graph before the closure builds another
        move, taken = partial(_move, params, [p.detach().clone() for p in params], moves), 1.0
        move(taken)
        if closure and settings["adaptive"] and loss is not None:
            taken = _backtrack(closure, _number(loss), move)
            _detach_gradients(params)
        if not taken:  # no gradient can judge a step of zero
            self._set_damping(damping * _DAMPING_FACTOR)
        settings["slope"] = float(gradient @ direction) * taken
        for p, part in zip(params, shaped_like(direction * taken, params)):
            self.state[p]["direction"] = part.clone()
        return loss

    def _tuned_damping(self, slope: float) -> float:
        """Given the new gradient's slope along the previous step."""
        settings = self.param_groups[0]
        if settings["slope"] < 0 and math.isfinite(slope):
            overshoot = slope / -settings["slope"] - _OVERSHOOT
            self._set_damping(settings["damping"] * _DAMPING_FACTOR ** min(max(_GAIN * overshoot, -1), 1))
        return settings["damping"]

    def _set_damping(self, damping: float) -> None:
        settings, (least, most) = self.param_groups[0], _DAMPING_RANGE
        least = least if settings["adaptive"] else settings["first_damping"]
        settings["damping"] = damping and min(max(damping, least), most)


def _backtrack(closure: Callable[[], Any], before: float, move: Callable[[float], None]) -> float:
    """Halve the step that has been made until the loss has not risen, and return how much of it is left."""
    taken = 1.0
    for halvings in range(_HALVINGS + 1):
        with torch.enable_grad(), trials.context():
            after = closure()
        if after is None or _number(after) <= before:
            break
        move(taken := 0.0 if halvings == _HALVINGS else taken / 2)
    return taken


def _number(result: Any) -> float:
    loss = result[0] if isinstance(result, tuple | list) else result
    return float(loss.detach() if isinstance(loss, Tensor) else loss)


def _detach_gradients(params: list[Tensor]) -> None:
    for p in params:
        p.grad = None if p.grad is None else p.grad.detach()


@torch.no_grad()
def _move(params: list[Tensor], starts: list[Tensor], moves: list[Tensor], fraction: float) -> None:
    for p, start, move in zip(params, starts, moves):
        p.copy_(start.add(move, alpha=fraction) if fraction else start)
