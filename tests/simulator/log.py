"""What has happened on the simulated devices in this process."""

import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

from simulator.build import TORCH
from simulator.runtime import DEVICES, races, state

#: How often each kind of thing has happened, such as "sync", "nccl all_reduce", "timing event" or "bytes from 1 to 0".
counts = Counter()
#: For races and syncs, the source lines that caused them.
lines = defaultdict(Counter)

_LIBRARIES = (str(Path(__file__).parent), str(TORCH), "contextlib", "lightning_utilities")


def note_with_line(kind):
    frame = sys._getframe(1)
    while frame.f_back and any(library in frame.f_code.co_filename for library in _LIBRARIES):
        frame = frame.f_back
    counts[kind] += 1
    lines[kind][f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1


def access(tensor, device, writes):
    """Note that a kernel on the current stream of `device` uses the tensor."""
    if races(tensor, device, writes):
        note_with_line("race")


def faults(own_device=None):
    """What no test may do. A DDP rank passes the index of its GPU."""
    found = [f"A race between streams at {line}" for line in lines["race"]]
    if state.early_frees:
        found.append("A tensor was freed while another stream was using it, and its memory may have been reused")
    if own_device is not None:
        found += [
            f"GPU {k} was touched by another's rank" for k in range(DEVICES) if state.touched[k] and k != own_device
        ]
    return found


def clear():
    counts.clear()
    lines.clear()
    state.touched[:] = [0] * DEVICES
    state.early_frees = state.record_stream_calls = 0


os.register_at_fork(after_in_child=clear)
