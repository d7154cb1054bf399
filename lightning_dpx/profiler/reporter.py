"""The profiler's own thread. It adds up the ranks' timings, writes the report and watches for a stuck rank, so that
neither a slow disk nor a frozen peer can hold training up."""

import os
import queue
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_dpx.compat.transport import is_lost_peer
from lightning_dpx.profiler.courier import Courier, within
from lightning_dpx.profiler.recorder import Collector, TimingMessage
from lightning_dpx.profiler.stuck import Lookout
from lightning_dpx.profiler.summary import scalars
from lightning_dpx.profiler.trace import chrome_trace, settled, typical_step
from lightning_dpx.report.diagnosis import diagnose
from lightning_dpx.report.model import FILE_NAME, TRACE_NAME, Report, write_json

_TICK_S = 0.5
# The report is rewritten ever more rarely, but at least this often.
_RAREST_S = 5.0
# How long the end of a run waits for the last write.
_WRITE_S = 60.0


@contextmanager
def harmless() -> Iterator[None]:
    """A full disk or a lost peer must not end the run that is being profiled."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"PhaseMonitor could not record its timings, and training goes on: {error!r}", stacklevel=1)


class Update(NamedTuple):
    """What the training thread hands over."""

    messages: list[TimingMessage]
    #: On rank 0: the report's keys that do not come from timings, and the step for the loggers.
    facts: dict[str, Any]
    step: int
    #: For the last update, how long to wait for the other ranks.
    patience_s: float | None = None


class Outlets(NamedTuple):
    """Where rank 0's results go. All are used on the profiler's thread."""

    folder: str | None
    #: Is called once, before the first file is written.
    prepare: Callable[[], None]
    log: Callable[[dict[str, float], int], None]
    show: Callable[[Report | None], None]


class Reporter:
    """One process's. Only rank 0 has a `collector`."""

    def __init__(
        self,
        rank: int,
        processes: int,
        collector: Collector | None,
        courier: Courier | None,
        lookout: Lookout,
        outlets: Outlets,
    ) -> None:
        self._rank, self._others = rank, range(1, processes)
        self._collector, self._courier, self._lookout, self._outlets = collector, courier, lookout, outlets
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()
        self._latest: Update | None = None
        self._report: Report | None = None
        self._timeline: Any = None
        self._stuck: str | None = None
        self._began = self._logged_at = self._written_at = time.monotonic()
        #: Whether steps have been summed up since the last write, and whether some rank's messages are still due.
        self._unwritten = self._awaiting = False
        self._thread = threading.Thread(target=self._work, name="dpx-reporter", daemon=True)
        self._thread.start()

    def hand_over(self, update: Update) -> None:
        self._updates.put(update)
        if update.patience_s is not None:
            self._thread.join(3 * update.patience_s + (_WRITE_S if self._collector else 1))

    def _work(self) -> None:
        if self._courier and self._collector:  # so that rank 1 can mark the report if rank 0 freezes
            self._courier.post("folder", self._outlets.folder)
        looked_at = time.monotonic()
        while True:
            try:
                update = self._updates.get(timeout=_TICK_S / 8 if self._awaiting else _TICK_S)
            except queue.Empty:
                update = None
            with harmless():
                self._take(update)
            if update and update.patience_s is not None:
                break
            if time.monotonic() - looked_at >= 0.9 * _TICK_S:
                looked_at = time.monotonic()
                with harmless():
                    self._watch()
        with harmless():
            self._share(update.patience_s)
        if self._courier:
            self._courier.close(update.patience_s)

    def _take(self, update: Update | None) -> None:
        collector, courier = self._collector, self._courier
        if collector is None:
            if update and courier:
                courier.send(0, update.messages[0])
                courier.look_at(["folder"] if self._rank == 1 and "folder" not in courier.notices else ())
            return
        if update is None and not (self._awaiting or self._unwritten):
            return
        self._latest, patience_s = update or self._latest, update and update.patience_s
        for message in update.messages if update else ():
            collector.add(message)
        within(patience_s or 0, self._collect)
        window, last = collector.sum_up(last=patience_s is not None), patience_s is not None
        self._awaiting = update is not None and bool(courier) and not last
        self._publish(window, last)

    def _collect(self) -> bool:
        assert self._collector is not None
        if courier := self._courier:
            courier.collect(self._others)
            courier.wait(_TICK_S)
            while not courier.inbox.empty():
                if message := courier.inbox.get():  # None is a rank's goodbye
                    self._collector.add(message)
        return self._collector.is_complete

    def _publish(self, window: dict[str, float], last: bool) -> None:
        assert self._collector is not None and self._latest is not None
        now, summary = time.monotonic(), self._collector.summary
        # Scalars come ever more rarely, so that logs stay small over any number of steps.
        interval_s = (now - self._began) / 100
        self._unwritten |= bool(window)
        if not summary.empty and (last or (self._unwritten and now - self._written_at >= min(interval_s, _RAREST_S))):
            self._written_at, self._unwritten = now, False
            report = self._write(last)
            if not report["steps"]:
                window = scalars(report["phases_ms"], report["samples_per_s"] * report["step_ms"] / 1000)
        if window and (last or now - self._logged_at >= interval_s):
            self._logged_at = now
            self._outlets.log(window, self._latest.step)

    def _write(self, last: bool) -> Report:
        assert self._collector is not None and self._latest is not None
        latest, facts = dict(sorted(self._collector.latest.items())), dict(self._latest.facts)
        threads, folder = len(self._latest.messages) > 1, self._outlets.folder
        traced = settled({rank: message.traced for rank, message in latest.items()}, threads)
        self._timeline = (
            typical_step(traced)
            or typical_step(settled({rank: message.landmarks[-3:] for rank, message in latest.items()}, threads))
            or self._timeline
        )
        figures = self._collector.summary.figures(facts.pop("device_clock"))
        report = {**facts, **figures}
        errors = [f"rank {rank}: " * bool(rank) + message.error for rank, message in latest.items() if message.error]
        error = min(errors, key=is_lost_peer, default=None)
        report.update(
            global_batch=facts["global_batch"] or report["global_batch"],
            aside_s={
                name: facts["aside_s"].get(name, 0) + report["aside_s"].get(name, 0)
                for name in {**facts["aside_s"], **report["aside_s"]}
            },
            cpu_ms=report.pop("busy_cores") * report["step_ms"],
            peak_memory_bytes=max(message.peak_memory_bytes for message in latest.values()),
            timeline=self._timeline,
            status="failed" if error else "finished" if last else "stuck" if self._stuck else "running",
            error=error,
            stuck=None if last and not error else self._stuck,
            updated=time.time(),
            folder=folder,
        )
        first, self._report = self._report is None, Report(report, **diagnose(report))
        self._outlets.show(self._report)
        if folder is not None:
            with harmless():
                if first:
                    self._outlets.prepare()
                write_json(self._report, os.path.join(folder, FILE_NAME))
                if last:
                    write_json(chrome_trace(traced), os.path.join(folder, TRACE_NAME))
        return self._report

    def _watch(self) -> None:
        self._lookout.look()
        diagnosis = self._lookout.diagnosis
        if diagnosis and diagnosis.alarming and not self._stuck and diagnosis.by == self._rank:
            self._stuck = diagnosis.text
            print(f"\nDPX: the run is stuck. {diagnosis.text}", file=sys.stderr, flush=True)
        elif self._stuck and diagnosis is None:
            self._stuck = None
            print("\nDPX: the run is no longer stuck.", file=sys.stderr, flush=True)
        else:
            return
        if self._collector and not self._collector.summary.empty:
            self._write(last=False)
        elif self._stuck and self._courier and (folder := self._courier.notices.get("folder")):
            amend(folder, status="stuck", stuck=self._stuck)

    def _share(self, patience_s: float) -> None:
        """Rank 0's final report goes to every rank that it reaches in time."""
        if (courier := self._courier) is None:
            return

        def has_mail(senders: list[int], count: int) -> bool:
            courier.collect(senders)
            courier.wait(patience_s)
            return courier.inbox.qsize() >= count

        if self._collector is None:
            within(patience_s, lambda: has_mail([0], 1))
            self._outlets.show(None if courier.inbox.empty() or not (sent := courier.inbox.get()) else Report(sent))
            courier.send(0, None)
            return
        readers = [
            rank for rank, message in self._collector.latest.items() if rank and message.last and not message.error
        ]
        for rank in readers:
            courier.send(rank, self._report and dict(self._report))
        # The store may live in this process, so it stays until the others have read.
        within(patience_s, lambda: has_mail(readers, len(readers)))


def amend(folder: str, **changes: Any) -> None:
    """Change the status of a report that has been written, if this machine has it."""
    if os.path.isfile(path := os.path.join(folder, FILE_NAME)):
        report = {**Report.load(path), **changes, "updated": time.time()}
        write_json({**report, **diagnose(report)}, path)
