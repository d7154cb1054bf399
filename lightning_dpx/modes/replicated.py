"""What DP and DDP do alike."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dpx._private import trainer as inside
from lightning_dpx._private.loaders import altered
from lightning_dpx.batching.loaders import Rules, cut_alike, shard
from lightning_dpx.batching.seat import Seat
from lightning_dpx.batching.shards import combine
from lightning_dpx.gradients.batchnorm import synchronized
from lightning_dpx.modes.base import Mode
from lightning_dpx.modes.journal import Journal

T = TypeVar("T")


class Replicated(Mode):
    sharded = True
    seat: Seat
    journal: Journal

    def open(self) -> None:
        #: The current batch's shards in this process, and what their steps have returned.
        self.batches: list[Any] = []
        self.outputs: list[Any] = []
        self._training_batches = 0
        super().open()
        self.cleanup.enter_context(synchronized(everywhere=inside.wants_sync_batchnorm(self.strategy)))

    def place_module(self) -> None:
        if any(map(nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            raise RuntimeError("Lazy modules cannot be replicated. Run one batch through the model in `setup` first.")

    def prepare(self, loader: Any, stage: RunningStage) -> Any:
        if isinstance(loader, DataLoader):
            loader = altered(loader)
        inside.prepare_workers(self.trainer, loader, f"{stage.dataloader_prefix}_dataloader")
        rules = Rules(
            per_device=self.options.batch == "per_device",
            split_iterable=self.options.split_iterable,
            presharded=not inside.uses_distributed_sampler(self.trainer),
            training=stage == RunningStage.TRAINING,
            predicting=stage == RunningStage.PREDICTING,
        )
        sharded = shard(loader, self.seat, rules)
        self._announce(stage, sharded.global_batch)
        return sharded

    def cut_alike(self, loaders: list[Any], cycling: bool) -> None:
        cut_alike(loaders, cycling)

    def begin_batch(self, tree: Any) -> list[Any]:
        """Take what the loaders have yielded, and return this process's shards."""
        shards = combine(tree)
        self.counts, self.batches, self.outputs = shards.counts, shards.batches, []
        self._training_batches += self.trainer.training
        return self.batches

    def end_batch(self) -> None:
        self.batches, self.outputs = [], []
        self.journal.samples = None

    @property
    def in_short_batch(self) -> bool:
        return bool(self.batches) and self.replica.stepping

    def scatter(self, dataloader_idx: int) -> list[Any]:
        """Move the shards of this process's followers to their devices, and return them."""
        return []

    def each_shard(self, items: Iterable[T]) -> Iterator[T]:
        """Go through one item for each of this process's shards, with `self.log` weighing by that shard."""
        before = self.journal.samples
        for rank, item in zip(self.seat.local, items):
            self.journal.samples = self.counts[rank]
            yield item
        self.journal.samples = before

    def brought_home(self, value: T) -> T:
        """A follower's value on the device of the user's module."""
        return value

    def begin_evaluation(self) -> None:
        """After the hooks that start a validation, test or prediction run."""

    def end_evaluation(self) -> None:
        """Before the hooks that end such a run."""

    def settle_batch(self, results: Any) -> None:
        """After a batch's last hook, before its logged values are read."""

    def settle_stopping(self) -> None:
        """After hooks that may have set `trainer.should_stop`."""

    def skip_rest_of_epoch(self) -> None:
        """A hook has ended the epoch before this batch's step."""

    def end_epoch(self) -> None:
        """After a training epoch's last batch."""

    def collect(self, predictions: list[Any], holders: list[int]) -> list[Any]:
        """All shards' predictions in order, given this process's and the rank that holds each."""
        return predictions


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


def with_value(own: Any, value: Any) -> Any:
    """The global loss `value`, with the graph of this replica's own loss if that has one."""
    if isinstance(own, Tensor) and own.requires_grad and value is not None:
        with torch.enable_grad():
            return _Revalued.apply(own, value)
    return value


class _Revalued(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, value: Tensor) -> Tensor:
        return value.to(own).expand_as(own).clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor, None]:
        return seed, None
