"""Manual optimization gives one device's weights."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from harness import Manual, Net, both_modes, every_mode, fails, run, same_as_one_device, samples, two_and_three
from torch import nn

from lightning_dpx import PhaseMonitor, loss_weight

pytestmark = pytest.mark.parity


class GAN(pl.LightningModule):
    """The noise comes with the data, so that one device sees the same."""

    def __init__(self, style, *middle):
        super().__init__()
        self.style, self.automatic_optimization = style, False
        self.generator = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5))
        self.critic = nn.Sequential(nn.Linear(5, 20), *middle, nn.Tanh(), nn.Linear(20, 1))

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        loss.backward() if self.style == "plain" else self.manual_backward(loss)
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()

    def training_step(self, batch, batch_idx):
        real, (for_generator, for_critic) = batch[0], self.optimizers(use_pl_optimizer=self.style != "raw")
        fake = self.generator(real.flip(1))
        if self.style == "toggle":
            self.toggle_optimizer(for_critic)
        loss = F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()
        if self.style == "penalty":
            point = real.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.critic(point).sum(), point, create_graph=True)
            loss = loss + (slope.norm(dim=1) - 1).square().mean()
        self.descend(for_critic, loss)
        if self.style == "toggle":
            self.untoggle_optimizer(for_critic)
        if self.global_step % 4 != 0:
            with for_generator.toggle_model() if self.style == "toggle" else torch.enable_grad():
                self.descend(for_generator, F.softplus(-self.critic(fake)).mean())
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(net.parameters(), 0.1, momentum=0.5) for net in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9)]


@every_mode
@pytest.mark.parametrize("style", ["toggle", "detach", "penalty", "plain"])
def test_gan(mode, style):
    same_as_one_device(lambda on: on.fit(GAN(style), on.loader(samples(41), shuffle=True)), mode, 3)


@every_mode
def test_gan_with_synchronized_batchnorm_and_a_gradient_penalty(mode):
    def job(on):
        module = GAN("penalty", nn.BatchNorm1d(20))
        return on.fit(module, on.loader(samples(41)), sync_batchnorm=not on.plain)

    same_as_one_device(job, mode, 3)


@every_mode
def test_optimizers_that_lightning_does_not_wrap(mode):
    class Raw(Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            for _ in range(2):
                optimizer.zero_grad()
                self.loss(batch).backward()
                optimizer.step()

    same_as_one_device(lambda on: on.fit(Raw()), mode)


@every_mode
@two_and_three
def test_accumulating_by_hand_across_steps(mode, devices):
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            self.manual_backward(self.net(batch[0]).square().mean())
            if (batch_idx + self.current_epoch) % 2:
                norm = torch.nn.utils.clip_grad_norm_(self.parameters(), 10)
                self.optimizers().step()
                self.optimizers().zero_grad()
                self.log("norm", norm)

    def job(on):
        trainer, module = on.trainer(max_epochs=3), Accumulating()
        trainer.fit(module, on.loader(samples(25)))
        return module.state_dict()

    same_as_one_device(job, mode, devices)


@every_mode
def test_updating_weights_without_an_optimizer(mode):
    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for parameter in self.parameters():
                parameter.data.sub_(0.1 * parameter.grad).clamp_(-0.4, 0.4)

    same_as_one_device(lambda on: on.fit(ByHand()), mode)


@every_mode
def test_each_backward_is_normalized_by_its_own_weight(mode):
    class Weighted(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            for tokens in (batch[2] % 8 < 3, batch[2] % 5 + 1):
                loss_weight(tokens.sum())
                self.manual_backward((self.loss(batch, reduction="none") * tokens).sum() / tokens.sum())
            self.optimizers().step()

    same_as_one_device(lambda on: on.fit(Weighted(), on.loader(samples())), mode)


def test_each_pass_sends_only_its_own_gradients():
    class Alternating(GAN):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[batch_idx % 2]
            with self.toggled_optimizer(optimizer):
                self.descend(optimizer, self.critic(self.generator(batch[0])).mean())

    def job(on):
        module, monitor = Alternating("toggle"), PhaseMonitor()
        on.fit(module, on.loader(samples(15 * 8)), callbacks=[monitor], max_epochs=1)
        return monitor.report.communication.bytes, sum(p.nbytes for p in module.parameters())

    for sent, all_weights in run(job, "ddp"):
        assert sent == all_weights / 2


@both_modes
@pytest.mark.parametrize("skipped", ["backward", "everything"])
def test_replicas_that_take_different_branches_raise(mode, skipped):
    class Diverging(Manual):
        def training_step(self, batch, batch_idx):
            if not (self.global_rank and batch_idx == 2):
                super().training_step(batch, batch_idx)
            elif skipped == "backward":
                self.optimizers().step()

    fails(lambda on: on.fit(Diverging()), mode, "different branches", "loss_weight(0)")


@pytest.mark.cpu
def test_torch_reducer_runs_manual_backward_and_refuses_a_plain_one():
    same_as_one_device(lambda on: on.fit(GAN("toggle"), dpx={"find_unused_parameters": True}), "torch")
    fails(lambda on: on.fit(GAN("plain")), "torch", "manual_backward", 'reducer="dpx"')


@every_mode
def test_an_adversarial_attack_inside_an_automatic_step(mode):
    class Attacked(Net):
        def training_step(self, batch, batch_idx):
            x = batch[0].clone().requires_grad_()
            self.loss([x, batch[1]], reduction="sum").backward()
            return self.loss([batch[0] + x.grad, batch[1]])

    same_as_one_device(lambda on: on.fit(Attacked(), on.loader(samples(25))), mode, 3)


@every_mode
def test_a_backward_pass_made_in_two_parts(mode):
    class Chunked(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            hidden = self.net[:2](batch[0])
            cut = hidden.detach().requires_grad_()
            self.manual_backward(F.cross_entropy(self.net[2](cut), batch[1]))
            hidden.backward(cut.grad)
            self.optimizers().step()

    same_as_one_device(lambda on: on.fit(Chunked()), mode, 3)


@every_mode
def test_an_optimizer_and_a_scheduler_kept_as_attributes_and_replaced_midway(mode):
    class Keeping(Manual):
        def on_train_batch_start(self, batch, batch_idx):
            if self.current_epoch == 0 and batch_idx == 2:
                self.net[2] = nn.Linear(8, 3).to(self.device, torch.float64)
                self.trainer.strategy.setup_optimizers(self.trainer)

        def training_step(self, batch, batch_idx):
            self.optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizer.step()
            self.scheduler.step()

        def configure_optimizers(self):
            self.optimizer = super().configure_optimizers()
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
            return self.optimizer

    same_as_one_device(lambda on: on.fit(Keeping()), mode)
