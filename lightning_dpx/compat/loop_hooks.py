"""What our subclasses of Lightning's loops ask of a mode."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from lightning.pytorch.trainer.states import RunningStage

from lightning_dpx.compat.results import LogReducer

T = TypeVar("T")


class LoaderHooks(Protocol):
    """Puts something in the place of each of the user's loaders."""

    def prepare(self, loader: Any, stage: RunningStage) -> Any: ...
    def begin_pass(self, loaders: list[Any], combination: str, training: bool) -> None: ...
    def close(self, loaders: list[Any]) -> list[Any]: ...


class ResumeHooks(Protocol):
    """Restores the loaders and the random state at the points where the uninterrupted run had them."""

    loaders_waited: bool

    def restore_loaders(self, states: list[Any]) -> bool: ...
    def before_epoch(self) -> None: ...
    def before_pass(self) -> None: ...
    def inside_pass(self, fetched: bool) -> None: ...
    def note_batch(self, under_way: bool) -> None: ...
    def drawing_nothing(self) -> AbstractContextManager[None]: ...


class LoopHooks:
    """For any number of devices."""

    loaders: LoaderHooks
    resume: ResumeHooks

    def begin_epoch(self) -> None:
        """After the hooks that start a training epoch."""

    def between_steps(self) -> None:
        """Where a checkpoint can be saved."""


class BatchHooks(Protocol):
    """The global batch that is under way."""

    #: The real samples of every replica, and the ranks of those in this process.
    counts: tuple[int, ...]
    local_ranks: range
    #: What the steps of this process's replicas have returned, in evaluation.
    outputs: list[Any]

    def inputs(self) -> list[Any]: ...
    def indices(self) -> list[Any] | None: ...
    def numbers(self) -> list[int]: ...
    def calls_by_shard(self) -> list[int]: ...
    def each_input(self, items: Iterable[T]) -> Iterator[T]: ...


class ShardedLoopHooks(LoopHooks):
    """For several devices. A mode overrides those that it needs."""

    logs: LogReducer
    batch: BatchHooks
    #: Whether the step makes its own backward passes, so that gradients have to be cleared before it.
    clears_gradients_first = False

    def begin_batch(self, fetched: Any) -> list[Any]:
        """Take what the loaders have yielded, and return this process's shards."""
        raise NotImplementedError

    def transfer_rest(self, first: Any, dataloader_idx: int) -> None:
        """In evaluation, given the first of the batch's inputs after its transfer: transfer the others."""

    def for_end_hooks(self, shard: T) -> T:
        """One of those shards, as the hooks that end the batch should get it."""
        return shard

    def sit_out(self, name: str) -> None:
        """In place of an evaluation step for which this process has no samples."""

    def with_global_loss(self, output: T) -> T:
        """The output of a training step as hooks should see it."""
        return output

    def skip_rest_of_epoch(self) -> None:
        """A hook has ended the epoch before this batch's step."""

    def settle_batch(self) -> None:
        """After a batch's last hook, before its logged values are read."""

    def end_batch(self) -> None:
        """Even after an exception."""

    def validation_is_due(self) -> bool | None:
        """Under a `val_check_interval` that is a time: whether it has passed, if processes have to agree on that."""

    def settle_stopping(self) -> None:
        """After hooks that may have set `trainer.should_stop`."""

    def end_epoch(self) -> None:
        """After a training epoch's last batch."""

    def end_training(self) -> None:
        """Before the hooks that end training."""

    def begin_evaluation(self) -> None:
        """After the hooks that start a validation, test or prediction run."""

    def end_evaluation(self) -> None:
        """Before the hooks that end such a run."""

    def collect(self, own: list[Any], holders: list[int | None]) -> list[Any]:
        """All shards' predictions in order, given this process's and the rank that holds each."""
        return own
