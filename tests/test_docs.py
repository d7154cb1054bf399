"""The code in the manual and in docstrings runs, and the manual's links lead somewhere."""

import doctest
import pkgutil
import re
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from harness import ROOT, in_processes
from torch.utils.data import DataLoader, TensorDataset

import lightning_dpx

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{k}": code
    for page in PAGES
    for k, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


BLOCKS["README-on-one-device"] = BLOCKS["README-0"].replace("devices=2", "devices=1")


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, monkeypatch):
    monkeypatch.setenv("PL_TRAINER_ACCELERATOR", "cpu")

    def job():
        dataset = TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
        names = {key: getattr(lightning_dpx, key) for key in lightning_dpx.__all__}
        names.update(globals(), dataset=dataset, loader=DataLoader(dataset, 4), model=Model())
        names.update(validation_loader=DataLoader(dataset, 5))
        exec(BLOCKS[name], names)
        if "similarity" in names:
            names["similarity"].close()
        return True

    assert all(in_processes(job, 2 if "devices=2" in BLOCKS[name] else 1))


def test_docstrings():
    names = [found.name for found in pkgutil.walk_packages(lightning_dpx.__path__, "lightning_dpx.")]
    results = [doctest.testmod(import_module(name)) for name in names if not name.endswith("__main__")]
    assert sum(result.failed for result in results) == 0 and sum(result.attempted for result in results) > 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
