"""A group of processes, on `torch.distributed`."""

import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.compat.autograd import copy_all, flatten, unflatten
from lightning_dpx.compat.distributed import calls_made, destroy_groups
from lightning_dpx.distributed.call_log import Call, CallLog
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import Group, Pending, checked
from lightning_dpx.distributed.messages import FRAME_BYTES, LENGTH_BYTES, framed, needed_bytes, pickled, unframed
from lightning_dpx.profiler.timeline import count, phase, time_collective

# Past this many ranks, headers inside a bucket would weigh more than a message of their own.
_MOST_RANKS_IN_BUCKET = 32
_PIECE_BYTES = 8 << 20
_UNUSED_TAG = 1 << 20
_ALL_REDUCE = "an all-reduce"
# Copying a larger tensor, to put the header beside it, takes longer than a message of the header's own.
_MOST_COPIED_BYTES = 2 << 20

T = TypeVar("T")


class ProcessGroup(Group):
    """Tensors on a GPU travel over `tensors`, which the user's own `torch.distributed` calls share. All else travels
    over `host`, a gloo group of our own, so that reading a header never waits for a device."""

    def __init__(self, tensors: Any, host: Any, ranks: Sequence[int], timeout: timedelta | None = None) -> None:
        self.tensors, self.host, self.ranks = tensors, host, tuple(ranks)
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(ranks)
        self._timeout = timeout
        self._subgroups: dict[tuple[int, ...], ProcessGroup | None] = {}
        self.where = ""
        self.log = CallLog(0, [])
        self._own_calls = 0
        # Otherwise gloo's thread frees a call's tensors, for which it enters Python. Before Python 3.12, a loader's
        # worker that is forked at that moment hangs on a lock that the thread holds.
        self.latest_work: deque[Any] = deque(maxlen=8)
        self._foreign_calls = self.foreign_calls
        blocking = any(os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT", "0") != "0" for prefix in ("TORCH_", ""))
        self._waits_on_stream = "nccl" in dist.get_backend(tensors) and not blocking

    @classmethod
    def of(cls, ranks: Sequence[int], timeout: timedelta | None = None) -> "ProcessGroup | None":
        """The group of these ranks, or None for a process outside it. Every process has to make this call."""
        whole = len(ranks) == dist.get_world_size()
        everyone: Any = dist.group.WORLD
        # While the default group is bound to a device, a process outside a new group joins a split of the NCCL
        # communicator, even if the new group is gloo's and its ranks never come.
        bound, everyone.bound_device_id = everyone.bound_device_id, None
        try:
            tensors = everyone if whole else dist.new_group(list(ranks), timeout)
            host = dist.new_group(list(ranks), timeout, backend="gloo")
        finally:
            everyone.bound_device_id = bound
        _calm_gloo()
        return cls(tensors, host, ranks, timeout) if dist.get_rank() in ranks else None

    def subgroup(self, ranks: tuple[int, ...]) -> "ProcessGroup | None":
        """The group of some ranks, or None for one outside it. Every rank has to make this call."""
        if ranks == self.ranks:
            return self
        if ranks not in self._subgroups:
            self.barrier("a batch that leaves some ranks without samples")
            self._subgroups[ranks] = self.of(ranks, self._timeout)
        if group := self._subgroups[ranks]:
            group.locate(self.where)
        return group

    def locate(self, where: str = "") -> None:
        """Say where in the run this rank is, as in " in training batch 3". Every checked message holds that."""
        self.where = where

    def with_subgroups(self) -> list["ProcessGroup"]:
        return [self, *filter(None, list(self._subgroups.values()))]

    def close(self) -> None:
        """Destroy the groups that were made for this one. That must not be left to the garbage collector, which may
        run in a forked loader worker, where a gloo group would wait forever for threads that are not there."""
        channels: list[Any] = []
        for group in self.with_subgroups():
            channels += {group.host, group.tensors} - {self.tensors} if dist.is_initialized() else ()
            group.host, group.tensors = None, self.tensors
        destroy_groups(channels)
        for group in self.with_subgroups():
            group.latest_work.clear()

    def disconnect(self, shared_too: bool) -> None:
        """From any thread: make every call on `host` that is waiting, here and on the peers, raise. With `shared_too`,
        do the same for `tensors` if that is gloo's."""
        for channel in (self.host, self.tensors)[: 1 + shared_too] if self.size > 1 else ():
            # gloo has no abort, but closes all of a group's connections when a receive times out.
            with suppress(RuntimeError):
                peer, box = self.ranks[self.rank - 1], torch.zeros(1, device="cpu")
                if dist.get_backend(channel) == "gloo" and (work := dist.irecv(box, peer, channel, _UNUSED_TAG)):
                    work.wait(timedelta(milliseconds=1))

    def _note_call(self, kind: str, purpose: str) -> None:
        made = self.foreign_calls
        self.log.calls.append(Call(kind, purpose, made == self._foreign_calls))
        self._foreign_calls = made

    @property
    def calls(self) -> int:
        return self.log.count

    @property
    def foreign_calls(self) -> int:
        return made - self._own_calls if (made := calls_made(self.tensors)) else 0

    @contextmanager
    def as_own_calls(self) -> Iterator[None]:
        """For a library that calls `torch.distributed` on our behalf."""
        before = self.foreign_calls
        yield
        self._own_calls += self.foreign_calls - before

    def all_gather_checked(self, purpose: str, value: T) -> list[T]:
        with phase["communication"]:
            self._note_call("all-gather", purpose := purpose + self.where)
            message = pickle.dumps((purpose, value))
            return self._read(self._all_gather(framed(message)), message)

    def _all_gather(self, frame: Tensor) -> np.ndarray:
        frames = torch.empty(self.size, len(frame), dtype=torch.uint8, device="cpu")
        work = dist.all_gather(list(frames.unbind()), frame, self.host, async_op=True)
        work.wait()
        self.latest_work.append(work)
        return frames.numpy()

    def _read(self, frames: np.ndarray, own: bytes) -> list[Any]:
        if (size := max(map(needed_bytes, frames))) > FRAME_BYTES:
            frames = self._all_gather(framed(own, size))
        values = checked(list(map(unframed, frames)), self.ranks)
        self.log = CallLog(self.log.count, [])
        return values

    def all_reduce_async(
        self,
        tensors: Sequence[Tensor],
        *,
        header: Any = None,
        factor: float = 1,
        overlaps: bool = False,
        receives: bool = True,
    ) -> Pending:
        # With NCCL, launching takes the device next to no time, and a phase of its own would cost two events.
        with nullcontext() if overlaps and self._waits_on_stream else phase["communication"], torch.no_grad():
            count(sent_bytes=sum(tensor.nbytes for tensor in tensors))
            runs = [[tensors[i] for i in run] for run in pieces(tensors, float("inf"))]
            message = b"" if header is None else pickle.dumps((_ALL_REDUCE + self.where, header))
            last = runs[-1][0] if message and runs and self.size <= _MOST_RANKS_IN_BUCKET else None
            frames = None
            travels_in_place = last is not None and len(runs[-1]) == 1 and last.nbytes > _MOST_COPIED_BYTES
            if last is not None and last.is_cpu and last.is_floating_point() and not travels_in_place:
                # The header rides in the bucket. Each rank fills its own row, a byte to an element, so the sum is
                # exact.
                frames = torch.zeros(self.size, FRAME_BYTES, dtype=last.dtype, device="cpu")
                frames[self.rank] = framed(message)
            waits = [self._launch(run, factor, overlaps, frames if run is runs[-1] else None) for run in runs]

        def finish() -> list[Any]:
            with phase["communication"], torch.no_grad():
                headers = self.all_gather_checked(_ALL_REDUCE, header) if message and frames is None else []
                for wait in waits:
                    wait()
                return headers if frames is None else self._read(frames.to(torch.uint8).numpy(), message)

        return finish

    def _channel(self, tensor: Tensor) -> Any:
        return self.host if tensor.device.type == "cpu" else self.tensors

    def _launch(self, run: list[Tensor], factor: float, overlaps: bool, frames: Tensor | None) -> Callable[[], None]:
        values, run = sum(map(Tensor.numel, run)), run if frames is None else [*run, frames]
        in_place = len(run) == 1 and run[0].is_contiguous() and not run[0].is_conj()
        flat = run[0] if in_place else flatten(run).resolve_conj()
        if factor != 1:
            (flat if frames is None else flat[:values]).mul_(factor)
        self._note_call("all-reduce", _ALL_REDUCE + self.where)
        self._own_calls += flat.is_cuda
        work = dist.all_reduce(flat, group=self._channel(flat), async_op=True)
        if overlaps:
            time_collective(work, on_stream=flat.is_cuda and self._waits_on_stream)

        def wait() -> None:
            work.wait()
            if not in_place:
                copy_all(run, unflatten(flat, run))

        return wait

    def broadcast_tensors(self, source: int, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values that `source` has. Sparse tensors are left as they are."""
        with phase["communication"], torch.no_grad():
            dense = [_unexpanded(tensor.data) for tensor in tensors if tensor.layout == torch.strided]
            for positions in pieces(dense):
                run = [dense[i] for i in positions]
                flat = flatten(run).resolve_conj()
                self._note_call("broadcast", f"a broadcast of tensors{self.where}")
                self._own_calls += flat.is_cuda
                dist.broadcast(flat.view(torch.uint8), self.ranks[source], self._channel(flat))
                if self.rank != source:
                    copy_all(run, unflatten(flat, run))

    def broadcast_object(self, value: Any, source: int) -> Any:
        """The object that `source` passes."""
        message = bytearray(pickled(value) if self.rank == source else b"")
        fits = len(message) < FRAME_BYTES // 2
        length, small = self.all_gather_checked("`broadcast`", (len(message), message if fits else None))[source]
        if small is None:
            message = message or bytearray(length)
            self.broadcast_tensors(source, [torch.frombuffer(message, dtype=torch.uint8)])
        return value if self.rank == source else pickle.loads(small or message)

    def send(self, value: Any, to: int) -> None:
        """Pass an object of any size through host memory, in bounded pieces."""
        with phase["communication"]:
            message = pickled(value)
            frame = framed(message, max(FRAME_BYTES, LENGTH_BYTES + len(message)))
            for piece in _in_pieces(frame):
                dist.send(piece, self.ranks[to], self.host)

    def receive(self, source: int) -> Any:
        with phase["communication"]:
            first = torch.empty(FRAME_BYTES, dtype=torch.uint8, device="cpu")
            dist.recv(first, self.ranks[source], self.host)
            frame = first.resize_(max(FRAME_BYTES, needed_bytes(first.clone().numpy())))
            for piece in _in_pieces(frame)[1:]:
                dist.recv(piece, self.ranks[source], self.host)
            return unframed(frame.numpy())

    def scatter_object(self, values: Sequence[Any] | None) -> Any:
        """Rank 0 passes one value for each rank, and each gets its own."""
        self._note_call("scatter", f"the handing out of a batch{self.where}")
        if self.rank:
            return self.receive(0)
        assert values is not None
        for rank in range(1, self.size):
            self.send(values[rank], rank)
        return values[0]


def _in_pieces(frame: Tensor) -> list[Tensor]:
    return [
        frame[:FRAME_BYTES],
        *(frame[start : start + _PIECE_BYTES] for start in range(FRAME_BYTES, len(frame), _PIECE_BYTES)),
    ]


def _calm_gloo() -> None:
    """Keep gloo's network threads from preempting others as they wake.

    Such a thread spins while a sender holds the socket's lock. With no idle core it preempts that very sender, and a
    small message then takes a whole time slice. Linux's batch policy leaves the thread its share of the processor.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def _unexpanded(tensor: Tensor) -> Tensor:
    """A view that can be written to, of a tensor that may have been made by `expand`."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(sizes, [stride or 1 for stride in tensor.stride()])


_NOTICE_S = 10.0
_world: ProcessGroup | None = None


def world(notice: str) -> ProcessGroup:
    """All processes, outside a Trainer. The first call for a default process group has to be made by all of them.

    A peer that will never make it looks like one that is slow, so a long wait only prints the `notice`.
    """
    global _world
    if _world is None or _world.tensors is not dist.group.WORLD:
        timer = threading.Timer(_NOTICE_S, partial(print, notice, file=sys.stderr, flush=True))
        timer.start()
        try:
            if "gloo" in dist.get_backend():  # this notices a peer that has exited, as making a group does not
                dist.all_reduce(torch.zeros(1, device="cpu"))
            _world = ProcessGroup.of(range(dist.get_world_size()))
        finally:
            timer.cancel()
    assert _world is not None
    return _world
