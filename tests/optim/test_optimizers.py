import copy
from functools import partial

import pytest
import torch
from sklearn.datasets import load_digits

from lightning_dpx import hvp
from lightning_dpx.optim import CGD, NewtonCG
from lightning_dpx.optim.cg import solve


def matrix(size, seed=0):
    return torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def with_graph(x, function):
    def closure():
        loss = function(x)
        (x.grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss

    return closure


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_goes_downhill_on_any_symmetric_matrix(seed):
    a, b = matrix(6, seed) + matrix(6, seed).T, matrix(6, seed + 100)[0]
    x, residual, _ = solve(a.mv, b, 20, 1e-12)
    assert x @ b > 0 and x @ a @ x / 2 - x @ b < 0
    torch.testing.assert_close(residual, b - a @ x)
    definite = a @ a + torch.eye(6)
    torch.testing.assert_close(solve(definite.mv, b, 50, 1e-14, start=b).x, torch.linalg.solve(definite, b))


def test_newton_solves_a_quadratic_in_one_step():
    a, b = matrix(8) @ matrix(8).T + torch.eye(8), matrix(8, 1)[0]
    x = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    NewtonCG([x], damping=0, max_iter=30, tolerance=1e-14).step(with_graph(x, lambda x: x @ a @ x / 2 - b @ x))
    torch.testing.assert_close(x.detach(), torch.linalg.solve(a, b), rtol=0, atol=1e-10)


def test_newton_never_raises_the_loss_on_its_way_down_rosenbrocks_valley():
    x = torch.tensor([-1.2, 1.5], dtype=torch.float64, requires_grad=True)
    optimizer, closure = NewtonCG([x]), with_graph(x, lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)
    losses = [optimizer.step(closure).item() for _ in range(60)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 1e-12


@pytest.mark.parametrize("adaptive", [False, True])
def test_cgd_converges_where_descent_ascent_spirals_out(adaptive):
    def distance_after(step):
        x, y = (torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(2))
        optimizer = CGD([x], [y], lr=0.3, adaptive=adaptive)
        for _ in range(400):
            step(optimizer, x, y)
        return torch.hypot(x, y).item()

    def descent_ascent(optimizer, x, y):
        x.data, y.data = x.data - 0.3 * y.data, y.data + 0.3 * x.data

    assert distance_after(descent_ascent) > 1e3
    assert distance_after(lambda optimizer, x, y: optimizer.step(lambda: x @ y)) < 1e-6


def test_a_cgd_step_is_the_papers():
    d, (x0, y0, p, q) = matrix(4)[:3], matrix(4, 1)
    x, y = x0[:3].clone().requires_grad_(), y0.clone().requires_grad_()
    optimizer = CGD([x], [y], lr=0.2, tolerance=1e-14)
    optimizer.param_groups[1]["lr"] = 0.5
    optimizer.step(lambda: x @ d @ y + p[:3] @ x + q @ y)
    of_x, of_y = d @ y0 + p[:3], d.T @ x0[:3] + q
    move_x = -0.2 * torch.linalg.solve(torch.eye(3) + 0.1 * d @ d.T, of_x + 0.5 * d @ of_y)
    move_y = 0.5 * torch.linalg.solve(torch.eye(4) + 0.1 * d.T @ d, of_y - 0.2 * d.T @ of_x)
    torch.testing.assert_close([x.detach(), y.detach()], [x0[:3] + move_x, y0 + move_y], rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["newton", "cgd"])
def test_state_survives_a_checkpoint(kind, tmp_path):
    def build(x, y):
        if kind == "newton":
            return NewtonCG([x], max_iter=1), with_graph(x, lambda x: (matrix(4) @ x).cosh().sum())
        return CGD([x], [y], lr=0.1, adaptive=True, max_iter=1), lambda: (x @ matrix(4) @ y).tanh() + x.sum()

    players = [row.clone().requires_grad_() for row in matrix(4, 1)[:2] / 4]
    optimizer, closure = build(*players)
    for _ in range(3):
        optimizer.step(closure)
    torch.save(optimizer.state_dict(), tmp_path / "state")
    twins = copy.deepcopy(players)
    resumed, resumed_closure = build(*twins)
    resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    optimizer.step(closure)
    resumed.step(resumed_closure)
    torch.testing.assert_close(twins, players, rtol=0, atol=0)


def test_misuse_names_the_fix():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    x.square().sum().backward()
    with pytest.raises(RuntimeError, match="create_graph=True"):
        NewtonCG([x]).step()
    with pytest.raises(RuntimeError, match="automatic_optimization = False"):
        CGD([x], [y]).step(lambda: (x @ y).detach())
    with pytest.raises(ValueError, match=r"damping=-1.*0 or more"):
        NewtonCG([x], damping=-1)
    with pytest.raises(ValueError, match="one vector for each parameter"):
        hvp(x @ y, [x, y], [x])


def accuracy_on_digits(optimizer, batch_size, seed, activation=torch.nn.Tanh):
    data = load_digits()
    x, y = torch.tensor(data.data, dtype=torch.float32) / 16, torch.tensor(data.target)
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(64, 32), activation(), torch.nn.Linear(32, 10))
    optimizer, order = optimizer(net.parameters()), torch.randperm(len(x))

    def closure(rows):
        loss = torch.nn.functional.cross_entropy(net(x[rows]), y[rows])
        for p, slope in zip(net.parameters(), torch.autograd.grad(loss, list(net.parameters()), create_graph=True)):
            p.grad = slope
        return loss

    for rows in order[360:].repeat(2).split(batch_size):
        optimizer.step(partial(closure, rows))
    return (net(x[order[:360]]).argmax(1) == y[order[:360]]).float().mean()


@pytest.mark.parametrize(
    ("options", "batch_size", "activation"),
    [({}, 32, torch.nn.Tanh), ({"adaptive": False}, 16, torch.nn.ReLU), ({"damping": 0.01}, 32, torch.nn.ReLU)],
)
def test_newton_keeps_up_with_adam_on_small_batches(options, batch_size, activation):
    ours, adams = (
        accuracy_on_digits(optimizer, batch_size, 0, activation)
        for optimizer in (partial(NewtonCG, **options), torch.optim.Adam)
    )
    assert ours > max(0.85, adams - 0.02)


def test_newtons_bound_widens_for_a_minimum_that_is_far_away():
    x = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer, closure = NewtonCG([x]), with_graph(x, lambda x: (x - 1000).square().sum())
    optimizer.step(closure)
    assert x.norm().item() == pytest.approx(0.25)
    for _ in range(30):
        optimizer.step(closure)
    torch.testing.assert_close(x.detach(), torch.full_like(x, 1000))


def test_newton_takes_a_state_of_the_first_release():
    x = torch.ones(1, requires_grad=True)
    group = {"lr": 1.0, "damping": 0.1, "max_iter": 10, "tolerance": 1e-6, "adaptive": True, "params": [0]}
    (optimizer := NewtonCG([x])).load_state_dict({"state": {}, "param_groups": [group]})
    optimizer.step(with_graph(x, lambda x: x.square().sum()))
    assert x.item() == pytest.approx(1 - 2 / 2.1, abs=1e-6)
