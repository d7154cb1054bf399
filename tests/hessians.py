"""Dense references for second derivatives, and a game to take them of."""

import CGDs
import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from lightning_dpx import local
from lightning_dpx.optim import CGD


def flat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def probe(like, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(p.shape, generator=generator, dtype=p.dtype).to(p.device) for p in like]


def dense_hessian(net, x, y, penalty=0.0):
    names, shapes = zip(*((name, p.shape) for name, p in net.named_parameters()))

    def loss(vector):
        parts = [part.view(shape) for part, shape in zip(vector.split([s.numel() for s in shapes]), shapes)]
        return F.cross_entropy(functional_call(net, dict(zip(names, parts)), x), y)

    def penalized(vector):
        return loss(vector) + penalty * torch.func.grad(loss)(vector).square().sum()

    with local():  # forward mode, which `torch.func.hessian` uses, is wrong for LayerNorm
        return torch.func.jacrev(torch.func.grad(penalized))(parameters_to_vector(net.parameters()).detach())


class Game(pl.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.automatic_optimization = kind, False
        self.generator = nn.Sequential(nn.Linear(5, 5), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))

    def value(self, real):
        return F.softplus(self.critic(self.generator(real.flip(1)))).mean() + F.softplus(-self.critic(real)).mean()

    def training_step(self, batch, batch_idx):
        if self.kind == "BCGD":
            self.bcgd.zero_grad()
            self.bcgd.step(self.value(batch[0]))
        else:
            self.optimizers().step(lambda: self.value(batch[0]))

    def configure_optimizers(self):
        if self.kind != "BCGD":
            return CGD(self.critic.parameters(), self.generator.parameters(), 0.1, adaptive=self.kind == "adaptive")
        self.bcgd = CGDs.BCGD(self.generator.parameters(), self.critic.parameters(), lr_max=0.2, lr_min=0.2)
        return None
