import os

import pytest
import torch
import torch.distributed as dist
from harness import Net, fails, in_processes, run, same_as_one_device, samples
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_dpx import PhaseMonitor
from lightning_dpx.autograd.compression import PowerSGD, _Bucket
from lightning_dpx.compat.autograd import flatten, unflatten
from lightning_dpx.distributed.processes import world

pytestmark = pytest.mark.parity


def wide():
    return Net(nn.Sequential(nn.Linear(5, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 3)))


def test_bf16_is_close_to_one_device_on_unequal_shards():
    same_as_one_device(lambda on: on.fit(wide(), dpx={"compression": "bf16", "bucket_cap_mb": 0.01}), "ddp", 3, 0.01)


def test_powersgd_is_exact_for_ten_steps_and_then_still_learns():
    same_as_one_device(lambda on: on.fit(wide(), dpx={"compression": "powersgd"}, max_epochs=-1, max_steps=10), "ddp")

    def job(on):
        on.fit(module := wide(), dpx={"compression": "powersgd"}, max_epochs=15)
        return module.loss(samples()[:]).detach()

    same_as_one_device(job, "ddp", tolerance=0.05)


@pytest.mark.cpu
def test_powersgd_sums_as_torchs_hook_does_with_its_own_error_feedback():
    def job():
        dist.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])))
        ours, state = PowerSGD(world("Waiting.")), PowerSGDState(None, 4, 10)
        torch.manual_seed(rank)
        for _ in range(16):
            gradients = [torch.randn(shape, dtype=torch.float64) for shape in ((40, 10, 2, 2), (40,), (), (30, 50))]
            flat = flatten(gradients)
            gradients[0] = gradients[0].to(memory_format=torch.channels_last)
            powerSGD_hook(state, expected := _Bucket(flat, unflatten(flat, gradients))).wait()
            ours(range(4), gradients, None, False)()
            torch.testing.assert_close(gradients, [3 * mean for mean in expected.views], rtol=0, atol=1e-9)

    in_processes(job, 3)


@pytest.mark.parametrize(("compression", "most"), [("bf16", 0.26), ("powersgd", 0.3)])
def test_the_report_counts_the_compressed_bytes(compression, most):
    def job(on):
        on.fit(module := wide(), dpx={"compression": compression}, callbacks=[monitor := PhaseMonitor()], max_epochs=15)
        return monitor.report.communication.bytes / sum(p.nbytes for p in module.parameters())

    assert 0.1 < run(job, "ddp")[0] < most


def test_powersgds_state_survives_a_checkpoint():
    def job(on, epochs, resume=None):
        trainer = on.trainer({"compression": "powersgd"}, max_epochs=epochs)
        trainer.fit(module := wide(), on.loader(samples(), shuffle=True), ckpt_path=resume)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return module.state_dict()

    whole, _ = run(lambda on: job(on, 7), "ddp"), run(lambda on: job(on, 4), "ddp")
    torch.testing.assert_close(run(lambda on: job(on, 7, "4.ckpt"), "ddp"), whole, rtol=0, atol=1e-7)


def test_powersgd_with_loss_scaling_is_refused():
    options = {"dpx": {"compression": "powersgd"}, "precision": None, "plugins": MixedPrecision("16-mixed", "cpu")}
    fails(lambda on: on.fit(wide(), **options), "ddp", "powersgd", "bf16-mixed")


def test_powersgd_recovers_from_a_nan_and_takes_mixed_types_on_a_machine_with_a_gpu():
    class Skipping(Net):
        skipped = 0

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (float("nan") if self.global_step == 12 else 1) + self.single.sum() * 0

        def on_before_optimizer_step(self, optimizer):
            if not self.net[0].weight.grad.isfinite().all():
                self.skipped += 1
                optimizer.zero_grad()

        def on_train_start(self):
            self.single.data = self.single.data.float()
            torch.cuda.is_available = lambda: True
            torch.cuda.manual_seed_all = lambda seed: pytest.fail("The hook reseeded the GPUs.")

    def job(on):
        module = Skipping(wide().net)
        module.single, module.empty = nn.Parameter(torch.ones(30, 30)), nn.Parameter(torch.ones(0))
        on.fit(module, dpx={"compression": "powersgd"}, max_epochs=6)
        return module.skipped

    assert run(job, "ddp") == [1, 1]
