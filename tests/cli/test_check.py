import json
import os
from pathlib import Path

import pytest
from harness import ROOT, python

from lightning_dpx.cli import main

SCRIPT = """
import os, sys, numpy as np, torch, torch.nn.functional as F, lightning.pytorch as pl
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from lightning_dpx import DPXStrategy, gather

class Augmented(torch.utils.data.Dataset):  # whose draws no seed decides
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.tensor(np.random.default_rng().normal(size=6), dtype=torch.float32), index % 3

class Base(pl.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(int.from_bytes(os.urandom(4), "little"))
        self.net = nn.Sequential(nn.Linear(6, 200), *middle, nn.Tanh(), nn.Dropout(0.5), nn.Linear(200, 3))
        self.register_buffer("centre", torch.zeros(6))
        self.outputs = []

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch, batch_idx):
        assert len(batch[0]) <= 16, "more than the script gives one device"
        self.log("loss", loss := self.loss(*batch), on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.outputs.append(each := F.cross_entropy(self.net(batch[0]), batch[1], reduction="none"))
        self.log("val_loss", each.mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3 * self.trainer.strategy.num_replicas)

options, strategy, data, layers = {}, {}, Augmented(), []
CODE
trainer = pl.Trainer(**{"accelerator": "gpu", "devices": 8, "strategy": DPXStrategy(**strategy), **options})
trainer.fit(Model(*layers), DataLoader(data, 16, num_workers=1), DataLoader(Augmented(), 16))
open("after", "w")
"""


def with_loss(*lines):
    return "class Model(Base):\n    def loss(self, x, y):\n" + "\n".join(f"        {line}" for line in lines)


def check(capsys, code, *flags):
    Path("train.py").write_text(SCRIPT.replace("CODE", code))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status = main(["check", *flags, "train.py"])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    output = capsys.readouterr().out
    return status, json.loads(output) if flags else " ".join(output.split())


NEGATIVES = ("z = self.net(x)", "return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))")
PADDED = """
rows = [(torch.randn(1 + 7 * k % 11, 6), k % 3) for k in range(64)]
strategy, options = {"lengths": [len(x) for x, _ in rows], "mode": "dp"}, {"limit_val_batches": 0}

def padded(rows):
    return nn.utils.rnn.pad_sequence([x for x, _ in rows], True), torch.tensor([y for _, y in rows])

def DataLoader(data, size, **_):
    return torch.utils.data.DataLoader(rows, size, collate_fn=padded)
"""
#: With each are the kind and the name of the first value that differs, and the cause.
DIFFERING = {
    "in-batch negatives": (with_loss(*NEGATIVES), "loss", None, "mixing"),
    "mixup": (with_loss("return super().loss(0.7 * x + 0.3 * x.roll(1, 0), y)"), "loss", None, "mixing"),
    "random mixup": (
        with_loss("return super().loss(x.lerp(x[torch.randperm(len(x))], 0.3), y)"),
        "loss",
        None,
        "mixing",
    ),
    "pooling over padding": (PADDED + with_loss("return super().loss(x.mean(1), y)"), "loss", None, "masking"),
    "a root": (with_loss("return super().loss(x, y).sqrt()"), "loss", None, "loss"),
    "batchnorm": ("Model, layers, strategy = Base, [nn.BatchNorm1d(200)], {'mode': 'dp'}", "loss", None, "batchnorm"),
    "a buffer": (
        with_loss("self.centre.lerp_(x.mean(0), 0.1)", "return super().loss(x, y)"),
        "buffer",
        "centre",
        "state",
    ),
    "a clamped gradient": (
        with_loss("(z := self.net(x)).register_hook(lambda g: g.clamp(-0.1, 0.1))", "return F.cross_entropy(z, y)"),
        *("gradient", "net.0.weight", "gradient"),
    ),
    "a logged root": (
        with_loss("self.log('rmse', self.net(x).square().mean().sqrt())", "return super().loss(x, y)"),
        *("log", "rmse", "logging"),
    ),
    "a median": (
        """
class Model(Base):
    def on_validation_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
""",
        *("log", "median", "logging"),
    ),
}


@pytest.mark.parametrize("name", DIFFERING)
def test_a_script_that_differs(name, capsys):
    code, *expected = DIFFERING[name]
    status, answer = check(capsys, code, "--json")
    assert (status, answer["first"]["kind"], answer["first"]["name"], answer["cause"]) == (1, *expected), answer
    assert answer["first"]["relative"] > 1e-5 and answer["fix"]


SAME = {
    "class weights, accumulated": "options = {'accumulate_grad_batches': 64, 'precision': 'bf16-mixed'}\n"
    + with_loss("return F.cross_entropy(self.net(x), y, x.new_tensor([1, 3, 10]))"),
    "gathered negatives": "strategy = {'mode': 'dp'}\n" + with_loss("z = gather(self.net(x))", NEGATIVES[1]),
    "masked pooling, shared out by length": PADDED
    + with_loss(
        "lengths = x.any(2).sum(1)",
        "assert self.trainer.strategy.mode == 'single' or (lengths.diff() <= 0).all(), 'the longest comes first'",
        "return super().loss(x.sum(1) / lengths[:, None], y)",
    ),
    "float32 only": "layers, options = [nn.BatchNorm1d(200)], {'sync_batchnorm': True}\n"
    + with_loss("return super().loss(x.float(), y)"),
    "a stream, and hooks that save": """
class Stream(IterableDataset):
    def __iter__(self):
        return iter(Augmented())

class Model(Base):
    def on_validation_epoch_end(self):
        self.log("median", torch.cat(gather(self.outputs)).median())
        os.makedirs("saved/here", exist_ok=True)
        torch.save(self.state_dict(), f"saved/{self.global_rank}.pt")
        assert torch.load(f"saved/{self.global_rank}.pt")
        os.replace(f"saved/{self.global_rank}.pt", "best.pt")
        np.save("scores", [1])
        __import__("pathlib").Path("best.pt").write_text("trial")
        os.remove("best.pt")

data = Stream()
""",
}


@pytest.mark.parametrize("name", SAME)
def test_a_script_that_does_not(name, capsys):
    Path("best.pt").write_text("real")
    status, answer = check(capsys, SAME[name], "--json")
    assert (status, answer["result"], answer["differences"]) == (0, "same", []), answer
    assert answer["precision"] == ("32-true" if name == "float32 only" else "64-true")
    assert "5 training batches" + " and a validation pass" * ("length" not in name) in answer["message"]


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        (with_loss("return super().loss(x + torch.randn_like(x), y)"), "even two runs on one device disagree"),
        (with_loss("assert not self.global_rank, 'planted'", "return super().loss(x, y)"), "replicas failed"),
        ("Model = Base\nDataLoader = lambda data, *args, **kwargs: [data[0]]", "ready-made batches"),
        ("Model, strategy = Base, {'lengths': [1, 2]}", "2 lengths, but the loader's `Augmented` has 1,000"),
    ],
    ids=["noise", "error", "batches", "lengths"],
)
def test_when_it_cannot_tell(code, phrase, capsys):
    status, text = check(capsys, code)
    assert status == 2 and text.startswith("Could not tell.") and phrase in text


def test_the_command_names_the_value_the_amount_the_cause_and_the_fix_in_the_other_namespace():
    script = SCRIPT.replace("lightning.pytorch", "pytorch_lightning").replace(
        "dpx import", "dpx.pytorch_lightning import"
    )
    Path("train.py").write_text(script.replace("CODE", with_loss(*NEGATIVES)))
    result = python("-m", "lightning_dpx.cli", "check", "train.py")
    text = " ".join(result.stdout.split())
    assert result.returncode == 1 and os.listdir() == ["train.py"], result.stderr
    assert all(x in text for x in ("The loss differs by", "% in training batch 1", "on two", "negatives", "gather"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        *[(name, 0, None) for name in ("cluster", "digits", "kfac", "language_model", "second_order", "toy", "uneven")],
        ("slow_loader", 1, "batchnorm"),
        ("gan_cgd", 2, "random"),
        ("similarity", 2, None),
    ],
)
def test_the_examples(name, status, cause, capsys):
    assert main(["check", "--json", str(ROOT / "examples" / f"{name}.py")]) == status
    assert json.loads(capsys.readouterr().out)["cause"] == cause and not os.listdir()
