"""A stand-in for `torch.cuda` that is as strict as the real one."""

import time


class Device:
    """Queued work completes late, an unfinished event cannot be read, and an event belongs to one device."""

    def __init__(self, now=time.perf_counter):
        self.now, self.events_made = now, 0
        self._streams = {}

    def Stream(self, device, priority=0):
        return _Stream(device)

    def current_stream(self, device):
        return self._streams.setdefault(device, _Stream(device))

    def Event(self, enable_timing=False):
        self.events_made += 1
        return _Event(self, enable_timing)

    def max_memory_allocated(self, device):
        return 12345

    def launch(self, device, seconds):
        """Queue work, and return at once."""
        stream = self.current_stream(device)
        stream.busy_until = max(stream.busy_until, self.now()) + seconds

    def item(self, device):
        """Block, as reading a value does."""
        time.sleep(max(0, self.current_stream(device).busy_until - self.now()))


class _Stream:
    def __init__(self, device):
        self.device, self.busy_until = device, 0.0


class _Event:
    def __init__(self, cuda, timed):
        self._cuda, self._timed, self._device, self._done_at = cuda, timed, None, None

    def record(self, stream):
        if self._device not in (None, stream.device):
            raise RuntimeError("Event device does not match recording stream's device")
        assert self._done_at is None or self.query(), "An event was recorded again before it had been read."
        self._device, self._done_at = stream.device, max(stream.busy_until, self._cuda.now())

    def query(self):
        return self._done_at is None or self._cuda.now() >= self._done_at

    def elapsed_time(self, other):
        if not (self._timed and other._timed) or None in (self._done_at, other._done_at):
            raise ValueError("Both events must be created with enable_timing=True, and recorded")
        if self._device != other._device:
            raise RuntimeError("CUDA error: invalid resource handle")
        if not (self.query() and other.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (other._done_at - self._done_at) * 1000

    def synchronize(self):
        raise AssertionError("The profiler waited for the device.")
