"""One trial of `dpx scan`: measures the script's steps at one setting."""

import time
from typing import Any

import lightning.pytorch as pl
from torch.utils.data import BatchSampler

from lightning_dpx.cli.trial import ENDINGS, Base
from lightning_dpx.compat.trainer import train_without_end
from lightning_dpx.data.sharding import rebatched
from lightning_dpx.profiler.monitor import PhaseMonitor
from lightning_dpx.profiler.summary import WARMUP_STEPS
from lightning_dpx.report.costs import steady

# A trial measures as many steps as fit in this time, within these bounds.
_SECONDS, _STEPS = 3.0, (12, 60)


class Trial(Base):
    """Trains in one endless epoch, and ends the process once it has its figures."""

    skipped_hooks = (*Base.skipped_hooks, *ENDINGS)

    def __init__(self, devices: int, mode: str, scaling: str, folder: str) -> None:
        super().__init__(devices, mode, folder)
        self._scaling, self._monitor = scaling, PhaseMonitor(folder)
        self._steps, self._last_step, self._last_time = 0, WARMUP_STEPS + _STEPS[0], 0.0
        self._steps_before_pass = 0

    def _trainer_options(self, options: dict[str, Any]) -> dict[str, Any]:
        options = super()._trainer_options(options)
        return {**options, "callbacks": [self, self._monitor, *options["callbacks"][1:]]}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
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
