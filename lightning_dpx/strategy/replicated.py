"""What DP and DDP do alike."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dpx.autograd.batchnorm import synchronized
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.loaders import copy_with
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.proxy import LoaderProxy
from lightning_dpx.data.sharding import Rules, shard, shard_in_proportion
from lightning_dpx.data.shards import Shards, combine
from lightning_dpx.data.source import Source
from lightning_dpx.strategy import metric_sync
from lightning_dpx.strategy.logs import LogReducer
from lightning_dpx.strategy.mode import Mode

T = TypeVar("T")


class Replicated(Mode):
    sharded = True
    context: ShardContext
    logs: LogReducer
    #: Under a `val_check_interval` that is a time: whether it has passed, if processes have to agree on that.
    validation_is_due: bool | None = None

    def open(self) -> None:
        #: The current batch's shards in this process, and what their steps have returned.
        self.batches: list[Any] = []
        self.outputs: list[Any] = []
        self._training_batches = 0
        #: Which of those shards the running hook has.
        self.shard_in_hook = 0
        super().open()
        self.cleanup.enter_context(synchronized(everywhere=inside.wants_sync_batchnorm(self.strategy)))
        self.cleanup.enter_context(metric_sync.installed())

    def start(self) -> None:
        super().start()
        if self.fitting and (scaler := getattr(self.strategy.precision_plugin, "scaler", None)):
            # It sets itself up on first use, with no lock, and a replica without a loss would not get that far.
            scaler.scale(torch.zeros((), device=self.device))

    def place_module(self) -> None:
        if any(map(nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            raise RuntimeError("Lazy modules cannot be replicated. Run one batch through the model in `setup` first.")

    def prepare(self, loader: Any, stage: RunningStage) -> Any:
        rules = Rules(
            per_device=self.options.batch == "per_device",
            split_iterable=self.options.split_iterable,
            presharded=not inside.uses_distributed_sampler(self.trainer),
            training=stage == RunningStage.TRAINING,
            predicting=stage == RunningStage.PREDICTING,
        )

        def build(loader: Any) -> Source:
            loader = copy_with(loader) if isinstance(loader, DataLoader) else loader
            inside.prepare_workers(self.trainer, loader, f"{stage.dataloader_prefix}_dataloader")
            source = shard(loader, self.context, rules)
            self._announce(stage, source.global_batch)
            return source

        return LoaderProxy(loader, build)

    def begin_pass(self, loaders: list[Any], combination: str, training: bool) -> None:
        super().begin_pass(loaders, combination, training)
        if combination != "sequential":
            steps_done, self.resume.steps_done = self.resume.steps_done, 0
            shard_in_proportion([loader.source for loader in loaders], combination == "max_size_cycle", steps_done)

    def begin_batch(self, tree: Any) -> list[Any]:
        """Take what the loaders have yielded, and return this process's shards."""
        self._take(combine(tree))
        self._training_batches += self.trainer.training
        return self.batches

    def _take(self, shards: Shards) -> None:
        self.counts, self.batches, self.outputs = shards.counts, shards.batches, []

    def sit_out(self, name: str) -> None:
        """In place of an evaluation step for which this process has no samples."""

    def with_global_loss(self, output: Any) -> Any:
        """The output of a training step as hooks should see it."""
        return output

    def end_batch(self) -> None:
        self.batches, self.outputs = [], []
        self.logs.samples = None

    @property
    def in_short_batch(self) -> bool:
        return bool(self.batches) and self.replica.stepping

    def shards_for_hooks(self, first: Any, dataloader_idx: int) -> list[Any]:
        """Given this process's first shard on its device, transfer the others, and return all for the hooks that
        start an evaluation batch."""
        return [first]

    def each_shard(self, items: Iterable[T]) -> Iterator[T]:
        """Go through one item for each of this process's shards, with `self.log` weighing by that shard."""
        before = self.logs.samples
        for position, (rank, item) in enumerate(zip(self.context.local, items)):
            self.logs.samples, self.shard_in_hook = self.counts[rank], position
            yield item
        self.logs.samples, self.shard_in_hook = before, 0

    def for_end_hooks(self, shard: T) -> T:
        """One of those shards as the hooks that end the batch should get it."""
        return shard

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

    def end_training(self) -> None:
        """Before the hooks that end training."""

    def collect(self, predictions: list[Any], holders: list[int | None]) -> list[Any]:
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
