"""From the timelines of this process to the figures of the whole job."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_dpx.profiler.process import peak_host_memory_bytes
from lightning_dpx.profiler.rows import WIDTH, to_rows
from lightning_dpx.profiler.store_queue import StoreQueue, within
from lightning_dpx.profiler.summary import Summary
from lightning_dpx.profiler.timeline import Timeline, Timing
from lightning_dpx.profiler.trace import TRACED_STEPS, Traced, shifted

# A rank that is this many steps behind with its messages is left out from then on.
_MOST_BACKLOG = 20_000


class TimingMessage(NamedTuple):
    """One rank's steps since its last message."""

    rows: np.ndarray
    traced: list[Traced]
    peak_memory_bytes: int
    last: bool


class _Unsent:
    """One timeline's steps that have not been passed on yet."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._rows: list[np.ndarray] = []
        self._recent: deque[Timing] = deque(maxlen=TRACED_STEPS)
        self._steps = 0

    def read(self) -> None:
        timings = self.timeline.drain()
        self._rows.append(to_rows(timings))
        self._recent.extend(timings)
        self._steps += len(timings)

    def message(self, last: bool, shift: float) -> TimingMessage:
        self.read()
        rows, self._rows = np.concatenate(self._rows), []
        numbered = enumerate(self._recent, self._steps - len(self._recent))
        traced = shifted([Traced(number, timing.spans, timing.hidden) for number, timing in numbered], -shift)
        clock = self.timeline.clock
        return TimingMessage(rows, traced, clock.peak_memory_bytes() if clock else peak_host_memory_bytes(), last)


class Recorder:
    """Sends this process's timings to rank 0, where it adds up everyone's."""

    def __init__(self, timelines: Sequence[Timeline], rank: int, summary: Summary, queue: StoreQueue | None) -> None:
        """`timelines` are those of `rank` and the ranks after it. Rank 0 fills `summary`."""
        self._sources = [_Unsent(timeline) for timeline in timelines]
        self._rank, self.summary, self._queue = rank, summary, queue
        self._shift = time.time() - time.perf_counter()
        self._backlog = {rank: np.zeros((0, WIDTH)) for rank in summary.ranks}
        self.latest: dict[int, TimingMessage] = {}

    def read(self) -> None:
        for source in self._sources:
            source.read()

    def pass_on(self, last: bool = False, patience_s: float = 0.0) -> dict[str, float]:
        """Send this process's finished steps to rank 0, which sums up those that every rank has sent by now.

        Returns the scalars of the steps summed up. For the `last` time, it waits a little for what is missing.
        """
        if last:
            within(patience_s, lambda: not (self.read() or any(s.timeline.unread for s in self._sources)))  # type: ignore[func-returns-value]
        messages = [source.message(last, self._shift) for source in self._sources]
        if self._rank:
            assert self._queue is not None
            self._queue.send(0, messages[0])
            return {}
        for rank, message in enumerate(messages):
            self._add(rank, message)
        within(patience_s if last else 0.0, self._collect)

        longest = max(map(len, self._backlog.values()))
        if last or longest > _MOST_BACKLOG:
            silent = [
                r for r, rows in self._backlog.items() if r and not len(rows) and (not last or r not in self.latest)
            ]
            self._backlog = {rank: rows for rank, rows in self._backlog.items() if rank not in silent}
            self.summary.keep(list(self._backlog))
        if not (steps := min(map(len, self._backlog.values()))):
            return {}
        rows = np.stack([rows[:steps] for rows in self._backlog.values()])
        self._backlog = {rank: rows[steps:] for rank, rows in self._backlog.items()}
        return self.summary.add(rows)

    def _add(self, rank: int, message: TimingMessage) -> None:
        if rank in self._backlog:
            self._backlog[rank] = np.concatenate([self._backlog[rank], message.rows])
            self.latest[rank] = message._replace(rows=message.rows[:0])

    def _collect(self) -> bool:
        """Says whether every rank has sent its last message."""
        for rank in self._backlog.keys() - range(len(self._sources)):
            assert self._queue is not None
            for message in self._queue.receive(rank):
                self._add(rank, message)
        return all(rank in self.latest and self.latest[rank].last for rank in self._backlog)

    def share(self, report: Any, patience_s: float) -> Any:
        """Rank 0's final report, on every rank that it reaches in time."""
        queue = self._queue
        if queue is None:
            return report
        if self._rank:
            messages: list[Any] = []
            within(patience_s, lambda: bool(messages.extend(queue.receive(0)) or messages))  # type: ignore[func-returns-value]
            queue.send(0, None)
            return messages[0] if messages else None
        unread = {rank for rank, message in self.latest.items() if rank and message.last}
        for rank in unread:
            queue.send(rank, report)
        # The store may live in this process, so it stays until the others have read.
        within(patience_s, lambda: not (unread.difference_update([r for r in unread if queue.receive(r)]) or unread))  # type: ignore[func-returns-value]
        return report
