"""`PhaseMonitor`: connects the timelines to Lightning and to the loggers."""

import os
import sys
import time
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from itertools import chain, repeat
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.distributed import default_store
from lightning_dpx.nested import guess_size
from lightning_dpx.profiler import clocks, process
from lightning_dpx.profiler.phase_profiler import PhaseProfiler
from lightning_dpx.profiler.recorder import Recorder
from lightning_dpx.profiler.run import ProfiledRun, settings_of
from lightning_dpx.profiler.store_queue import StoreQueue
from lightning_dpx.profiler.summary import WARMUP_STEPS, Summary, scalars
from lightning_dpx.profiler.timeline import CHECKPOINT, IDLE, VALIDATION, Timeline, active, phase
from lightning_dpx.profiler.trace import chrome_trace, settled, typical_step
from lightning_dpx.report.diagnosis import diagnose
from lightning_dpx.report.model import FILE_NAME, FORMAT, Report, write_json

# Steps are read off the timelines this often, and passed on after this many or this long, whichever comes first.
_READ_STEPS = 32
_WINDOW_STEPS, _WINDOW_S = 4000, 2.0
_FEWEST_WINDOW_STEPS = 5
# DP's replicas take turns at these steps, to show how fast one is undisturbed. A step this short is still slow from
# cold caches then, so it is tried again at each power of two from 16 on.
_SOLO_STEPS, _SHORT_STEP_S = range(2, WARMUP_STEPS), 0.02
# How long the end of a run waits for other ranks' timings, and how long if it ends with an exception.
_PATIENCE_S, _HASTE_S = 5.0, 0.5


class PhaseMonitor(pl.Callback):
    """Times every phase of each training step on every rank, and says why more devices do or do not help.

    `DPXStrategy` adds one by itself. It also works beside Lightning's own strategies:

    >>> trainer = pl.Trainer(callbacks=[PhaseMonitor()])  # doctest: +SKIP

    Args:
        dirpath: Where `report.json` and `trace.json` go. By default that is `dpx/` in the logger's version folder.
    """

    _first_fit = True
    # `PhaseProfiler` does the timing. Lightning skips a hook that is None, which saves each step a call.
    on_train_batch_start = on_train_batch_end = on_before_zero_grad = None  # type: ignore[assignment]
    on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    def __init__(self, dirpath: str | os.PathLike[str] | None = None) -> None:
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        #: The latest report. Ranks other than 0 get it when training ends.
        self.report: Report | None = None
        self._run: _Run | None = None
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
        self._run = _Run(self, trainer, startup_s=time.monotonic() - self._began)

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish(_PATIENCE_S)

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._finish(_HASTE_S)

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._finish(_HASTE_S)
        if stage == "fit" and trainer.is_global_zero and self.report is not None:
            with _harmless():
                encoding = sys.stdout.encoding or "utf-8"
                print(f"\n{self.report}\n".encode(encoding, "replace").decode(encoding), flush=True)

    def _finish(self, patience_s: float) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(patience_s)


@contextmanager
def _harmless() -> Iterator[None]:
    """A full disk or a lost peer must not end the run that is being profiled."""
    try:
        yield
    except Exception as error:
        rank_zero_warn(f"PhaseMonitor could not record its timings, and training goes on: {error!r}")


class _Run:
    """The timing of one training run in this process."""

    def __init__(self, monitor: PhaseMonitor, trainer: pl.Trainer, startup_s: float) -> None:
        self._monitor, self._trainer, self._startup_s = monitor, trainer, startup_s
        runner = getattr(trainer.strategy, "runner", None)
        ours = isinstance(runner, ProfiledRun)
        self._runner = runner = runner if isinstance(runner, ProfiledRun) else ProfiledRun()
        self._rank, processes = trainer.global_rank, trainer.world_size
        self._mode = runner.name if ours else "single" if processes == 1 else "ddp"
        self._settings = settings_of(trainer, runner)
        self._folder = monitor.dirpath or _default_folder(trainer)
        sees_communication = processes == 1 or (ours and runner.sees_communication)
        self._unseen = [] if sees_communication else ["communication"]

        threads = runner.time_threads(lambda device: Timeline(clocks.clock_for(device), IDLE))
        self._timelines = [Timeline(clocks.clock_for(trainer.strategy.root_device)), *threads]
        self._devices = processes + len(threads)
        queue = StoreQueue(default_store(), self._rank) if processes > 1 and dist.is_initialized() else None
        summary = Summary(list(range(self._devices)), bool(threads), sees_communication)
        self._recorder = Recorder(self._timelines, self._rank, summary, queue)
        self._profiler = PhaseProfiler(trainer, self._timelines[0], self._end_step)
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self._profiler.installed(intercepts_backward=ours))
        self._cleanup.callback(setattr, active, "timeline", active.timeline)
        active.timeline = self._timelines[0]

        self._steps = self._passed_at_step = 0
        self._began = self._stepped_at = self._passed_at = self._published_at = time.perf_counter()
        self._cpu_at_warm = self._wall_at_warm = 0.0

    def _samples(self) -> Any:
        if sizes := self._runner.shard_sizes():
            return sizes[self._rank :]
        full = self._settings["batch_size"]
        if full and not inside.is_last_batch(self._trainer):
            return (full,)
        sampler = getattr(getattr(inside.training_loaders(self._trainer)[0], "batch_sampler", None), "sampler", None)
        if full and isinstance(sampler, Sized):
            return (min(full, max(1, len(sampler) - full * self._trainer.fit_loop.batch_idx)),)
        guess = guess_size(inside.current_batch(self._trainer))
        return (min(guess, full or guess),)

    def _end_step(self) -> None:
        self._steps = steps = self._steps + 1
        now = time.perf_counter()
        last_s, self._stepped_at = now - self._stepped_at, now
        wanted = steps in _SOLO_STEPS or (steps >= 16 and steps & (steps - 1) == 0 and last_s < _SHORT_STEP_S)
        solo = self._runner.ask_for_turns(wanted)
        elements = chain(self._runner.shard_elements(), repeat(0))
        for timeline, samples in zip(self._timelines, self._samples()):
            timeline.end_step(samples, solo, next(elements))
        if steps <= WARMUP_STEPS:
            self._passed_at_step, self._passed_at = steps, now
            self._cpu_at_warm, self._wall_at_warm = time.process_time(), now
            return
        # Windows start short and grow, so that a short run has reports too.
        waiting = steps - self._passed_at_step
        due = (
            waiting >= min(_WINDOW_STEPS, 3 * (self._passed_at_step - WARMUP_STEPS))
            or now - self._passed_at > _WINDOW_S
        )
        if due and waiting >= _FEWEST_WINDOW_STEPS:
            self._passed_at_step, self._passed_at = steps, now
            with _harmless(), phase["hooks"]:
                self._publish(self._recorder.pass_on(), final=False)
        elif steps % _READ_STEPS == 0:
            with _harmless():
                self._recorder.read()

    def finish(self, patience_s: float) -> None:
        self._cleanup.close()
        self._runner.ask_for_turns(False)
        self._runner.time_threads(None)
        with _harmless():
            self._publish(self._recorder.pass_on(last=True, patience_s=patience_s), final=True)
        with _harmless():
            shared = self._recorder.share(self._monitor.report and dict(self._monitor.report), patience_s)
            self._monitor.report = shared and Report(shared)

    def _publish(self, window: dict[str, float], final: bool) -> None:
        now = time.perf_counter()
        # Reports come ever more rarely, so that logs stay small over any number of steps.
        too_soon = now - self._published_at < (now - self._began) / 100
        if self._rank or self._recorder.summary.empty or (not final and (too_soon or not window)):
            return
        self._published_at = now
        traced = {rank: message.traced for rank, message in sorted(self._recorder.latest.items())}
        traced = settled(traced, threads=len(self._timelines) > 1)
        report = self._monitor.report = self._report(typical_step(traced), now)
        if not report["steps"]:
            window = scalars(report["phases_ms"], report["samples_per_s"] * report["step_ms"] / 1000)
        for logger in self._trainer.loggers if window else ():
            with _harmless():
                logger.log_metrics(dict(window), step=inside.logged_step(self._trainer))
        if self._folder is not None:
            write_json(report, os.path.join(self._folder, FILE_NAME))
            if final:
                write_json(chrome_trace(traced), os.path.join(self._folder, "trace.json"))

    def _report(self, timeline: Any, now: float) -> Report:
        summary, own = self._recorder.summary, self._timelines[0]
        report = {"format": FORMAT, "mode": self._mode, "devices": self._devices}
        report.update(summary.figures(device_clock=own.clock is not None))
        if global_batch := self._runner.global_batch():
            report["global_batch"] = global_batch
        hook, hook_s = self._profiler.slowest_hook()
        busy = (time.process_time() - self._cpu_at_warm) / max(now - self._wall_at_warm, 1e-9)
        report.update(
            aside_s={"startup": self._startup_s, **report["aside_s"]},  # type: ignore[dict-item]
            unseen=self._unseen,
            differences=self._runner.known_differences(),
            peak_memory_bytes=max(message.peak_memory_bytes for message in self._recorder.latest.values()),
            cpu_ms=busy * report["step_ms"],  # type: ignore[operator]
            slowest_hook=[hook, hook_s / max(1, self._steps) * 1000] if hook else None,
            settings=self._settings,
            timeline=timeline,
        )
        # What has come after the last step, such as the last epoch's validation, is in no step's row.
        for name, code in (("validation", VALIDATION), ("checkpoint", CHECKPOINT)):
            report["aside_s"][name] += own.so_far(code)  # type: ignore[index]
        return Report(report, **diagnose(report))


def _default_folder(trainer: pl.Trainer) -> str | None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if folder := logger.log_dir:
            return os.path.join(folder, "dpx")
        if logger.save_dir:
            version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
            return os.path.join(logger.save_dir, str(logger.name), version, "dpx")
    return None
