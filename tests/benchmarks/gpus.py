"""On CUDA. With one GPU, the two replicas share it, and DDP runs over gloo. There are 36 short runs in all."""

import statistics
import time
from functools import partial

import simulator
import torch
from measuring import Stopwatch, quietly, rounds, show, spread, step_ms, trainer
from torch import nn
from workloads import GAN, Classifier

from lightning_dpx import DPXStrategy

_ROUNDS = 3
_SKIPPED = 2 if simulator.installed() else 8


def _resnet(depth):
    if simulator.installed():
        return nn.Sequential(
            nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10)
        )
    from torchvision import models

    return models.get_model(f"resnet{depth}")


def _dcgan(wrap):
    generator, critic = [nn.ConvTranspose2d(100, 512, 4)], [nn.Conv2d(3, 64, 4, 2, 1)]
    for a, b in ((512, 256), (256, 128), (128, 64), (64, 3)):
        generator += [nn.BatchNorm2d(a), nn.ReLU(), nn.ConvTranspose2d(a, b, 4, 2, 1)]
    for a in (64, 128, 256):
        critic += [nn.LeakyReLU(0.2), nn.Conv2d(a, 2 * a, 4, 2, 1), nn.BatchNorm2d(2 * a)]
    critic += [nn.LeakyReLU(0.2), nn.Conv2d(512, 1, 4)]
    return GAN(wrap(nn.Sequential(*generator, nn.Tanh())), wrap(nn.Sequential(*critic)), (100, 1, 1))


WORKLOADS = {
    "Linear(100, 100), batch 200": (lambda wrap: Classifier(wrap(nn.Linear(100, 100))), (100,), 200, 300),
    "DCGAN, batch 256": (_dcgan, (3, 64, 64), 256, 30),
    "ResNet-18, batch 128": (lambda wrap: Classifier(wrap(_resnet(18))), (3, 224, 224), 128, 30),
}


def _gpus():
    count = torch.cuda.device_count()
    print("\n" + (f"{count} × {quietly(torch.cuda.get_device_name)}" if count else "Skipped: there is no CUDA device."))
    return [torch.device("cuda", k % count) for k in range(max(2, count))] if count else []


def _batches(shape, batch, steps, shards=1):
    """One batch in pinned memory, again and again, so that no contender waits for data."""
    batch, steps = (4, 4) if simulator.installed() else (batch, steps)
    parts = [torch.randn(batch // shards, *shape), torch.randint(10, (batch // shards,))]
    return [parts if simulator.installed() else [part.pin_memory() for part in parts]] * (steps * shards)


def _loader(*args, **kwargs):
    return torch.utils.data.DataLoader(_batches(*args, **kwargs), batch_size=None)


_step_ms = partial(step_ms, skip=_SKIPPED, accelerator="cuda")


def data_parallel():
    gpus = _gpus()
    for title, (module, *data) in WORKLOADS.items() if gpus else ():

        def stock(module=module, data=data):
            return _step_ms(module(lambda net: nn.DataParallel(net, gpus)), _loader(*data))

        def ours(module=module, data=data):
            strategy = DPXStrategy("dp", parallel_devices=gpus)
            return _step_ms(module(lambda net: net), _loader(*data, shards=len(gpus)), strategy=strategy)

        contenders = {"nn.DataParallel": partial(quietly, stock), "DPX DP": partial(quietly, ours)}
        if simulator.installed():  # which lacks `nn.DataParallel`'s kernels
            del contenders["nn.DataParallel"]
        show(title, rounds(contenders, most=_ROUNDS))


class _HostTimed(Classifier):
    """Empties the device's queue before each step, so that the host's time holds no waiting for earlier work."""

    def on_train_batch_start(self, batch, batch_idx):
        torch.cuda.synchronize()
        self.began = time.perf_counter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.host_ms = [*getattr(self, "host_ms", []), (time.perf_counter() - self.began) * 1000]


def reducer():
    def timed(name):
        backend = "gloo" if len(set(gpus)) == 1 else None
        strategy = DPXStrategy("ddp", reducer=name, parallel_devices=gpus, process_group_backend=backend)
        module, watch = _HostTimed(_resnet(50)), Stopwatch(_SKIPPED)
        fitter = trainer(accelerator="cuda", strategy=strategy, callbacks=[watch])
        fitter.fit(module, _loader((3, 224, 224), 64 * len(gpus), 24, len(gpus)))
        return statistics.mean(module.host_ms[_SKIPPED:]), watch.step_ms

    if gpus := _gpus():
        jobs = {f'reducer="{name}"': partial(quietly, partial(timed, name), len(gpus)) for name in ("torch", "dpx")}
        results = rounds(jobs, most=_ROUNDS)
        for k, what in enumerate(["host time", "whole step"]):
            times = {name: [run[k] for run in runs] for name, runs in results.items()}
            show(f"ResNet-50, batch 64 a device: {what}", times)


def monitor():
    """At batch 8 the GPU waits for the host, so all that the monitor does shows in the step."""

    def timed(batch, ours):
        strategy = DPXStrategy() if ours else "auto"
        return _step_ms(Classifier(_resnet(50)), _loader((3, 224, 224), batch, 60), strategy=strategy)

    for batch in (8, 64) if _gpus() else ():
        jobs = {"Lightning alone": False, "DPXStrategy and PhaseMonitor": True}
        results = rounds(
            {name: partial(quietly, partial(timed, batch, ours)) for name, ours in jobs.items()}, most=_ROUNDS
        )
        show(f"ResNet-50 on one GPU, batch {batch}", results)
        print(f"  added: {spread([1000 * (b - a) for a, b in zip(*results.values())])} µs")


CASES = [monitor, data_parallel, reducer]
