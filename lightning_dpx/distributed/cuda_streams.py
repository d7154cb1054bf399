"""Ordering work between CUDA streams. Nothing here waits for a device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


def current_stream(device: torch.device) -> torch.Stream | None:
    """None on the CPU, which has no streams."""
    return torch.accelerator.current_stream(device) if device.type == "cuda" else None


def set_streams(streams: Iterable[torch.Stream | None]) -> None:
    """Make each stream the calling thread's current one on its device. The current device stays."""
    for stream in streams:
        if stream is not None and stream != current_stream(stream.device):
            with torch.cuda.device(stream.device):
                torch.accelerator.set_stream(stream)


@contextmanager
def using_stream(stream: torch.Stream | None) -> Iterator[None]:
    before = stream and current_stream(stream.device)
    set_streams([stream])
    try:
        yield
    finally:
        set_streams([before])


def wait_stream(waiting: torch.Stream | None, other: torch.Stream | None) -> None:
    """Have the work that is queued on `waiting` from now on run after all that `other` holds."""
    if waiting is not None and other is not None and waiting != other:
        waiting.wait_stream(other)
