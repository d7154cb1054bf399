import random

import pytest
import torch
from threads_as_ranks import on_ranks

from lightning_dpx.autograd.buckets import _plan_for_nccl, plan
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers


@pytest.mark.parametrize("planner", [plan, _plan_for_nccl])
def test_a_plan_holds_each_parameter_once_and_honours_the_cap(planner):
    rng = random.Random(0)
    for _ in range(200):
        parameters = [torch.empty(int(10 ** rng.uniform(0, 6)), device="meta") for _ in range(rng.randrange(1, 30))]
        order, cap = rng.sample(range(len(parameters)), rng.randrange(len(parameters) + 1)), 10 ** rng.uniform(2, 7)
        buckets = planner(parameters, order, cap)
        assert sorted(i for bucket in buckets for i in bucket) == sorted(order)
        assert all(sum(parameters[i].nbytes for i in bucket[:-1]) <= cap for bucket in buckets)


@pytest.mark.parametrize("seed", range(20))
def test_the_sums_are_right_whatever_each_rank_uses_in_each_step(seed):
    """The forecast is wrong in most steps here, so gradients are unplanned, late or missing."""
    rng = random.Random(seed)
    used = [[rng.sample(range(6), rng.randrange(1, 7)) for _ in range(3)] for _ in range(8)]
    cap = rng.choice([None, 1, 20])

    def job(group):
        reducer, results = Reducer(cap), []
        reducer.track(parameters := [torch.ones(2, requires_grad=True) for _ in range(6)])
        for ranks in used:
            loss = sum(parameters[i].sum() * 10**group.rank for i in ranks[group.rank])
            sums, headers = reducer.reduce(Peers.of(group), loss.backward, 1, overlap=True, header=group.rank)
            assert headers == [0, 1, 2] and all(parameter.grad is None for parameter in parameters)
            results.append({i: total[0].item() for i, total in sums.items()})
        return results

    expected = [
        {i: total for i in range(6) if (total := sum(10**rank for rank, own in enumerate(ranks) if i in own))}
        for ranks in used
    ]
    assert on_ranks(3, job) == [expected] * 3


def test_buckets_leave_during_backward_and_after_the_users_hooks():
    def job(group):
        events, launch = [], group.all_reduce_async
        group.all_reduce_async = lambda *args, **kwargs: (events.append("bucket"), launch(*args, **kwargs))[1]
        reducer, (a, b) = Reducer(cap_bytes=1), (torch.ones(1, requires_grad=True) for _ in range(2))
        reducer.track([a, b])
        for step in range(2):
            (hidden := a * 2).register_hook(lambda _: events.append("backward"))
            if step:
                b.register_post_accumulate_grad_hook(lambda parameter: events.append(parameter.grad.item()))
            reducer.reduce(Peers.of(group), (hidden * b).sum().backward, 1, overlap=True, orders=[(1, 0)])
        reducer.track([])
        return events, len(b._post_accumulate_grad_hooks)

    assert on_ranks(2, job) == [(["bucket", "backward", "bucket", 2, "bucket", "backward", "bucket"], 1)] * 2
