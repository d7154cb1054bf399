"""An optimizer gets the global batch's values, whatever it reads, or is refused."""

import sys
from collections import namedtuple

import lightning.pytorch as pl
import pytest
import pytorch_optimizer
import torch
import torch.nn.functional as F
import torchmetrics as tm
from harness import ROOT, Manual, Net, both_modes, every_mode, fails, run, same_as_one_device, samples
from hessians import flat
from torch.func import functional_call

from lightning_dpx import gather
from lightning_dpx.optim import NewtonCG

pytestmark = pytest.mark.parity


def optimized(optimizer, kind=Net, **methods):
    return type("Optimized", (kind,), {"configure_optimizers": optimizer, **methods})()


def keeping_graph(on):
    return {"backward": lambda self, loss: loss.backward(create_graph=True)} if on.plain else {}


@both_modes
@pytest.mark.parametrize("devices", [2, 3])
def test_the_examples_kfac(mode, devices, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    from kfac import KFAC

    same_as_one_device(lambda on: on.fit(optimized(lambda self: KFAC(self.net)), on.loader(samples(25))), mode, devices)


class Scaler:
    """Scales a layer's gradient by a running mean of what a hook has seen."""

    def __init__(self, layer, seen, share):
        self.layer, self.share, self.means = layer, share, {"square": torch.ones_like(layer.bias[0]).detach()}
        if seen == "inputs":
            layer.register_forward_pre_hook(self.forward_hook)
        else:
            layer.register_full_backward_hook(self.backward_hook)

    def forward_hook(self, layer, inputs):
        self.means["square"].data.lerp_(self.share(inputs[0].detach()).square().mean(), 0.5)

    def backward_hook(self, layer, inputs, outputs):
        self.means["rows"] = outputs[0]

    def apply(self):
        self.layer.weight.grad /= self.means["square"] + self.means.get("rows", torch.zeros(1)).square().sum().cpu()


@both_modes
@pytest.mark.parametrize("seen", ["inputs", "gradients"])
def test_a_preconditioner_beside_sgd_is_refused_unless_it_gathers(mode, seen):
    def job(on, share):
        def configure_optimizers(self):
            self.scaler = Scaler(self.net[-1], seen, share)
            return Net.configure_optimizers(self)

        return on.fit(optimized(configure_optimizers, on_before_optimizer_step=lambda self, _: self.scaler.apply()))

    fails(lambda on: job(on, lambda x: x), mode, "shard", "gather")
    if seen == "inputs":
        same_as_one_device(lambda on: job(on, gather), mode)


class Polyak(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self, closure=None, loss=None, hint=None):
        closure and closure()
        params = self.param_groups[0]["params"]
        size = float(loss if hint is None else hint) / (1 + flat([p.grad for p in params]).square().sum())
        for p in params:
            p.data -= size * p.grad


def stepping(update):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch, weight=torch.tensor([1.0, 2.0, 7.0]).to(batch[0])))
        update(self, loss)

    return lambda on: on.fit(optimized(lambda self: Polyak(self.parameters()), Manual, training_step=training_step))


@both_modes
@pytest.mark.parametrize(
    "update",
    [
        lambda self, loss: self.optimizers().step(loss=loss),
        lambda self, loss: self.optimizers().optimizer.step(None, loss.detach()),
    ],
    ids=["by name", "detached"],
)
def test_a_loss_passed_to_step_is_the_global_one(mode, update):
    same_as_one_device(stepping(update), mode, 3)


@both_modes
def test_any_other_value_of_one_shard_is_refused(mode):
    fails(stepping(lambda self, loss: self.optimizers().step(hint=loss.detach())), mode, "shard")


def test_a_hook_that_only_looks_at_a_shard_is_not_refused():
    class Looking(Net):
        def training_step(self, batch, batch_idx):
            self.rows = batch[0]
            return self.loss(batch)

        def on_before_optimizer_step(self, optimizer):
            assert self.rows.abs().max().item() > 0
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.1)

        def configure_optimizers(self):
            return pytorch_optimizer.Lion(self.parameters())

    same_as_one_device(lambda on: on.fit(Looking()), "dp")


Result = namedtuple("Result", "loss outputs")


@both_modes
def test_a_closure_with_arguments_and_outputs_under_an_optimizer_that_nobody_knows(mode):
    class Cauchy(torch.optim.Optimizer):
        def step(self, closure):
            params, (loss, outputs) = self.param_groups[0]["params"], closure(0.5, backward=False)
            slopes = torch.autograd.grad(2 * loss.ravel(), params, create_graph=True)
            with torch.no_grad():
                loss = closure(0.7, backward=False).loss
            bent = torch.autograd.grad(slopes, params, [slope.detach() for slope in slopes])
            for p, slope in zip(params, slopes):
                p.data -= slope.detach() * loss.item() / (1 + flat(bent).norm())
            assert outputs.shape[1] == 3 and closure(1, backward=True).loss > 0

    def training_step(self, batch, batch_idx):
        def closure(scale, backward):
            loss = scale * F.cross_entropy(outputs := self.net(batch[0]), batch[1], batch[0].new_tensor([1, 2, 7]))
            if backward:
                loss.backward()
            return Result(loss, outputs)

        self.optimizers(use_pl_optimizer=False).step(closure)

    def job(on):
        return on.fit(optimized(lambda self: Cauchy(self.parameters(), {}), Manual, training_step=training_step))

    same_as_one_device(job, mode, 3)


@both_modes
def test_a_wrapped_optimizer_is_recognized(mode):
    def lookahead(self):
        return pytorch_optimizer.Lookahead(pytorch_optimizer.AdaHessian(self.parameters(), lr=0.05), k=2)

    same_as_one_device(lambda on: on.fit(optimized(lookahead, **keeping_graph(on))), mode, tolerance=1e-7)


@both_modes
@pytest.mark.parametrize("kind", [Net, Manual])
def test_mamls_inner_loop_stays_local_under_a_second_order_optimizer(mode, kind):
    def loss(self, batch):
        weights, losses = dict(self.net.named_parameters()), []
        for x, y in zip(batch[0].split(4), batch[1].split(4)):
            slopes = torch.autograd.grad(Net.loss(self, [x, y]), list(weights.values()), create_graph=True)
            fast = {name: weight - slope for (name, weight), slope in zip(weights.items(), slopes)}
            losses.append(F.cross_entropy(functional_call(self.net, fast, -x), y))
        return torch.stack(losses).mean()

    def manual_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            (value := loss(self, batch)).backward(create_graph=True)
            return value

        self.optimizers().step(closure)

    def job(on):
        methods = {"training_step": manual_step} if kind is Manual else keeping_graph(on)
        module = optimized(lambda self: NewtonCG(self.parameters(), max_iter=2), kind, loss=loss, **methods)
        return on.fit(module, on.loader(samples(32)))

    same_as_one_device(job, mode, tolerance=1e-8)


@every_mode
def test_newtons_trials_reach_no_log_metric_or_hook(mode):
    class Recording(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            before.append(
                module.loss([x.to(module.device) for x in samples(24)[8 * batch_idx : 8 * batch_idx + 8]]).item()
            )

        def on_train_batch_end(self, trainer, module, outputs, *args):
            given.append(outputs["loss"].item())

    def training_step(self, batch, batch_idx):
        self.count.update(len(batch[0]))
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def job(on):
        module = optimized(lambda self: NewtonCG(self.parameters()), training_step=training_step)
        module.count = tm.SumMetric()
        (trainer := on.trainer(callbacks=[Recording()], max_epochs=1)).fit(module, on.loader(samples(24)))
        assert given == pytest.approx(before)
        logged = [trainer.callback_metrics[f"loss_{name}"].item() for name in ("step", "epoch")]
        assert logged == pytest.approx([before[-1], sum(before) / 3])
        return module.count.to(trainer.strategy.root_device).compute().item()

    before, given = [], []
    assert set(run(job, mode)) == {24}
