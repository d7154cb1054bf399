"""The parts of `torch.cuda` that a CPU build lacks."""

import os
from dataclasses import dataclass, replace

import torch

from simulator import log
from simulator.runtime import SyncCallback, index_of, library, state

CYCLES_PER_S = 1.5e9
_sync_debug_mode = "default"


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **ids):
        if ids:
            return super().__new__(cls, **ids)
        return super().__new__(cls, torch.device("cuda", index_of(device)), priority=priority)

    def __init__(self, *args, **kwargs):
        pass

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


def current_stream(device=None):
    stream = torch.accelerator.current_stream(index_of(device))
    return Stream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._event, self._timed = torch.Event("cuda", enable_timing=enable_timing), enable_timing
        self.query, self.synchronize = self._event.query, self._event.synchronize
        log.counts["event made"] += 1

    def record(self, stream=None):
        self._event.record(stream or current_stream())
        log.counts["timing event"] += self._timed

    def wait(self, stream=None):
        self._event.wait(stream or current_stream())

    def elapsed_time(self, other):
        if self._event.device != other._event.device:
            raise RuntimeError("CUDA error: invalid resource handle")
        log.counts["event read"] += 1
        return self._event.elapsed_time(other._event)


@dataclass
class _Philox:
    seed: int = 0
    offset: int = 0


class Generator:
    """A seed and an offset. As in ATen's CUDAGeneratorImpl.cpp, setting either makes cuDNN's RNNs rebuild their dropout
    state, and exchanging the whole state through the graph-safe methods does not."""

    def __init__(self, philox=None):
        self._philox = philox or _Philox(int.from_bytes(os.urandom(6), "little"))
        self.resets_rnn = True

    def manual_seed(self, seed):
        self._philox.seed = seed % 2**63
        self.set_offset(0)
        return self

    def initial_seed(self):
        return self._philox.seed

    def get_offset(self):
        return self._philox.offset

    def set_offset(self, offset):
        assert offset % 4 == 0 and offset < 2**63
        self._philox.offset, self.resets_rnn = offset, True

    def get_state(self):
        return torch.tensor([self._philox.seed, self._philox.offset], device="cpu").view(torch.uint8)

    def set_state(self, state):
        self._philox.seed, offset = state.view(torch.int64).tolist()
        self.set_offset(offset)

    def graphsafe_get_state(self):
        return Generator(self._philox)

    def graphsafe_set_state(self, other):
        self._philox = other._philox

    def clone_state(self):
        return Generator(replace(self._philox))

    def next_seed(self):
        """A seed for the CPU kernel that stands in for the next random one."""
        self._philox.offset += 4
        return hash((self._philox.seed, self._philox.offset)) % 2**32


def _with_dropout_state(forward):
    """cuDNN rebuilds an RNN's dropout state from a number that it reads off the device."""

    def rnn_forward(module, *args, **kwargs):
        weight = next(module.parameters())
        if weight.is_cuda and module.training and module.dropout:
            generator = torch.cuda.default_generators[weight.device.index]
            if generator.resets_rnn:
                generator.resets_rnn = False
                current_stream(weight.device).synchronize()
        return forward(module, *args, **kwargs)

    return rnn_forward


@SyncCallback
def _allows_sync():
    log.note_with_line("sync")
    return _sync_debug_mode != "error"


def _set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


def _exchange_device(index):
    before = library.get_device()
    if index >= 0:
        library.set_device(index)
    return before


def _synchronize(device=None):
    torch.empty(0, device=index_of(device))  # torch skips the wait until a tensor has started CUDA
    torch.accelerator.synchronize(index_of(device))


def _reset_peak(device=None):
    state.peak_bytes[index_of(device)] = state.allocated_bytes[index_of(device)]


def _storage_to(storage, *, device, non_blocking=False):
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def patch(devices):
    state.allows_sync = _allows_sync
    vars(torch.cuda).update(
        _initialized=True,
        is_available=lambda: True,
        device_count=lambda: devices,
        get_device_name=lambda device=None: "Simulated GPU",
        get_device_capability=lambda device=None: (7, 0),
        is_bf16_supported=lambda including_emulation=True: True,
        current_device=lambda: library.get_device(),
        set_device=lambda device: library.set_device(index_of(device)),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        set_stream=torch.accelerator.set_stream,
        is_current_stream_capturing=lambda: False,
        synchronize=_synchronize,
        set_sync_debug_mode=_set_sync_debug_mode,
        _sleep=lambda cycles: library.keep_busy(index_of(), cycles / CYCLES_PER_S),
        default_generators=tuple(Generator() for _ in range(devices)),
        memory_allocated=lambda device=None: state.allocated_bytes[index_of(device)],
        max_memory_allocated=lambda device=None: state.peak_bytes[index_of(device)],
        reset_peak_memory_stats=_reset_peak,
        empty_cache=lambda: None,
    )
    vars(torch.cuda.random).update(device_count=torch.cuda.device_count, current_device=torch.cuda.current_device)
    torch.UntypedStorage.to = _storage_to
    torch.UntypedStorage.clone = lambda storage: _storage_to(storage, device=storage.device)
    torch.nn.RNN.forward = _with_dropout_state(torch.nn.RNN.forward)
