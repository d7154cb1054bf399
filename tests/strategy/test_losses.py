"""Losses that are no plain mean over samples, in real runs with default options."""

import os
import warnings

import pytest
import torch
from harness import Manual, Net, both_modes, every_mode, mlp, run, same_as_one_device, samples
from lightning.pytorch.plugins import MixedPrecision
from loss_catalog import BY_DIVISOR, BY_SAMPLES, FLAWED
from torch import nn
from torch.utils.data import default_collate

from lightning_dpx import PhaseMonitor, gather, loss_weight
from lightning_dpx.optim import NewtonCG

pytestmark = pytest.mark.parity


def with_losses(*names, base=Net):
    """Each epoch has the next loss. It keeps what hooks and the logger get of it."""

    class Module(base):
        seen = []  # not the module's own list, which would lose what is appended on a dummy batch

        def loss(self, batch):
            function = (BY_DIVISOR | BY_SAMPLES)[names[self.current_epoch % len(names)]]
            loss = function(self.net(batch[0]).tanh(), batch[1], batch[0][:, :3], self.net[0].weight)
            self.log("loss", loss, on_epoch=True)
            self.log("for_the_epoch", loss.detach(), on_step=False, on_epoch=True)
            return loss

        def on_train_batch_end(self, outputs, *args):
            self.seen.extend([outputs["loss"].item()] if self.automatic_optimization else [])

        def on_train_batch_start(self, *args):
            self.seen.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})

    return Module


def outcome(on, module, rows=43, **options):
    """Every global batch has something to count, and many a shard has nothing."""
    data, size = samples(rows), on.batch(3) * (1 if on.alone else on.devices)
    data.tensors[0][::size, 0], data.tensors[1][::size] = 1, 2
    return on.fit(module, on.loader(data, 3), **options), module.seen


@pytest.mark.parametrize("mode", ["dp", "torch", "ddp"])
@pytest.mark.parametrize(
    "names",
    [
        ["summed", "plain"],
        ["selected", "a sum, a mean and a penalty", "loop"],
        ["class weights", "two means", "clamped count", "smoothing", "a class of no weight", "with a penalty"],
    ],
    ids=lambda names: names[0],
)
def test_weights_hooks_and_logs_are_one_devices(mode, names):
    def job(on):
        return outcome(on, with_losses(*names)(), max_epochs=len(names) + 1, gradient_clip_val=3)

    same_as_one_device(job, mode, tolerance=1e-6)  # Lightning adds up an epoch's values in float32


@both_modes
def test_under_accumulation_and_loss_scaling(mode):
    def job(on):
        scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cuda" if on.cuda else "cpu", 4))
        module = with_losses("ignored labels", "summed", "two means")().double()
        return outcome(on, module, accumulate_grad_batches=3, max_epochs=3, precision=None, plugins=scaling)

    same_as_one_device(job, mode, tolerance=1e-6)


@both_modes
def test_under_manual_optimization_and_with_a_line_search(mode):
    class Searching(Manual):
        def training_step(self, batch, batch_idx):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            return self.optimizers().step(closure=closure).detach()

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def job(on):
        names = ("class weights", "two means")
        return [outcome(on, with_losses(*names, base=base)(), 13) for base in (Manual, Searching)]

    same_as_one_device(job, mode, tolerance=1e-6)


@both_modes
def test_with_second_derivatives_and_synchronized_batchnorm(mode):
    class Newton(Net):
        def configure_optimizers(self):
            return NewtonCG(self.parameters(), max_iter=2)

    def job(on):
        module = with_losses("sum over count", "two means", base=Newton)(mlp(nn.BatchNorm1d(8)))
        return outcome(on, module, 18, sync_batchnorm=True)[0]

    (expected,) = run(job, "single")
    for result in run(job, mode):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-8)


@both_modes
def test_the_hook_before_backward_gets_the_global_loss(mode):
    class Hooked(with_losses("class weights")):
        def on_before_backward(self, loss):
            self.seen.append(loss.item())

    same_as_one_device(lambda on: outcome(on, Hooked(), accumulate_grad_batches=2), mode, tolerance=1e-6)


@both_modes
def test_a_collate_fn_that_drops_rows(mode):
    def readable(rows):
        return default_collate([row for row in rows if row[2] % 5 != 1])

    same_as_one_device(lambda on: on.fit(Net(), on.loader(samples(32), collate_fn=readable)), mode)


@pytest.mark.cpu
@both_modes
def test_an_explicit_reduction_keeps_its_meaning(mode):
    class Halves(Net):
        def loss(self, batch):
            parts = zip(*(x.chunk(2 if self.trainer.world_size == 1 else 1) for x in batch))
            losses = [Net.loss(self, part, weight=torch.tensor([1.0, 3, 10]).double()) for part in parts]
            return sum(losses) / len(losses)

    same_as_one_device(lambda on: on.fit(Halves(), on.loader(samples(32)), dpx={"loss_reduction": "mean"}), mode, 2)


def said(on, module, validates=False, **options):
    """The causes in the report, and those printed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaders = [on.loader(samples(30))] * (1 + validates)
        on.fit(module, *loaders, callbacks=[monitor := PhaseMonitor()], **options)
    printed = [str(warning.message) for warning in caught if "differs from one device's" in str(warning.message)]
    assert len(printed) == len(set(printed))
    assert all(each["message"] in " ".join(str(monitor.report).split()) for each in monitor.report["differences"])
    return [each["cause"] for each in monitor.report["differences"]], len(printed)


class Keeping(Net):
    """All of this is the same on every replica, or matters to none."""

    def __init__(self):
        super().__init__(mlp(nn.BatchNorm1d(8)))
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("cache", torch.zeros(0))
        self.steps, self.latest, self.features = 0, 0.0, torch.zeros(())

    def on_train_epoch_start(self):
        self.net[1].eval()

    def loss(self, batch):
        self.centre.lerp_(gather(batch[0]).mean(0), 0.1)
        self.cache, self.features = torch.ones(1 + int(batch[2][0])), batch[0] * 2
        self.steps += 1
        loss = super().loss(batch) + 0.01 * sum(p.square().sum() for p in self.parameters()).sqrt()
        self.latest = loss.item()
        return loss


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))
        self.seen = self.right = self.validated = 0

    def loss(self, batch):
        self.centre.data = 0.9 * self.centre + 0.1 * batch[0].mean(0)
        self.seen += len(batch[0])
        self.right = self.right + batch[1].sum().item()
        return super().loss(batch)

    def validation_step(self, batch, batch_idx):
        self.validated += batch[0].sum().item()


class Rooted(Net):
    def loss(self, batch):
        return FLAWED["root"][1](self.net(batch[0]), batch[1], batch[0][:, :3], None)


class Declared(Rooted):
    def loss(self, batch):
        loss_weight(len(batch[0]))
        return super().loss(batch)


@pytest.mark.cpu
@every_mode
def test_differences_are_reported_and_printed_once_and_nothing_else_is(mode):
    def job(on):
        quiet = [said(on, Keeping()), said(on, Declared()), said(on, Net(mlp(nn.BatchNorm1d(8))), sync_batchnorm=True)]
        return quiet, said(on, Rooted(mlp(nn.BatchNorm1d(8)))), said(on, Counting(), validates=True)

    quiet, loss_and_batchnorm, state = run(job, mode)[0]
    assert quiet == [([], 0)] * 3
    alone = mode == "single"
    assert (sorted(loss_and_batchnorm[0]), loss_and_batchnorm[1]) == (([], 0) if alone else (["batchnorm", "loss"], 2))
    assert state == (([], 0) if alone else (["state"], 4))


@pytest.mark.cpu
@both_modes
def test_they_are_printed_without_the_profiler_and_no_patch_is_left(mode):
    def job(on):
        with pytest.warns(match="RMSE") if not int(os.environ.get("LOCAL_RANK", 0)) else warnings.catch_warnings():
            on.fit(Rooted(), dpx={"profile": False})
        return "__add__" in vars(torch.Tensor)

    assert not any(run(job, mode))
