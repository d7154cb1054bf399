"""A group whose ranks are threads."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_dpx.compat.autograd import scale_all
from lightning_dpx.compat.taint import now_shared
from lightning_dpx.distributed.cuda_streams import current_stream, wait_stream
from lightning_dpx.distributed.flat import add_across, copy_across
from lightning_dpx.distributed.group import Group, Pending, checked
from lightning_dpx.distributed.replica_threads import ReplicaThreads
from lightning_dpx.profiler.timeline import count, phase

T = TypeVar("T")


class _Part(NamedTuple):
    """What one rank brings to a collective call."""

    purpose: str
    value: Any
    tensors: Sequence[Tensor] = ()
    factor: float = 1
    receives: bool = True
    #: The stream on which it has made the tensors, and will read the sums.
    stream: torch.Stream | None = None


@dataclass
class _Collective:
    """One call, which is done once all ranks have made it."""

    parts: dict[int, _Part] = field(default_factory=dict)
    done: bool = False


class ThreadGroup(Group):
    """One thread's handle. The last rank to arrive at an all-reduce computes it, always in rank order."""

    def __init__(
        self, threads: ReplicaThreads, rank: int, size: int, open_calls: dict[int, _Collective], lock: threading.Lock
    ) -> None:
        self.rank, self.size = rank, size
        self._threads, self._open_calls, self._lock = threads, open_calls, lock
        self._calls = 0

    @classmethod
    def for_each_rank(cls, threads: ReplicaThreads, size: int) -> list["ThreadGroup"]:
        open_calls: dict[int, _Collective] = {}
        lock = threading.Lock()
        return [cls(threads, rank, size, open_calls, lock) for rank in range(size)]

    @property
    def calls(self) -> int:
        return self._calls

    def all_gather_checked(self, purpose: str, value: T) -> list[T]:
        return self._join(_Part(purpose, value))()

    def all_reduce_async(
        self,
        tensors: Sequence[Tensor],
        *,
        header: Any = None,
        factor: float = 1,
        overlaps: bool = False,
        receives: bool = True,
    ) -> Pending:
        count(sent_bytes=sum(tensor.nbytes for tensor in tensors))
        stream = current_stream(self._threads.devices[self.rank])
        return self._join(_Part("an all-reduce", header, tensors, factor, receives, stream))

    def _join(self, part: _Part) -> Pending:
        self._calls += 1
        with self._lock:
            call = self._open_calls.setdefault(self._calls, _Collective())
            call.parts[self.rank] = part
            if last := len(call.parts) == self.size:
                del self._open_calls[self._calls]
        if last:
            _complete([call.parts[rank] for rank in range(self.size)])
            call.done = True
            self._threads.notify()

        def wait() -> list[Any]:
            if not call.done:
                self._threads.wait(self.rank, lambda: call.done, part.purpose)
            now_shared(lambda: [part.tensors, part.value])
            return [call.parts[rank].value for rank in range(self.size)]

        return wait


def _complete(parts: list[_Part]) -> None:
    checked([(part.purpose, None) for part in parts])
    if not (sums := parts[0].tensors):
        return
    streams = [(part.stream, current_stream(part.stream.device)) for part in parts if part.stream]
    with phase["communication"], torch.no_grad():
        for theirs, own in streams:
            wait_stream(own, theirs)
        scale_all(sums, parts[0].factor)
        for part in parts[1:]:
            add_across(sums, part.tensors, part.factor)
        for part in parts[1:]:
            copy_across(part.tensors if part.receives else (), sums)
        for theirs, own in streams:
            wait_stream(theirs, own)
