"""A thread that turns ranks that wait for each other in vain into an error."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_dpx.compat.distributed import collective_in_progress
from lightning_dpx.distributed.call_log import FOREIGN, Call, CallLog, first_conflict, purposes_at
from lightning_dpx.distributed.group import DivergedError
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.profiler.courier import within

_PERIOD_S = 0.2
# A call of the store hangs while the rank that hosts it is frozen.
_PATIENCE_S = 3.0
# In a long wait, look this rarely, so that many ranks do not swamp the store.
_RAREST_PERIODS = 16

#: A rank's log for each of its groups, by the group's ranks.
Logs = dict[tuple[int, ...], CallLog]


class Watchdog:
    """While its rank stands still, it posts that rank's latest collective calls in the job's store, and compares them
    with the next rank's. Calls of different kinds under one number can never complete, so it then ends them.

    The clock decides only when to look. A rank that is merely slow is never taken for one that has diverged.
    """

    def __init__(self, world: ProcessGroup, store: Any, on_wait: Callable[[], None]) -> None:
        """`on_wait` is called on the watchdog's thread whenever the rank stands still."""
        self._world, self._store, self._on_wait = world, store, on_wait
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self._verdict: str | None = None
        self._thread = threading.Thread(target=self._watch, name="dpx-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_PATIENCE_S)
        if self._verdict and not self._world.rank:  # the store may end with this process
            with suppress(RuntimeError):
                readers = [f"verdict read/{rank}" for rank in range(1, self._world.size)]
                within(_PATIENCE_S, lambda: self._store.check(readers))

    def verdict(self) -> str | None:
        """Which rank was doing what, if any rank has found that they have diverged."""
        (reader := threading.Thread(target=self._read_verdict, daemon=True)).start()
        reader.join(_PATIENCE_S)
        return self._verdict

    def _read_verdict(self) -> None:
        with suppress(RuntimeError):  # the store is gone with its rank
            if self._verdict is None and self._store.check(["verdict"]):
                self._verdict = self._store.get("verdict").decode()
                self._store.set(f"verdict read/{self._world.rank}", "")

    def _watch(self) -> None:
        before, periods = None, 0
        while not self._closed.wait(_PERIOD_S):
            logs = self._logs()
            counts = [log.count for log in logs.values()]
            before, periods = counts, periods + 1 if counts == before else 0
            if periods and _RAREST_PERIODS % (periods % _RAREST_PERIODS or 1) == 0:
                with suppress(RuntimeError):  # a lost store shows in the rank's own calls
                    self._on_wait()
                    self._compare(logs)
            if self._verdict:
                for group in self._world.with_subgroups():
                    group.disconnect(shared_too=True)
                return

    def _logs(self) -> Logs:
        logs = {}
        for group in self._world.with_subgroups():
            count = group.log.count
            name, channel = collective_in_progress(self._watched) or ("", None)
            start, calls = group.log
            log = logs[group.ranks] = CallLog(start, list(calls))
            if channel is group.tensors and log.count == count:
                log.calls.append(Call(FOREIGN, f"`torch.distributed.{name}`{group.where}"))
        return logs

    def _posted(self, rank: int) -> Logs:
        key = f"calls/{rank}"
        return pickle.loads(self._store.get(key)) if self._store.check([key]) else {}

    def _compare(self, logs: Logs) -> None:
        rank = self._world.rank
        self._store.set(f"calls/{rank}", pickle.dumps(logs))
        for ranks, own in logs.items():
            theirs = self._posted(ranks[(ranks.index(rank) + 1) % len(ranks)]).get(ranks)
            if theirs is not None and (number := first_conflict(own, theirs)) is not None:
                everyone = {rank: log for rank in ranks if (log := self._posted(rank).get(ranks))}
                self._store.compare_set("verdict", "", str(DivergedError.at(purposes_at(everyone, number))))
        self._read_verdict()
