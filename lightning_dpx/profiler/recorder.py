"""From the timelines of this process to the figures of the whole job."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from lightning_dpx.profiler.process import peak_host_memory_bytes
from lightning_dpx.profiler.rows import WIDTH, to_rows
from lightning_dpx.profiler.summary import Summary
from lightning_dpx.profiler.timeline import Timeline, Timing
from lightning_dpx.profiler.trace import TRACED_STEPS, Traced, shifted

# A rank that is this many steps behind with its messages is left out from then on.
_MOST_BACKLOG = 20_000
_LANDMARK_STRIDES = (32, 128, 512, 2048, 8192)


class TimingMessage(NamedTuple):
    """One rank's steps since its last message."""

    rank: int
    rows: np.ndarray
    #: Its latest steps, and its latest at some round numbers, which all ranks have whenever they send.
    traced: list[Traced]
    landmarks: list[Traced]
    peak_memory_bytes: int
    last: bool
    #: The first line of the error that has ended its run.
    error: str | None


class Recorder:
    """Holds one timeline's steps that have not been passed on yet. It belongs to the training thread."""

    def __init__(self, timeline: Timeline, rank: int) -> None:
        self.timeline, self._rank = timeline, rank
        self._rows: list[np.ndarray] = []
        self._recent: deque[tuple[int, Timing]] = deque(maxlen=TRACED_STEPS)
        self._landmarks: dict[int, tuple[int, Timing]] = {}
        self._steps, self._shift = 0, time.perf_counter() - time.time()

    def read(self) -> None:
        timings = self.timeline.drain()
        self._rows.append(to_rows(timings))
        self._recent.extend(enumerate(timings, self._steps))
        end = self._steps + len(timings)
        for stride in _LANDMARK_STRIDES:
            if (number := (end - 1) // stride * stride) >= max(stride, self._steps):
                self._landmarks[stride] = number, timings[number - self._steps]
        self._steps = end

    def message(self, last: bool = False, error: str | None = None) -> TimingMessage:
        self.read()
        rows, self._rows = np.concatenate(self._rows), []
        traced, landmarks = (
            [Traced(number, timing.spans, timing.hidden, int(timing.step.number)) for number, timing in steps]
            for steps in (self._recent, sorted(dict(self._landmarks.values()).items()))
        )
        peak = self.timeline.clock.peak_memory_bytes() if self.timeline.clock else peak_host_memory_bytes()
        return TimingMessage(
            self._rank, rows, shifted(traced, self._shift), shifted(landmarks, self._shift), peak, last, error
        )


class Collector:
    """On rank 0: sums up the steps that every rank has sent."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self._backlog = {rank: np.zeros((0, WIDTH)) for rank in summary.ranks}
        self.latest: dict[int, TimingMessage] = {}

    def add(self, message: TimingMessage) -> None:
        if message.rank in self._backlog:
            self._backlog[message.rank] = np.concatenate([self._backlog[message.rank], message.rows])
            self.latest[message.rank] = message._replace(rows=message.rows[:0])

    @property
    def is_complete(self) -> bool:
        """Whether every rank has sent its last message."""
        return all(rank in self.latest and self.latest[rank].last for rank in self._backlog)

    def sum_up(self, last: bool) -> dict[str, float]:
        """Returns the scalars of the steps that are new to the summary."""
        if last or max(map(len, self._backlog.values())) > _MOST_BACKLOG:
            silent = [
                r for r, rows in self._backlog.items() if r and not len(rows) and (not last or r not in self.latest)
            ]
            self._backlog = {rank: rows for rank, rows in self._backlog.items() if rank not in silent}
            self.latest = {rank: message for rank, message in self.latest.items() if rank not in silent}
            self.summary.keep(list(self._backlog))
        if not (steps := min(map(len, self._backlog.values()))):
            return {}
        rows = np.stack([rows[:steps] for rows in self._backlog.values()])
        self._backlog = {rank: rows[steps:] for rank, rows in self._backlog.items()}
        return self.summary.add(rows)
