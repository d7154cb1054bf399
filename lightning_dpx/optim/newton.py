"""Damped Hessian-free Newton."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lightning_dpx.autograd.derivatives import products
from lightning_dpx.optim.cg import as_vector, check_positive, shaped_like, solve

_HALVINGS = 8
_DAMPING_RANGE = (1e-10, 1e10)


class NewtonCG(Optimizer):
    """Solves (H + λI)·d = −g by conjugate gradients and moves by `lr`·d (Martens, 2010). H is never formed.

    With `adaptive`, each step evaluates the closure again at the new point. λ then shrinks if the loss fell as the
    quadratic model foretold and grows if it did not, and a step that raises the loss is halved until it does not.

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
        damping: The first λ. It, `max_iter`, `tolerance` and `adaptive` are read from the first parameter group.
        max_iter: The most Hessian-vector products in a step.
        tolerance: The solver stops when its residual is this small, relative to the gradient.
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
    ) -> None:
        check_positive("NewtonCG", max_iter=max_iter)
        check_positive("NewtonCG", zero_too=True, lr=lr, damping=damping, tolerance=tolerance)
        super().__init__(
            params, {"lr": lr, "damping": damping, "max_iter": max_iter, "tolerance": tolerance, "adaptive": adaptive}
        )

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
        damping, slope = settings["damping"], as_vector(gradients)

        def damped(v: Tensor) -> Tensor:
            return as_vector(products(gradients, params, shaped_like(v, params))) + damping * v

        direction, residual, _ = solve(damped, -slope, settings["max_iter"], settings["tolerance"])
        moves = [move * lr for move, (_, lr) in zip(shaped_like(direction, params), rated)]
        for p in params:
            p.grad = p.grad.detach()
        gradients.clear()  # frees the graph before the closure builds another
        _move(params, moves, 1.0)
        if closure and settings["adaptive"] and loss is not None:
            lr = settings["lr"]
            foretold = float(lr * slope @ direction - lr**2 / 2 * direction @ (slope + residual))
            self._judge(closure, float(loss.detach() if isinstance(loss, Tensor) else loss), foretold, params, moves)
        return loss

    def _judge(self, closure: Callable[[], Any], before: float, foretold: float, params: Any, moves: Any) -> None:
        settings, taken = self.param_groups[0], 1.0
        for halvings in range(_HALVINGS + 1):
            with torch.enable_grad():
                after = closure()
            change = float(torch.as_tensor(after).detach()) - before if after is not None else 0.0
            if not halvings and foretold < 0:
                agreement = change / foretold
                factor = 2 / 3 if agreement > 0.75 else 1.0 if agreement >= 0.25 else 3 / 2
                if factor != 1 and (factor > 1 or settings["damping"]):
                    settings["damping"] = min(max(settings["damping"] * factor, _DAMPING_RANGE[0]), _DAMPING_RANGE[1])
            if change <= 0:
                break
            back = taken if halvings == _HALVINGS else taken / 2
            _move(params, moves, -back)
            taken -= back
        for p in params:
            p.grad = None if p.grad is None else p.grad.detach()


@torch.no_grad()
def _move(params: list[Tensor], moves: list[Tensor], factor: float) -> None:
    for p, move in zip(params, moves):
        p.add_(move, alpha=factor)
