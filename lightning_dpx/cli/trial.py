"""One process of a `dpx scan` trial: runs the user's script with its Trainer bent to the trial's setting."""

import json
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
from torch.utils.data import BatchSampler

from lightning_dpx.cli.loggers import silence_loggers
from lightning_dpx.compat.trainer import hooks_skipped, train_without_end
from lightning_dpx.data.sharding import rebatched
from lightning_dpx.profiler.monitor import PhaseMonitor
from lightning_dpx.profiler.summary import WARMUP_STEPS
from lightning_dpx.registry import NAMES, when_imported
from lightning_dpx.report.costs import steady
from lightning_dpx.report.model import write_json
from lightning_dpx.strategy.strategy import DPXStrategy

# A trial measures as many steps as fit in this time, within these bounds.
_SECONDS, _STEPS = 5.0, (12, 60)
# A trial never gets to these. The Tuner's short runs before it would, and they may save a model.
_ENDINGS = ("on_train_epoch_end", "on_validation_epoch_end", "on_validation_end", "on_train_end", "on_fit_end")


class Trial(pl.Callback):
    """Bends the script's Trainer to one setting, measures it, and ends the process."""

    def __init__(self, devices: int, mode: str, scaling: str, folder: str) -> None:
        self._devices, self._mode, self._scaling, self._folder = devices, mode, scaling, folder
        self._monitor = PhaseMonitor(folder)
        self._asked: dict[str, Any] = {}
        self._steps, self._last_step, self._last_time = 0, WARMUP_STEPS + _STEPS[0], 0.0
        self._steps_before_pass = 0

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
                hardware = {name: options[name] for name in ("accelerator", "devices") if name in options}
                build(asked, **hardware, strategy="ddp", logger=False)
                self._bend(strategy, strategy.parallel_devices or asked.strategy.parallel_devices)  # type: ignore[attr-defined]
                plugins = [p for p in _listed(options.get("plugins")) if not isinstance(p, ClusterEnvironment)]
                options.update(num_nodes=1, plugins=plugins)
            build(trainer, **self._harmless(options))

        @wraps(fit)
        def fit_for_trial(trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
            if not isinstance(trainer.strategy, DPXStrategy):
                self.leave(0)
            self.note(asked=self._asked)
            with hooks_skipped((*_ENDINGS, "teardown")):
                fit(trainer, *args, **kwargs)
            if not any(isinstance(callback, LearningRateFinder) for callback in trainer.callbacks):  # type: ignore[attr-defined]
                self.leave(1, error="`fit` ran no steps")

        pl.Trainer.__init__, pl.Trainer.fit = build_for_trial, fit_for_trial  # type: ignore[method-assign,assignment]
        for owner, name in ((pl.Trainer, "save_checkpoint"), (DPXStrategy, "remove_checkpoint")):
            setattr(owner, name, self._only_in_scratch(getattr(owner, name)))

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

    def _harmless(self, options: dict[str, Any]) -> dict[str, Any]:
        unwanted = EarlyStopping | Timer | PhaseMonitor
        kept = [c for c in _listed(options.get("callbacks")) if not isinstance(c, unwanted)]
        return {
            **options,
            "callbacks": [self, self._monitor, *kept],  # first, to end the process before any other hears of an error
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
        if stage != "fit":
            return
        loaders = trainer.strategy.runner.loaders  # type: ignore[attr-defined]
        prepare, asked = loaders.prepare, self._asked

        def resized(loader: Any, stage: Any) -> Any:
            batches = getattr(loader, "batch_sampler", None)
            if not trainer.training or self._devices == asked["devices"]:
                return prepare(loader, stage)
            if type(batches) is not BatchSampler:
                if (self._scaling == "weak") == (asked["batch"] == "per_device"):
                    return prepare(loader, stage)
                self.leave(0, status="skipped", error="the loader's batches cannot be resized")
            total = batches.batch_size * (asked["devices"] if asked["batch"] == "per_device" else 1)
            if self._scaling == "weak":
                total = max(1, total // asked["devices"]) * self._devices
            self.note(asked={**asked, "batch_size": batches.batch_size}, global_batch=total)
            return prepare(rebatched(loader, total), stage, batch="global")

        loaders.prepare = resized

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        train_without_end(trainer, self._end_pass)
        for config in trainer.lr_scheduler_configs:  # a trial may take more steps than a schedule allows
            config.scheduler.step = lambda *args, **kwargs: None  # type: ignore[method-assign]

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        self._steps, now = self._steps + 1, time.perf_counter()
        if self._steps == WARMUP_STEPS:
            fitting = int(_SECONDS / (now - self._last_time))
            self._last_step = WARMUP_STEPS + trainer.strategy.broadcast(min(max(fitting, _STEPS[0]), _STEPS[1]))
        self._last_time = now

    def _end_pass(self) -> None:
        if self._steps == self._steps_before_pass:
            self.leave(1, error="`fit` ran no steps")
        self._steps_before_pass = self._steps

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *args: Any) -> None:
        if self._steps < self._last_step:
            return
        self._monitor.on_train_end(trainer, pl_module)
        if (report := self._monitor.report) is None:
            self.leave(0)
        figures = {key: steady(report)[key] for key in ("global_batch", "samples_per_s", "step_ms", "phases_ms")}
        self.leave(0, status="ok", verdict=report["verdict"] and report["verdict"]["kind"], **figures)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self.fail(exception)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def main() -> None:
    trial = Trial(**(setting := json.loads(sys.argv[1])))
    trial.install()
    other = "lightning_dpx.pytorch_lightning.cli.trial"
    when_imported("pytorch_lightning", lambda _: import_module(other).Trial(**setting).install())
    sys.argv = sys.argv[2:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        trial.fail(error)


if __name__ == "__main__":
    main()
