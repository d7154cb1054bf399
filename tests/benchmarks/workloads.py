"""Models and data for the benchmarks."""

import itertools

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    """Not a `TensorDataset`, so that every contender fetches it in the same way."""

    def __init__(self, shape, length):
        self.pool, self.length = list(torch.randn(512, *shape)), length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.pool[index % 512], index % 10


def loader(shape, batch, steps, devices=1, **options):
    return DataLoader(Samples(shape, batch * steps * devices), batch, shuffle=True, **options)


class Classifier(pl.LightningModule):
    def __init__(self, net, log=False, optimizer=torch.optim.SGD, lr=0.01):
        super().__init__()
        self.net, self.logs, self.optimizer, self.lr = net, log, optimizer, lr

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        if self.logs:
            self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


def mlp(*widths, norm=False, activation=nn.ReLU):
    layers = []
    for a, b in itertools.pairwise(widths[:-1]):
        layers += [nn.Linear(a, b), *([nn.BatchNorm1d(b)] if norm else []), activation()]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


def conv_net(width=48, activation=nn.ReLU):
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), activation(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), activation()),
        *(nn.Conv2d(2 * width, 2 * width, 3, padding=1), activation()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 10)),
    )


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(3)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 128, 10))


class GAN(pl.LightningModule):
    def __init__(self, generator, critic, noise):
        super().__init__()
        self.generator, self.critic, self.noise, self.automatic_optimization = generator, critic, noise, False

    def training_step(self, batch, batch_idx):
        real = batch[0]
        for optimizer, sign in zip(self.optimizers(), (-1, 1)):
            with self.toggled_optimizer(optimizer):
                fake = self.generator(torch.randn(len(real), *self.noise, device=real.device))
                loss = F.softplus(sign * self.critic(fake)).mean()
                optimizer.zero_grad()
                self.manual_backward(loss + F.softplus(-self.critic(real)).mean() if sign > 0 else loss)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.001) for net in (self.generator, self.critic)]
