"""What DP and DDP do alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins import LayerSync
from torch import Tensor, nn

from lightning_dpx.autograd import batchnorm
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.loss.reader import Source
from lightning_dpx.autograd.replica import Replica
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.loop_hooks import ShardedLoopHooks
from lightning_dpx.compat.modules import local_batch_norms
from lightning_dpx.compat.nodes import keeping_operands
from lightning_dpx.compat.results import LogReducer, noting_sources
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.shards import Shards, combine, equalized, is_unequal
from lightning_dpx.distributed import drift
from lightning_dpx.strategy import metric_sync
from lightning_dpx.strategy.mode import Mode
from lightning_dpx.strategy.state_watch import Written, compare

T = TypeVar("T")

_INSPECTED_EVALUATION_BATCHES = 16


class GlobalBatchNorm(LayerSync):
    """Takes the place of Lightning's plugin, which has no CPU kernel and drops the classes of BatchNorm's
    subclasses."""

    def apply(self, model: nn.Module) -> nn.Module:
        self._patch = ExitStack()
        self._patch.enter_context(batchnorm.in_every_batchnorm())
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        self._patch.close()
        return model


class Batch:
    """The global batch that is under way, as this process holds it."""

    def __init__(self, shards: Shards, local_ranks: range, logs: LogReducer) -> None:
        self.counts, self.shards, self.local_ranks, self._logs = shards.counts, shards.batches, local_ranks, logs
        self.indices = shards.indices
        self.outputs: list[Any] = []
        #: Which of `shards` the running hook has.
        self.shard_in_hook = 0

    def each_shard(self, items: Iterable[T]) -> Iterator[T]:
        """Go through one item for each shard, with `self.log` weighing by that shard."""
        before = self._logs.samples
        for position, (rank, item) in enumerate(zip(self.local_ranks, items)):
            self.shard_in_hook = position
            self._logs.stand_for(self.counts[rank])
            yield item
        self._logs.stand_for(before)
        self.shard_in_hook = 0


class Replicated(Mode, ShardedLoopHooks):
    """A run on several devices."""

    batch: Batch

    def _open(self, interceptor: BackwardInterceptor, context: ShardContext) -> None:
        self.batch = Batch(Shards((), []), context.local, self.logs)
        #: The stages, such as "train", whose steps this process has seen call `torch.distributed` themselves.
        self._communicating: set[str] = set()
        super()._open(interceptor, context)
        #: Whether this batch is one of those at which the module is looked over, and the evaluations' batches so far.
        self._inspecting, self._evaluation_batches = False, 0
        if self.fitting and self.replica.reads_losses:
            self.cleanup.enter_context(keeping_operands())
            self.cleanup.enter_context(noting_sources(self._source_of))

    def _source_of(self, logged: Tensor) -> Source | None:
        return Source.of(logged) if self.trainer.training and logged.is_floating_point() else None

    def _local_replicas(self) -> Sequence[Replica]:
        return [self.replica]

    def _local_samples(self) -> Sequence[int]:
        return [self.batch.counts[rank] for rank in self.batch.local_ranks]

    def place_module(self) -> None:
        if any(map(nn.parameter.is_lazy, (*self.module.parameters(), *self.module.buffers()))):
            raise RuntimeError("Lazy modules cannot be replicated. Run one batch through the model in `setup` first.")
        if layer_sync := GlobalBatchNorm() if self.strategy.syncs_batchnorm else self.strategy.custom_layer_sync:
            layer_sync.apply(self.module)
            self.cleanup.callback(layer_sync.revert, self.module)

    def start(self) -> None:
        super().start()
        if self.fitting and (scaler := getattr(self.strategy.precision_plugin, "scaler", None)):
            # It sets itself up on first use, with no lock, and a replica without a loss would not get that far.
            scaler.scale(torch.zeros((), device=self.device))

    def begin_batch(self, fetched: Any) -> list[Any]:
        shards = self._agree_on_counts(combine(fetched))
        if is_unequal(shards.counts) and self._anyone(self._stage in self._communicating):
            shards = self._in_equal_shards(fetched, shards)
        self.batch = Batch(shards, self.batch.local_ranks, self.logs)
        training = self.trainer.training
        self._training_batches += training
        self._evaluation_batches += not training
        due = drift.is_due(self._training_batches if training else self._evaluation_batches)
        first_of_epoch = training and not inside.batch_in_progress(self.trainer)[1]
        self._inspecting = (due or first_of_epoch) and sum(map(bool, shards.counts)) > 1
        self._inspecting &= training or self._evaluation_batches <= _INSPECTED_EVALUATION_BATCHES
        return self.batch.shards

    @property
    def _stage(self) -> str:
        stage = self.trainer.state.stage
        return (stage and stage.dataloader_prefix) or ""

    def _in_equal_shards(self, fetched: Any, shards: Shards) -> Shards:
        """For a step with collective calls of its own. A batch in which a shard has come out as None stays as it is."""
        if shards.counts != combine(fetched).counts:
            return shards
        equal = combine(equalized(fetched))
        if (repeated := sum(equal.counts) - sum(shards.counts)) > 0:
            self.differences.note(
                "padding",
                f"Your step calls `torch.distributed`, which needs equal shards, so a batch of {sum(shards.counts)} got"
                f" {repeated} of its samples twice, as under Lightning's DDP. Set `drop_last=True`, make each batch a"
                f" multiple of {len(shards.counts)}, or use `lightning_dpx.gather`, which takes unequal shards.",
            )
        return equal if not is_unequal(equal.counts) else shards

    def _anyone(self, flag: bool) -> bool:
        """Whether the flag is set in any process."""
        return flag

    def _agree_on_counts(self, shards: Shards) -> Shards:
        """With counts that all processes agree on."""
        return shards

    def _note_differences(self, written: Sequence[Written]) -> None:
        """After a step that was inspected, given what it has written on each replica with samples."""
        compare(self.differences, self.module, written)
        layers = set(local_batch_norms(self.module, self.strategy.syncs_batchnorm))
        for name, layer in self.module.named_modules() if layers else ():
            if layer in layers and (layer.training or layer.running_mean is None):
                message = (
                    f"BatchNorm, as in `{name}`, takes its statistics from each device's shard alone. Set"
                    " `Trainer(sync_batchnorm=True)`."
                )
                return self.differences.note("batchnorm", message)
        return None

    def end_batch(self) -> None:
        for replica in self._local_replicas():
            replica.losses.begin_step(0)
            for about, message in replica.losses.flaws.items():
                self.differences.note("loss", message, about)
        self.batch = Batch(Shards(self.batch.counts, []), self.batch.local_ranks, self.logs)
        self.logs.stand_for(None)
        metric_sync.forget_batch()

    def shard_sizes(self) -> tuple[int, ...]:
        return self.batch.counts

    def in_short_batch(self) -> bool:
        return bool(self.batch.shards) and self.replica.stepping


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
    """Has one tensor's value, and passes its gradient to another."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, value: Tensor) -> Tensor:
        return value.to(own).expand_as(own).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
