"""Messages between the ranks' profilers, through the job's key-value store and never by a collective call.

A call of the store has no time limit, and hangs while the process that hosts it is frozen. So all of them are made on a
thread of their own, for which nobody has to wait.
"""

import pickle
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any


class Courier:
    """One rank's. What it has fetched can be read from any thread."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._counts: Counter[tuple[int, int]] = Counter()
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        #: The messages that have come, and the latest value of each notice that has been looked at.
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.notices: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._work, name="dpx-courier", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        for errand in iter(self._errands.get, None):
            self._busy_since = time.monotonic()
            with suppress(RuntimeError):  # the store is gone with its rank, which shows in the run's own calls
                errand()
            self._busy_since = None

    @property
    def blocked_s(self) -> float:
        """How long the store has been leaving a call unanswered."""
        return time.monotonic() - (self._busy_since or time.monotonic())

    def send(self, receiver: int, message: Any) -> None:
        """Messages arrive once, and in order."""
        self._errands.put(partial(self._send, receiver, pickle.dumps(message)))

    def collect(self, senders: Iterable[int]) -> None:
        self._unless_blocked(partial(self._receive, senders))

    def post(self, name: str, value: Any) -> None:
        """A notice replaces the one before it, and can be read by all."""
        self._unless_blocked(partial(self._store.set, f"notices/{name}", pickle.dumps(value)))

    def look_at(self, names: Iterable[str]) -> None:
        self._unless_blocked(partial(self._look_at, names))

    def _unless_blocked(self, errand: Callable[[], Any]) -> None:
        if self.blocked_s < 1:
            self._errands.put(errand)

    def wait(self, seconds: float) -> None:
        """For all that has been asked so far, but no longer than this."""
        if self.blocked_s < max(1, seconds):
            self._errands.put((done := threading.Event()).set)
            done.wait(seconds)

    def close(self, seconds: float) -> None:
        self._errands.put(None)
        self._thread.join(0 if self.blocked_s > seconds else seconds)

    def _key(self, sender: int, receiver: int) -> str:
        return f"messages/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def _send(self, receiver: int, message: bytes) -> None:
        self._store.set(self._key(self._rank, receiver), message)
        self._counts[self._rank, receiver] += 1
        self._store.check(["messages"])  # `set` returns before the store has it, and the process may be about to end

    def _receive(self, senders: Iterable[int]) -> None:
        for sender in senders:
            while self._store.check([key := self._key(sender, self._rank)]):
                self.inbox.put(pickle.loads(self._store.get(key)))
                self._store.delete_key(key)
                self._counts[sender, self._rank] += 1

    def _look_at(self, names: Iterable[str]) -> None:
        for name in names:
            if self._store.check([key := f"notices/{name}"]):
                self.notices[name] = pickle.loads(self._store.get(key))


def within(seconds: float, done: Callable[[], bool]) -> None:
    """Poll until `done()`, but no longer than this."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.02))
