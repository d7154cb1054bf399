"""Real launchers, signals and kernels."""

import gc
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import psutil
import pytest
import torch
from harness import ROOT, Net, both_modes, free_port, python, run, samples
from jupyter_client.manager import run_kernel

from lightning_dpx.report.model import Report

JOB = ROOT / "tests" / "job.py"


@pytest.mark.parametrize(
    "launcher", ["lightning", "torchrun", "two nodes", pytest.param("slurm", marks=pytest.mark.heavy)]
)
def test_the_same_script_under_each_launcher(launcher):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    if launcher == "lightning":
        results = [python(JOB, "train", "ddp")]
    elif launcher == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
        results = [python(*torchrun, JOB, "train", "auto")]
    else:

        def node(rank):
            slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "PROCID": rank, "NODEID": rank, "LOCALID": 0, "JOB_NAME": "job"}
            ranks = {f"SLURM_{key}": str(value) for key, value in slurm.items()}
            return python(
                JOB, "train", "auto", 2, env=meeting | (ranks if launcher == "slurm" else {"NODE_RANK": str(rank)})
            )

        with ThreadPoolExecutor() as pool:
            results = list(pool.map(node, range(2)))
    assert [result.returncode for result in results] == [0] * len(results), results[0].stderr
    (expected,) = run(lambda on: on.fit(Net()), "plain")
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"weights{rank}.pt"), expected, rtol=0, atol=1e-9)
    assert [rank.rank for rank in Report.load("lightning_logs").ranks] == [0, 1]


def assert_all_gone():
    pids = [int(path.read_text()) for path in Path().glob("pid*")]
    processes = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    alive = psutil.wait_procs(processes, timeout=3)[1]
    assert len(pids) == 2 and not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    assert time.time() - float(Path("struck").read_text()) < 20


@pytest.mark.parametrize(
    "scenario", ["raise:1", "SIGKILL:0", *(pytest.param(s, marks=pytest.mark.heavy) for s in ("raise:0", "SIGKILL:1"))]
)
def test_a_rank_that_fails_ends_the_job(scenario):
    result = python(JOB, scenario, "ddp", deadline=60)
    assert result.returncode != 0
    # Lightning watches its child processes too, and may be the first to notice.
    assert re.search("planted" if "raise" in scenario else "it was killed|terminated with code -9", result.stderr)
    assert_all_gone()


@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        pytest.param("ddp", 0, marks=pytest.mark.heavy),
        ("ddp", 1),
        pytest.param("torch", 1, marks=pytest.mark.heavy),
        ("dp", 1),
    ],
)
def test_sigterm_stops_every_rank_after_the_same_step(mode, rank):
    result = python(JOB, f"SIGTERM:{rank}", mode, deadline=60)
    assert result.returncode == 0, result.stderr
    assert [path.read_text() for path in Path().glob("stopped*")] == ["SIGTERMException 9"] * (1 if mode == "dp" else 2)
    assert torch.load("on_exception.ckpt")["global_step"] == 9
    assert Report.load("lightning_logs").steps == 4
    assert_all_gone()


@both_modes
def test_ctrl_c(mode):
    result = python(JOB, "SIGINT:0", mode, deadline=60)
    assert result.returncode == 1 and "graceful shutdown" in result.stderr
    assert Report.load("lightning_logs").steps == 3
    assert_all_gone()


def test_a_module_defined_in_a_notebook_fits_twice_with_no_child_process():
    cell = """
import json, psutil, threading, torch, lightning.pytorch as pl
from lightning_dpx import DPXStrategy
seen = set()
class Cell(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        seen.add((threading.current_thread().name, len(psutil.Process().children())))
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
module, steps = Cell(), []
for _ in range(2):
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=DPXStrategy(), max_epochs=2)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(16, 2), 2))
    steps.append(trainer.global_step)
json.dump([trainer.strategy.mode, steps, sorted(seen)], open("result.json", "w"))
"""
    with run_kernel(cwd=os.getcwd()) as client:
        reply = client.execute_interactive(cell, timeout=120)["content"]
    assert reply["status"] == "ok", reply
    assert json.loads(Path("result.json").read_text()) == ["dp", [8, 8], [["MainThread", 0], ["dpx-replica-1", 0]]]


@pytest.mark.heavy
@both_modes
def test_memory_is_flat_over_thousands_of_steps(mode):
    class Watching(pl.Callback):
        readings = []

        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step in (2000, 4000):  # by when the profiler's sample of steps is full
                gc.collect()
                self.readings.append((psutil.Process().memory_info().rss, len(gc.get_objects())))

    class Logging(Net):
        def training_step(self, batch, batch_idx):
            self.last = self.loss(batch)
            self.log("loss", self.last, sync_dist=True, on_epoch=True)
            return self.last

    def job(on):
        on.fit(Logging(), on.loader(samples(4000)), callbacks=[Watching()], max_epochs=8, enable_progress_bar=False)
        return Watching.readings

    for (early_bytes, early_objects), (late_bytes, late_objects) in run(job, mode, deadline=200):
        assert late_bytes - early_bytes < 4e6 and late_objects - early_objects < 700
