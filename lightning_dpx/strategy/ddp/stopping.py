"""Stopping all ranks when a hook sets `trainer.should_stop` on only some of them."""

import time
from typing import Any

import lightning.pytorch as pl

from lightning_dpx.distributed.processes import ProcessGroup


class Stopping:
    """A rank that wants to stop cannot know whether the others do, and a message to ask them would cost every step.
    So it votes in the job's store, and waits until all have voted or one has gone on without voting. If all have, they
    stop here, as one device would. Otherwise its wish rides in the next header, and they stop after that step.

    A rank that has gone on soon waits for the voter, and its watchdog then calls `post_progress`.
    """

    def __init__(self, trainer: pl.Trainer, world: ProcessGroup, store: Any) -> None:
        self._trainer, self._world, self._store = trainer, world, store
        self._chances = 0
        self._deferred = self._agreed = False

    @property
    def wanted(self) -> bool:
        return self._deferred or self._trainer.should_stop

    def agree(self) -> None:
        self._trainer.should_stop, self._deferred, self._agreed = True, False, True

    def settle(self) -> None:
        """Called by every rank, wherever Lightning is about to look at `should_stop`."""
        self._agreed &= self._trainer.should_stop
        if self._trainer.should_stop and not self._agreed:
            if self._all_vote():
                self.agree()
            else:
                self._trainer.should_stop, self._deferred = False, True
        self._chances += 1

    @property
    def _progress(self) -> int:
        """A number that only grows, and is the same on all ranks at the same point of the run."""
        return self._chances + self._world.log.count

    def post_progress(self) -> None:
        """Raise the store's record of the furthest point that any rank has come to."""
        own, furthest = self._progress, self._store.add("furthest", 0)
        while furthest < own:
            furthest = int(self._store.compare_set("furthest", str(furthest), str(own)))

    def _all_vote(self) -> bool:
        key, pause_s = f"votes/{self._chances}", 0.0002
        self._store.add(key, 1)
        while True:
            # Read first, because a rank that has voted goes on too, but only once the outcome is certain.
            someone_went_on = self._store.add("furthest", 0) > self._progress
            if self._store.add(key, 0) == self._world.size:
                return True
            if someone_went_on:
                return False
            time.sleep(pause_s := min(2 * pause_s, 0.05))
