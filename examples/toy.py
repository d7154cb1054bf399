"""`Linear(100, 100)` is too little work to share between threads.

The first run's verdict is `overhead`, with DP's costs in the table, and the second follows its advice.
"""

import lightning.pytorch as pl
import torch
from digits import two_devices
from torch.utils.data import DataLoader, TensorDataset

from lightning_dpx import DPXStrategy


class Toy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(100, 100)

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    loader = DataLoader(TensorDataset(torch.randn(100_000, 100)), batch_size=200)
    for devices in (2, 1):
        hardware = {**two_devices(), "devices": devices}
        trainer = pl.Trainer(**hardware, strategy=DPXStrategy(mode="dp", batch="global"), max_epochs=2)
        trainer.fit(Toy(), loader)
