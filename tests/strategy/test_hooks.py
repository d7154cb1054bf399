"""What hooks do to the gradients between a step's forward pass and its update."""

import lightning.pytorch as pl
import pytest
import torch
from harness import Manual, Net, both_modes, every_mode, fails, same_as_one_device, samples

from lightning_dpx import local

pytestmark = pytest.mark.parity

HOOKS = ["on_before_backward", "on_after_backward", "on_before_optimizer_step"]


def hooked(owner, hook, action, base=Net, **options):
    """A job in which the module's or a callback's `hook` calls `action(module)`."""

    class Keeping(base):
        def on_train_batch_start(self, batch, batch_idx):
            self.batch = batch

    callbacks = []
    if owner == "module":
        setattr(Keeping, hook, lambda self, *args, **kwargs: action(self))
    else:
        callbacks = [type("Acting", (pl.Callback,), {hook: lambda self, trainer, module, *args: action(module)})()]
    return lambda on: on.fit(Keeping(), on.loader(samples(32)), callbacks=callbacks, **options)


def by_backward(module):
    (module.batch[0] @ module.net[0].weight.T).square().mean().backward()


def by_grad(module):
    weight = module.net[0].weight
    (slope,) = torch.autograd.grad(module.loss(module.batch), weight)
    weight.grad.data.add_(slope)


def by_torch_func(module):
    weight = module.net[0].weight
    weight.grad += torch.func.grad(lambda w: (module.batch[0] @ w.T).square().mean())(weight.detach())


def instead(module):
    module.zero_grad()
    module.loss(module.batch).backward()


@both_modes
@pytest.mark.parametrize("owner", ["module", "callback"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_second_pass_over_the_batch_raises(mode, owner, hook):
    fails(hooked(owner, hook, by_backward), mode, "hook")


@pytest.mark.parametrize(
    ("hook", "action", "base"),
    [
        ("on_after_backward", by_grad, Net),
        ("on_after_backward", by_torch_func, Net),
        ("on_before_optimizer_step", instead, Net),
        ("configure_gradient_clipping", by_backward, Net),
        ("on_after_backward", by_backward, Manual),
        ("on_before_optimizer_step", by_backward, Manual),
    ],
)
def test_in_dp_it_raises_however_it_reaches_the_gradients(hook, action, base):
    fails(hooked("module", hook, action, base), "dp", f"`{hook}`", "local()")


@local()
def penalty(module):
    weight = module.net[2].weight
    (0.1 * (weight @ weight.T - torch.eye(3, device=weight.device)).square().sum()).backward()


def look_and_restore(module):
    kept = [p.grad if p.grad is None else p.grad.clone() for p in module.parameters()]
    instead(module)
    for parameter, gradient in zip(module.parameters(), kept):
        parameter.grad = gradient


def clamp_and_look(module):
    module.net[0].weight.grad.clamp_(-0.01, 0.01)
    torch.autograd.grad(module.loss(module.batch), module.net[0].weight)


def look_at_each_sample(module):
    def loss(weights, x):
        return torch.func.functional_call(module.net, weights, x).square().mean()

    weights = {name: p.detach() for name, p in module.net.named_parameters()}
    torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, module.batch[0])


def replay(module):
    with local():
        module.loss([x.to(module.device) for x in samples(5, seed=2)[:]]).backward()


@every_mode
@pytest.mark.parametrize("owner", ["module", "callback"])
@pytest.mark.parametrize("action", [penalty, look_and_restore, clamp_and_look, look_at_each_sample, replay])
def test_a_pass_that_does_not_train_on_a_shard_is_right(mode, owner, action):
    same_as_one_device(hooked(owner, "on_after_backward", action, gradient_clip_val=0.5), mode)


def stepping_after(action):
    class Stepping(Net):
        def training_step(self, batch, batch_idx):
            self.batch = batch
            return self.loss(batch)

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            action(self)
            optimizer.step()

    return lambda on: on.fit(Stepping())


@pytest.mark.parametrize("action", [by_backward, by_grad])
def test_in_dp_a_second_pass_from_optimizer_step_raises(action):
    fails(stepping_after(action), "dp", "one shard", "closure")


@every_mode
@pytest.mark.parametrize("action", [penalty, replay])
def test_optimizer_step_may_add_what_is_not_about_the_batch(mode, action):
    same_as_one_device(stepping_after(action), mode)


@every_mode
@pytest.mark.parametrize("owner", ["module", "callback"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_manual_step_reads_what_a_hook_has_left(mode, owner, hook):
    class Reading(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            for _ in range(3):
                self.manual_backward(self.loss(batch) * (1 + self.size()))
                self.net[0].weight.data.sub_(0.01 * self.size())
                self.optimizers().step()

        def size(self):
            gradient = self.net[0].weight.grad
            return 0 if gradient is None else gradient.norm()

    def shrink(module):
        module.net[2].weight.data.mul_(0.99 if hook != "on_before_backward" else 1)
        if module.net[0].weight.grad is not None:
            module.net[0].weight.grad.data.mul_(0.5)

    same_as_one_device(hooked(owner, hook, shrink, Reading), mode)


@every_mode
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_that_only_looks_disturbs_neither_graphs_nor_local_passes(mode, hook):
    class Penalized(Manual):
        def training_step(self, batch, batch_idx):
            if self.global_rank:
                with local():
                    self.manual_backward(torch.ones((), requires_grad=True))
            self.zero_grad()
            self.manual_backward(self.loss(batch), create_graph=True)
            size = sum(p.grad.square().sum() for p in self.parameters())
            self.manual_backward(0.1 * self.loss(batch), create_graph=True)
            self.manual_backward(0.1 * size)
            self.optimizers().step()

    same_as_one_device(hooked("module", hook, lambda module: None, Penalized), mode)


def test_in_dp_a_hook_on_a_finished_gradient_is_refused():
    def job(on):
        module = Net()
        module.net[0].weight.register_post_accumulate_grad_hook(lambda parameter: None)
        on.fit(module)

    fails(job, "dp", "register_post_accumulate_grad_hook", "on_after_backward")
