"""Tensors that are on another GPU than the code that uses them."""

from collections import deque
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from harness import Net, both_modes, fails, mlp, run, same_as_one_device, samples, two_gpus
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import IterableDataset

pytestmark = [pytest.mark.gpu, two_gpus]


class Box:
    def __init__(self, tensor):
        self.tensor = tensor

    def __call__(self, gradient):
        return gradient * self.tensor


@dataclass(frozen=True, slots=True)
class Frozen:
    tensor: torch.Tensor


HOOKS = {
    "self": lambda module: lambda gradient: gradient * module.mask,
    "closure": lambda module: (lambda mask: lambda gradient: gradient * mask)(module.mask),
    "default": lambda module: lambda gradient, mask=module.mask: gradient * mask,
    "partial": lambda module: partial(torch.mul, module.mask),
    "object": lambda module: Box(module.mask),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_mask_in_a_gradient_hook(kind):
    class Masked(Net):
        def on_fit_start(self):
            self.mask = (self.net[0].weight > 0).to(self.dtype)
            self.net[0].weight.register_hook(HOOKS[kind](self))

        def on_train_epoch_end(self):
            self.mask[0] = 0

    same_as_one_device(lambda on: on.fit(Masked()), "dp", cuda=True)


def test_the_root_device_is_each_replicas_own():
    class Rooted(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + torch.ones(5, device=self.trainer.strategy.root_device), batch[1]

        def loss(self, batch):
            return super().loss(self.trainer.strategy.batch_to_device([batch[0].cpu(), batch[1]]))

    same_as_one_device(lambda on: on.fit(Rooted()), "dp", cuda=True)


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (Box, lambda held: held.tensor),
        (lambda x: deque([x]), lambda held: held[0]),
        (lambda x: [0] * 300 + [x], lambda held: held[-1]),
        (lambda x: (0,) * 300 + (x,), lambda held: held[-1]),
        (lambda x: {**dict.fromkeys(range(300)), "x": x}, lambda held: held["x"]),
        (lambda x: Box([Box({"a": [Box(x)]})]), lambda held: held.tensor[0].tensor["a"][0].tensor),
    ],
)
def test_a_step_reads_a_tensor_that_the_module_keeps(hold, read):
    class Holding(Net):
        def on_fit_start(self):
            self.held = hold(torch.ones(5, device=self.device))

        def on_train_epoch_end(self):
            read(self.held).mul_(2)

        def loss(self, batch):
            return super().loss([batch[0] * read(self.held), batch[1]])

    same_as_one_device(lambda on: on.fit(Holding()), "dp", cuda=True)


@pytest.mark.parametrize("container", [list, deque, partial(deque, maxlen=5), lambda: [None] * 300])
@pytest.mark.parametrize("wrap", [Box, Frozen])
def test_what_a_step_appends_is_on_the_first_gpu(container, wrap):
    class Keeping(Net):
        def validation_step(self, batch, batch_idx):
            assert all(item.tensor.device == self.device for item in filter(None, self.kept))
            self.kept.extend(map(wrap, self.net(batch[0])))

    def job(on):
        module = Keeping()
        module.kept = container()
        on.trainer().validate(module, on.loader(samples(19)))
        return torch.stack([item.tensor for item in filter(None, module.kept)])

    same_as_one_device(job, "dp", cuda=True)


@pytest.mark.parametrize("holder", ["closure", "DataModule"])
def test_a_tensor_that_dp_cannot_copy_is_explained(holder):
    def job(on):
        data = pl.LightningDataModule()
        data.train_dataloader, data.shift = lambda: on.loader(samples()), torch.ones(5, device="cuda:0")

        class Shifting(Net):
            def loss(self, batch):
                return super().loss(
                    [batch[0] + (data if holder == "closure" else self.trainer.datamodule).shift, batch[1]]
                )

        on.trainer().fit(Shifting(), datamodule=data)

    fails(job, "dp", "replica on cuda:1", "DataModule", "`.to(self.device)`", cuda=True)


def test_a_checkpointed_block_is_recomputed_with_its_own_host_draws():
    class Drawing(Net):
        def loss(self, batch):
            draws = []

            def block(x):
                draws.append([torch.rand(2000, dtype=torch.float64).sum().item() for _ in range(5)])
                assert draws[0] == draws[-1]
                return self.net(x)

            return F.cross_entropy(checkpoint(block, batch[0], use_reentrant=False), batch[1])

    same_as_one_device(lambda on: on.fit(Drawing(), on.loader(samples(100))), "dp", cuda=True)


@both_modes
@pytest.mark.parametrize("profile", [False, True])
def test_dropout_differs_by_replica_and_resumes_exactly(mode, profile):
    class Dropping(Net):
        def loss(self, batch):
            draws = self.all_gather(torch.rand(3, device=self.device))
            assert not torch.equal(*draws)
            return super().loss(batch)

    def train(on, epochs, checkpoint=None):
        trainer, module = on.trainer({"profile": profile}, max_epochs=epochs), Dropping(mlp(nn.Dropout()))
        trainer.fit(module, on.loader(samples(16), shuffle=True), ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return module.state_dict()

    run(lambda on: train(on, 1), mode, cuda=True)
    unbroken, resumed = (run(partial(train, epochs=3, checkpoint=path), mode, cuda=True) for path in (None, "1.ckpt"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_stream_of_gpu_tensors_is_dealt_to_each_ranks_own_gpu():
    class OnDevice(IterableDataset):
        def __iter__(self):
            return ([x.cuda(), y.cuda()] for x, y, _ in samples())

    class Broadcasting(Net):
        def on_train_start(self):
            assert self.trainer.strategy.broadcast([torch.ones(1, device=self.device)])[0].device == self.device

    same_as_one_device(
        lambda on: on.fit(Broadcasting(), on.loader(OnDevice()), dpx={"split_iterable": True}), "ddp", cuda=True
    )
