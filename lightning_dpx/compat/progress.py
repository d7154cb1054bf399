"""Where Lightning's fit loop stands in its data, for saving and resuming."""

from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import sized_len

length_of = sized_len


def iterated_loaders(trainer: pl.Trainer) -> list[Any]:
    """The training loaders, or the proxies that stand in for them."""
    return getattr(trainer.fit_loop._combined_loader, "flattened", [])


def all_fit_loaders(trainer: pl.Trainer) -> list[Any]:
    validation = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [*iterated_loaders(trainer), *getattr(validation, "flattened", [])]


def steps_done_in_epoch(trainer: pl.Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def reloaded_at(trainer: pl.Trainer) -> float:
    """The epoch in which `train_dataloader` was last called."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def reload_is_due(trainer: Any, last: float) -> bool:
    """Whether this epoch gets new training loaders, if the last were made in that epoch."""
    return 0 < trainer.reload_dataloaders_every_n_epochs <= trainer.current_epoch - last


def validation_is_due(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


def start_validation_loaders(trainer: pl.Trainer) -> None:
    """Take one batch from each validation loader, which draws the seeds that a whole validation would."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    loop.setup_data()
    if loop._combined_loader is not None and not loop.skip:
        loop._combined_loader.limits = [min(1, batches) for batches in loop.max_batches]
        for _ in loop._combined_loader:
            pass
    trainer.training = True
