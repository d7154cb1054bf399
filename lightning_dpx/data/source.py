"""What reads one of the user's loaders for the replicas of this process."""

from collections.abc import Iterator
from typing import Any

from lightning_dpx.data.plan import Sharing
from lightning_dpx.data.tensor_dataset import with_fast_indexing


class Source:
    """Yields `Shards`, or on one device plain batches. A new kind of loader gets a subclass, which `sharding.shard`
    picks."""

    #: What does the fetching and owns the workers, which is a copy if the user's loader is a `DataLoader`.
    loader: Any
    #: What the user sees as `trainer.train_dataloader`: plain batches, as many as there are steps.
    view: Any
    sharing: Sharing
    #: Whether this process reads data that no other process does.
    reads_own_data = False
    #: Whether this process has come to the end of its data while others go on.
    ran_out = False

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    @property
    def reader(self) -> "Source | None":
        """What reads the loader in this process, if anything does."""
        return self

    @property
    def global_batch(self) -> int | None:
        return self.sharing.full

    @property
    def fetches_per_step(self) -> int | None:
        """How many batches the loader yields in a step, or None if its saved state is the same for any number."""
        return None

    def resume(self, steps: int, ran_out: bool) -> None:
        """The loader is about to be given a state that was saved after this many steps of its pass."""


class WholeSource(Source):
    """For one device: yields the loader's own batches."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.view = with_fast_indexing(loader), loader
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self.sharing = Sharing(1, 1, size if isinstance(size, int) else None, drop_last=False)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)
