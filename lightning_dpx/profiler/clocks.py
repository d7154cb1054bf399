"""The device's clock: CUDA events, recorded from a pool and read once they are done."""

from collections import deque
from time import perf_counter
from typing import Any

import torch


class DeviceClock:
    """Stamps the work queued on one CUDA device. Nothing here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: list[Any] = []
        # torch lends streams from a small pool for each priority, and NCCL and users keep the usual one busy.
        self._idle_stream = torch.cuda.Stream(device, priority=-1)
        self._waiting_stream = torch.cuda.Stream(device, priority=-1)

    def stamp(self) -> Any:
        """An event that is done when the work queued so far is."""
        return self._record(torch.cuda.current_stream(self._device))

    def stamp_now(self) -> Any:
        """An event that is done at once, which ties the device's clock to the host's."""
        return self._record(self._idle_stream)

    def stamp_after(self, work: Any) -> Any:
        """An event that is done when an NCCL call is. A callback on the call's future could record one too, but would
        mark the tensors with `record_stream`, which keeps the allocator from reusing their memory."""
        with torch.cuda.stream(self._waiting_stream):
            work.wait()
        return self._record(self._waiting_stream)

    def _record(self, stream: Any) -> Any:
        try:
            event = self._pool.pop()
        except IndexError:
            event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def recycle(self, events: list[Any]) -> None:
        self._pool += events

    def peak_memory_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)


def clock_for(device: torch.device) -> DeviceClock | None:
    """The clock of `device`, or None where the host's clock tells the whole story."""
    return DeviceClock(device) if device.type == "cuda" else None


def seconds_between(first: Any, second: Any) -> float:
    return first.elapsed_time(second) / 1000


class Stopwatch:
    """Times blocks of work on one device, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._clock = clock_for(device)
        self._laps: list[tuple[Any, Any]] = []
        self._steps: deque[tuple[Any, list[tuple[Any, Any]]]] = deque()

    def _now(self) -> Any:
        return self._clock.stamp() if self._clock else perf_counter()

    def __enter__(self) -> None:
        self._start = self._now()

    def __exit__(self, *exception: object) -> None:
        self._laps.append((self._start, self._now()))

    def end_step(self, label: Any) -> list[tuple[Any, list[float]]]:
        """Returns the label and each block's seconds for every step whose work has been done since the last call."""
        self._steps.append((label, self._laps))
        self._laps, done = [], []
        while self._steps and not (self._clock and any(not end.query() for _, end in self._steps[0][1][-1:])):
            label, laps = self._steps.popleft()
            done.append((label, [seconds_between(*lap) if self._clock else lap[1] - lap[0] for lap in laps]))
            if self._clock:
                self._clock.recycle([event for lap in laps for event in lap])
        return done
