"""The settings of a run that advice has to fit."""

from typing import Any

import lightning.pytorch as pl
import torch

from lightning_dpx.compat.trainer import training_loaders
from lightning_dpx.profiler.process import cores
from lightning_dpx.strategy.mode import Mode


def describe(trainer: pl.Trainer, runner: Mode | None) -> dict[str, Any]:
    loader = next(iter(training_loaders(trainer)), None)
    optimizer = next(iter(trainer.optimizers), None)
    options = runner and runner.options
    settings = {
        "device": trainer.strategy.root_device.type,
        "nodes": trainer.num_nodes,
        "cores": cores(),
        "local_processes": max(1, trainer.world_size // trainer.num_nodes),
        "batch": options.batch if options else "per_device",
        "batch_size": getattr(getattr(loader, "batch_sampler", None), "batch_size", None),
        **{name: getattr(loader, name, None) for name in ("num_workers", "pin_memory", "persistent_workers")},
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "automatic": trainer.lightning_module.automatic_optimization,
        "precision": str(trainer.precision),
        "optimizer": type(optimizer).__name__,
        "can_fuse": type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.defaults["fused"],  # type: ignore[union-attr]
        "compression": options and options.compression,
        "can_compress": bool(
            runner
            and runner.multiprocess
            and runner.options.reducer == "dpx"
            and not (runner.options.compression or runner.second_order)
        ),
    }
    return {name: value if isinstance(value, str | int | None) else None for name, value in settings.items()}
