"""A DCGAN trained by competitive gradient descent, which needs Hessian-vector products, on two devices.

The first run's verdict is `curvature`, and the second follows its advice. TensorBoard's Images tab shows samples.
"""

import argparse

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from digits import digits, two_devices
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy
from lightning_dpx.optim import CGD


class DCGAN(pl.LightningModule):
    def __init__(self, solver_iterations):
        super().__init__()
        self.automatic_optimization, self.solver_iterations = False, solver_iterations
        self.generator = nn.Sequential(
            *(nn.ConvTranspose2d(16, 64, 2), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Sigmoid()),
        )
        self.critic = nn.Sequential(
            *(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.LeakyReLU(0.2)),
            nn.Conv2d(64, 1, 2),
        )
        self.register_buffer("fixed_noise", torch.randn(64, 16, 1, 1))

    def training_step(self, batch, batch_idx):
        real, _ = batch

        def value():  # which the critic minimizes and the generator maximizes
            fake = self.generator(torch.randn(len(real), 16, 1, 1, device=self.device))
            for_real, for_fake = self.critic(torch.cat([real, fake])).chunk(2)
            return F.softplus(-for_real).mean() + F.softplus(for_fake).mean()

        self.log("value", self.optimizers().step(value), prog_bar=True)

    @torch.no_grad()
    def on_train_epoch_end(self):
        samples = self.generator.eval()(self.fixed_noise)
        self.generator.train()
        grid = F.pad(samples, [1] * 4).view(8, 8, 10, 10).transpose(1, 2).reshape(1, 80, 80)
        self.logger.experiment.add_image("samples", grid, self.global_step)

    def configure_optimizers(self):
        players = self.critic.parameters(), self.generator.parameters()
        return CGD(*players, lr=1e-3, adaptive=True, max_iter=self.solver_iterations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    loader = DataLoader(digits()[0], batch_size=32, shuffle=True)
    for solver_iterations, epochs in ((8, 1), (3, args.epochs)):
        pl.seed_everything(0)
        trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(), max_epochs=epochs, log_every_n_steps=10)
        trainer.fit(DCGAN(solver_iterations), loader)
