"""What profiling adds to a step of a tiny model on one device."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import lightning.pytorch as pl
from harness import free_port
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.profilers import PyTorchProfiler
from measuring import quietly, rounds, spread, trainer
from workloads import Classifier, loader, mlp

from lightning_dpx import DPXStrategy

STEPS = 3000
_PORT = free_port()


@contextlib.contextmanager
def _traceml_server():
    """TraceML traces only if its aggregator runs."""
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("traceml"), "serve", "--aggregator-port", str(_PORT)]
        server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            time.sleep(8)
            yield
        finally:
            server.kill()
            server.wait()


def _traceml():
    os.environ.update(TRACEML_AGGREGATOR_PORT=str(_PORT), TRACEML_ON_MISSING_AGGREGATOR="raise")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it reports each step that its queue has no room for
    from traceml_ai.integrations import lightning

    lightning.init()
    return {"callbacks": [lightning.TraceMLCallback()]}


class _Timed(Classifier):
    """From before the first step to after the last report is written."""

    def on_train_start(self):
        self.began = time.perf_counter()

    def on_train_end(self):
        self.step_us = (time.perf_counter() - self.began) / STEPS * 1e6


def profilers():
    def timed(options):
        def job():
            module = _Timed(mlp(32, *[128] * 4, 10))
            trainer(logger=TensorBoardLogger("."), **options()).fit(module, loader((32,), 64, STEPS))
            return module.step_us

        def contender():
            with _traceml_server() if options is _traceml else contextlib.nullcontext():
                return quietly(job)

        return contender

    contenders = {
        "Lightning alone": dict,
        "DPXStrategy and PhaseMonitor": lambda: {"strategy": DPXStrategy()},
        "SimpleProfiler": lambda: {"profiler": "simple"},
        "PyTorchProfiler": lambda: {"profiler": PyTorchProfiler()},
        **({"TraceML": _traceml} if importlib.util.find_spec("traceml_ai") else {}),
    }
    results = rounds({name: timed(options) for name, options in contenders.items()}, factor=2)
    alone = results.pop("Lightning alone")
    print(f"\nAdded to a step of {spread(alone)} µs, under Lightning {pl.__version__}")
    for name, times in results.items():
        print(f"  {name:<34}{spread([a - b for a, b in zip(times, alone)])} µs")


class _Alternating(Classifier):
    """Reads its loss in every other stretch of steps, so that a drift in the machine's speed hits both alike."""

    STRETCH = 20

    def on_train_start(self):
        self.seconds, self.last = {True: [], False: []}, time.perf_counter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        runner, now = self.trainer.strategy.runner, time.perf_counter()
        if batch_idx % self.STRETCH > 1:
            self.seconds[runner.replica.reads_losses].append(now - self.last)
        if (batch_idx + 1) % self.STRETCH == 0:
            for replica in runner._local_replicas():
                replica.reads_losses = not replica.reads_losses
            for interceptor in runner.replicas.interceptors if runner.name == "dp" else [runner.interceptor]:
                interceptor._usual_loss = None
        self.last = time.perf_counter()


def reading_losses():
    def timed(mode, logs):
        def job():
            module = _Alternating(mlp(32, *[128] * 4, 10), log=logs)
            trainer(2, strategy=DPXStrategy(mode)).fit(module, loader((32,), 64, 1600, 2))
            return [median(module.seconds[reads]) * 1e6 for reads in (False, True)]

        return lambda: quietly(job, 2 if mode == "ddp" else 1)

    cases = {
        f"{mode.upper()}{', loss logged' * logs}": timed(mode, logs) for mode in ("ddp", "dp") for logs in (False, True)
    }
    print("\nWhat reading the loss adds to a step of a small MLP")
    for name, times in rounds(cases).items():
        added = spread([100 * (read / plain - 1) for plain, read in times])
        print(f"  {name:<34}{added} % of {median(plain for plain, _ in times):.0f} µs")


CASES = [profilers, reading_losses]
