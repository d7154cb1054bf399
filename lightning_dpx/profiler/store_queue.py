"""Getting the ranks' timings to rank 0 without a collective call, so that profiling can never hang a run."""

import pickle
import time
from collections.abc import Callable
from typing import Any


class StoreQueue:
    """Messages through the job's key-value store. Sending does not wait, and rank 0 reads what has come."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._run = store.add(f"dpx/runs/{rank}", 1)
        self._counts: dict[tuple[int, int], int] = {}

    def _key(self, sender: int, receiver: int) -> str:
        return f"dpx/{self._run}/{sender}/{receiver}/{self._counts.get((sender, receiver), 0)}"

    def _advance(self, sender: int, receiver: int) -> None:
        self._counts[sender, receiver] = self._counts.get((sender, receiver), 0) + 1

    def send(self, receiver: int, message: Any) -> None:
        self._store.set(self._key(self._rank, receiver), pickle.dumps(message))
        self._advance(self._rank, receiver)

    def receive(self, sender: int) -> list[Any]:
        messages = []
        while self._store.check([key := self._key(sender, self._rank)]):
            messages.append(pickle.loads(self._store.get(key)))
            self._store.delete_key(key)
            self._advance(sender, self._rank)
        return messages


def within(seconds: float, done: Callable[[], bool]) -> None:
    """Poll until `done()`, but no longer than this."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.02))
