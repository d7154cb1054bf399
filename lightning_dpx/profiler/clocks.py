"""The device's clock: CUDA events, recorded from a pool and read once they are done."""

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
