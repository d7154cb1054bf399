"""Training steps on this machine, beside one device and beside Lightning's DDP."""

import time
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from measuring import quietly, rounds, show, step_ms
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Classifier, conv_net, loader, mlp, transformer

from lightning_dpx import DPXStrategy, PhaseMonitor


def conv_dp():
    def timed(devices, threads=1):
        def job():
            strategy = DPXStrategy("dp", batch="global") if devices > 1 else "auto"
            return step_ms(Classifier(conv_net()), loader((3, 32, 32), 128, 24), devices, strategy=strategy)

        return lambda: quietly(job, threads=threads)

    contenders = {
        "one device, one thread": timed(1),
        "one device, two threads": timed(1, 2),
        "DP, two replicas": timed(2),
    }
    show("Conv net, global batch 128", rounds(contenders))


def beside_stock(module, data):
    def timed(strategy):
        return lambda: quietly(lambda: step_ms(module(), data(), 2, strategy=strategy()), 2)

    expert = partial(DDPStrategy, gradient_as_bucket_view=True, static_graph=True)
    return {"Lightning DDP": timed(lambda: "ddp"), "As an expert sets it": timed(expert), "DPX": timed(DPXStrategy)}


def _case(name, title, net, shape, batch, steps):
    def case():
        show(title, rounds(beside_stock(lambda: Classifier(net()), lambda: loader(shape, batch, steps, 2))))

    case.__name__ = name
    return case


def adam():
    net, data = partial(mlp, 1024, 2048, 2048, 2048, 10), partial(loader, (1024,), 64, 30, 2)
    for title, optimizer in {"Adam": torch.optim.Adam, "fused Adam": partial(torch.optim.Adam, fused=True)}.items():

        def module(optimizer=optimizer):
            return Classifier(net(), optimizer=optimizer, lr=1e-4)

        def phases(module=module):
            step_ms(module(), data(), 2, strategy=DPXStrategy(), callbacks=[monitor := PhaseMonitor()])
            return {name: round(ms) for name, ms in monitor.report.phases_ms.items() if ms > 1}

        show(f"MLP of 10M parameters, batch 64, {title}", rounds(beside_stock(module, data)))
        print(f"  Our phases, in ms: {quietly(phases, 2)}")


def with_defaults():
    """A whole `fit`, with a logger, the progress bar, checkpoints and validation."""

    def timed(strategy, net, shape, batch, steps):
        def job():
            module, data = Classifier(net(), log=True), [loader(shape, batch, n, 2) for n in (steps, steps // 4)]
            began = time.perf_counter()
            pl.Trainer(accelerator="cpu", devices=2, strategy=strategy(), max_epochs=2).fit(module, *data)
            return time.perf_counter() - began

        return lambda: quietly(job, 2)

    for title, size in {
        "Small MLP": (partial(mlp, 48, 200, 200, 10), (48,), 24, 200),
        "Conv net": (partial(conv_net, 40), (3, 28, 28), 24, 32),
    }.items():
        contenders = {"Lightning DDP": timed(lambda: "ddp", *size), "DPX": timed(DPXStrategy, *size)}
        show(f"{title}, two epochs with a user's defaults", rounds(contenders), "s")


def second_process():
    def module():
        return Classifier(mlp(*[32] * 11, 10, norm=True), log=True)

    def alone():
        return quietly(lambda: step_ms(module(), loader((32,), 32, 400)))

    results = rounds({"one device": alone, **beside_stock(module, lambda: loader((32,), 32, 400, 2))})
    show("Ten BatchNorm layers, logging with sync_dist", results, against="Lightning DDP")
    one = results.pop("one device")
    show("What the second process adds", {name: [a - b for a, b in zip(times, one)] for name, times in results.items()})


def tensor_dataset():
    def data():
        return DataLoader(TensorDataset(torch.randn(600_000, 32), torch.randint(10, (600_000,))), 10_000, shuffle=True)

    show("TensorDataset, batch 10,000, linear model", rounds(beside_stock(lambda: Classifier(nn.Linear(32, 10)), data)))


CASES = [
    conv_dp,
    _case("large_mlp", "MLP of 10M parameters, batch 64", lambda: mlp(1024, 2048, 2048, 2048, 10), (1024,), 64, 40),
    _case(
        "small_tensors", "160 small tensors, batch 32", lambda: mlp(*[32] * 80, 10, activation=nn.Tanh), (32,), 32, 200
    ),
    _case("conv", "Conv net, batch 32", conv_net, (3, 32, 32), 32, 50),
    _case("attention", "Three transformer layers, batch 16", transformer, (32, 128), 16, 50),
    adam,
    with_defaults,
    second_process,
    tensor_dataset,
]
