"""Automatic optimization gives one device's weights."""

import random

import lightning.pytorch as pl
import numpy
import pytest
import torch
import torch.nn.functional as F
from harness import Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples, two_and_three
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy, local, loss_weight

pytestmark = pytest.mark.parity

all_reducers = pytest.mark.parametrize("mode", ["single", "dp", "ddp", "torch"])


@all_reducers
@two_and_three
def test_two_shuffled_epochs_with_a_short_batch(mode, devices):
    same_as_one_device(lambda on: on.fit(Net()), mode, devices)


def test_one_device():
    def job(on):
        weights = on.fit(Net())
        assert not torch.distributed.is_initialized()
        return weights

    same_as_one_device(job, "single")


@all_reducers
@two_and_three
def test_accumulation_clipping_and_one_cycle(mode, devices):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    def job(on):
        loader = on.loader(samples(53), shuffle=True)
        return on.fit(Scheduled(), loader, accumulate_grad_batches=3, gradient_clip_val=0.2)

    same_as_one_device(job, mode, devices)


@every_mode
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_global_batch_that_does_not_divide(mode, drop_last):
    def job(on):
        return on.fit(Net(), DataLoader(samples(), 8, shuffle=True, drop_last=drop_last), dpx={"batch": "global"})

    same_as_one_device(job, mode, 3)


@all_reducers
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_a_last_batch_with_fewer_samples_than_devices(mode, accumulate):
    same_as_one_device(lambda on: on.fit(Net(), on.loader(samples(37)), accumulate_grad_batches=accumulate), mode, 3)


@all_reducers
def test_a_summed_loss(mode):
    class Summed(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch, reduction="sum") / 10

    same_as_one_device(lambda on: on.fit(Summed(), on.loader(samples(25)), dpx={"loss_reduction": "sum"}), mode, 3)


class Branching(Net):
    """One head is never used, and one only for some samples."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(5, 3), nn.Linear(5, 3)

    def training_step(self, batch, batch_idx):
        x, y, number = batch
        logits, special = self.net(x), number % 11 == 10
        if special.any():
            logits = logits + self.rare(x) * special[:, None]
        return F.cross_entropy(logits, y)

    def on_after_backward(self):
        assert self.never.weight.grad is None


@every_mode
@pytest.mark.parametrize("accumulate", [1, 2])
def test_parameters_that_some_or_all_replicas_leave_unused(mode, accumulate):
    def job(on):
        loader = on.loader(samples(61), 2)
        return on.fit(Branching(), loader, dpx={"bucket_cap_mb": 1e-4}, accumulate_grad_batches=accumulate)

    same_as_one_device(job, mode, 3)


class Thawing(Net):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 2)
        self.net[2].requires_grad_(not 4 <= self.global_step < 11)


@every_mode
def test_freezing_and_unfreezing(mode):
    same_as_one_device(lambda on: on.fit(Thawing(), dpx={"bucket_cap_mb": 1e-4}, max_epochs=4), mode)


@every_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_block_that_is_used_twice(mode, reentrant):
    class Twice(Net):
        def __init__(self):
            super().__init__()
            self.block = nn.Linear(8, 8)

        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0])
            for _ in range(2):
                hidden = checkpoint(self.block, hidden.tanh(), use_reentrant=reentrant)
            return F.cross_entropy(self.net[2](hidden), batch[1])

    same_as_one_device(lambda on: on.fit(Twice(), dpx={"bucket_cap_mb": 1e-4}), mode)


@pytest.mark.cpu
@every_mode
def test_large_tied_sparse_and_channels_last_weights(mode):
    class Mixed(Net):
        def __init__(self):
            super().__init__(nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 400), nn.Linear(400, 400)))
            self.net[2].weight = self.net[1].weight
            self.table = nn.Embedding(29, 3, sparse=True)
            self.conv = nn.Conv2d(100, 3, 2).to(memory_format=torch.channels_last)

        def training_step(self, batch, batch_idx):
            features = self.conv(self.net(batch[0]).view(-1, 100, 2, 2)).flatten(1)
            return F.cross_entropy(features + self.table(batch[2]), batch[1])

        def on_after_backward(self):
            assert self.table.weight.grad.is_sparse

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    same_as_one_device(lambda on: on.fit(Mixed(), on.loader(samples(25))), mode, 3)


@every_mode
def test_gradients_that_are_zeroed_in_place(mode):
    class Zeroing(Branching):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    same_as_one_device(lambda on: on.fit(Zeroing()), mode)


class Skipping(Net):
    """Leaves out samples 4 to 7 and 16 to 23, which are whole shards of four."""

    def training_step(self, batch, batch_idx):
        kept = ~torch.isin(batch[2] // 4, batch[2].new_tensor([1, 4, 5, 6]))
        return self.loss([part[kept] for part in batch]) if kept.any() else None


@every_mode
@pytest.mark.parametrize("accumulate", [1, 3])
def test_replicas_that_return_none(mode, accumulate):
    same_as_one_device(lambda on: on.fit(Skipping(), on.loader(samples(40)), accumulate_grad_batches=accumulate), mode)


class Tokens(Net):
    """Each group of four samples has its own number of tokens. A shard with none has the loss 0/0."""

    per_sample = torch.tensor([0.5, 7.5, 0, 1, 0, 2, 0, 0, 0, 0, 0, 0, 3, 1, 0])

    def training_step(self, batch, batch_idx):
        tokens = self.per_sample[batch[2].cpu() // 4].to(self.device)
        if self.trainer.strategy.__class__.__name__ != "DPXStrategy" and not tokens.sum():
            return 0 * self.loss(batch) if self.on_gpu else None  # a count on a GPU is not read
        loss_weight(tokens.sum())
        return (self.loss(batch, reduction="none") * tokens).sum() / tokens.sum()


@every_mode
@pytest.mark.parametrize("accumulate", [1, 2])
def test_loss_weight_gives_total_loss_over_total_tokens(mode, accumulate):
    def job(on):
        return on.fit(Tokens(), on.loader(samples(58)), accumulate_grad_batches=accumulate)

    same_as_one_device(job, mode, 3, oracle=lambda on: on.fit(Tokens(), on.loader(samples(58), 4 * accumulate)))


@pytest.mark.parametrize("bad", [-1, float("nan"), torch.ones(2)])
def test_loss_weight_refuses_what_is_not_a_count(bad):
    with pytest.raises(ValueError, match="loss_weight"):
        loss_weight(bad)


@both_modes
def test_loss_weight_on_some_replicas_only_raises(mode):
    class Uneven(Net):
        def training_step(self, batch, batch_idx):
            if self.global_rank:
                loss_weight(3)
            return self.loss(batch)

    fails(lambda on: on.fit(Uneven()), mode, "Only some replicas called `loss_weight`")


@pytest.mark.parametrize("module", [Skipping, Tokens, Thawing])
def test_torch_reducer_refuses_what_it_would_get_wrong(module):
    fails(lambda on: on.fit(module(), on.loader(samples(40))), "torch", 'Use `reducer="dpx"`')


@pytest.mark.cpu
def test_torch_reducer_takes_its_options_and_a_comm_hook_on_cpu():
    def job(on):
        calls = []

        def hook(state, bucket):
            calls.append(state)
            return torch.distributed.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook(None, bucket)

        options = {"ddp_comm_hook": hook, "ddp_comm_state": "mine", "find_unused_parameters": True}
        weights = on.fit(Branching(), dpx=options)
        assert on.plain or set(calls) == {"mine"}
        return weights

    same_as_one_device(job, "torch")


@every_mode
def test_bfloat16_autocast_reaches_every_replica(mode):
    class Checked(Net):
        def training_step(self, batch, batch_idx):
            assert self.net(batch[0].float()).dtype == torch.bfloat16
            return self.loss([batch[0].float(), batch[1]])

    same_as_one_device(lambda on: on.fit(Checked(), precision="bf16-mixed"), mode, tolerance=0.02)


@pytest.mark.cpu
@every_mode
def test_loss_scaling(mode):
    class Single(Net):
        def training_step(self, batch, batch_idx):
            return self.loss([batch[0].float(), batch[1]])

    def job(on):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        return on.fit(Single(), precision=None, plugins=plugin, gradient_clip_val=0.3, accumulate_grad_batches=2)

    same_as_one_device(job, mode, tolerance=2e-3)


@pytest.mark.cpu
@every_mode
def test_parametrized_recurrent_and_scripted_layers(mode):
    class Layers(Net):
        def __init__(self):
            super().__init__(mlp(nn.utils.weight_norm(nn.Linear(8, 8)), torch.jit.script(nn.Linear(8, 8))))
            nn.utils.parametrizations.weight_norm(self.net[0])
            self.gru = nn.GRU(5, 5)

        def training_step(self, batch, batch_idx):
            return self.loss([self.gru(batch[0][None])[0][0], batch[1]])

    same_as_one_device(lambda on: on.fit(Layers()), mode)


@every_mode
def test_a_gradient_hook_on_a_parameter_applies_to_every_shard(mode):
    def job(on):
        module = Net()
        module.net[0].weight.register_hook(lambda gradient: gradient * torch.arange(5, device=gradient.device))
        return on.fit(module)

    same_as_one_device(job, mode)


@every_mode
def test_a_teacher_that_the_step_edits(mode):
    class Distilled(Net):
        def __init__(self):
            super().__init__()
            self.teacher = mlp().requires_grad_(False)
            self.register_buffer("age", torch.zeros(()))
            self.calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            self.age += 1
            for old, new in zip(self.teacher.parameters(), self.net.parameters()):
                old.data.lerp_(new.data, 1 / (self.calls + self.age.item()))
            return self.loss(batch) + F.mse_loss(self.net(batch[0]), self.teacher(batch[0]))

    same_as_one_device(lambda on: on.fit(Distilled(), on.loader(samples(25))), mode, 3)


@every_mode
def test_noise_that_the_optimizer_draws_is_shared(mode):
    class Langevin(Net):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad += 0.01 * torch.randn_like(parameter)

    same_as_one_device(lambda on: on.fit(Langevin()), mode)


@pytest.mark.cpu
def test_compiled_module_in_ddp():
    def job(on):
        module = Net()
        on.fit(module if on.plain else torch.compile(module, backend="aot_eager"))
        return module.state_dict()

    same_as_one_device(job, "ddp")


@pytest.mark.parametrize("part", [False, True])
def test_compiled_module_in_dp_is_refused(part):
    def job(on):
        on.fit(Net(torch.compile(mlp(), backend="eager")) if part else torch.compile(Net(), backend="eager"))

    fails(job, "dp", "torch.compile", 'mode="ddp"')


@both_modes
def test_replicas_draw_their_own_noise_and_a_deterministic_run_repeats(mode):
    class Noisy(Net):
        def __init__(self):
            super().__init__(mlp(nn.Dropout()))
            self.noise = []

        def training_step(self, batch, batch_idx):
            self.noise += [torch.rand(()).item(), random.random(), numpy.random.rand()]
            return self.loss(batch)

    def job(on):
        module = Noisy()
        return on.fit(module, deterministic=True), module.noise

    first, second = run(job, mode, 3), run(job, mode, 3)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    noise = [value for _, values in first for value in values]
    assert len(set(noise)) == len(noise) > 40


@every_mode
def test_what_a_hook_adds_to_accumulating_gradients_counts_once(mode):
    class Sparsified(Net):
        def on_after_backward(self):
            self.net[0].weight.grad += 0.1 * self.net[0].weight.detach().sign()
            with local():
                (0.1 * self.net[2].weight.square().sum()).backward()

    same_as_one_device(lambda on: on.fit(Sparsified(), on.loader(samples(32)), accumulate_grad_batches=2), mode)


@both_modes
def test_a_step_that_edits_weights_from_its_shard_raises(mode):
    class Renormed(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(29, 3, max_norm=0.1)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]) + self.table(batch[2]), batch[1])

    fails(lambda on: on.fit(Renormed()), mode, "weights differ", "max_norm")


def test_leaving_the_epoch_on_one_rank_raises_and_on_all_works():
    class Leaving(Net):
        ranks = (0, 1)

        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 and self.global_rank in self.ranks else None

    same_as_one_device(lambda on: on.fit(Leaving()), "ddp")
    Leaving.ranks = (1,)
    fails(lambda on: on.fit(Leaving()), "ddp", "rank 1 is at the end of the epoch", "returned -1")


@pytest.mark.cpu
def test_a_compiled_graph_is_split_at_the_buckets_as_under_lightnings_ddp():
    def graphs(on, stock):
        def backend(graph, inputs):
            compiled.append(graph)
            return graph

        compiled, module = [], Net(mlp(nn.Linear(8, 400), *(nn.Linear(400, 400) for _ in range(4)), nn.Linear(400, 8)))
        module.loss = torch.compile(module.loss, backend=backend)
        options = {"bucket_cap_mb": 1}
        strategy = pl.strategies.DDPStrategy(**options) if stock else DPXStrategy(**options)
        pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, precision=64, max_steps=2).fit(
            module, on.loader(samples())
        )
        return len(compiled)

    ours, stock = (run(lambda on, stock=stock: graphs(on, stock), "ddp")[0] for stock in (False, True))
    assert ours == stock > 2
