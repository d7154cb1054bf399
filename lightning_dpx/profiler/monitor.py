"""`PhaseMonitor`: connects the timelines to Lightning and to the loggers."""

import os
import sys
import time
from functools import partial
from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.transport import is_missing_peer
from lightning_dpx.profiler import process
from lightning_dpx.profiler.reporter import amend, harmless
from lightning_dpx.profiler.timed_run import TimedRun
from lightning_dpx.report.model import Report

# How long the end of a run waits for other ranks' timings, and how long if it ends with an exception.
_PATIENCE_S, _HASTE_S = 5.0, 0.5


class PhaseMonitor(pl.Callback):
    """Times every phase of each training step on every rank, and says why more devices do or do not help.

    `DPXStrategy` adds one by itself. It also works beside Lightning's own strategies:

    >>> trainer = pl.Trainer(callbacks=[PhaseMonitor()])  # doctest: +SKIP

    Args:
        dirpath: Where `report.json` and `trace.json` go. By default that is `dpx/` beside the TensorBoard logger's
            files, or with other loggers under the Trainer's root folder.
    """

    _first_fit = True
    # `PhaseProfiler` does the timing. Lightning skips a hook that is None, which saves each step a call.
    on_train_batch_start = on_train_batch_end = on_before_zero_grad = None  # type: ignore[assignment]
    on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, dirpath: str | os.PathLike[str] | None = None) -> None:
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        #: The latest report. Ranks other than 0 get it when training ends.
        self.report: Report | None = None
        self._run: TimedRun | None = None
        self._began = time.monotonic()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(trainer, pl.Trainer):
            raise TypeError(f"This `PhaseMonitor` is for `{pl.__name__}`; {inside.import_advice('PhaseMonitor')}.")
        if stage == "fit":
            from_launch = PhaseMonitor._first_fit and not inside.is_interactive()
            self._began = time.monotonic() - (process.age_s() if from_launch else 0.0)
            PhaseMonitor._first_fit, self.report = False, None

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(_HASTE_S)
        self._run = TimedRun(trainer, self.dirpath, time.monotonic() - self._began, partial(setattr, self, "report"))

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(_PATIENCE_S)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        diagnosis = self._run and self._run.lookout.diagnosis
        if diagnosis and is_missing_peer(exception):
            exception.args = (f"{diagnosis.text}\nThe transport said: {exception}",)
        error = f"{type(exception).__name__}: {exception}".strip(": ").splitlines()[0][:500]
        if self._run is None and self.report and trainer.state.fn == "fit":  # a hook has failed after training
            self.report.update(status="failed", error=error)
            if self.report["folder"] and trainer.is_global_zero:
                with harmless():
                    amend(self.report["folder"], status="failed", error=error)
        self._finish(_HASTE_S, error)

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._finish(_HASTE_S)
        if stage == "fit" and trainer.is_global_zero and self.report is not None:
            with harmless():
                encoding = sys.stdout.encoding or "utf-8"
                print(f"\n{self.report}\n".encode(encoding, "replace").decode(encoding), flush=True)

    def _finish(self, patience_s: float, error: str | None = None) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(patience_s, error)
