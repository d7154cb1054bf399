"""Two hosts on a 1 Gbit/s link."""

import torch
from measuring import can_link, gigabit_link, quietly, rounds, show, spread, step_ms, trainer
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from workloads import GAN, Classifier, loader, mlp

from lightning_dpx import DPXStrategy


def _on_link(module, shape, steps, skip, strategy):
    def job():
        return step_ms(module(), loader(shape, 32, steps, 2), 2, skip, strategy=strategy())

    return lambda: quietly(job, 2, link=True)


def gan():
    def module():
        return GAN(mlp(128, 1024, 1024, 784), mlp(784, 1024, 1024, 1), (128,))

    if can_link():
        with gigabit_link():
            strategies = {"Lightning DDP, find_unused": lambda: "ddp_find_unused_parameters_true", "DPX": DPXStrategy}
            show(
                "GAN of two 2M networks", rounds({k: _on_link(module, (784,), 16, 4, s) for k, s in strategies.items()})
            )


def _four_million():
    return Classifier(mlp(64, 2000, 2000, 10), lr=0.1)


def compression():
    strategies = {"Lightning DDP": lambda: "ddp", "DPX": DPXStrategy}
    strategies.update(
        {f'DPX, "{name}"': lambda name=name: DPXStrategy(compression=name) for name in ("bf16", "powersgd")}
    )
    if can_link():
        with gigabit_link():
            show(
                "MLP of 4M parameters",
                rounds({k: _on_link(_four_million, (64,), 26, 12, s) for k, s in strategies.items()}),
            )


def accuracy():
    digits = load_digits()

    def trained(compression, seed):
        def job():
            torch.manual_seed(seed)
            order = torch.randperm(1797)
            x, y = torch.tensor(digits.data, dtype=torch.float32)[order] / 16, torch.tensor(digits.target)[order]
            module, data = (
                _four_million(),
                DataLoader(TensorDataset(x[:1297], y[:1297]), 32, shuffle=True, drop_last=True),
            )
            trainer(2, strategy=DPXStrategy(compression=compression), max_epochs=15).fit(module, data)
            return (module.net(x[1297:]).argmax(1) == y[1297:]).double().mean().item() * 100

        return quietly(job, 2)

    print("\nThe same MLP on digits: test accuracy after 300 steps, 290 of them compressed, over three seeds")
    for name in (None, "powersgd"):
        print(f"  {name or 'exact':<34}{spread([trained(name, seed) for seed in range(3)])} %", flush=True)


CASES = [gan, compression, accuracy]
