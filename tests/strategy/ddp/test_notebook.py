"""`mode="ddp"` in a real IPython kernel. Starting one is slow, so one kernel runs all cells."""

import time
from pathlib import Path

import psutil
from jupyter_client.manager import start_new_kernel

SETUP = """
import threading, pathlib, torch, lightning.pytorch as pl
from torch.utils.data import DataLoader, TensorDataset
from lightning_dpx import DPXStrategy

torch.manual_seed(0)
data = TensorDataset(torch.randn(29, 5, dtype=torch.float64), torch.randint(3, (29,)))
torch.ones(1, requires_grad=True).sum().backward()

class Output(dict):
    pass

class Model(pl.LightningModule):
    def __init__(self, each_step=lambda module: None):
        super().__init__()
        torch.manual_seed(1)
        self.net, self.each_step = torch.nn.Linear(5, 3), each_step

    def training_step(self, batch, batch_idx):
        self.each_step(self)
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def predict_step(self, batch, batch_idx):
        return Output(y=self.net(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

def new_trainer(devices=2, **options):
    strategy = DPXStrategy("ddp") if devices > 1 else "auto"
    options.update(accelerator="cpu", precision=64, enable_progress_bar=False)
    return pl.Trainer(devices=devices, strategy=strategy, **options)
"""

TWICE = """
def outcome(devices):
    model, trainer = Model(), new_trainer(devices, max_epochs=2)
    trainer.fit(model, DataLoader(data, 8 // devices, shuffle=True))
    trainer.save_checkpoint("last.ckpt")
    momentum = trainer.optimizers[0].state_dict()["state"]
    outputs = trainer.predict(model, DataLoader(data, 8 // devices))
    assert all(type(output) is Output for output in outputs)
    return model.state_dict(), momentum, trainer.global_step, torch.cat([output["y"] for output in outputs])

torch.testing.assert_close(outcome(2), outcome(1), rtol=0, atol=1e-9)
assert not torch.distributed.is_initialized()
"""

FAILING = """
def fail(module):
    if module.global_rank and module.global_step:
        raise KeyError("planted")

new_trainer(max_epochs=2).fit(Model(fail), DataLoader(data, 4))
"""

UNPICKLABLE = "new_trainer(max_epochs=2).fit(Model(threading.Lock()), DataLoader(data, 4))"
ENDLESS = 'new_trainer(max_epochs=-1).fit(Model(lambda module: pathlib.Path("training").touch()), DataLoader(data, 4))'


def test_ddp_in_a_notebook():
    manager, client = start_new_kernel(startup_timeout=120)
    kernel = psutil.Process(manager.provisioner.process.pid)

    def error_of(cell):
        reply = client.execute_interactive(cell, timeout=200, output_hook=lambda message: None)["content"]
        assert not kernel.children(recursive=True)
        return reply.get("evalue") if reply["status"] != "ok" else None

    try:
        assert error_of(SETUP) is None and error_of(TWICE) is None
        assert "Rank 1 failed" in (error := error_of(FAILING)) and "KeyError: 'planted'" in error
        assert 'use `mode="dp"`' in error_of(UNPICKLABLE)
        client.execute(ENDLESS, stop_on_error=False)
        while not Path("training").exists():
            time.sleep(0.1)
        manager.interrupt_kernel()
        client.get_shell_msg(timeout=60)
        assert error_of("assert not torch.distributed.is_initialized()") is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
