"""Persistent threads, one for each device, that run jobs side by side and can wait for each other safely."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

from lightning_dpx.distributed.cuda_streams import current_stream, set_streams
from lightning_dpx.distributed.group import DivergedError
from lightning_dpx.profiler.timeline import Timeline, active, phase

T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds a rank whose peer has failed."""


class ReplicaThreads:
    """Rank 0 is the calling thread, and each other rank has a thread of its own.

    Every wait goes through `wait`, so it is known who is running. That makes it possible to turn a deadlock into an
    error, pass one rank's exception to the caller, and, with `take_turns`, run one rank at a time in a fixed order.
    """

    def __init__(self, devices: Sequence[torch.device], take_turns: bool = False) -> None:
        self.devices = list(devices)
        self._timelines: dict[int, Timeline] = {}
        self._take_turns = take_turns
        # If set, turns were only asked for, and end after this many seconds of a job.
        self._patience_s: float | None = None
        self._longest_job_s = 0.0
        #: How many jobs have failed. Whatever a failed job left half done is void.
        self.failures = 0
        self._mutex = threading.Lock()
        self._gates = [threading.Lock() for _ in devices]
        for gate in self._gates:
            gate.acquire()
        self._inboxes: list[deque[Callable[[], None] | None]] = [deque() for _ in devices]
        self._running = {0}
        self._parked: dict[int, tuple[Callable[[], bool], str]] = {}
        self._busy: set[int] = set()
        self._failure: BaseException | None = None
        self._depth = 0
        self._threads = [
            threading.Thread(target=self._main, args=(rank,), name=f"dpx-replica-{rank}", daemon=True)
            for rank in range(1, len(devices))
        ]
        for rank, thread in enumerate(self._threads, 1):
            self._parked[rank] = (partial(bool, self._inboxes[rank]), "the end of its step")
            thread.start()

    def run(self, job: Callable[[int], T], size: int) -> list[T]:
        """`job(rank)` on the first `size` ranks, under the caller's grad mode and on the caller's CUDA streams.

        The first exception is raised here.
        """
        results: dict[int, T] = {}
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        streams = list(map(current_stream, self.devices))

        def on_thread(rank: int) -> None:
            active.timeline = self._timelines.get(rank)
            set_streams(streams)
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                results[rank] = job(rank)

        self._depth += 1
        began = time.perf_counter()
        timer = threading.Timer(self._patience_s, self._end_turns) if self._take_turns and self._patience_s else None
        try:
            if timer:
                timer.start()
            with self._mutex:
                for rank in range(1, size):
                    self._busy.add(rank)
                    self._inboxes[rank].append(partial(on_thread, rank))
                self._dispatch()
            results[0] = job(0)
            self.wait(0, lambda: len(results) == size, "the end of its step")
        except BaseException as error:
            if self._depth == 1:
                self._recover(error)
            raise
        finally:
            self._depth -= 1
            if timer:
                timer.cancel()
                timer.join()
        if self._patience_s is None:
            self._longest_job_s = max(self._longest_job_s, time.perf_counter() - began)
        return [results[rank] for rank in range(size)]

    def wait(self, rank: int, ready: Callable[[], bool], purpose: str) -> None:
        """Block rank `rank` until `ready()`, which only other ranks can bring about."""
        with phase["wait"]:
            self._park(rank, lambda: ready() or self._failure is not None, purpose)
        if self._failure is not None:
            raise self._failure if rank == 0 else _Abandoned

    def time_with(self, timelines: Sequence[Timeline]) -> None:
        """Give one to each rank from 1 on."""
        self._timelines = dict(enumerate(timelines, 1))
        for timeline, thread in zip(timelines, self._threads):
            timeline.thread = thread.ident or 0

    def notify(self) -> None:
        """Let ranks go on whose wait the caller has just ended."""
        with self._mutex:
            self._dispatch()

    def ask_for_turns(self, wanted: bool) -> bool:
        """Until the next call, run one rank at a time, or side by side unless turns are insisted on. Says
        whether they were taking turns.

        The user's code may need its peers, so turns end in a job that takes far longer than they explain. The yardstick
        is the latest jobs that ran side by side.
        """
        if (before := self._take_turns) and self._patience_s is None:
            return before
        self._take_turns = wanted
        if wanted:
            self._patience_s = 0.2 + 2 * len(self.devices) * self._longest_job_s
        else:
            self._patience_s, self._longest_job_s = None, 0.0
        return before

    def insist_on_turns(self, rank: int) -> None:
        """From here on, run one rank at a time. Returns once `rank` is the only one running."""
        self._take_turns, self._patience_s = True, None
        if len(self._running) > 1:
            self.wait(rank, lambda: True, "its turn")

    def serve(self, rank: int) -> None:
        """Inside a job, run further jobs from rank 0 until it calls `dismiss`."""
        inbox = self._inboxes[rank]
        while True:
            with phase["idle"]:
                self._park(rank, lambda: bool(inbox) or self._failure is not None, "optimizer.step")
            if self._failure is not None:
                raise _Abandoned
            if (job := inbox.popleft()) is None:
                return
            job()

    def dismiss(self, size: int) -> None:
        with self._mutex:
            for inbox in self._inboxes[1:size]:
                inbox.append(None)
            self._dispatch()

    def close(self) -> None:
        if not any(thread.is_alive() for thread in self._threads):  # as in a forked child
            return
        self._take_turns = False
        self.dismiss(len(self.devices))
        for rank, thread in enumerate(self._threads, 1):
            if rank not in self._busy:  # a busy one was interrupted twice, and ends when its job does
                thread.join()

    def _main(self, rank: int) -> None:
        inbox = self._inboxes[rank]
        self._gates[rank].acquire()
        if self.devices[rank].type == "cuda":
            torch.cuda.set_device(self.devices[rank])
        while (job := inbox.popleft()) is not None:
            try:
                job()
            except BaseException as error:
                with self._mutex:
                    self._failure = self._failure or error
                    while inbox and self._depth:  # what rank 0 posted for the failed job
                        inbox.pop()
            del job
            self._park(rank, partial(bool, inbox), "the end of its step", idle=True)

    def _park(self, rank: int, ready: Callable[[], bool], purpose: str, idle: bool = False) -> None:
        with self._mutex:
            if idle and not self._inboxes[rank]:
                self._busy.discard(rank)
            self._running.discard(rank)
            self._parked[rank] = (ready, purpose)
            self._dispatch()
        self._gates[rank].acquire()

    def _end_turns(self) -> None:
        with self._mutex:
            if self._patience_s is not None:
                self._take_turns = False
                self._dispatch()

    def _dispatch(self) -> None:
        for rank in sorted(self._parked):
            if self._take_turns and self._running:
                return
            if self._parked[rank][0]():
                del self._parked[rank]
                self._running.add(rank)
                self._gates[rank].release()
        if not self._running and self._failure is None:
            self._failure = DivergedError.at((rank, purpose) for rank, (_, purpose) in sorted(self._parked.items()))
            self._dispatch()

    def _recover(self, error: BaseException) -> None:
        """Unwind the other ranks, and be ready for another job."""
        with self._mutex:
            self._failure = self._failure or error
            # Ctrl-C can strike between parking and passing the gate.
            self._parked.pop(0, None)
            self._gates[0].acquire(blocking=False)
        self._park(0, lambda: not self._busy, "the end of its step")
        self._failure = None
        self.failures += 1


@contextmanager
def sharing_cores(workers: int) -> Iterator[None]:
    """Divide torch's threads among workers that compute on the CPU."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, before // workers))
    try:
        yield
    finally:
        torch.set_num_threads(before)
