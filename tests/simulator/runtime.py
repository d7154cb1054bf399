"""Python's view of runtime.cpp."""

import ctypes

import torch

from simulator.build import load

DEVICES = 4
SyncCallback = ctypes.CFUNCTYPE(ctypes.c_bool)


class State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64 * DEVICES) for name in ("allocated_bytes", "peak_bytes", "limit_bytes", "touched")),
        ("record_stream_calls", ctypes.c_int64),
        ("early_frees", ctypes.c_int64),
        ("frozen_time", ctypes.c_double),
        ("allows_sync", SyncCallback),
    )


library = load()
library.keep_busy.argtypes = (ctypes.c_int, ctypes.c_double)
library.keep_busy.restype = None
state = State.in_dll(library, "state")
on_host = torch.ops.simulator.on_host.default
races = torch.ops.simulator.races.default


def index_of(device=None):
    """The index that torch would take `device` for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return library.get_device() if index is None else index


def is_cuda(value):
    return isinstance(value, torch.Tensor) and value.is_cuda
