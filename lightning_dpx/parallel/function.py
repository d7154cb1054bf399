"""`parallelize`: a plain function or module, spread over devices."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx.compat.autograd import inside_forward_ad, inside_torch_func
from lightning_dpx.compat.modules import is_batch_norm
from lightning_dpx.distributed.cuda_streams import current_stream, using_stream, wait_stream
from lightning_dpx.distributed.replica_threads import ReplicaThreads, sharing_cores
from lightning_dpx.parallel import rows as r
from lightning_dpx.parallel.race import Race
from lightning_dpx.parallel.results import Results
from lightning_dpx.parallel.worker import DeviceWorker, held_by, on, stamp_of

# The largest tensor of a chunk: on CPU it should stay in the cache, but outweigh the weights that each chunk reads.
_CPU_CHUNK_BYTES = (2 << 20, 16 << 20)
_CUDA_CHUNK_BYTES = 256 << 20
_MOST_KINDS = 256


def parallelize(
    fn: Callable[..., Any],
    devices: str | int | Sequence[int | str | torch.device] = "auto",
    resident: Mapping[str, Any] | None = None,
    chunk_size: int | None = None,
) -> "Parallel":
    """Spread a function that treats each row on its own over several devices.

    Positional tensors are split along their first dimension, except those of length 1, and keywords pass through.
    The result equals the plain call's, and is on the first tensor's device.

    >>> table, queries = torch.randn(300, 8), torch.randn(20, 1, 8)
    >>> similarity = parallelize(torch.nn.functional.cosine_similarity, resident={"x2": table})
    >>> similarity(queries, dim=2).shape
    torch.Size([20, 300])

    Args:
        devices: "auto" for every GPU, a number, or a list. Without GPUs, these are CPU workers.
        resident: Keyword arguments that go to each device once, as a module's weights do, and not with every call.
        chunk_size: The rows that a device takes at a time. By default it follows from the memory that a row needs.
    """
    if not callable(fn):
        raise TypeError(f"`parallelize` takes a function or a module, not a {type(fn).__name__}.")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"You set `parallelize(chunk_size={chunk_size!r})`. Use a positive number of rows, or None.")
    if not isinstance(resident, Mapping | None):
        raise TypeError('`resident` names its arguments, as in `resident={"x2": table}`.')
    return Parallel(fn, _devices(devices), dict(resident or {}), chunk_size)


def _devices(devices: Any) -> list[torch.device]:
    gpus = torch.cuda.device_count()
    wanted = (gpus or torch.get_num_threads()) if devices == "auto" else devices
    if type(wanted) is int:
        wanted = range(wanted) if gpus else ["cpu"] * wanted
    if isinstance(wanted, str) or not isinstance(wanted, Sequence) or not wanted:
        raise ValueError(f'You set `parallelize(devices={devices!r})`. Use "auto", a positive number, or a list.')
    found = [torch.device("cuda", device) if isinstance(device, int) else torch.device(device) for device in wanted]
    if any(device.type == "cuda" and (device.index or 0) >= gpus for device in found):
        raise ValueError(f'You set `parallelize(devices={devices!r})`, but there are {gpus} GPUs. Use "auto".')
    return [torch.device("cuda", device.index or 0) if device.type == "cuda" else device for device in found]


def _drain_on_failure(chunks: Iterator[slice], failure: Any, *_: Any) -> None:
    if failure:
        deque(chunks, 0)


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value[:16]))
    return value if isinstance(value, int | float | str | torch.dtype | None) else type(value)


@contextmanager
def _explaining_devices() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "same device" not in str(error):
            raise
        raise RuntimeError(
            "The function met a tensor on another device than its rows. `parallelize` cannot copy what a lambda, a"
            ' closure or a global holds. Take that tensor or module as a keyword, and pass it as in `resident={"net":'
            f" net}}`. torch said: {error}"
        ) from error


class Parallel:
    """What `parallelize` returns. Its threads end when it is closed or dropped."""

    def __init__(
        self, fn: Callable[..., Any], devices: list[torch.device], resident: dict[str, Any], chunk_size: int | None
    ) -> None:
        self.fn, self.devices = fn, devices
        self._resident, self._chunk_size = resident, chunk_size
        self._workers = [DeviceWorker(fn, resident, device) for device in devices]
        self._modules = [held for held in held_by([fn, resident]) if isinstance(held, nn.Module)]
        self._races: dict[Any, Race] = {}
        #: Exact kinds of call that are known to be best left alone, so that they cost next to nothing.
        self._plain: set[Any] = set()
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._threads: ReplicaThreads | None = None

    def close(self) -> None:
        with self._lock:
            if self._threads is not None:
                self._end_threads()
                self._threads = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        exact = (*map(_kind, args), *kwargs, *map(_kind, kwargs.values()), *[m.training for m in self._modules])
        if exact in self._plain:
            return self.fn(*args, **self._resident, **kwargs)
        rows = r.count_rows(args)
        if inside_torch_func() or inside_forward_ad():  # whose state other threads do not share
            return self.fn(*args, **self._resident, **kwargs)
        home = next(argument.device for argument in args if isinstance(argument, Tensor))
        if self._pid != os.getpid():  # a forked child has none of the threads
            self._pid, self._lock, self._threads = os.getpid(), threading.Lock(), None
        with self._lock, _explaining_devices():
            if rows < (2 if self._chunk_size else 4):
                return self._on_one_device(home, kwargs)(list(args))
            if any(is_batch_norm(part) and part.training for module in self._modules for part in module.modules()):
                raise r.mixing_error()
            kind = (rows.bit_length(), *(_kind(a[:0] if r.is_split(a) else a) for a in args), *exact[len(args) :])
            race = self._races.pop(kind, None)
            try:
                result, race = self._run(race, args, kwargs, rows, home)
            except r.LayoutError:
                if race is None:
                    raise
                result, race = self._run(None, args, kwargs, rows, home)  # the function now returns something else
            if race.probe.conclusive or race.winner is False:
                self._races[kind] = race
            if len(self._races) > _MOST_KINDS:
                del self._races[next(iter(self._races))]
            if race.winner is False and self.devices[0].type == home.type == "cpu" and len(self._plain) < _MOST_KINDS:
                self._plain.add(exact)
        return result

    def _run(
        self, race: Race | None, args: Sequence[Any], kwargs: dict[str, Any], rows: int, home: torch.device
    ) -> tuple[Any, Race]:
        fresh = race is None
        if race is None:
            probe = r.probe(self._on_one_device(home, kwargs), args, rows, self._worker(home).device)
            input_bytes = sum(argument.nbytes for argument in args if r.is_split(argument))
            race = Race(probe, rows, input_bytes, must_spread=self._chunk_size is not None)
        if race.winner is None and home.type == "cuda":
            torch.cuda.synchronize(home)
        spread, start = race.next_spreads(), perf_counter()
        if spread:
            result = self._spread(args, kwargs, rows, race.probe, home)
        else:
            result = self._on_one_device(home, kwargs)(list(args))
        if race.winner is None:
            if home.type == "cuda":
                torch.cuda.synchronize(home)
            race.record(spread, (perf_counter() - start) / rows)
        if fresh and race.probe.sample is not None:
            chosen, expected = race.probe.sample
            if not r.agree(expected, r.take(r.parts_of(result, rows)[0], chosen), roughly=r.take(args, chosen)):
                raise r.mixing_error()
        return result, race

    def _worker(self, home: torch.device) -> DeviceWorker:
        return next((worker for worker in self._workers if worker.device == home), self._workers[0])

    def _on_one_device(self, home: torch.device, kwargs: dict[str, Any]) -> Callable[[list[Any]], Any]:
        worker = self._worker(home)
        function = worker.prepare(kwargs)
        return lambda args: on(home, function(*on(worker.device, args)))

    def _kept(self) -> list[Tensor]:
        held = held_by([self.fn, self._resident])
        return [tensor for x in held for tensor in ([x] if isinstance(x, Tensor) else x.parameters())]

    def _chunks(self, rows: int, probe: r.Probe) -> list[slice]:
        if self._chunk_size:
            return [slice(start, min(rows, start + self._chunk_size)) for start in range(0, rows, self._chunk_size)]
        if self.devices[0].type == "cuda":
            budget = _CUDA_CHUNK_BYTES
        else:
            least, most = _CPU_CHUNK_BYTES
            budget = min(most, max(least, 4 * sum(x.nbytes for x in self._kept() if x.layout == torch.strided)))
        per_device = -(-rows // len(self.devices))
        each = -(-per_device // max(1, int(budget / probe.scratch_bytes)))
        count = min(each * len(self.devices), rows // 2)  # a single row would not survive a `squeeze()`
        return [slice(k * rows // count, (k + 1) * rows // count) for k in range(count)]

    def _spread(
        self, args: Sequence[Any], kwargs: dict[str, Any], rows: int, probe: r.Probe, home: torch.device
    ) -> Any:
        if self._threads is None:
            self._threads = ReplicaThreads(self.devices)
            self._end_threads = weakref.finalize(self, self._threads.close)
        chunks = self._chunks(rows, probe)
        used, results = min(len(self.devices), len(chunks)), Results(probe.layout, rows, home)
        # A CPU worker takes a chunk when it is free. The host runs ahead of a GPU, so there they are dealt out evenly.
        on_cpu = self.devices[0].type == "cpu"
        waiting = [iter(chunks)] * used if on_cpu else [iter(chunks[rank::used]) for rank in range(used)]
        stamp = cache(stamp_of)
        functions = [worker.prepare(kwargs, stamp) for worker in self._workers]
        autocasts = [
            (kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)
        ]
        # Autograd would repeat a copy on the stream that made it, so inputs with a graph are copied on the caller's.
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in args if isinstance(x, Tensor))
        at_home = all(x.device == home for x in args if isinstance(x, Tensor))
        own_stream = current_stream(home)
        copy_streams = [worker.copy_stream(home) if at_home and not tracked else None for worker in self._workers]

        def work(rank: int) -> None:
            device = self.devices[rank]
            with ExitStack() as stack:
                for queue in waiting:  # after a failure, leaves the others no more chunks
                    stack.push(partial(_drain_on_failure, queue))
                stack.enter_context(using_stream(own_stream))
                if device.type == "cuda":
                    stack.enter_context(torch.cuda.device(device))
                for kind, dtype in autocasts:
                    stack.enter_context(torch.autocast(kind, dtype))
                for chunk in waiting[rank]:
                    with using_stream(copy_streams[rank]):
                        own = [x.to(device) if isinstance(x, Tensor) else x for x in r.take(args, chunk)]
                    parts, _ = r.parts_of(functions[rank](*own), chunk.stop - chunk.start, probe.layout)
                    results.put(chunk.start, parts, copy_streams[rank])

        for stream in copy_streams:
            wait_stream(stream, own_stream)
        try:
            with sharing_cores(len(self.devices) if self.devices[0].type == "cpu" else 1):
                self._threads.run(work, used)
        finally:
            for stream in copy_streams:
                wait_stream(own_stream, stream)
        return results.joined()
