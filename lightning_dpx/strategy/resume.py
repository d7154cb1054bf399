"""What a checkpoint needs, beyond Lightning's own, for a resumed run to match an uninterrupted one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_dpx.compat import progress
from lightning_dpx.compat.loaders import has_state, has_workers, is_torchdata_loader
from lightning_dpx.compat.trainer import epoch_is_over, training_loaders
from lightning_dpx.data.proxy import LoaderProxy
from lightning_dpx.data.rng import generator_of, load_state, save_state

#: Our entry in a checkpoint. It holds only plain values, tensors and the loaders' states, and Lightning ignores it.
KEY = "dpx"


class OwnState:
    """What a checkpoint needs from each process. The answers here are those for one device."""

    def gather_on_rank_zero(self, value: Any) -> list[Any]:
        return [value]

    def own_random_state(self) -> Any:
        """The state of the generators that only this process's replicas draw from."""

    def load_own_random_state(self, saved: Any) -> None:
        pass


class ResumeState:
    """Saves and restores the loaders' positions and the random state.

    A checkpoint at an epoch's end gets the random state, from which the next epoch follows. One inside an epoch gets it
    only if every training loader has a state, since Lightning starts any other loader anew.
    """

    def __init__(self, trainer: pl.Trainer, device: torch.device, ranks: OwnState) -> None:
        self._trainer, self._device, self._ranks = trainer, device, ranks
        #: What is still to be restored from the checkpoint.
        self.loaded: dict[str, Any] = {}
        #: Whether a training batch is under way, so that the validation that may follow it is still to come.
        self._in_batch = False
        #: Whether this epoch's loaders have been waiting for the checkpoint's random state.
        self.loaders_waited = False
        #: The steps that the pass which is about to begin had already taken.
        self._steps_done = 0
        self._epoch: int | None = None
        self._global_batch: int | None = None
        self._random_at_pass: dict[str, Any] | None = None

    def _generators(self, of_loaders: bool = True) -> list[torch.Generator]:
        generators = [torch.default_generator, generator_of(self._device)]
        for loader in training_loaders(self._trainer) if of_loaders else ():
            batches = getattr(loader, "batch_sampler", None)
            owners = (loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
            generators += [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
        return generators

    @property
    def _stateful(self) -> list[LoaderProxy]:
        return list(filter(has_state, progress.iterated_loaders(self._trainer)))

    # Saving

    def note_global_batch(self, global_batch: int | None) -> None:
        self._global_batch = global_batch
        before = self.loaded.pop("global_batch", None)
        if before and global_batch and before != global_batch:
            rank_zero_warn(
                f"The checkpoint was trained with a global batch of {before}, and this run's is {global_batch}. To keep"
                f' it, set `DPXStrategy(batch="global")` and `batch_size={before}`.'
            )

    def note_batch(self, under_way: bool) -> None:
        self._in_batch = under_way

    def begin_pass(self) -> int:
        """Before the training loaders are iterated. Returns how many steps of this pass were taken before resuming."""
        self._random_at_pass = save_state(self._generators()) if self._stateful else None
        steps_done, self._steps_done = self._steps_done, 0
        return steps_done

    def state(self) -> dict[str, Any]:
        """Every rank makes this call."""
        trainer, stateful = self._trainer, self._stateful
        state: dict[str, Any] = {"format": 1, "global_batch": self._global_batch}
        if self._epoch is None:
            return state
        if epoch_is_over(trainer):
            state.update(next_epoch=self._epoch + 1, reloaded_at=progress.reloaded_at(trainer))
        elif len(stateful) == len(training_loaders(trainer)):
            state["random_at_pass"] = self._random_at_pass
        if len(state) > 2:
            state["random"] = save_state(self._generators())
            state["validation_due"] = self._in_batch and progress.validation_is_due(trainer)
            state["workers"] = [has_workers(_fetching(loader)) for loader in progress.all_fit_loaders(trainer)]
        if stateful:
            own = {"loaders": [loader.position() for loader in stateful], "random": self._ranks.own_random_state()}
            state["ranks"] = self._ranks.gather_on_rank_zero(own)
        return state

    # Restoring

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        self.loaded = dict(checkpoint.get(KEY, {}))

    def _own(self) -> dict[str, Any] | None:
        """What this rank saved, if there were as many ranks."""
        ranks = self.loaded["ranks"]
        return ranks[self._trainer.global_rank] if len(ranks) == self._trainer.world_size else None

    def restore_loaders(self, states: list[Any]) -> bool:
        """Put the loaders back where they were, given the states that Lightning would load.

        Says whether the first pass has to wait until the random state is restored.
        """
        loaded, stateful = self.loaded, self._stateful
        positions = [{"state": state} for state in states]
        if "ranks" in loaded and not loaded.get("positioned"):
            positions = (self._own() or loaded["ranks"][0])["loaders"]
        if positions and len(positions) != len(stateful):
            raise RuntimeError(
                f"The checkpoint holds the states of {len(positions)} training loaders, and this run has"
                f" {len(stateful)} with a state. Resume with the loaders that it was saved with."
            )
        for loader, position in zip(stateful, positions):
            if "next_epoch" not in loaded:
                self._put_inside_pass(loader, position)
            elif self._fits(loader, position):
                loader.load_finished_pass(position["state"])
        first, loaded["positioned"] = not loaded.get("positioned"), True
        return first and "random" in loaded

    def _fits(self, loader: LoaderProxy, position: dict[str, Any]) -> bool:
        """Whether a state means the same on this run's devices."""
        if position.get("own_data") or ("own_data" in position and loader.source.reads_own_data):
            return self._own() is not None
        return position.get("fetches_per_step") in (None, loader.source.fetches_per_step or 1) or (
            is_torchdata_loader(loader.original) and loader.source.sharing.full is not None
        )

    def _put_inside_pass(self, loader: LoaderProxy, position: dict[str, Any]) -> None:
        if not self._fits(loader, position):
            raise RuntimeError(
                f"The checkpoint was saved inside an epoch, where the state of `{type(loader.original).__name__}` holds"
                " only for the devices that it was saved on. Resume with the same mode and number of devices, or from a"
                " checkpoint at an epoch's end."
            )
        self._steps_done = steps = progress.steps_done_in_epoch(self._trainer)
        if steps and (length := progress.length_of(loader)):
            steps = (steps - 1) % length + 1  # the shorter of several loaders starts over
        loader.source.resume(steps, position.get("ran_out", False))
        if position.get("ran_out"):
            loader.load_finished_pass(position["state"])
        else:
            loader.load_state_dict(position["state"])

    def _start_workers(self) -> None:
        """Persistent workers draw their seed when they start, which they did before the checkpoint."""
        for loader, started in zip(progress.all_fit_loaders(self._trainer), self.loaded.pop("workers", [True])):
            if started and getattr(_fetching(loader), "persistent_workers", False) and not has_state(loader):
                iter(loader)

    def _restore_random(self, of_loaders: bool) -> None:
        load_state(self._generators(of_loaders), self.loaded.pop("random"))
        if self.loaded.get("validation_due"):
            progress.start_validation_loaders(self._trainer)

    def before_epoch(self) -> None:
        """Before the hooks that start an epoch."""
        loaded, self._epoch = self.loaded, self._trainer.current_epoch
        self.loaders_waited = "random" in loaded and self._epoch >= loaded.get("next_epoch", 0)
        if not self.loaders_waited:
            return
        self._start_workers()
        if "next_epoch" in loaded:
            # If the uninterrupted run made new loaders here, it had fresh generators and began one pass for nothing.
            reloaded = progress.reload_is_due(self._trainer, loaded.get("reloaded_at", self._epoch))
            self._restore_random(of_loaders=not reloaded)
            if reloaded and not progress.reload_is_due(self._trainer, progress.reloaded_at(self._trainer)):
                for loader in progress.iterated_loaders(self._trainer):
                    iter(loader)

    def before_pass(self) -> None:
        """Before the loaders that have been waiting are iterated. A sampler with no state draws its order anew."""
        if "random" in self.loaded:
            load_state(self._generators(), self.loaded["random_at_pass"])

    def inside_pass(self, fetched: bool) -> None:
        """After that, and again once the first batch is `fetched`, by when any loader has found its place."""
        if "random" not in self.loaded or "next_epoch" in self.loaded:
            return
        loaders = training_loaders(self._trainer)
        if fetched or not any(isinstance(x, DataLoader) and not is_torchdata_loader(x) for x in loaders):
            self._restore_random(of_loaders=False)
            if own := self._own():
                self._ranks.load_own_random_state(own["random"])

    @contextmanager
    def drawing_nothing(self) -> Iterator[None]:
        """For what Lightning does on resuming that the uninterrupted run did not."""
        state = save_state(self._generators())
        yield
        load_state(self._generators(), state)


def _fetching(loader: Any) -> Any:
    return loader.source.loader if isinstance(loader, LoaderProxy) else loader
