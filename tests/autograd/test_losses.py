"""With threads as ranks: each loss of the catalog, over several steps, beside the same loss of the whole batch."""

import pytest
import torch
from loss_catalog import BY_DIVISOR, BY_SAMPLES, FLAWED, UNSEEN_VALUES
from threads_as_ranks import on_ranks
from torch.utils.checkpoint import checkpoint

from lightning_dpx import gather, grad, hvp
from lightning_dpx.autograd.interceptor import BackwardInterceptor, route
from lightning_dpx.autograd.loss.shares import global_value
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers, Replica, Step
from lightning_dpx.compat.autograd import EnginePatch
from lightning_dpx.compat.nodes import keeping_operands
from lightning_dpx.data.plan import cut

CPU = torch.device("cpu")
EVEN = [(4, 4, 4)] * 6
UNEVEN = [(4, 4, 4), (4, 4, 4), (5, 3, 2), (3, 2, 0), (2, 1, 1), (4, 4, 4)]
SHORT_FIRST = [(5, 2, 1), (5, 5, 5), (5, 5, 5), (2, 2, 2), (1, 1, 1)]


def batch(step, counts):
    """Its first label is the rarest, so that the whole batch always has something to count."""
    generator, rows = torch.Generator().manual_seed(step), sum(counts)
    x, t = (torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (5, 3))
    y = torch.randint(3, (rows,), generator=generator)
    y[0], t[0, 0] = 2, 1
    return x, y, t


def new_weights():
    return torch.nn.Parameter(torch.randn(5, 3, generator=torch.Generator().manual_seed(9), dtype=torch.float64))


def loss_on(function, weights, x, y, t):
    return function((x @ weights).tanh(), y, t, weights)


def backward(interceptor, loss, weights):
    interceptor.replica.losses.announce(loss, scalings=1)
    with interceptor.via_lightning():
        (loss / 1).backward()
    gradient, weights.grad = weights.grad, None
    return gradient


def on_replicas(function, steps, differentiate=backward):
    """Each step's derivative on rank 0, each step's global loss, the flaws, and how many messages came before a
    pass."""

    def on_rank(group):
        replica = Replica(CPU, Peers.of(group), loss_reduction="auto")
        interceptor, seen = BackwardInterceptor(replica, Reducer(cap_bytes=8)), []
        interceptor.reducer.track([weights := new_weights()])
        purposes, all_gather = [], group.all_gather_checked
        group.all_gather_checked = lambda *args: (purposes.append(args[0]), all_gather(*args))[1]
        for number, counts in enumerate(steps):
            with interceptor.active(), replica.among(Peers.of(group, counts)):
                interceptor.begin_step(Step(number, checks_drift=True))
                shard = (cut(x, counts)[group.rank if counts[group.rank] else 0] for x in batch(number, counts))
                loss = loss_on(function, weights, *shard)
                read = replica.read_loss(loss)
                seen.append((differentiate(interceptor, loss, weights), read, loss.detach().reshape(())))
        return seen, replica.losses.flaws, purposes.count("a backward pass")

    with EnginePatch(route), keeping_operands():
        ranks = on_ranks(len(steps[0]), on_rank)
    values = []
    for counts, *shards in zip(steps, *(seen for seen, _, _ in ranks)):
        value = global_value([read for _, read, _ in shards], counts, CPU)
        values.append(sum(n * own for n, (*_, own) in zip(counts, shards)) / sum(counts) if value is None else value)
    return [derivative for derivative, _, _ in ranks[0][0]], values, set(ranks[0][1]), ranks[0][2]


def on_one_device(function, steps, differentiate=lambda loss, weights: torch.autograd.grad(loss, weights)[0]):
    weights = new_weights()
    losses = [loss_on(function, weights, *batch(*step)) for step in enumerate(steps)]
    return [differentiate(loss, weights) for loss in losses], [loss.detach().reshape(()) for loss in losses]


def assert_close(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", [*BY_DIVISOR, *UNSEEN_VALUES, *BY_SAMPLES])
def test_a_loss_has_one_devices_gradient_and_value_and_no_flaw(name):
    function = (BY_DIVISOR | UNSEEN_VALUES | BY_SAMPLES)[name]
    for steps in (EVEN, UNEVEN, SHORT_FIRST):
        gradients, values, flaws, _ = on_replicas(function, steps)
        expected_gradients, expected_values = on_one_device(function, steps)
        assert_close(gradients, expected_gradients)
        if name not in UNSEEN_VALUES:
            assert_close(values, expected_values)
        assert not flaws


@pytest.mark.parametrize("name", FLAWED)
def test_a_flaw_is_noticed(name):
    flaw, function = FLAWED[name]
    assert on_replicas(function, EVEN)[2] == {flaw}


@pytest.mark.parametrize("name", ["root", "Dice", "scaled sum", "matched moments"])
def test_on_gathered_values_it_is_none(name):
    def gathered(o, y, t, w):
        return FLAWED[name][1](gather(o), gather(y), gather(t), w)

    gradients, _, flaws, _ = on_replicas(gathered, EVEN)
    assert_close(gradients, on_one_device(gathered, EVEN)[0])
    assert not flaws


@pytest.mark.parametrize("gathers", ["outputs", "inputs"])
def test_a_sum_that_every_replica_takes_over_the_whole_batch_counts_once(gathers):
    def summed(o, y, t, w):
        return torch.nn.functional.mse_loss(
            gather(o) if gathers == "outputs" else gather(t) @ w[:3], gather(t), reduction="sum"
        )

    assert_close(on_replicas(summed, UNEVEN)[0], on_one_device(summed, UNEVEN)[0])


def test_a_loss_that_the_user_has_weighed_already_stays_right():
    def weighed(o, y, t, w):
        own = o.new_tensor([1.0, 3, 10])[y].sum()
        return BY_DIVISOR["class weights"](o, y, t, w) * own / gather(own).mean()

    assert_close(on_replicas(weighed, EVEN)[0], on_one_device(weighed, EVEN)[0])


@pytest.mark.parametrize("name", ["class weights", "smoothing", "selected", "with a root of the weights", "summed"])
def test_with_one_divisor_no_message_comes_before_the_pass(name):
    assert on_replicas(BY_DIVISOR[name], [(9, 9)] * 4)[3] == 1  # the first step's


@pytest.mark.parametrize("later", ["two means", "summed", "selected"])
def test_a_loss_may_change_during_the_run(later):
    def changing(o, y, t, w):
        return BY_DIVISOR[later if len(o) % 5 == 0 else "ignored labels"](o, y, t, w)

    steps = [(4, 4), (4, 4), (5, 5), (4, 4)]
    assert_close(on_replicas(changing, steps)[0], on_one_device(changing, steps)[0])


@pytest.mark.parametrize("name", ["ignored labels", "sum over count", "two means", "a sum, a mean and a penalty"])
def test_second_derivatives(name):
    def both(loss, weights):
        (slope,) = grad(loss, weights, create_graph=True)
        return hvp(loss, weights, torch.ones_like(weights)), grad(slope.square().sum() + loss, weights)

    found = on_replicas(BY_DIVISOR[name], UNEVEN, lambda _, *args: both(*args))
    assert_close(found[0], on_one_device(BY_DIVISOR[name], UNEVEN, both)[0])


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"), reason="this torch hides checkpoints")
def test_reading_a_checkpointed_loss_does_not_run_it_again():
    calls = []

    def checkpointed(o, y, t, w):
        return checkpoint(lambda o: (calls.append(1), BY_SAMPLES["plain"](o, y, t, w))[1], o, use_reentrant=False)

    gradients = on_replicas(checkpointed, [(4, 3)])[0]
    assert len(calls) == 4  # forward and backward, on each rank
    assert_close(gradients, on_one_device(checkpointed, [(4, 3)])[0])
