"""One device's result on CUDA. With one GPU, replicas share it, and DDP runs over gloo."""

import pytest
import simulator
import torch
from harness import Manual, Net, both_modes, mlp, same_as_one_device, samples
from lightning.pytorch import Callback
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_dpx import gather
from lightning_dpx.optim import NewtonCG

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", ["single", "dp", "ddp"])
@pytest.mark.parametrize("module", [Net, Manual])
def test_parity(mode, module):
    same_as_one_device(lambda on: on.fit(module(), dpx={"bucket_cap_mb": 1e-4, "profile": True}), mode, 3, cuda=True)


@both_modes
def test_batchnorm_gather_and_second_order(mode):
    class Everything(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + gather(self.net(batch[0])).var(0).mean()

        def backward(self, loss):
            loss.backward(create_graph=True)

        def configure_optimizers(self):
            return NewtonCG(self.parameters(), max_iter=3, adaptive=False)

    def job(on):
        return on.fit(Everything(mlp(nn.BatchNorm1d(8))), sync_batchnorm=not on.plain)

    same_as_one_device(job, mode, 3, tolerance=1e-7, cuda=True)


@pytest.mark.parametrize("compression", ["bf16", "powersgd"])
def test_compression(compression):
    def job(on):
        module = Net(mlp(nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 8)))
        on.fit(module, dpx={"compression": compression, "bucket_cap_mb": 0.01}, max_epochs=6)
        return module.cpu().loss(samples()[:]).detach()

    same_as_one_device(job, "ddp", tolerance=0.05, cuda=True)


class Logging(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def training_step(self, batch, batch_idx):
        batch = [batch[0].to(self.dtype), *batch[1:]]
        assert batch[0].device == self.device == self.net[0].weight.device
        self.log("loss", loss := self.loss(batch), sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy(self.net(batch[0].to(self.dtype)), batch[1])
        self.log("accuracy", self.accuracy)


@both_modes
@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-6), ("16-mixed", 0.1), ("bf16-mixed", 0.1)])
def test_logging_metrics_and_precision(mode, precision, tolerance):
    def job(on):
        trainer = on.trainer(precision=precision, gradient_clip_val=1)
        trainer.fit(module := Logging(), on.loader(samples()), on.loader(samples(25)))
        return module.state_dict(), {key: value.item() for key, value in trainer.callback_metrics.items()}

    same_as_one_device(job, mode, tolerance=tolerance, cuda=True)


@pytest.mark.parametrize("mode", ["single", "dp", "ddp"])
def test_a_plain_step_never_waits_for_the_device(mode):
    if mode == "ddp" and torch.cuda.device_count() < 2:
        pytest.skip("gloo waits for the device, so this needs NCCL and two GPUs")

    class Strict(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if 17 <= batch_idx < 29 else "default")

    def job(on):
        loader = on.loader(samples(120 * on.devices), pin_memory=not simulator.installed())
        return on.fit(Net(), loader, callbacks=[Strict()], dpx={"profile": True}, max_epochs=1)

    same_as_one_device(
        job, mode, cuda=True, oracle=lambda on: on.fit(Net(), on.loader(samples(120 * on.devices)), max_epochs=1)
    )
