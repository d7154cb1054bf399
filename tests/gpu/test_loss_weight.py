"""`loss_weight` of a tensor that stays on the device."""

import pytest
import torch
import torch.nn.functional as F
from harness import Manual, Net, every_mode, fails, mlp, run, samples
from torch import nn

from lightning_dpx import loss_weight

pytestmark = pytest.mark.gpu


def masked(base, read, first_step=0):
    class Masked(base):
        """Most shards keep a few samples, and some keep none, which makes their loss and its gradients NaN."""

        losses = []

        def loss(self, batch):
            mask = ((batch[2] % 8 < 3) | (batch[2] % 16 == 5)).double()
            if self.global_step < first_step:
                return super().loss(batch)
            loss_weight(read(mask.sum()))
            return (F.cross_entropy(self.net(batch[0]), batch[1], reduction="none") * mask).sum() / mask.sum()

        def on_train_batch_end(self, outputs, *args):
            self.losses += [outputs["loss"].item()] if self.automatic_optimization else []

    return Masked


@every_mode
@pytest.mark.parametrize(
    ("base", "first_step", "options"),
    [
        (Net, 0, {}),
        (Net, 2, {}),
        (Net, 0, {"accumulate_grad_batches": 3}),
        (Net, 0, {"dpx": {"second_order": True}}),
        (Manual, 0, {}),
    ],
)
def test_it_gives_what_the_number_gives(mode, base, first_step, options):
    def job(on, read):
        module = masked(base, read, first_step)(mlp(nn.Linear(8, 8)))
        dpx = {"bucket_cap_mb": 1e-4, **options.get("dpx", {})}
        return on.fit(module, on.loader(samples(32)), **options | {"dpx": dpx}, max_epochs=1), module.losses

    (expected,) = run(lambda on: job(on, float), "single")
    for result in run(lambda on: job(on, torch.clone), mode, cuda=True):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-9)


@every_mode
def test_a_total_of_zero_gives_zero_gradients(mode):
    class Empty(Net):
        def loss(self, batch):
            loss_weight(nothing := batch[0].sum() * 0)
            return super().loss(batch) / nothing

        def on_before_optimizer_step(self, optimizer):
            self.largest = max(parameter.grad.abs().max().item() for parameter in self.parameters())

    assert run(lambda on: (on.fit(module := Empty(), max_steps=2), module.largest)[1], mode, cuda=True)[0] == 0


@every_mode
def test_a_negative_number_raises_a_little_later(mode):
    class Negative(Net):
        def loss(self, batch):
            loss_weight(torch.ones((), device=self.device) - 2 * (self.global_step == 2))
            return super().loss(batch)

    fails(lambda on: on.fit(Negative()), mode, "loss_weight(-1.0)", cuda=True)
