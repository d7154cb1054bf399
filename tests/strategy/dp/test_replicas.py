"""What is particular to replicas that are threads."""

import threading
import time
from collections import defaultdict
from functools import cached_property

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from harness import Manual, Net, fails, mlp, run, same_as_one_device, samples
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics import SumMetric

from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica

pytestmark = pytest.mark.parity


def test_replicas_persist_and_run_side_by_side():
    barrier, seen = threading.Barrier(3), set()

    class Meeting(Net):
        def training_step(self, batch, batch_idx):
            barrier.wait(10)
            seen.add((threading.get_ident(), id(self), next(self.parameters()).data_ptr(), self.device.type))
            return self.loss(batch)

    def job(on):
        on.fit(Meeting(), on.loader(samples(48)))
        return [len(set(column)) for column in zip(*seen)]

    assert run(job, "dp", 3) == [[3, 3, 3, 1]]


@pytest.mark.cpu
@pytest.mark.parametrize("pause_s", [0, 1.5])
def test_the_profiler_holds_up_replicas_that_need_each_other_only_briefly(pause_s):
    """It has them take turns in some steps. Neither an earlier hold-up nor a pause between steps prolongs that."""
    barrier = threading.Barrier(4)

    class Meeting(Net):
        def on_train_batch_start(self, batch, batch_idx):
            time.sleep(pause_s * (batch_idx == 1))

        def training_step(self, batch, batch_idx):
            if self.trainer.num_devices > 1:
                barrier.wait(10)
            return self.loss(batch)

    same_as_one_device(lambda on: on.fit(Meeting(), on.loader(samples(48))), "dp", 4)


@pytest.mark.parametrize("base", [Net, Manual])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_reaches_the_user_with_its_traceback(base, rank, where):
    def explode(*args):
        raise KeyError("planted")

    class Failing(base):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.global_rank == rank and self.global_step == 2:
                explode() if where == "forward" else loss.register_hook(explode)
            return loss

    def job(on):
        with pytest.raises(KeyError, match="planted") as caught:
            on.fit(Failing(), on.loader(samples(48)))
        return [entry.name for entry in caught.traceback][-1], [t for t in threading.enumerate() if "dpx" in t.name]

    assert run(job, "dp", 3) == [("explode", [])]


@pytest.mark.cpu
def test_a_follower_that_reaches_the_primarys_weights_is_caught():
    class Capturing(Net):
        def __init__(self):
            super().__init__()
            self.call = lambda x: self.net(x)

        def loss(self, batch):
            return F.cross_entropy(self.call(batch[0]), batch[1])

    fails(lambda on: on.fit(Capturing(), max_steps=1), "dp", "lambda", "of the original module")


def test_editing_the_batch_in_on_train_batch_start_raises():
    class Editing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].mul_(2)

    fails(lambda on: on.fit(Editing()), "dp", "on_after_batch_transfer")


def test_batch_hooks_run_once_with_the_first_shard_and_the_global_loss():
    calls = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "numbers": batch[2]}

        def on_train_batch_start(self, batch, batch_idx):
            self.expected = self.loss([x.to(self.device) for x in samples(13)[:8]]).item()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["loss"].item() == pytest.approx(self.expected)
            assert torch.equal(outputs["numbers"], batch[2])
            calls.append(batch[2].tolist())

    def job(on):
        on.fit(Watching(), on.loader(samples(13)), max_steps=1)
        return calls

    assert run(job, "dp") == [[[0, 1, 2, 3]]]


@pytest.mark.cpu
def test_what_hooks_change_reaches_the_followers():
    class Helper:
        def __init__(self):
            self.shift, self.lock = torch.zeros(5), threading.Lock()

    class Changing(Net):
        def __init__(self):
            super().__init__(mlp(nn.Identity()))
            self.scale, self.weights, self.table, self.helper = 1.0, [1.0, 1.0], {"a": [0.0]}, Helper()
            self.bias, self.layers, self.features = torch.zeros(3), [self.net], {}
            self.net[0].register_forward_hook(lambda module, x, y: self.features.update(hidden=y))
            self.method = self.net.forward

        def on_train_batch_start(self, batch, batch_idx):
            self.scale *= 0.9
            self.weights[1] += 0.1
            self.table["a"][0] += 0.01
            self.bias.add_(torch.tensor([0.1, 0, 0]))
            self.helper.shift = self.helper.shift + 0.1
            if self.global_step == 3:
                self.net[1] = nn.Linear(8, 8).double()
                self.optimizers().add_param_group({"params": self.net[1].parameters()})

        def training_step(self, batch, batch_idx):
            logits = self.layers[0](batch[0] + self.helper.shift) + self.method(batch[0]) + self.bias
            extra = self.features["hidden"].square().mean() * self.table["a"][0]
            return F.cross_entropy(logits, batch[1]) * self.scale * self.weights[1] + extra

    same_as_one_device(lambda on: on.fit(Changing()), "dp", 3)


def test_state_carried_between_steps_stays_with_its_shard():
    class Recurrent(Net):
        hidden = None

        def training_step(self, batch, batch_idx):
            x = batch[0] if self.hidden is None else batch[0] + self.hidden
            self.hidden = x.tanh()
            return self.loss([x, batch[1]])

        def on_train_epoch_end(self):
            self.hidden = None

    same_as_one_device(lambda on: on.fit(Recurrent(), on.loader(samples(32))), "dp")


def test_checkpointed_dropout_is_recomputed_with_its_own_mask():
    class Dropping(Net):
        def training_step(self, batch, batch_idx):
            masks = []

            def block(x):
                masks.append(torch.stack([torch.rand(2000, dtype=torch.float64).sum() for _ in range(30)]))
                assert torch.equal(masks[0], masks[-1])
                return self.net(x)

            return F.cross_entropy(checkpoint(block, batch[0], use_reentrant=False), batch[1])

    same_as_one_device(lambda on: on.fit(Dropping(), on.loader(samples(200))), "dp", 3)


def test_a_mirror_merges_growth_and_lets_go_of_what_the_original_drops():
    module = nn.Linear(2, 2)
    module.rows, module.named = [], defaultdict(list)
    mirror = ModuleReplica(module, torch.device("cpu"), torch.device("cpu"))
    for step in range(600):
        mirror.refresh_state()
        for replica, number in ((module, 2 * step), (mirror.root, 2 * step + 1)):
            assert len(replica.rows) == 2 * step
            replica.rows.append(torch.tensor(number))
            replica.named["all"].append(number)
        mirror.collect()
    assert torch.stack(module.rows).tolist() == module.named["all"] == list(range(1200))
    module.rows.clear()
    mirror.refresh_state()
    assert mirror.root.rows == [] and len(mirror._links) < 40


def test_a_mirror_on_another_device_holds_nothing_of_the_primarys():
    module = Net(mlp(nn.BatchNorm1d(8), nn.utils.weight_norm(nn.Linear(8, 8))))
    module.mask, module.parts = torch.ones(3), (torch.ones(1), [module.net])
    twin = ModuleReplica(module, torch.device("cpu"), torch.device("meta")).root
    tensors = [*twin.parameters(), *twin.buffers(), twin.mask, twin.parts[0], twin.net[2].weight]
    assert {tensor.device.type for tensor in tensors} == {twin.device.type} == {"meta"}
    assert twin.parts[1][0] is twin.net


def test_what_a_step_builds_once_and_keeps_is_not_merged_as_appends_are():
    class Caching(Net):
        @cached_property
        def scales(self):
            return [0.1, 0.2]

        def training_step(self, batch, batch_idx):
            if not hasattr(self, "matrices"):
                self.matrices = [(name, p) for name, p in self.named_parameters() if p.dim() > 1]
                self.groups = {"layers": [self.net[0]]}
            penalty = sum(p.square().sum() for _, p in self.matrices)
            return self.loss(batch) + sum(self.scales) * (penalty + sum(x.bias.sum() for x in self.groups["layers"]))

    same_as_one_device(lambda on: on.fit(Caching()), "dp", 3)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["attribute", "dict", "ModuleDict"])
def test_a_metric_that_the_step_creates_is_refused(kind):
    class Lazy(Net):
        def validation_step(self, batch, batch_idx):
            if not batch_idx and kind == "attribute":
                self.total = SumMetric()
            elif not batch_idx:
                self.held["total"] = SumMetric()
            (self.total if kind == "attribute" else self.held["total"]).update(batch[0])

    def job(on):
        module = Lazy()
        module.held = {} if kind == "dict" else nn.ModuleDict()
        on.trainer().validate(module, on.loader(samples()))

    fails(job, "dp", "'total'", "`setup`")


def test_plain_objects_change_once_in_a_step_and_hook_objects_keep_their_replicas_values():
    class Annealer:
        def __init__(self):
            self.value = 1.0

    class Catcher:
        def __call__(self, module, x, y):
            self.output = y

    class Annealed(Net):
        def __init__(self, rate=1.0):
            super().__init__()
            self.save_hyperparameters()
            self.annealer, self.catcher, self.shift = Annealer(), Catcher(), torch.zeros(5)
            self.net[0].register_forward_hook(self.catcher)
            self.handle = self.net[0].weight.register_hook(lambda gradient: gradient * 0)

        def on_train_batch_end(self, *args):
            self.shift.data += 0.1
            if self.global_step == 2:
                self.handle.remove()

        def training_step(self, batch, batch_idx):
            self.annealer.value *= 0.9
            self.hparams.rate *= 0.9
            loss = self.loss([batch[0] + self.shift.to(self.device), batch[1]]) + self.catcher.output.square().mean()
            return loss * self.annealer.value * self.hparams.rate

    same_as_one_device(lambda on: on.fit(Annealed()), "dp", 3)


@pytest.mark.parametrize("mode", ["dp", "ddp"])
def test_the_module_can_be_pickled_from_a_hook(mode):
    def job(on):
        saving = pl.callbacks.LambdaCallback(
            on_train_epoch_end=lambda t, module: torch.save(module, f"{t.global_rank}.pt")
        )
        on.fit(Net(), callbacks=[saving])
        return torch.load(
            f"{torch.distributed.get_rank() if on.mode == 'ddp' else 0}.pt", weights_only=False
        ).state_dict()

    same_as_one_device(job, mode)
