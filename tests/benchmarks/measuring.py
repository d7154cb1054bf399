"""Timing contenders side by side."""

import contextlib
import ctypes
import io
import logging
import os
import shutil
import subprocess
import tempfile
import time
from statistics import median

import lightning.pytorch as pl
import torch
from harness import in_processes

ROUNDS = 5


class Tee(io.TextIOBase):
    def __init__(self, stream, path):
        self._stream, self._path = stream, path.resolve()
        path.write_text("")

    def write(self, text):
        with self._path.open("a") as file:
            file.write(text)
        return self._stream.write(text)

    def flush(self):
        self._stream.flush()


def quietly(job, processes=1, threads=1, link=False):
    """Rank 0's result of `job`, in fresh processes and a scratch folder; with `link`, one on each test host."""

    def prepared():
        logging.disable(logging.WARNING)
        torch.set_num_threads(threads)
        if link:
            _move_to_host(int(os.environ["LOCAL_RANK"]))
        os.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()):
            return job()

    with tempfile.TemporaryDirectory() as folder:
        return in_processes(prepared, processes, deadline=1200)[0]


class Stopwatch(pl.Callback):
    def __init__(self, skip):
        self.skip, self.steps = skip, 0

    def on_train_batch_end(self, trainer, module, *args):
        self.steps += 1
        if self.steps in (self.skip, trainer.num_training_batches * trainer.max_epochs):
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.before, self.last = getattr(self, "last", None), time.perf_counter()

    @property
    def step_ms(self):
        return (self.last - self.before) / (self.steps - self.skip) * 1000


def trainer(devices=1, **options):
    hosts = {"devices": 1, "num_nodes": devices} if "GLOO_SOCKET_IFNAME" in os.environ else {"devices": devices}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(**{**quiet, "accelerator": "cpu", "max_epochs": 1, **hosts, **options})


def step_ms(module, loader, devices=1, skip=8, callbacks=(), **options):
    """The mean time of a training step after warm-up, on a clock outside the code under test."""
    watch = Stopwatch(skip)
    trainer(devices, callbacks=[*callbacks, watch], **options).fit(module, loader)
    return watch.step_ms


def rounds(contenders, factor=1, most=None):
    """Each contender's result in each round. The order turns, so that none is always first."""
    names, results = list(contenders), {name: [] for name in contenders}
    for turn in range(min(ROUNDS * factor, most or ROUNDS * factor)):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].append(contenders[name]())
    return results


def spread(values):
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def show(title, results, unit="ms", against=None):
    """Medians and ranges, and how many times as fast as `against`, by default the first, each other is in a round."""
    against = against or next(iter(results))
    print(f"\n{title}")
    for name, values in results.items():
        ratio = "" if name == against else f"  ratio {spread([a / b for a, b in zip(results[against], values)])}"
        print(f"  {name:<34}{spread(values)} {unit}{ratio}", flush=True)


_HOSTS = [f"dpx-bench-{os.getpid()}-{k}" for k in range(2)]


def can_link():
    if os.geteuid() or not shutil.which("ip"):
        print("\nSkipped: the two test hosts need root and iproute2.")
        return False
    return True


@contextlib.contextmanager
def gigabit_link():
    """Two network namespaces on this machine, joined by a veth pair that is limited to 1 Gbit/s."""
    commands = [f"ip netns add {host}" for host in _HOSTS]
    commands.append(f"ip link add wire netns {_HOSTS[0]} type veth peer name wire netns {_HOSTS[1]}")
    for k, host in enumerate(_HOSTS):
        commands += [f"ip -n {host} addr add 10.77.0.{k + 1}/24 dev wire", f"ip -n {host} link set wire up"]
        commands += [
            f"ip -n {host} link set lo up",
            f"tc -n {host} qdisc add dev wire root tbf rate 1gbit burst 256kb latency 50ms",
        ]
    try:
        for command in commands:
            subprocess.run(command.split(), check=True)
        yield
    finally:
        for host in _HOSTS:
            subprocess.run(["ip", "netns", "delete", host])


def _move_to_host(k):
    with open(f"/run/netns/{_HOSTS[k]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(LOCAL_RANK="0", NODE_RANK=str(k), MASTER_ADDR="10.77.0.1", GLOO_SOCKET_IFNAME="wire")
