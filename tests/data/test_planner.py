"""Seeded properties of the planner, and of the tuner against simulated devices."""

import random
from itertools import chain, combinations, pairwise

import numpy as np
import pytest

from lightning_dpx.data.plan import shard_sizes
from lightning_dpx.data.planner import Tuning, plan_batch
from lightning_dpx.data.tuner import Call, Meter, Tuner


def drawn(seed):
    rng = random.Random(seed)
    replicas, samples = rng.choice([1, 2, 2, 3, 8]), rng.choice([1, 2, 3, 5, 9, 32, 100])
    kinds = [lambda: rng.lognormvariate(3, 1), lambda: 7, lambda: rng.randrange(3), lambda: rng.choice([99, 100, 100])]
    lengths = np.floor([kind() for kind in [rng.choice(kinds)] for _ in range(samples)])
    return rng, shard_sizes(samples, replicas, singles=True), lengths


def padded(run, lengths):
    return len(run) * max(1, lengths[run].max())


def work(plan, lengths, call_cost=0):
    return [sum(padded(run, lengths) + call_cost for run in runs) for runs in plan]


@pytest.mark.parametrize("chunk", range(4))
def test_every_sample_is_planned_once_and_within_every_limit(chunk):
    for seed in range(250 * chunk, 250 * (chunk + 1)):
        rng, even, lengths = drawn(seed)
        most, speeds = rng.choice([None, None, 1, 3, 16]), rng.choice([None, tuple(rng.uniform(0.05, 1) for _ in even)])
        tuning, least = Tuning(speeds, None if most else rng.choice([None, 1, 40, 1e4])), rng.choice([1, 1, 2])
        plan = plan_batch(even, lengths if (by_length := rng.random() < 0.8) else None, most, tuning, least)
        runs = list(chain(*plan))
        assert sorted(chain(*runs)) == list(range(sum(even))), seed
        assert [bool(own) for own in plan] == [bool(size) for size in even] and all(runs), seed
        assert all(
            sum(map(len, own)) >= min(least, size) for own, size in zip(plan, even) if min(filter(None, even)) >= least
        ), seed
        assert not most or max(map(len, runs)) <= most, seed
        assert most or tuning.call_cost or max(map(len, plan)) == 1, seed
        if by_length and not speeds:
            assert max(padded(run, lengths) for run in runs) <= max(even) * max(1, lengths.max()), seed
        if not by_length:
            assert list(chain(*runs)) == list(range(sum(even))), seed


def test_rounding_loses_no_sample():
    """Measured call costs are not round, and neither are lengths in seconds."""
    for seed in range(2000):
        rng, even, lengths = drawn(seed)
        lengths = lengths * rng.choice([1, rng.uniform(1, 2)])
        plan = plan_batch(even, lengths, tuning=Tuning(None, rng.choice([None, 10 ** rng.uniform(-1, 3)])))
        runs = list(chain(*plan))
        assert sorted(chain(*runs)) == list(range(sum(even))), seed
        assert max(padded(run, lengths) for run in runs) <= max(even) * max(1, lengths.max()) + 1e-6, seed


def test_one_cut_for_each_replica_is_the_best_there_is():
    for seed in range(300):
        rng, even, lengths = drawn(seed)
        if sum(even) <= 9 and len(even) <= 3 and all(even):
            speeds, order = np.array([rng.choice([1, 1, 0.3]) for _ in even]), np.argsort(-lengths).tolist()
            splits = (
                [[order[a:b]] for a, b in pairwise([0, *ends, sum(even)])]
                for ends in combinations(range(1, sum(even)), len(even) - 1)
            )
            best = min(max(work(split, lengths) / speeds) for split in splits)
            found = plan_batch(even, lengths, tuning=Tuning(tuple(speeds)))
            assert max(work(found, lengths) / speeds) <= 1.01 * best, seed


def test_on_natural_lengths_replicas_get_equal_work_and_cuts_pay_for_their_calls():
    lengths = np.random.default_rng(0).lognormal(3.2, 0.9, 4096).clip(1, 256).round()
    whole, cheap, dear = (plan_batch([64] * 64, lengths, tuning=Tuning(None, cost)) for cost in (None, 30, 1e9))
    assert max(work(whole, lengths)) < 1.15 * lengths.sum() / 64 and max(map(len, dear)) == 1
    assert max(work(cheap, lengths, 30)) <= max(work(whole, lengths, 30)) * 1.02
    few = lengths[:32]
    one, several = (max(work(plan_batch([16, 16], few, tuning=Tuning(None, c)), few, 30)) for c in (None, 30))
    assert several < 0.85 * one


def simulated(seconds_of, steps, noise, seed=0, replicas=2):
    """Each step's shard sizes, of 32 samples for each replica."""
    rng, tuner, meters, sizes = (
        random.Random(seed),
        Tuner(replicas, True, Tuning()),
        [Meter(False) for _ in range(replicas)],
        [],
    )
    for step in range(steps):
        sizes.append([len(runs[0]) for runs in plan_batch([32] * replicas, tuning=tuner.tuning)])
        for rank, (meter, size) in enumerate(zip(meters, sizes[-1])):
            meter.add_step([Call(size, seconds_of(step, rank, size) * rng.lognormvariate(0, noise))])
        tuner.update([meter.read() for meter in meters])
    return sizes


@pytest.mark.parametrize("seed", range(5))
def test_balance_settles_follows_a_change_and_leaves_equal_devices_alone(seed):
    def seconds(step, rank, size):
        return (4 + size) * (3 if rank == 1 and step < 100 else 2 if rank == 0 and step >= 200 else 1)

    sizes = simulated(seconds, 300, 0.03, seed)
    for steps, best in ((range(30, 100), 50), (range(135, 200), 32), (range(230, 300), 20)):
        assert all(abs(sizes[step][0] - best) <= 2 for step in steps), sizes
        assert len({tuple(sizes[step]) for step in steps}) <= 2
    for replicas in (2, 16):
        equal = simulated(lambda step, rank, size: 4 + size, 300, 0.05, seed, replicas)
        assert np.mean([max(step) for step in equal]) < 32.5
