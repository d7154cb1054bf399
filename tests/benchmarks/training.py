"""Training steps on this machine, beside one device and beside Lightning's DDP."""

import torch
from measuring import quietly, rounds, show, step_ms
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Classifier, conv_net, loader, mlp, transformer

from lightning_dpx import DPXStrategy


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

    return {"Lightning DDP": timed(lambda: "ddp"), "DPX": timed(DPXStrategy)}


def _case(name, title, net, shape, batch, steps):
    def case():
        show(title, rounds(beside_stock(lambda: Classifier(net()), lambda: loader(shape, batch, steps, 2))))

    case.__name__ = name
    return case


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
    second_process,
    tensor_dataset,
]
