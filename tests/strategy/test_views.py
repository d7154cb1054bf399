"""Hooks and callbacks see the global batch and the current parameters, and odd runs end well."""

import copy
import gc
import inspect
import pickle
import threading
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Manual, Net, On, both_modes, every_mode, fails, run, same_as_one_device, samples
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import PhaseMonitor, grad, loss_weight


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return batch[2]


@every_mode
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end", "on_validation_start"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_that_is_replaced_during_the_run(mode, hook, accumulate):
    class Growing(Validated):
        def __init__(self):
            super().__init__()
            self.points = nn.Parameter(torch.randn(4, 3))

        def loss(self, batch):
            return F.cross_entropy(self.net(batch[0]) * self.points.tanh().mean(0), batch[1])

        def split(self, *args):
            if self.global_step in (1, 2):
                self.trainer.optimizers[0].state.pop(self.points, None)
                self.points = nn.Parameter(torch.cat([self.points, self.points[:2] / 2]).detach())
                self.trainer.optimizers[0].param_groups[0]["params"][0] = self.points

    def job(on):
        setattr(Growing, hook, Growing.split)
        options = {"accumulate_grad_batches": accumulate, "val_check_interval": 1}
        return on.fit(Growing(), on.loader(samples(48)), on.loader(samples(1)), **options)

    same_as_one_device(job, mode)


@every_mode
@pytest.mark.parametrize("kind", ["tensor", "dict", "accumulating", "manual", "skipping"])
def test_the_loss_in_a_batchs_outputs_is_the_global_one(mode, kind):
    class Watched(Manual if kind == "manual" else Net):
        seen = []

        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            kept = [part[batch[2] > 3] for part in batch] if kind == "skipping" else batch
            loss = self.loss(kept) if len(kept[0]) else None
            return {"loss": loss, "more": 1} if kind == "dict" else loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(dict(outputs))

    def job(on):
        on.fit(Watched(), on.loader(samples(25)), accumulate_grad_batches=1 + (kind == "accumulating"))
        return Watched.seen

    same_as_one_device(job, mode)


@every_mode
def test_lr_find_sees_one_devices_losses(mode):
    def job(on):
        found = Tuner(on.trainer()).lr_find(Validated(), on.loader(samples(64)), num_training=12, update_attr=False)
        return [float(loss) for loss in found.results["loss"]]

    same_as_one_device(job, mode)


def test_throughput_in_dp_counts_every_shard():
    class Recording(pl.loggers.CSVLogger):
        rows = []

        def log_metrics(self, metrics, step=None):
            self.rows += [
                (key, value) for key, value in metrics.items() if key.endswith(("samples", "lengths", "/batches"))
            ]

    def job(on):
        monitor = ThroughputMonitor(lambda batch: len(batch[0]), lambda batch: batch[0].numel())
        options = {"callbacks": [monitor], "logger": Recording("logs"), "log_every_n_steps": 1}
        on.fit(Validated(), on.loader(samples()), on.loader(samples(13)), **options)
        return Recording.rows

    (expected,) = run(job, "plain")
    assert ("train/samples", 29) in expected and run(job, "dp") == [expected]


@every_mode
@pytest.mark.parametrize("how", ["backward", "grad", "sparse"])
def test_a_parameter_that_only_weightless_samples_reach_gets_zeros(mode, how):
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(29, 3, sparse=how == "sparse")
            self.seen, self.slopes = [], {1: None}

        def training_step(self, batch, batch_idx):
            x, y, numbers = batch
            ignored = numbers // 4 == 3
            logits = self.net(x) + (self.table(numbers) * ignored[:, None] if ignored.any() else 0)
            loss_weight((~ignored).sum())
            loss = F.cross_entropy(logits, y.masked_fill(ignored, -100))
            if how == "grad":
                self.slopes[batch_idx] = grad(loss, self.table.weight, retain_graph=True, allow_unused=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            gradient = self.table.weight.grad
            self.seen.append(gradient if gradient is None else (gradient.is_sparse, gradient.to_dense().clone()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1 * (how != "sparse"))

    def job(on):
        weights = on.fit(module := Masked(), on.loader(samples(24)))
        return weights, module.seen, module.slopes[1]

    same_as_one_device(job, mode)


@pytest.mark.parametrize("mode", ["single", "dp", "ddp", "torch"])
@pytest.mark.parametrize("where", ["on_after_backward", "backward", "callback"])
def test_clipping_after_each_backward_pass_of_a_window(mode, where):
    def clip(module):
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)

    def backward(module, loss):
        loss.backward()
        clip(module)

    def job(on):
        hooks = {"on_after_backward": clip, "backward": backward}
        module = type("Clipping", (Net,), {where: hooks.get(where)})()
        callback = pl.callbacks.LambdaCallback(on_after_backward=lambda trainer, module: clip(module))
        return on.fit(module, accumulate_grad_batches=3, callbacks=[callback] * (where == "callback"))

    same_as_one_device(job, mode)


@every_mode
def test_such_a_hook_keeps_loss_weights_window(mode):
    class Tokens(Net):
        def training_step(self, batch, batch_idx):
            loss_weight((batch[1] > 0).sum())
            return self.loss(batch, ignore_index=0)

        def on_after_backward(self):
            pass

    def job(on):
        return on.fit(Tokens(), on.loader(samples(48), 8 if on.plain else 4), accumulate_grad_batches=2 - on.plain)

    same_as_one_device(job, mode)


def test_ranks_with_different_learning_rates_are_told_so():
    class Uneven(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1 * (1 + self.global_rank))

    fails(lambda on: on.fit(Uneven()), "ddp", "`lr` in group 0 of `SGD` is 0.1 on rank 0 and 0.2 on rank 1")


@every_mode
@pytest.mark.parametrize("bucket_cap_mb", [25, 1e-5])
def test_conjugated_weights(mode, bucket_cap_mb):
    class Complex(Net):
        def __init__(self):
            super().__init__(nn.Linear(5, 3, dtype=torch.cdouble))
            self.gain = nn.Parameter(torch.randn(3, dtype=torch.cdouble))
            self.register_buffer("turn", torch.randn(3, dtype=torch.cdouble).conj())

        def loss(self, batch):
            return F.cross_entropy((self.net(torch.fft.fft(batch[0])) * self.gain.conj() * self.turn).abs(), batch[1])

    same_as_one_device(lambda on: on.fit(Complex(), precision=32, dpx={"bucket_cap_mb": bucket_cap_mb}), mode)


@every_mode
@pytest.mark.parametrize("skipped", [4, 8])
def test_loss_scaling_after_validate_and_after_a_first_step_without_a_loss(mode, skipped):
    class Skipping(Validated):
        def training_step(self, batch, batch_idx):
            kept = (batch[2] < 8 - skipped) | (batch[2] >= 8)
            return self.loss([part[kept] for part in batch]) if kept.any() else None

    def job(on):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        trainer, module = on.trainer(precision=None, plugins=plugin), Skipping().double()
        trainer.validate(module, on.loader(samples(8)))
        trainer.fit(module, on.loader(samples(16)))
        return module.state_dict()

    same_as_one_device(job, mode)


@pytest.mark.parametrize("mode", ["single", "dp"])
def test_a_checkpoint_of_a_module_that_has_never_run(mode):
    def job(on):
        (trainer := on.trainer()).strategy.connect(Net())
        trainer.save_checkpoint("new.ckpt")
        return torch.load("new.ckpt")["state_dict"]

    same_as_one_device(job, mode)


def ours_within(root):
    """The types of this package's objects that can be reached from `root`, short of a strategy or a monitor."""
    found, seen, stack = set(), set(), [root]
    while stack:
        if id(item := stack.pop()) in seen or isinstance(item, type | type(pl) | pl.strategies.Strategy | PhaseMonitor):
            continue
        seen.add(id(item))
        if inspect.ismethod(item) and isinstance(item.__self__, pl.strategies.Strategy):
            continue
        owner = item if isinstance(item, type(ours_within)) else type(item)
        if str(owner.__module__).startswith("lightning_dpx"):
            found.add(owner.__qualname__)
        elif owner is not item:
            stack += gc.get_referents(item)
    return found


@every_mode
@pytest.mark.parametrize("fails_midway", [False, True])
def test_nothing_of_ours_is_left_behind(mode, fails_midway):
    class Failing(Validated):
        def on_validation_start(self):
            if fails_midway and self.global_step:
                raise KeyError

    def job(on):
        def surroundings():
            hooks = nn.modules.module._global_parameter_registration_hooks
            threads = {thread.name for thread in threading.enumerate() if thread.name.startswith("dpx")}
            return list(warnings.filters), len(hooks), threads, len(dist.distributed_c10d._world.pg_map) > 1

        On("plain", 2).fit(Net())
        trainer, module, before = on.trainer({"second_order": True}), Failing(), surroundings()
        loaders = DataLoader(samples(), batch_sampler=[[0, 1], [2, 3, 4], [5, 6]]), on.loader(samples(9), num_workers=1)
        trainer.predict(module, loaders[1])
        try:
            trainer.fit(module, *loaders)
        except KeyError:
            assert fails_midway
        return ours_within((trainer, loaders)), surroundings() == before

    for result in run(job, mode):
        assert result == (set(), True)


@every_mode
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_trainer_can_be_copied_after_fit(mode, duplicate):
    def job(on):
        (trainer := on.trainer()).fit(Validated(), on.loader(samples()), on.loader(samples(9)))
        return duplicate(trainer).global_step

    same_as_one_device(job, mode)


@every_mode
def test_a_step_raises_once_the_autograd_patch_is_gone(mode):
    class Unpatching(Net):
        def on_train_epoch_end(self):
            torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward

    fails(lambda on: on.fit(Unpatching()), mode, "has replaced `torch.autograd._engine_run_backward`")


@both_modes
def test_a_wrapper_around_the_autograd_patch_does_no_harm(mode):
    class Wrapping(Net):
        def on_train_epoch_end(self):
            inner = torch.autograd._engine_run_backward
            torch.autograd._engine_run_backward = lambda *args, **kwargs: inner(*args, **kwargs)

    same_as_one_device(lambda on: on.fit(Wrapping()), mode)


def test_no_process_group_is_left_for_a_forked_worker_to_collect():
    class Collecting(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            gc.collect()
            return samples()[index]

    def job(on):
        gc.disable()
        return [on.trainer().validate(Validated(), on.loader(Collecting(), num_workers=1)) for _ in range(2)]

    same_as_one_device(job, "ddp")
