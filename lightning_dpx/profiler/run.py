"""What the profiler asks of a strategy's run, and the settings of a run that advice has to fit."""

import os
import zlib
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_dpx.compat.trainer import training_loaders
from lightning_dpx.profiler.process import cores
from lightning_dpx.profiler.timeline import Timeline

# The threads that one CPU device would get. A launcher later divides them, and torchrun has done so already.
_THREADS_ALONE = cores() if "TORCHELASTIC_RUN_ID" in os.environ else torch.get_num_threads()


class ProfiledRun:
    """The answers here are those for one replica in each process."""

    name: str
    #: Whether the all-reduce of gradients shows as a phase of its own.
    sees_communication = True

    def settings(self) -> dict[str, Any]:
        """Those that only the strategy knows."""
        return {}

    def store(self) -> Any:
        """A part of the job's store that is this run's alone."""

    def global_batch(self) -> int | None:
        return None

    def known_differences(self) -> list[dict[str, str]]:
        """Why the result is not one device's."""
        return []

    def curvature(self) -> dict[str, list[list[float]]]:
        """What a `CurvatureMonitor` has measured: by name, pairs of a step and a value."""
        return {}

    def shard_sizes(self) -> tuple[int, ...]:
        """The real samples of each replica in the latest batch, if they are counted."""
        return ()

    def shard_elements(self) -> Sequence[int]:
        """For each replica of this process, the elements in its latest batch, if they are counted."""
        return ()

    def time_threads(self, make_timeline: Callable[[torch.device], Timeline] | None) -> list[Timeline]:
        """Give each replica that has a thread of its own a timeline, or with None, take them away."""
        return []

    def ask_for_turns(self, wanted: bool) -> bool:
        """Have this process's replicas run one at a time, or side by side again. Says whether they were taking
        turns."""
        return False


def settings_of(trainer: pl.Trainer, run: ProfiledRun) -> dict[str, Any]:
    loader = next(iter(training_loaders(trainer)), None)
    optimizer = next(iter(trainer.optimizers), None)
    settings = {
        "device": trainer.strategy.root_device.type,
        "nodes": trainer.num_nodes,
        "cores": cores(),
        "threads": torch.get_num_threads(),
        "threads_alone": _THREADS_ALONE,
        "local_processes": max(1, trainer.world_size // trainer.num_nodes),
        "batch": "per_device",
        "batch_size": getattr(getattr(loader, "batch_sampler", None), "batch_size", None),
        **{name: getattr(loader, name, None) for name in ("num_workers", "pin_memory", "persistent_workers")},
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "automatic": trainer.lightning_module.automatic_optimization,
        "precision": str(trainer.precision),
        "optimizer": type(optimizer).__name__,
        "can_fuse": type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.defaults["fused"],  # type: ignore[union-attr]
        "compression": None,
        "can_compress": False,
        **run.settings(),
    }
    return {name: value if isinstance(value, str | int | None) else None for name, value in settings.items()}


def workload_of(trainer: pl.Trainer) -> str:
    """The same for runs whose speeds can be compared: those of one model, in one precision, on one dataset."""
    module, parts = trainer.lightning_module, [str(trainer.precision), trainer.strategy.root_device.type]
    parts += [
        type(module).__name__,
        *(str(tuple(p.shape)) for p in module.parameters() if not torch.nn.parameter.is_lazy(p)),
    ]
    for dataset in (getattr(loader, "dataset", loader) for loader in training_loaders(trainer)):
        parts += [
            type(dataset).__name__,
            *(str(tuple(x.shape)) for x in getattr(dataset, "tensors", ()) if hasattr(x, "shape")),
        ]
        with suppress(TypeError, NotImplementedError):
            parts += [str(len(dataset))] if isinstance(dataset, Sized) else []
    return f"{type(module).__name__}-{zlib.crc32(' '.join(parts).encode()):08x}"
