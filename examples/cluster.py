"""A large model with a small batch spends its step on exchanging gradients, though a host clock blames the optimizer.

The first run's verdict is `communication`, and the second follows its advice. On several nodes, start it with
`torchrun --nnodes N --nproc-per-node 2 ... cluster.py --nodes N`.
"""

import argparse

import lightning.pytorch as pl
import torch
from digits import two_devices
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy


class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(512, 1536), nn.ReLU(), nn.Linear(1536, 1536), nn.ReLU(), nn.Linear(1536, 512)
        )

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1)
    nodes = parser.parse_args().nodes

    pl.seed_everything(0)
    loader = DataLoader(torch.randn(400 * nodes, 512), batch_size=2)
    for batches in (1, 4):
        options = {"num_nodes": nodes, "accumulate_grad_batches": batches, "max_epochs": 1}
        pl.Trainer(**two_devices(), **options, strategy=DPXStrategy()).fit(Autoencoder(), loader)
