"""The timing of one training run in this process, as far as it happens on the training thread."""

import os
import queue
import time
from collections.abc import Callable, Sized
from contextlib import ExitStack
from itertools import chain, count, repeat
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.distributed import default_store
from lightning_dpx.nested import guess_size
from lightning_dpx.profiler import clocks
from lightning_dpx.profiler.courier import Courier, within
from lightning_dpx.profiler.destination import default_folder, keep_earlier
from lightning_dpx.profiler.phase_profiler import PhaseProfiler
from lightning_dpx.profiler.recorder import Collector, Recorder
from lightning_dpx.profiler.reporter import Outlets, Reporter, Update, harmless
from lightning_dpx.profiler.run import ProfiledRun, settings_of, workload_of
from lightning_dpx.profiler.stuck import Lookout
from lightning_dpx.profiler.summary import WARMUP_STEPS, Summary
from lightning_dpx.profiler.timeline import CHECKPOINT, IDLE, VALIDATION, Timeline, active, phase
from lightning_dpx.report.model import FORMAT, Report

# Steps are read off the timelines this often, and passed on after this many or this long, whichever comes first.
_READ_STEPS = 32
_WINDOW_STEPS, _WINDOW_S = 4000, 2.0
_FEWEST_WINDOW_STEPS = 5
# DP's replicas take turns at these steps, to show how fast one is undisturbed. A step this short is still slow from
# cold caches then, so it is tried again at each power of two from 16 on.
_SOLO_STEPS, _SHORT_STEP_S = range(2, WARMUP_STEPS), 0.02

_runs = count()


class TimedRun:
    """`show` gets each new report, on any thread."""

    def __init__(
        self, trainer: pl.Trainer, folder: str | None, startup_s: float, show: Callable[[Report | None], None]
    ) -> None:
        self._trainer, self._startup_s = trainer, startup_s
        runner = getattr(trainer.strategy, "runner", None)
        ours = isinstance(runner, ProfiledRun)
        self._runner = runner = runner if isinstance(runner, ProfiledRun) else ProfiledRun()
        self._rank, processes = trainer.global_rank, trainer.world_size
        self._settings = settings_of(trainer, runner)
        sees_communication = processes == 1 or (ours and runner.sees_communication)
        threads = runner.time_threads(lambda device: Timeline(clocks.clock_for(device), IDLE))
        self._timelines = [Timeline(clocks.clock_for(trainer.strategy.root_device)), *threads]
        self._recorders = [Recorder(timeline, self._rank + k) for k, timeline in enumerate(self._timelines)]
        self._constants = {
            "format": FORMAT,
            "mode": runner.name if ours else "single" if processes == 1 else "ddp",
            "devices": (devices := processes + len(threads)),
            "unseen": [] if sees_communication else ["communication"],
            "settings": self._settings,
            "workload": workload_of(trainer),
            "started": time.time(),
            "device_clock": self._timelines[0].clock is not None,
        }

        courier = Courier(runner.store() or _store(), self._rank) if processes > 1 and dist.is_initialized() else None
        summary = Summary(list(range(devices)), bool(threads), sees_communication, trainer.accumulate_grad_batches)
        self.lookout = Lookout(self._timelines, self._rank, processes, courier, blind=not sees_communication)
        own_folder = None if self._rank else folder or default_folder(trainer)
        #: Scalars for the loggers that may only be called on the training thread.
        self._unlogged: queue.SimpleQueue[dict[str, float]] = queue.SimpleQueue()
        outlets = Outlets(own_folder, lambda: keep_earlier(own_folder or ""), self._log, show)
        collector = None if self._rank else Collector(summary)
        self._reporter = Reporter(self._rank, processes, collector, courier, self.lookout, outlets)

        self._profiler = PhaseProfiler(trainer, self._timelines[0], self._end_step)
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self._profiler.installed(intercepts_backward=ours))
        self._cleanup.callback(setattr, active, "timeline", active.timeline)
        active.timeline = self._timelines[0]
        self._steps = self._passed_at_step = 0
        self._stepped_at = self._passed_at = time.perf_counter()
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
        now, number = time.perf_counter(), inside.step_in_progress(self._trainer)
        last_s, self._stepped_at = now - self._stepped_at, now
        wanted = steps in _SOLO_STEPS or (steps >= 16 and steps & (steps - 1) == 0 and last_s < _SHORT_STEP_S)
        solo, elements = self._runner.ask_for_turns(wanted), chain(self._runner.shard_elements(), repeat(0))
        for timeline, samples in zip(self._timelines, self._samples()):
            timeline.end_step(samples, solo, next(elements), number)
        self.lookout.note_step(steps)
        if steps <= WARMUP_STEPS:
            self._passed_at_step, self._passed_at = steps, now
            self._cpu_at_warm, self._wall_at_warm = time.process_time(), now
            return
        # Windows start short and grow, so that a short run has reports too.
        enough = max(_FEWEST_WINDOW_STEPS, min(_WINDOW_STEPS, 3 * (self._passed_at_step - WARMUP_STEPS)))
        if steps - self._passed_at_step >= enough or now - self._passed_at > _WINDOW_S:
            self._passed_at_step, self._passed_at = steps, now
            with harmless(), phase["hooks"]:
                self._pass_on()
        elif steps % _READ_STEPS == 0:
            with harmless():
                self._read()
        if not self._unlogged.empty():
            with phase["hooks"]:
                self._log_the_rest()

    def _read(self) -> bool:
        """Says whether the devices have done all steps' work."""
        for recorder in self._recorders:
            recorder.read()
        return not any(timeline.unread for timeline in self._timelines)

    def _pass_on(self, patience_s: float | None = None, error: str | None = None) -> None:
        messages = [
            recorder.message(patience_s is not None, None if k else error) for k, recorder in enumerate(self._recorders)
        ]
        facts = {} if self._rank else self._facts()
        self._reporter.hand_over(Update(messages, facts, inside.logged_step(self._trainer), patience_s))

    def _facts(self) -> dict[str, Any]:
        hook, hook_s = self._profiler.slowest_hook()
        # What has come after the last step, such as the last epoch's validation, is in no step's row.
        asides = {
            name: self._timelines[0].so_far(code)
            for name, code in (("validation", VALIDATION), ("checkpoint", CHECKPOINT))
        }
        return {
            **self._constants,
            "global_batch": self._runner.global_batch(),
            "aside_s": {"startup": self._startup_s, "warmup": 0.0, **asides},
            "curvature": self._runner.curvature(),
            "differences": self._runner.known_differences(),
            "busy_cores": (time.process_time() - self._cpu_at_warm)
            / max(time.perf_counter() - self._wall_at_warm, 1e-9),
            "slowest_hook": [hook, hook_s / max(1, self._steps) * 1000] if hook else None,
        }

    def _log(self, scalars: dict[str, float], step: int) -> None:
        """On the profiler's thread. TensorBoard's writer can be called from there, and blocks if its disk is slow."""
        for logger in self._trainer.loggers:
            if type(logger) is TensorBoardLogger:
                with harmless():
                    logger.log_metrics(dict(scalars), step)
        if any(type(logger) is not TensorBoardLogger for logger in self._trainer.loggers):
            self._unlogged.put(scalars)

    def _log_the_rest(self) -> None:
        """At the current step, since some trackers drop what comes for an earlier one."""
        while not self._unlogged.empty():
            scalars = self._unlogged.get()
            for logger in self._trainer.loggers:
                if type(logger) is not TensorBoardLogger:
                    with harmless():
                        logger.log_metrics(dict(scalars), step=inside.logged_step(self._trainer))

    def finish(self, patience_s: float, error: str | None) -> None:
        self._cleanup.close()
        self._runner.ask_for_turns(False)
        self._runner.time_threads(None)
        with harmless():
            within(patience_s, self._read)
        try:
            self._pass_on(patience_s, error)
        except Exception:  # the device has failed, and the thread still has to end
            self._reporter.hand_over(Update([], self._facts(), 0, patience_s))
        self._log_the_rest()


def _store() -> Any:
    """Beside another strategy. torchrun's store outlives a restart, so what the run before has left in it is kept
    apart."""
    return dist.PrefixStore(f"dpx/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_runs)}", default_store())
