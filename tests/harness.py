"""Runs a job in real processes with a deadline, and compares it with plain Lightning on one device."""

import faulthandler
import gc
import io
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import lightning.pytorch as pl
import pytest
import simulator
import torch
import torch._dynamo  # like the next, imported lazily, and so once for all forked jobs
import torch.nn.functional as F
import torch.utils.tensorboard
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_dpx import DPXStrategy

ROOT = Path(__file__).parent.parent
both_modes = pytest.mark.parametrize("mode", ["dp", "ddp"])
#: For a comparison with plain Lightning, which has to hold on one device too.
every_mode = pytest.mark.parametrize("mode", ["single", "dp", "ddp"])
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
two_and_three = pytest.mark.parametrize("devices", [2, 3])


@dataclass
class On:
    """Where a job runs. The mode "plain" is the oracle: Lightning alone, on one device, with the global batch.

    Its Trainer has a user's defaults: the profiler, the sanity check, TensorBoard, checkpoints and the progress bar.
    """

    mode: str
    devices: int
    cuda: bool = False

    @property
    def plain(self):
        return self.mode == "plain"

    @property
    def alone(self):
        return self.mode in ("plain", "single")

    @property
    def own_gpu(self):
        """The index of the GPU of this process, or of its first."""
        return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()

    def batch(self, per_device):
        return per_device * (self.devices if self.alone else 1)

    def loader(self, dataset, per_device=4, **options):
        return DataLoader(dataset, self.batch(per_device), **options)

    def trainer(self, dpx=None, **options):
        options = {"precision": "64-true", "max_epochs": 2, **options}
        devices, dpx = 1 if self.alone else self.devices, dict(dpx or {})
        if self.cuda and devices > torch.cuda.device_count():
            dpx["parallel_devices"] = [torch.device("cuda", 0)] * devices
            dpx["process_group_backend"], devices = "gloo", 1
        if not self.plain:
            mode = {"single": "auto", "torch": "ddp"}.get(self.mode, self.mode)
            options["strategy"] = DPXStrategy(mode, reducer="torch" if self.mode == "torch" else "dpx", **dpx)
        return pl.Trainer(accelerator="cuda" if self.cuda else "cpu", devices=devices, **options)

    def fit(self, module, loader=None, *more, dpx=None, **options):
        """Train, and return the weights."""
        loader = self.loader(samples(), shuffle=True) if loader is None else loader
        self.trainer(dpx, **options).fit(module, loader, *more)
        return module.state_dict()


@dataclass
class Raised:
    text: str
    #: Whether the simulator has found a fault, which no test can be expecting unless it has planted one.
    on_device: bool = False


# Below the range from which the system picks ports, and apart for each worker, so that nothing takes one meanwhile.
_PORTS = range(20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8, 32_000, 8)
_ports = itertools.islice(itertools.cycle(_PORTS), os.getpid() % len(_PORTS), None)


def free_port():
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port := next(_ports)))
            return port


def _pickled_on_host(result):
    """The parent must not start CUDA, since it forks."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            on_gpu = isinstance(value, torch.Tensor) and value.is_cuda
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL) if on_gpu else NotImplemented

    Pickler(buffer := io.BytesIO()).dump(result)
    return buffer.getvalue()


def _faults_on_simulator(environment):
    if not simulator.installed():
        return []
    from simulator import log

    has_own_gpu = environment and int(environment["WORLD_SIZE"]) <= torch.cuda.device_count()
    return log.faults(int(environment["LOCAL_RANK"]) if has_own_gpu else None)


def _child(job, environment, pipe, deadline):
    os.setpgid(0, 0)  # so that its loader workers can be ended with it
    gc.freeze()  # or a collection that is due in the parent holds up a step in every child, for the parent's heap
    os.environ.update(environment)
    faulthandler.dump_traceback_later(deadline - 1, file=sys.__stderr__)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning").propagate = False
    try:
        pl.seed_everything(0, verbose=False)
        result = job()
    except BaseException:
        result = Raised(traceback.format_exc().replace("^", "").replace("~", ""))
    for thread in threading.enumerate() if isinstance(result, Raised) else ():  # one may be in a frozen rank's store
        if thread.name.startswith("dpx"):
            thread.join(10)
    if leaked := [thread.name for thread in threading.enumerate() if thread.name.startswith("dpx")]:
        result = Raised(f"Leaked threads: {leaked}")
    if faults := _faults_on_simulator(environment):
        result = Raised("\n".join([*faults, getattr(result, "text", "")]), on_device=True)
    pipe.send_bytes(_pickled_on_host(result))
    sys.stdout.flush()
    if not isinstance(result, Raised):
        time.sleep(deadline)  # its peers may still need the store
    os._exit(0)


def in_processes(job, processes=1, deadline=60, may_raise=False):
    """Each process's result. With several, they are the ranks of one job."""
    context, port = multiprocessing.get_context("fork"), free_port()
    children, results = {}, {}
    for rank in range(processes):
        ranks = {"LOCAL_RANK": rank, "WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = {key: str(value) for key, value in ranks.items()} if processes > 1 else {}
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_child, args=(job, environment, sender, deadline))
        child.start()
        sender.close()
        children[receiver] = (rank, child)
    try:
        end = time.monotonic() + deadline
        while waiting := [pipe for pipe, (rank, _) in children.items() if rank not in results]:
            ready = wait(waiting, end - time.monotonic())
            assert ready, f"Hung, with these results so far: {results}"
            for pipe in ready:
                try:
                    results[children[pipe][0]] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    results[children[pipe][0]] = Raised("The process died.")
    finally:
        for _, child in children.values():
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()
    failures = [result.text for result in results.values() if isinstance(result, Raised)]
    assert may_raise or not failures, failures[0]
    return [results[rank] for rank in range(processes)]


def run(job, mode, devices=2, cuda=False, **options):
    """With the simulator installed, every job runs on its GPUs."""
    on = On(mode, devices, cuda or simulator.installed())
    results = in_processes(lambda: job(on), devices if mode in ("ddp", "torch") else 1, **options)
    for result in results:
        assert not getattr(result, "on_device", False), result.text
    return results


def same_as_one_device(job, mode, devices=None, tolerance=1e-9, oracle=None, **options):
    """By default on two devices, or in DDP on all of the simulator's."""
    devices = devices or (max(2, torch.cuda.device_count()) if simulator.installed() and mode == "ddp" else 2)
    (expected,) = run(oracle or job, "plain", devices, **options)
    assert expected is not None
    for result in run(job, mode, devices, **options):
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)


def fails(job, mode, *phrases, devices=2, everywhere=True, cuda=False):
    """The job raises an error with these phrases: in every process, or in at least one while none hangs."""
    texts = [getattr(result, "text", "") for result in run(job, mode, devices, cuda, may_raise=True)]
    matches = [all(phrase in text.split("\n    ")[-1] for phrase in phrases) for text in texts]
    assert all(matches) if everywhere else any(matches), "\n".join(texts) or "Nothing was raised."


def python(*arguments, deadline=120, **options):
    """Run a real command line."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **options.pop("env", {})}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=deadline, env=environment, **options)


def samples(count=29, seed=1):
    """Inputs, labels and each sample's number."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 5, generator=generator, dtype=torch.float64)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator), torch.arange(count))


def mlp(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


class Net(pl.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def loss(self, batch, **options):
        return F.cross_entropy(self.net(batch[0]), batch[1], **options)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


class Manual(Net):
    def __init__(self, net=None):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
