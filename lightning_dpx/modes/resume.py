"""What a checkpoint needs, beyond Lightning's own, for a resumed run to match an uninterrupted one."""

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn

from lightning_dpx._private.trainer import epoch_is_over, training_loaders
from lightning_dpx.batching.randomness import generator_of, load_state, save_state

#: Our entry in a checkpoint. It holds only plain values and tensors, and Lightning ignores it.
KEY = "dpx"


class Bookmark:
    def __init__(self, trainer: pl.Trainer, device: torch.device) -> None:
        self._trainer, self._device = trainer, device
        self.loaded: dict[str, Any] = {}
        self._epoch: int | None = None
        self._global_batch: int | None = None

    def _generators(self) -> list[torch.Generator]:
        generators = [torch.default_generator, generator_of(self._device)]
        for loader in training_loaders(self._trainer):
            batches = getattr(loader, "batch_sampler", None)
            owners = (loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
            generators += [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
        return generators

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format": 1, "global_batch": self._global_batch}
        if self._epoch is not None and epoch_is_over(self._trainer):
            state.update(next_epoch=self._epoch + 1, random=save_state(self._generators()))
        return state

    def begin_epoch(self) -> bool:
        """Restore the random state if this is the epoch that it was saved for, and say whether it was."""
        self._epoch = self._trainer.current_epoch
        if self.loaded.get("next_epoch") != self._epoch:
            return False
        del self.loaded["next_epoch"]
        load_state(self._generators(), self.loaded["random"])
        return True

    def note_global_batch(self, global_batch: int | None) -> None:
        self._global_batch = global_batch
        before = self.loaded.pop("global_batch", None)
        if before and global_batch and before != global_batch:
            rank_zero_warn(
                f"The checkpoint was trained with a global batch of {before}, and this run's is {global_batch}. To keep"
                f' it, set `DPXStrategy(batch="global")` and `batch_size={before}`.'
            )
