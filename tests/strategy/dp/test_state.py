"""A DP replica's Python state is its own, as a DDP rank's is."""

import random
import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Net, fails, run, same_as_one_device, samples
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from lightning_dpx import local

pytestmark = pytest.mark.parity

#: How to make some state, how a step advances it and gets a number, and how a hook resets it in place.
ADVANCING = {
    "torch.Generator": (torch.Generator, lambda g: torch.rand((), generator=g).item(), lambda g: g.manual_seed(5)),
    "random.Random": (lambda: random.Random(0), random.Random.random, lambda g: g.seed(5)),
    "numpy.Generator": (lambda: np.random.default_rng(0), lambda g: g.random(), lambda g: g.bit_generator.advance(9)),
    "numpy.RandomState": (lambda: np.random.RandomState(0), lambda g: g.rand(), lambda g: g.seed(5)),
    "array": (lambda: np.ones(1), lambda a: np.multiply(a, 0.9, out=a)[0], lambda a: a.fill(2)),
    "tensor": (lambda: torch.ones(1), lambda x: x.mul_(0.9).item(), lambda x: x.data.fill_(2)),
    "set": (set, lambda s: s.add(len(s)) or 1 / len(s), set.clear),
    "queue": (lambda: [1, 2, 3], lambda q: q.append(q.pop(0)) or 1 / q[0], list.reverse),
    "deque": (lambda: deque([1, 2, 3]), lambda q: q.rotate() or 1 / q[0], deque.reverse),
}


@pytest.mark.parametrize("kind", ADVANCING)
def test_state_advances_once_in_a_step_and_follows_hooks(kind):
    """The last batch of each epoch leaves two replicas without samples."""
    make, advance, reset = ADVANCING[kind]

    class Advancing(Net):
        def loss(self, batch):
            return super().loss(batch) * advance(self.state)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                reset(self.state)

    def job(on):
        module = Advancing()
        module.state = make()
        return on.fit(module, on.loader(samples(38)))

    same_as_one_device(job, "dp", 3)


#: How a step carries a value of its own shard over to the next step, and how a hook then resets it.
CARRIED = {
    "float": (float, float, lambda module: setattr(module, "held", 0.0)),
    "tensor": (torch.clone, float, lambda module: module.held.zero_()),
    "list": (lambda x: [x, 1], lambda held: float(held[0]), lambda module: module.held[0].zero_()),
    "dict": (lambda x: {"x": x}, lambda held: float(held["x"]), lambda module: module.held.update(x=0)),
    "object": (lambda x: SimpleNamespace(x=x), lambda held: float(held.x), lambda module: setattr(module.held, "x", 0)),
}


@pytest.mark.parametrize("kind", CARRIED)
def test_what_a_step_assigns_stays_its_replicas_as_in_ddp(kind):
    wrap, unwrap, reset = CARRIED[kind]

    class Carrying(Net):
        def __init__(self):
            super().__init__()
            self.held = None

        def loss(self, batch):
            before = 0 if self.held is None else unwrap(self.held)
            self.held = wrap(batch[0].mean() + before / 2)
            return super().loss([batch[0] + before, batch[1]])

        def on_train_epoch_end(self):
            reset(self)

    dp, ddp = (run(lambda on: on.fit(Carrying(), on.loader(samples(32))), mode)[0] for mode in ("dp", "ddp"))
    torch.testing.assert_close(dp, ddp, rtol=0, atol=1e-9)


def test_a_parameter_keeps_its_class():
    class Scaled(nn.Parameter):
        def __new__(cls, scale):
            parameter = super().__new__(cls, torch.ones(3))
            parameter.scale = scale
            return parameter

    class Penalized(Net):
        def __init__(self):
            super().__init__()
            self.extra = Scaled(2)

        def loss(self, batch):
            return super().loss(batch) + isinstance(self.extra, Scaled) * self.extra.scale * self.extra.square().sum()

    same_as_one_device(lambda on: on.fit(Penalized()), "dp")


def test_appended_items_come_back_from_wherever_the_list_is():
    class Storing(Net):
        def __init__(self):
            super().__init__()
            self.nested, self.by_label, self.norms = {}, defaultdict(list), []

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.net[2].bias.data[0] = batch_idx + 1

        def validation_step(self, batch, batch_idx):
            self.nested.setdefault("val", {}).setdefault("ids", []).extend(batch[2].tolist())
            for number, score in zip(batch[2].tolist(), self.net(batch[0])[:, 0].tolist()):
                self.by_label[number // 3 % 4].append(score)

    def job(on):
        on.trainer().validate(module := Storing(), on.loader(samples(27)))
        return module.nested, dict(module.by_label)

    same_as_one_device(job, "dp")


def test_what_a_backward_pass_appends_comes_back():
    class Watching(Net):
        def on_fit_start(self):
            self.sizes = []
            self.net[0].weight.register_hook(lambda gradient: self.sizes.append(gradient.numel()))

    assert run(lambda on: (on.fit(module := Watching(), max_steps=2), module.sizes)[1], "dp") == [[40] * 4]


def test_other_writes_are_replica_0s_and_evaluation_says_so():
    class Storing(Net):
        def __init__(self):
            super().__init__()
            self.by_id, self.rows, self.array, self.seen = {}, torch.zeros(16), np.zeros(16), set()
            self.count, self.grown, self.joined = 0, [], torch.zeros(0)

        def validation_step(self, batch, batch_idx):
            ids = batch[2].tolist()
            self.by_id.update(dict.fromkeys(ids, 1))
            self.seen.update(ids)
            self.rows[ids] = self.array[ids] = 1
            self.count += len(ids)
            self.grown = [*self.grown, *ids]
            self.joined = torch.cat([self.joined, batch[2].cpu()])

    def job(on):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            on.trainer().validate(m := Storing(), on.loader(samples(16)))
        for name in ("by_id", "rows", "array", "seen", "count", "grown", "joined"):
            assert sum(f"`self.{name}`" in str(warning.message) for warning in caught) == 1, name
        assert m.count == 8
        return [
            list(m.by_id),
            sorted(m.seen),
            m.grown,
            m.joined.tolist(),
            *(np.flatnonzero(x).tolist() for x in (m.rows, m.array)),
        ]

    assert run(job, "dp") == [[[0, 1, 2, 3, 8, 9, 10, 11]] * 6]


@pytest.mark.parametrize(
    ("write", "phrase"),
    [
        (lambda module: module.items.insert(0, 1.0 + len(module.items)), "`items`"),
        (lambda module: module.table.fill(1), "NumPy"),
    ],
)
def test_writes_that_would_be_blended_are_refused(write, phrase):
    class Writing(Net):
        def validation_step(self, batch, batch_idx):
            write(self)

    def job(on):
        module = Writing()
        module.items, module.table = [], np.zeros(1 << 18)
        on.trainer().validate(module, on.loader(samples()))

    fails(job, "dp", phrase, "ppend")


def test_rank_zero_only_runs_once_in_a_step_and_the_module_may_hold_its_strategy():
    calls = []

    class Printing(Net):
        def loss(self, batch):
            rank_zero_only(calls.append)(self.global_rank)
            assert self.held is self.trainer.strategy
            return super().loss(batch)

    def job(on):
        module, trainer = Printing(), on.trainer(max_steps=3)
        module.held = trainer.strategy
        trainer.fit(module, on.loader(samples(48)))
        return calls, type(rank_zero_only.rank)

    assert run(job, "dp", 3) == [([0, 0, 0], int)]


def logging(value, **options):
    class Returning(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "scores": self.net(batch[0]).detach()}

    def log(trainer, module, outputs, batch, batch_idx):
        module.log("value", value(outputs, batch), on_epoch=True, on_step=False, **options)

    def job(on):
        trainer = on.trainer(callbacks=[LambdaCallback(on_train_batch_end=log)])
        trainer.fit(Returning(), on.loader(samples(32)))
        return trainer.callback_metrics["value"]

    return job


@pytest.mark.parametrize(
    "value",
    [lambda _, batch: batch[0].mean(), lambda _, batch: batch[0].mean().item() * 2, lambda out, _: out["scores"].max()],
)
def test_a_training_hook_cannot_log_one_shards_value_for_the_batchs(value):
    fails(logging(value), "dp", "`on_train_batch_end` logs 'value'", "`training_step`")
    assert run(logging(value, rank_zero_only=True), "dp")[0].isfinite()


def test_a_training_hook_may_log_the_loss_after_a_look_at_the_batch():
    same_as_one_device(logging(lambda outputs, batch: outputs["loss"] * batch[0].square().dim()), "dp", tolerance=1e-6)


@pytest.mark.parametrize("of_data", [False, True])
def test_a_hooks_pass_reaches_the_gradients_only_under_local(of_data):
    class Adding(Net):
        def loss(self, batch):
            self.x = batch[0]
            return super().loss(batch)

        def on_after_backward(self):
            (self.net[0].weight[0] * (self.x.mean(0) if of_data else 0.1)).sum().backward()

    class Declared(Adding):
        on_after_backward = local()(Adding.on_after_backward)

    fails(lambda on: on.fit(Adding()), "dp", "`on_after_backward`", "local()")
    if not of_data:
        same_as_one_device(lambda on: on.fit(Declared()), "dp")
