"""`NewtonCG` beside Adam on small batches of the digits, by test accuracy."""

import sys
from functools import partial

import lightning.pytorch as pl
import torch
from harness import ROOT
from measuring import quietly, trainer
from torch import nn
from torch.utils.data import DataLoader
from workloads import Classifier, mlp

from lightning_dpx import DPXStrategy
from lightning_dpx.optim import NewtonCG

sys.path.append(str(ROOT / "examples"))
OPTIMIZERS = {
    "Adam": (torch.optim.Adam, 1e-3),
    "NewtonCG": (NewtonCG, 1.0),
    "adaptive=False": (partial(NewtonCG, adaptive=False), 1.0),
}


def _accuracy(net, optimizer, lr, batch_size, seed):
    from digits import digits

    pl.seed_everything(seed)
    train, _, test = digits()
    module = Classifier(nn.Sequential(nn.Flatten(), net()), optimizer=optimizer, lr=lr)
    trainer(strategy=DPXStrategy(), max_epochs=5).fit(module, DataLoader(train, batch_size, shuffle=True))
    images, labels = test[:]
    return (module.net(images).argmax(1) == labels).float().mean().item() * 100


def small_batches():
    nets = {"tanh": partial(mlp, 64, 64, 10, activation=nn.Tanh), "ReLU": partial(mlp, 64, 48, 48, 10)}
    print("\nTest accuracy after 5 epochs, for seeds 0, 1 and 2")
    for (title, net), batch_size in ((each, size) for each in nets.items() for size in (32, 16)):
        for name, optimizer in OPTIMIZERS.items():
            found = [quietly(partial(_accuracy, net, *optimizer, batch_size, seed)) for seed in range(3)]
            print(f"  {title}, batch {batch_size}, {name:<16}" + "  ".join(f"{each:.1f}" for each in found), flush=True)


CASES = [small_batches]
