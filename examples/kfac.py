"""K-FAC (Martens and Grosse, 2015), an optimizer that needs more than gradients: statistics of each layer's inputs and
of its outputs' gradients. Its hooks see one shard, so they sum those over the replicas. That line is all it takes to
get one device's result, in DP and in DDP.
"""

import argparse

import lightning.pytorch as pl
import torch
from digits import digits, two_devices
from second_order import Classifier
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXStrategy, gather


class KFAC(torch.optim.Optimizer):
    """For a network of `nn.Linear` layers with biases."""

    def __init__(self, net, lr=3.0, damping=0.3, decay=0.9):
        super().__init__(net.parameters(), {"lr": lr})
        self.damping, self.decay = damping, decay
        self.layers = [layer for layer in net.modules() if isinstance(layer, nn.Linear)]
        for layer in self.layers:
            layer.register_forward_hook(self._watch)

    def _watch(self, layer, inputs, output):
        if output.requires_grad:
            self._average(layer, "inputs", nn.functional.pad(inputs[0].detach(), (0, 1), value=1))
            output.register_hook(lambda gradient: self._average(layer, "outputs", gradient))

    def _average(self, layer, name, rows):
        factor = gather((rows.T @ rows)[None]).sum(0)  # over the global batch
        # With a mean eigenvalue of 1, neither the batch's size nor the scale of the loss matters.
        factor *= len(factor) / factor.trace().clamp(min=1e-30)
        state = self.state[layer.weight]
        state[name] = state[name].lerp(factor, 1 - self.decay) if name in state else factor

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for layer in self.layers:
                inputs, outputs = (self._damped(self.state[layer.weight][name]) for name in ("inputs", "outputs"))
                gradient = torch.column_stack([layer.weight.grad, layer.bias.grad])
                move = self.param_groups[0]["lr"] * torch.linalg.solve(outputs, gradient) @ inputs.inverse()
                layer.weight -= move[:, :-1]
                layer.bias -= move[:, -1]
        return loss

    def _damped(self, factor):
        return factor + self.damping * torch.eye(len(factor)).to(factor)


class Preconditioned(Classifier):
    def configure_optimizers(self):
        return KFAC(self.net)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="auto", choices=["auto", "dp", "ddp"])
    args = parser.parse_args()

    pl.seed_everything(0)
    train, _, test = digits()
    trainer = pl.Trainer(**two_devices(), strategy=DPXStrategy(args.mode), max_epochs=5, log_every_n_steps=10)
    model = Preconditioned("kfac")
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True))
    trainer.test(model, DataLoader(test, batch_size=180))
