"""A group of processes, on `torch.distributed`."""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.compat.autograd import copy_all, flatten, unflatten
from lightning_dpx.compat.distributed import calls_made
from lightning_dpx.distributed.call_log import Call, CallLog
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import Group, Pending, agreed
from lightning_dpx.profiler.timeline import count, phase, time_collective

#: Every note takes this much room, so that members who disagree about what comes next can still read each other.
NOTE_BYTES = 768
_LENGTH_BYTES = 4
# Past this many members, notes inside a payload would weigh more than a message of their own.
_MOST_RIDERS = 32
_PIECE_BYTES = 8 << 20
_UNUSED_TAG = 1 << 20
_SUMMING = "an all-reduce"


class ProcessGroup(Group):
    """A device's tensors travel over `tensors`, which the user's own `torch.distributed` calls share. All else travels
    over `host`, a gloo group of our own, so that reading a note never waits for a device. On CPU a note rides in the
    payload."""

    def __init__(self, tensors: Any, host: Any, ranks: Sequence[int], timeout: timedelta | None = None) -> None:
        self.tensors, self.host, self.ranks = tensors, host, tuple(ranks)
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(ranks)
        self._timeout = timeout
        self._subgroups: dict[tuple[int, ...], ProcessGroup | None] = {}
        #: Where in the run this rank is, such as " in training batch 3". Every checked message says so.
        self.where = ""
        self.log = CallLog(0, [])
        self._foreign_calls = calls_made(tensors)
        blocking = any(os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT", "0") != "0" for prefix in ("TORCH_", ""))
        self._waits_on_stream = "nccl" in dist.get_backend(tensors) and not blocking

    @classmethod
    def of(cls, ranks: Sequence[int], timeout: timedelta | None = None) -> "ProcessGroup | None":
        """The group of these ranks, or None for a process outside it. Every process has to make this call."""
        whole = len(ranks) == dist.get_world_size()
        everyone: Any = dist.group.WORLD
        # While the default group is bound to a device, a process outside a new group joins a split of the NCCL
        # communicator, even if the new group is gloo's and its members never come.
        bound, everyone.bound_device_id = everyone.bound_device_id, None
        try:
            tensors = everyone if whole else dist.new_group(list(ranks), timeout)
            host = dist.new_group(list(ranks), timeout, backend="gloo")
        finally:
            everyone.bound_device_id = bound
        _calm_gloo()
        return cls(tensors, host, ranks, timeout) if dist.get_rank() in ranks else None

    def subgroup(self, ranks: tuple[int, ...]) -> "ProcessGroup | None":
        """The group of some members, or None for one outside it. Every member has to make this call."""
        if ranks == self.ranks:
            return self
        if ranks not in self._subgroups:
            self.all_gather_checked("a batch that leaves some ranks without samples")
            self._subgroups[ranks] = self.of(ranks, self._timeout)
        if group := self._subgroups[ranks]:
            group.where = self.where
        return group

    def with_subgroups(self) -> list["ProcessGroup"]:
        return [self, *filter(None, list(self._subgroups.values()))]

    def close(self) -> None:
        """Destroy the groups that were made for this one. That must not be left to the garbage collector, which may
        run in a forked loader worker, where a gloo group would wait forever for threads that are not there."""
        for group in self.with_subgroups():
            for channel in {group.host, group.tensors} - {self.tensors} if dist.is_initialized() else ():
                dist.destroy_process_group(channel)
            group.host, group.tensors = None, self.tensors

    def disconnect(self, shared_too: bool) -> None:
        """From any thread: make every call on `host` that is waiting, here and on the peers, raise. With `shared_too`,
        do the same for `tensors` if that is gloo's."""
        for channel in (self.host, self.tensors)[: 1 + shared_too] if self.size > 1 else ():
            # gloo has no abort, but closes all of a group's connections when a receive times out.
            with suppress(RuntimeError):
                peer, box = self.ranks[self.rank - 1], torch.zeros(1, device="cpu")
                if dist.get_backend(channel) == "gloo" and (work := dist.irecv(box, peer, channel, _UNUSED_TAG)):
                    work.wait(timedelta(milliseconds=1))

    def _begin(self, kind: str, doing: str) -> None:
        made = calls_made(self.tensors)
        self.log.calls.append(Call(kind, doing, made == self._foreign_calls))
        self._foreign_calls = made

    @contextmanager
    def as_default(self) -> Iterator[None]:
        """Make plain `torch.distributed` calls span this group alone."""
        before, dist.group.WORLD = dist.group.WORLD, self.tensors
        try:
            yield
        finally:
            dist.group.WORLD = before

    def all_gather_checked(self, doing: str, note: Any = None) -> list[Any]:
        with phase["communication"]:
            self._begin("all-gather", doing := doing + self.where)
            message = pickle.dumps((doing, note))
            return self._read(self._gather_rows(_framed(message)), message)

    def _gather_rows(self, row: np.ndarray) -> np.ndarray:
        rows = torch.empty(self.size * len(row), dtype=torch.uint8, device="cpu")
        dist.all_gather(list(rows.chunk(self.size)), torch.from_numpy(row), self.host)
        return rows.numpy().reshape(self.size, -1)

    def _read(self, rows: np.ndarray, own: bytes) -> list[Any]:
        lengths = [int.from_bytes(row[:_LENGTH_BYTES].tobytes(), "little") for row in rows]
        if max(lengths) + _LENGTH_BYTES > NOTE_BYTES:
            rows = self._gather_rows(_framed(own, max(lengths) + _LENGTH_BYTES))
        notes = agreed([pickle.loads(row[_LENGTH_BYTES:].data) for row in rows], self.ranks)
        self.log = CallLog(self.log.count, [])
        return notes

    def all_reduce_async(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        # With NCCL, launching takes the device next to no time, and a phase of its own would cost two events.
        with nullcontext() if early and self._waits_on_stream else phase["communication"], torch.no_grad():
            count(sent_bytes=sum(tensor.nbytes for tensor in tensors))
            runs = [[tensors[i] for i in run] for run in pieces(tensors, float("inf"))]
            message = b"" if note is None else pickle.dumps((_SUMMING + self.where, note))
            rides = bool(message and runs) and self.size <= _MOST_RIDERS and _can_carry_notes(runs[-1][0])
            if rides:
                # Each member fills its own row, a byte to an element, so the sum holds every note exactly.
                rows = torch.zeros(self.size, NOTE_BYTES, dtype=runs[-1][0].dtype, device="cpu")
                rows[self.rank] = torch.from_numpy(_framed(message))
                runs[-1].append(rows)
            waits = [self._launch(run, early) for run in runs]

        def finish() -> list[Any]:
            with phase["communication"], torch.no_grad():
                notes = self.all_gather_checked(_SUMMING, note) if message and not rides else []
                for wait in waits:
                    wait()
                return self._read(rows.to(torch.uint8).numpy(), message) if rides else notes

        return finish

    def _channel(self, tensor: Tensor) -> Any:
        return self.host if tensor.device.type == "cpu" else self.tensors

    def _launch(self, run: list[Tensor], early: bool) -> Callable[[], None]:
        in_place = len(run) == 1 and run[0].is_contiguous() and not run[0].is_conj()
        flat = run[0] if in_place else flatten(run).resolve_conj()
        self._begin("all-reduce", _SUMMING + self.where)
        work = dist.all_reduce(flat, group=self._channel(flat), async_op=True)
        if early:
            time_collective(work, on_stream=flat.is_cuda and self._waits_on_stream)

        def wait() -> None:
            work.wait()
            if not in_place:
                copy_all(run, unflatten(flat, run))

        return wait

    def broadcast_tensors(self, source: int, tensors: Sequence[Tensor]) -> None:
        """Give every member the values that `source` has. Sparse tensors are left as they are."""
        with phase["communication"], torch.no_grad():
            dense = [_unexpanded(tensor.data) for tensor in tensors if tensor.layout == torch.strided]
            for positions in pieces(dense):
                run = [dense[i] for i in positions]
                flat = flatten(run).resolve_conj()
                self._begin("broadcast", f"a broadcast of tensors{self.where}")
                dist.broadcast(flat.view(torch.uint8), self.ranks[source], self._channel(flat))
                if self.rank != source:
                    copy_all(run, unflatten(flat, run))

    def broadcast_object(self, value: Any, source: int) -> Any:
        """The object that `source` passes."""
        message = bytearray(_pickled(value) if self.rank == source else b"")
        fits = len(message) < NOTE_BYTES // 2
        length, small = self.all_gather_checked("`broadcast`", (len(message), message if fits else None))[source]
        if small is None:
            message = message or bytearray(length)
            self.broadcast_tensors(source, [torch.frombuffer(message, dtype=torch.uint8)])
        return value if self.rank == source else pickle.loads(small or message)

    def send(self, value: Any, to: int) -> None:
        """Pass an object of any size through host memory, in bounded pieces."""
        with phase["communication"]:
            message = _pickled(value)
            dist.send(torch.from_numpy(_framed(message, length_bytes=8)), self.ranks[to], self.host)
            for start in range(NOTE_BYTES - 8, len(message), _PIECE_BYTES):
                piece = bytearray(memoryview(message)[start : start + _PIECE_BYTES])
                dist.send(torch.frombuffer(piece, dtype=torch.uint8), self.ranks[to], self.host)

    def receive(self, source: int) -> Any:
        with phase["communication"]:
            first = bytearray(NOTE_BYTES)
            dist.recv(torch.frombuffer(first, dtype=torch.uint8), self.ranks[source], self.host)
            length = int.from_bytes(first[:8], "little")
            message = bytearray(max(length, NOTE_BYTES - 8))
            message[: NOTE_BYTES - 8] = first[8:]
            for start in range(NOTE_BYTES - 8, length, _PIECE_BYTES):
                piece = memoryview(message)[start : start + _PIECE_BYTES]
                dist.recv(torch.frombuffer(piece, dtype=torch.uint8), self.ranks[source], self.host)
            return pickle.loads(message)

    def scatter_object(self, values: Sequence[Any] | None) -> Any:
        """Member 0 passes one value for each member, and each gets its own."""
        self._begin("scatter", f"the handing out of a batch{self.where}")
        if self.rank:
            return self.receive(0)
        assert values is not None
        for member in range(1, self.size):
            self.send(values[member], member)
        return values[0]


class _Pickler(pickle.Pickler):
    """torch pickles a tensor slowly, with all of the storage that it is a view of, and for the GPU that it is on."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_cuda:
            return _on_own_gpu, (value.detach().cpu(), value.requires_grad)
        if type(value) is Tensor and value.layout == torch.strided and not (value.requires_grad or value.is_quantized):
            with suppress(TypeError, RuntimeError):  # on another device, or of a type that NumPy lacks
                return _from_array, (value.numpy(),)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


def _on_own_gpu(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.to("cuda").requires_grad_(requires_grad)


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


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


def _framed(message: bytes, room: int = NOTE_BYTES, length_bytes: int = _LENGTH_BYTES) -> np.ndarray:
    """The message's length, then as much of it as fits."""
    frame = len(message).to_bytes(length_bytes, "little") + message[: room - length_bytes]
    return np.frombuffer(bytearray(frame.ljust(room, b"\0")), dtype=np.uint8)


def _can_carry_notes(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.is_floating_point()


_world: ProcessGroup | None = None


def world() -> ProcessGroup:
    """All processes, outside a Trainer. The first call for a default process group has to be made by all of them."""
    global _world
    if _world is None or _world.tensors is not dist.group.WORLD:
        _world = ProcessGroup.of(range(dist.get_world_size()))
    assert _world is not None
    return _world
