"""A classifier on two devices, with a choice of optimizer. The module is the same for all of them."""

import argparse
from importlib import import_module

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from digits import digits, two_devices
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy
from lightning_dpx.optim import NewtonCG

OPTIMIZERS = {
    "newton": NewtonCG,
    "lbfgs": lambda params: torch.optim.LBFGS(params, max_iter=5, line_search_fn="strong_wolfe"),
    "sgd": lambda params: torch.optim.SGD(params, lr=0.3, momentum=0.9),
    # These two need `pip install pytorch_optimizer`.
    "adahessian": lambda params: import_module("pytorch_optimizer").AdaHessian(params, lr=0.1),
    "sophia": lambda params: import_module("pytorch_optimizer").SophiaH(params, lr=1.0),
}


class Classifier(pl.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.optimizer = optimizer
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("test_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="newton", choices=OPTIMIZERS)
    parser.add_argument("--mode", default="auto", choices=["auto", "dp", "ddp"])
    args = parser.parse_args()

    pl.seed_everything(0)
    train, _, test = digits()
    trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(args.mode), max_epochs=15, log_every_n_steps=1)
    model = Classifier(args.optimizer)
    trainer.fit(model, DataLoader(train, batch_size=320, shuffle=True))
    trainer.test(model, DataLoader(test, batch_size=180))
