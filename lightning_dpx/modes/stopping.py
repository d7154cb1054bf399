"""Stopping all ranks when a hook sets `trainer.should_stop` on only some of them."""

import lightning.pytorch as pl

from lightning_dpx._private.trainer import default_store
from lightning_dpx.timing.mail import within

_PATIENCE_S, _LONG_PATIENCE_S = 2.0, 10.0


class Stopping:
    """A rank that wants to stop cannot know whether the others do, and may not send them a message that they do not
    expect. So it says so in the job's store. If all have within a moment, they stop here, as one device would.
    Otherwise it goes on, its wish rides in the next header, and they stop after that step."""

    def __init__(self, trainer: pl.Trainer, rank: int, size: int) -> None:
        self._trainer, self._size, self._store = trainer, size, default_store()
        self._run = self._store.add(f"dpx/stopping/runs/{rank}", 1)
        self._chances = 0
        self._deferred = self._agreed = False

    @property
    def wanted(self) -> bool:
        return self._deferred or self._trainer.should_stop

    def agree(self) -> None:
        self._trainer.should_stop, self._deferred, self._agreed = True, False, True

    def settle(self) -> None:
        """Called by every rank, wherever Lightning is about to look at `should_stop`."""
        self._chances += 1
        self._agreed &= self._trainer.should_stop
        if self._agreed or not self._trainer.should_stop:
            return
        if self._all_come(_PATIENCE_S):
            self.agree()
        else:
            self._trainer.should_stop, self._deferred = False, True

    def require_all(self, what: str) -> None:
        """For a way out that cannot be put off."""
        if not self._all_come(_LONG_PATIENCE_S, "/skip"):
            raise RuntimeError(f"{what} on only some ranks. Decide from `batch_idx` or from a gathered value.")

    def _all_come(self, patience_s: float, purpose: str = "") -> bool:
        """The first rank to tire of waiting answers for all, so that a latecomer cannot answer otherwise."""
        store, key = self._store, f"dpx/stopping/{self._run}/{self._chances}{purpose}"
        store.add(f"{key}/ranks", 1)
        within(patience_s, lambda: store.add(f"{key}/ranks", 0) == self._size)
        proposal = "all" if store.add(f"{key}/ranks", 0) == self._size else "some"
        return store.compare_set(f"{key}/answer", "", proposal) == b"all"
