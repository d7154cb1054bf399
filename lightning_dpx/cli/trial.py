"""One process of a trial: runs the user's script with its Trainer bent to the trial's setting, and made harmless."""

import os
import runpy
import sys
import time
from dataclasses import replace
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint, Timer
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.pytorch.strategies import StrategyRegistry

from lightning_dpx.cli.loggers import silence_loggers
from lightning_dpx.compat.trainer import hooks_skipped
from lightning_dpx.profiler.monitor import PhaseMonitor
from lightning_dpx.registry import NAMES, when_imported
from lightning_dpx.report.model import write_json
from lightning_dpx.strategy.strategy import DPXStrategy

# The Tuner's short runs before a trial would get to these.
ENDINGS = ("on_train_epoch_end", "on_validation_epoch_end", "on_train_end")


class Base(pl.Callback):
    """A kind of trial has a module of its own, whose `Trial` adds what to measure and when to end the process."""

    #: Hooks that may save a model.
    skipped_hooks: tuple[str, ...] = ("on_validation_end", "on_fit_end", "teardown")

    def __init__(self, devices: int, mode: str, folder: str) -> None:
        self._devices, self._mode, self._folder = devices, mode, folder
        #: What the script has set.
        self._asked: dict[str, Any] = {}

    def note(self, **facts: Any) -> None:
        write_json(facts, os.path.join(self._folder, f"note-{time.time_ns()}-{os.getpid()}.json"))

    def leave(self, code: int, **facts: Any) -> NoReturn:
        """Nothing of the script's may run after this, not even a `finally` that saves a model."""
        self.note(**facts)
        os._exit(code)

    def fail(self, error: BaseException) -> NoReturn:
        text = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
        memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in text
        self.leave(1, status="out of memory" if memory else "failed", error=text)

    def install(self) -> None:
        silence_loggers(self._folder)
        build, fit = pl.Trainer.__init__, pl.Trainer.fit

        @wraps(build)
        def build_for_trial(trainer: pl.Trainer, **options: Any) -> None:
            if isinstance(name := options.get("strategy"), str) and name.lower() in NAMES:
                options["strategy"] = StrategyRegistry.get(name.lower())
            if isinstance(strategy := options.get("strategy"), DPXStrategy):
                asked = object.__new__(pl.Trainer)
                build(asked, **self._hardware(options), strategy="ddp", logger=False)
                self._bend(strategy, strategy.parallel_devices or asked.strategy.parallel_devices)  # type: ignore[attr-defined]
                plugins = [p for p in listed(options.get("plugins")) if not isinstance(p, ClusterEnvironment)]
                options.update(num_nodes=1, plugins=plugins)
            build(trainer, **self._trainer_options(options))

        @wraps(fit)
        def fit_for_trial(trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
            if not isinstance(trainer.strategy, DPXStrategy):
                self.leave(0)
            self.note(asked=self._asked)
            with hooks_skipped(self._hooks_skipped(trainer)):
                fit(trainer, *args, **kwargs)
            if not is_tuning(trainer):
                self.leave(1, error="`fit` ran no steps")

        pl.Trainer.__init__, pl.Trainer.fit = build_for_trial, fit_for_trial  # type: ignore[method-assign,assignment]
        for owner, name in ((pl.Trainer, "save_checkpoint"), (DPXStrategy, "remove_checkpoint")):
            setattr(owner, name, self._only_in_scratch(getattr(owner, name)))

    def _hardware(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: options[name] for name in ("accelerator", "devices") if name in options}

    def _hooks_skipped(self, trainer: pl.Trainer) -> tuple[str, ...]:
        return (*self.skipped_hooks, *ENDINGS) if is_tuning(trainer) else self.skipped_hooks

    def _only_in_scratch(self, method: Any) -> Any:
        """The Tuner saves and reloads a checkpoint there."""

        def confined(owner: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
            if Path(filepath).is_relative_to(self._folder):
                method(owner, filepath, *args, **kwargs)

        return confined

    def _bend(self, strategy: DPXStrategy, devices: list[torch.device]) -> None:
        options = strategy.options
        self._asked = {"devices": len(devices), "batch": options.batch}
        strategy.parallel_devices, strategy.cluster_environment = devices[: self._devices], LightningEnvironment()
        if self._mode == "dp":
            options = replace(options, reducer="dpx", compression=None, ddp={})
        strategy.options = replace(options, mode="auto" if self._mode == "single" else self._mode)

    def _trainer_options(self, options: dict[str, Any]) -> dict[str, Any]:
        unwanted = EarlyStopping | Timer | PhaseMonitor
        kept = [c for c in listed(options.get("callbacks")) if not isinstance(c, unwanted)]
        return {
            **options,
            "callbacks": [self, *kept],  # first, to end the process before any other hears of an error
            "default_root_dir": self._folder,
            "num_sanity_val_steps": 0,
            "fast_dev_run": False,
            "barebones": False,
            **dict.fromkeys(("min_epochs", "min_steps", "max_time", "profiler")),
        }

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.save_top_k, callback.save_last = 0, None

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self.fail(exception)


def is_tuning(trainer: Any) -> bool:
    """Whether this `fit` is the Tuner's."""
    return any(isinstance(callback, LearningRateFinder) for callback in trainer.callbacks)


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def run_script(kind: str, setting: dict[str, Any], command: list[str]) -> None:
    """The trial is installed in each of Lightning's namespaces that the script uses."""
    trial = import_module(f"lightning_dpx.cli.{kind}_trial").Trial(**setting)
    trial.install()
    other = f"lightning_dpx.pytorch_lightning.cli.{kind}_trial"
    when_imported("pytorch_lightning", lambda _: import_module(other).Trial(**setting).install())
    sys.argv, sys.dont_write_bytecode = command, True
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except Exception as error:
        trial.fail(error)
