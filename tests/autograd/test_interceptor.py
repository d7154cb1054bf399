"""Each rank has its own rows of one least-squares problem, and the oracle has all of them."""

import random

import pytest
import torch
from threads_as_ranks import on_ranks

from lightning_dpx import gather, grad, hvp, local, loss_weight
from lightning_dpx.autograd.interceptor import BackwardInterceptor, route
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers, Replica, Step
from lightning_dpx.autograd.weights import reduce_values
from lightning_dpx.compat.autograd import EnginePatch
from lightning_dpx.data.plan import cut

ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def new_weight():
    return torch.tensor([0.5, -1.0, 2.0], dtype=torch.float64, requires_grad=True)


def errors(rows, weight):
    return (rows @ weight).tanh().square()


def slope(loss_of):
    return torch.autograd.grad(loss_of(weight := new_weight()), weight)[0]


def on_replicas(counts, job, summed=False):
    """Each rank's result of `job(interceptor, rows, weight)`. A rank without samples gets a dummy batch."""

    def on_rank(group):
        replica = Replica(
            torch.device("cpu"), Peers.of(group, tuple(counts)), loss_reduction="sum" if summed else "mean"
        )
        interceptor = BackwardInterceptor(replica, Reducer(cap_bytes=8))
        interceptor.reducer.track([weight := new_weight()])
        with interceptor.active():
            return job(interceptor, cut(ROWS, counts)[group.rank] if counts[group.rank] else ROWS[:1], weight)

    with EnginePatch(route):
        return on_ranks(len(counts), on_rank)


def loop_pass(interceptor, loss):
    with interceptor.via_lightning():
        loss.backward()


def assert_all(results, expected):
    torch.testing.assert_close(results, [expected] * len(results), rtol=0, atol=1e-12)


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("counts", [(4, 4, 4), (7, 4, 1), (12, 0, 0)])
def test_a_plain_step_gives_the_global_gradient_with_no_message_before_it(counts, summed):
    reduce = torch.sum if summed else torch.mean

    def job(interceptor, rows, weight):
        purposes, all_gather = [], interceptor.group.all_gather_checked
        interceptor.group.all_gather_checked = lambda *args: (purposes.append(args[0]), all_gather(*args))[1]
        for number in range(3):
            interceptor.begin_step(Step(number))
            loop_pass(interceptor, reduce(errors(rows, weight)))
        assert purposes == ["a backward pass"]  # the first step's, which has no forecast
        return weight.grad / 3

    assert_all(on_replicas(counts, job, summed), slope(lambda weight: reduce(errors(ROWS, weight))))


@pytest.mark.parametrize("seed", range(10))
def test_loss_weight_spans_the_window_and_leaves_out_what_is_nan(seed):
    rng = random.Random(seed)
    masks = torch.tensor([[rng.random() < 0.3 for _ in ROWS] for _ in range(3)]).double()

    def job(interceptor, rows, weight):
        for k, mask in enumerate(masks[:, 4 * interceptor.group.rank :][:, :4]):
            interceptor.begin_step(Step(k, window_size=3, opens_window=k == 0, closes_window=k == 2))
            loss_weight(mask.sum())
            loop_pass(interceptor, (errors(rows, weight) * mask).sum() / mask.sum() / 3)
        return weight.grad

    assert_all(on_replicas((4, 4, 4), job), slope(lambda weight: (errors(ROWS, weight) * masks).sum() / masks.sum()))


def test_a_replica_without_a_loss_joins_a_plain_step():
    def job(interceptor, rows, weight):
        for number in range(2):
            weight.grad = None
            interceptor.begin_step(Step(number))
            interceptor.join_loop_pass() if interceptor.group.rank == 2 else loop_pass(
                interceptor, errors(rows, weight).mean()
            )
        return weight.grad

    assert_all(on_replicas((5, 3, 4), job), slope(lambda weight: errors(ROWS[:8], weight).mean()))


def test_gradients_pass_through_gather():
    def job(interceptor, rows, weight):
        return grad(gather(errors(rows, weight)).std(), weight)[0]

    assert_all(on_replicas((7, 5, 0), job), slope(lambda weight: errors(ROWS, weight).std()))


def test_hvp_is_the_global_hessians():
    vector = torch.ones(3, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda weight: errors(ROWS, weight).mean(), new_weight())
    assert_all(on_replicas((7, 5), lambda _, rows, w: hvp(errors(rows, w).mean(), w, vector)[0]), hessian @ vector)


def test_under_local_one_rank_may_differentiate_alone():
    def job(interceptor, rows, weight):
        if interceptor.group.rank:
            with local():
                errors(rows, weight).mean().backward()
        return weight.grad

    first, second = on_replicas((7, 5), job)
    assert first is None and torch.equal(second, slope(lambda weight: errors(ROWS[7:], weight).mean()))


@pytest.mark.parametrize(("reduction", "expected"), [("mean", 2.5), ("sum", 4), ("min", 1), ("max", 3)])
def test_a_value_without_weight_is_left_out(reduction, expected):
    assert reduce_values(reduction, [1.0, float("nan"), 3.0], [1, 0, 3]) == expected
