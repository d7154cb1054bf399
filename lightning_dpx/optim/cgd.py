"""Competitive gradient descent."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dpx.autograd.derivatives import grad, products
from lightning_dpx.autograd.vectors import as_vector, shaped_like
from lightning_dpx.optim.cg import check_positive, solve


class CGD(Optimizer):
    """For a zero-sum game in which one player minimizes f and the other maximizes it (Schäfer and Anandkumar, 2019).

    Each step is the Nash equilibrium of the game's bilinear approximation. With step sizes A and B, and D = ∂²f/∂x∂y:

        Δx = −(A⁻¹ + D B Dᵀ)⁻¹ (∇ₓf + D B ∇ᵧf)        Δy = B (∇ᵧf + Dᵀ Δx)

    With `adaptive`, A and B are `lr` over the running root mean square of each gradient, as in RMSprop (Schäfer, Zheng
    and Anandkumar, 2020). Use it under manual optimization, with a closure that returns f and calls no backward:

    >>> x, y = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    >>> optimizer = CGD(min_params=[x], max_params=[y], lr=0.5)
    >>> for _ in range(100):
    ...     _ = optimizer.step(lambda: (x * y).sum())
    >>> bool(x.abs() + y.abs() < 1e-3)
    True

    Args:
        lr: The step size of both players. Each has a parameter group, so they can be set or scheduled apart.
        max_iter: The most iterations of the solver in a step. Each costs two Hessian-vector products.
        tolerance: The solver stops when its residual is this small, relative to its right-hand side.
    """

    is_second_order = True

    def __init__(
        self,
        min_params: Iterable[Tensor],
        max_params: Iterable[Tensor],
        lr: float = 1e-2,
        adaptive: bool = False,
        beta: float = 0.99,
        eps: float = 1e-8,
        max_iter: int = 20,
        tolerance: float = 1e-6,
    ) -> None:
        check_positive("CGD", max_iter=max_iter, eps=eps)
        check_positive("CGD", zero_too=True, lr=lr, tolerance=tolerance)
        if not 0 <= beta < 1:
            raise ValueError(f"You set `CGD(beta={beta})`. Use at least 0 and less than 1.")
        groups = [{"params": list(min_params)}, {"params": list(max_params)}]
        if not all(group["params"] for group in groups):
            raise ValueError("`CGD` needs parameters for both players, as `min_params` and `max_params`.")
        defaults = {
            "lr": lr,
            "adaptive": adaptive,
            "beta": beta,
            "eps": eps,
            "max_iter": max_iter,
            "tolerance": tolerance,
        }
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        xs, ys = ([p for p in group["params"] if p.requires_grad] for group in self.param_groups)
        with torch.enable_grad():
            value = closure() if callable(closure) else None
            if not isinstance(value, Tensor) or not value.requires_grad:
                raise RuntimeError(
                    "`CGD` needs the game's value with its graph. Set `self.automatic_optimization = False`, and call"
                    " `optimizer.step(closure)` with a closure that returns the value and calls no backward."
                )
            if not xs or not ys:
                raise RuntimeError("`CGD` updates both players at once, but one is frozen. Do not toggle it.")
            found = grad(value, xs + ys, create_graph=True, allow_unused=True)
        gradients = [torch.zeros_like(p) if g is None else g for p, g in zip(xs + ys, found)]
        of_x, of_y = gradients[: len(xs)], gradients[len(xs) :]
        slope_x, slope_y = as_vector(of_x), as_vector(of_y)
        root_a, b = self._step_sizes(0, xs, of_x).sqrt(), self._step_sizes(1, ys, of_y)

        def d(v: Tensor) -> Tensor:
            return as_vector(products(of_y, xs, shaped_like(v, ys)))

        def d_transposed(v: Tensor) -> Tensor:
            return as_vector(products(of_x, ys, shaped_like(v, xs)))

        # In u = −A^(−½) Δx the system is symmetric, and no smaller than the identity.
        settings = self.param_groups[0]
        start = [self.state[p].get("solution") for p in xs]
        u = solve(
            lambda v: v + root_a * d(b * d_transposed(root_a * v)),
            root_a * (slope_x + d(b * slope_y)),
            settings["max_iter"],
            settings["tolerance"],
            None if any(part is None for part in start) else as_vector(start),
        ).x
        move_x = -root_a * u
        move_y = b * (slope_y + d_transposed(move_x))
        with torch.no_grad():
            for p, solution in zip(xs, shaped_like(u, xs)):
                self.state[p]["solution"] = solution.clone()
            for p, move in zip(xs + ys, shaped_like(move_x, xs) + shaped_like(move_y, ys)):
                p.add_(move)
        return value.detach()

    @torch.no_grad()
    def _step_sizes(self, player: int, params: list[Tensor], gradients: list[Tensor]) -> Tensor:
        group = self.param_groups[player]
        if not group["adaptive"]:
            return torch.full((), group["lr"], dtype=torch.float64, device=params[0].device)
        means = []
        for p, gradient in zip(params, gradients):
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            square = state.setdefault("mean_square", torch.zeros_like(p))
            square.lerp_(gradient.square(), 1 - group["beta"])
            means.append(square / (1 - group["beta"] ** state["step"]))
        return group["lr"] / (as_vector(means).sqrt() + group["eps"])
