"""A group of a team's threads."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.distributed.cuda_streams import current_stream, wait_stream
from lightning_dpx.distributed.flat import add_across, copy_across
from lightning_dpx.distributed.group import DivergedError, Group, Pending
from lightning_dpx.distributed.replica_threads import ReplicaThreads
from lightning_dpx.profiler.timeline import count, phase


@dataclass
class _Meeting:
    posts: dict[int, tuple[str, Sequence[Tensor], Any]] = field(default_factory=dict)
    #: The streams on which the members have made their tensors, and will read the sums.
    streams: set[torch.Stream] = field(default_factory=set)
    over: bool = False


class ThreadGroup(Group):
    """One thread's handle. The last member to arrive at a sum computes it, always in rank order."""

    def __init__(
        self, team: ReplicaThreads, rank: int, size: int, meetings: dict[int, _Meeting], lock: threading.Lock
    ) -> None:
        self.rank, self.size = rank, size
        self._threads, self._meetings, self._lock = team, meetings, lock
        self._calls = 0

    @classmethod
    def members(cls, team: ReplicaThreads, size: int) -> list["ThreadGroup"]:
        meetings: dict[int, _Meeting] = {}
        lock = threading.Lock()
        return [cls(team, rank, size, meetings, lock) for rank in range(size)]

    def all_gather_checked(self, doing: str, note: Any = None) -> list[Any]:
        return self._post(doing, (), note)()

    def all_reduce_async(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        count(sent_bytes=sum(tensor.nbytes for tensor in tensors))
        pending = self._post("an all-reduce", tensors, (note, wanted))
        return lambda: [note for note, _ in pending()]

    def _post(self, doing: str, tensors: Sequence[Tensor], note: Any) -> Pending:
        self._calls += 1
        with self._lock:
            meeting = self._meetings.setdefault(self._calls, _Meeting())
            meeting.posts[self.rank] = (doing, tensors, note)
            if tensors and (stream := current_stream(self._threads.devices[self.rank])):
                meeting.streams.add(stream)
            last = len(meeting.posts) == self.size
            if last:
                del self._meetings[self._calls]
        if last:
            self._hold(meeting)
            meeting.over = True
            self._threads.notify()

        def finish() -> list[Any]:
            if not meeting.over:
                self._threads.wait(self.rank, lambda: meeting.over, doing)
            return [meeting.posts[rank][2] for rank in range(self.size)]

        return finish

    def _hold(self, meeting: _Meeting) -> None:
        doings, tensors, notes = zip(*(meeting.posts[rank] for rank in range(self.size)))
        if len(set(doings)) > 1:
            raise DivergedError.at(enumerate(doings))
        if not tensors[0]:
            return
        with phase["communication"], torch.no_grad():
            for stream in meeting.streams:
                wait_stream(current_stream(stream.device), stream)
            for rank in range(1, self.size):
                add_across(tensors[0], tensors[rank])
            for rank in range(1, self.size):
                if notes[rank][1]:
                    copy_across(tensors[rank], tensors[0])
            for stream in meeting.streams:
                wait_stream(stream, current_stream(stream.device))
