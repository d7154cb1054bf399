"""`lightning.pytorch` and `pytorch_lightning`, and the strategy's names."""

import ast

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from harness import ROOT, Net, in_processes, mlp, python, samples
from torch.utils.data import DataLoader

import lightning_dpx
import lightning_dpx.pytorch_lightning as other


def module_for(lightning):
    methods = {name: vars(Net)[name] for name in ("loss", "training_step", "configure_optimizers")}
    module = type("Module", (lightning.LightningModule,), methods)()
    torch.manual_seed(0)
    module.net = mlp()
    return module


def trained(lightning, strategy, devices):
    trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy=strategy, max_epochs=2, precision=64)
    trainer.fit(module := module_for(lightning), DataLoader(samples(), 8 // devices))
    return module.state_dict(), getattr(trainer.strategy, "mode", None)


@pytest.mark.parametrize(("name", "mode"), [("dpx", "ddp"), ("dpx_dp", "dp"), ("dpx_ddp", "ddp")])
def test_each_name_in_both_namespaces_in_one_process(name, mode):
    ((expected, _),) = in_processes(lambda: trained(pl, "auto", 1))
    for runs in in_processes(lambda: [trained(each, name, 2) for each in (pytorch_lightning, pl)], 1 + (mode == "ddp")):
        for weights, chosen in runs:
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
            assert chosen == mode


@pytest.mark.parametrize(
    ("lightning", "ours", "right"),
    [
        (pl, other, "`from lightning_dpx import"),
        (pytorch_lightning, lightning_dpx, "`from lightning_dpx.pytorch_lightning import"),
    ],
)
def test_the_wrong_namespace_shows_the_right_import(lightning, ours, right):
    def job():
        with pytest.raises(ValueError, match=f"{right} DPXStrategy`"):
            lightning.Trainer(strategy=ours.DPXStrategy())
        with pytest.raises(TypeError, match=f"{right} PhaseMonitor`"):
            lightning.Trainer(callbacks=[ours.PhaseMonitor()]).fit(module_for(lightning), DataLoader(samples()))

    in_processes(job)


def test_the_names_work_if_lightning_is_imported_later_and_the_import_loads_no_torch():
    script = """
import sys, lightning_dpx, lightning_dpx.pytorch_lightning
assert "torch" not in sys.modules
import pytorch_lightning as pl
print(type(pl.Trainer(strategy="dpx_dp", accelerator="cpu").strategy).__module__, "lightning" in sys.modules)
"""
    result = python("-c", script)
    assert result.stdout.split() == ["lightning_dpx.pytorch_lightning.strategy.strategy", "False"], result.stderr


def test_all_but_the_classes_for_lightning_is_shared():
    own = {name for name in lightning_dpx.__all__ if getattr(other, name) is not getattr(lightning_dpx, name)}
    assert own == {"CurvatureMonitor", "DPXStrategy", "PhaseMonitor"}


def test_every_module_that_uses_lightning_is_loaded_twice():
    """`parallelize` needs only the part of DP that copies a module, which does not use Lightning."""
    twice = tuple(f"{name}." for name in other.LOADED_TWICE)
    for path in (ROOT / "lightning_dpx").rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts) + "."
        for node in (
            ast.walk(ast.parse(path.read_text())) if not name.startswith(twice) and path.stem != "__init__" else ()
        ):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                imported = f"{getattr(node, 'module', '')}.{alias.name}.".lstrip(".")
                assert not imported.startswith(("lightning.", *twice)) or ".dp.state." in imported, (name, imported)
