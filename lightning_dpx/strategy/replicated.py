"""What DP and DDP do alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins import LayerSync
from torch import Tensor, nn

from lightning_dpx.autograd import batchnorm
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.loss.parts import Loss, Part
from lightning_dpx.autograd.loss.reader import Source
from lightning_dpx.autograd.loss.terms import as_number
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.loop_hooks import ShardedLoopHooks
from lightning_dpx.compat.mean_losses import noting_divisors
from lightning_dpx.compat.modules import is_batch_norm, local_batch_norms
from lightning_dpx.compat.nodes import keeping_operands
from lightning_dpx.compat.patches import assigned
from lightning_dpx.compat.results import noting_sources
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.pieces import Pieces
from lightning_dpx.data.planner import Tuning
from lightning_dpx.data.shards import Shards, combine, equalized, is_unequal
from lightning_dpx.distributed import drift
from lightning_dpx.nested import elements_in
from lightning_dpx.profiler.clocks import Stopwatch
from lightning_dpx.strategy import feedback, hook_guard, metric_sync, state_watch
from lightning_dpx.strategy.batch import Batch
from lightning_dpx.strategy.micro_batcher import Job, MicroBatcher, refusal
from lightning_dpx.strategy.mode import Mode
from lightning_dpx.strategy.state_watch import Written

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


class Replicated(Mode, ShardedLoopHooks):
    """A run whose batches are cut up: among several devices, or into micro-batches."""

    batch: Batch
    #: Whether a shard of the batch that is being inspected has several micro-batches.
    _was_cut = False

    def _open(self, interceptor: BackwardInterceptor, context: ShardContext) -> None:
        self.batch = Batch(Shards((), []), context.local, self.logs)
        #: The stages, such as "train", whose steps this process has seen call `torch.distributed` themselves.
        self._communicating: set[str] = set()
        super()._open(interceptor, context)
        #: Whether this batch is one of those at which the module is looked over, and the evaluations' batches so far.
        self._inspecting, self._evaluation_batches = False, 0
        self.clears_gradients_first = bool(self.options.micro_batch)
        self._batchers: dict[int, MicroBatcher] = {}
        #: For each loader of a prediction: the shards and the samples so far.
        self._predicted: dict[int, tuple[int, int]] = {}
        self._batch_watch: hook_guard.BatchWatch | None = None
        self._dataloader_idx = 0
        #: The means that torch's losses have returned in this evaluation batch, by device and address.
        self._means: dict[tuple[torch.device, int], Loss] = {}
        self._during_evaluation = self.cleanup.enter_context(ExitStack())
        if self.replica.reads_losses:
            self.cleanup.enter_context(keeping_operands() if self.fitting else nullcontext())
            self.cleanup.enter_context(noting_sources(self._source_of))

    def _note_mean(self, mean: Tensor, divisor: Any) -> None:
        self._means[mean.device, mean.data_ptr()] = Loss([Part("L", [], as_number(divisor))], mean.detach())

    def _source_of(self, logged: Tensor) -> Source | Loss | None:
        if self.trainer.training:
            return Source.of(logged) if logged.is_floating_point() else None
        return self._means.get((logged.device, logged.data_ptr())) if self._means and type(logged) is Tensor else None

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
        self._hooks_transfer = inside.overrides_transfer(self.trainer)
        if self.fitting and (scaler := getattr(self.strategy.precision_plugin, "scaler", None)):
            # It sets itself up on first use, with no lock, and a replica without a loss would not get that far.
            scaler.scale(torch.zeros((), device=self.device))
        if self.options.micro_batch:
            self._refuse_what_cannot_be_cut()
        self._batch_hooks = {h for h in hook_guard.BATCH_HOOKS if self.fitting and inside.has_hook(self.trainer, h)}
        if self.options.micro_batch or len(self.batch.local_ranks) > 1:
            self._guard_batch_hooks()

    def _refuse_what_cannot_be_cut(self) -> None:
        if self.fitting and not self.module.automatic_optimization:
            what = "under manual optimization the step makes the update itself, and would do so for each micro-batch"
            raise refusal(what, "Use automatic optimization")
        layers = set(filter(is_batch_norm, self.module.modules()))
        synchronized = layers - set(local_batch_norms(self.module, self.strategy.syncs_batchnorm))
        if self.fitting and any(layer.training for layer in synchronized):
            what = "synchronized BatchNorm needs the whole batch in one call"
            raise refusal(what, "Use GroupNorm or LayerNorm")

    def _guard_batch_hooks(self) -> None:
        """The hooks around a training batch run once in this process, and get the first of its inputs."""
        others = lambda: None if self.batch.input_in_hook else self.batch.inputs()[1:]  # noqa: E731
        self.cleanup.enter_context(inside.counting_all_shards(self.trainer, others))
        for hook in self._batch_hooks:
            if any(inside.hook_reads(self.trainer, hook, k) for k in range(hook_guard.BATCH_HOOKS[hook])):
                self.cleanup.enter_context(inside.around_hooks([hook], self._watching_logs))

    @contextmanager
    def _watching_logs(self, hook: str, arguments: tuple[Any, ...]) -> Iterator[None]:
        if len(self.batch.inputs()) < 2:
            yield
            return
        with (
            hook_guard.ShardTracker(hook, arguments, self.batch.inputs()[1:]) as tracker,
            self.logs.vetted_by(tracker.vet),
            assigned(current, "part_of_batch", tracker),
        ):
            yield

    def transferred(self, batch: Any) -> None:
        in_parts = self.options.micro_batch == "auto" or len(self.batch.inputs()) > 1
        if self.trainer.training and in_parts and "on_train_batch_start" in self._batch_hooks and not self._batch_watch:
            self._batch_watch = hook_guard.BatchWatch(batch)

    def on_train_batch_start(self, batch: Any) -> None:
        if self._batch_watch:
            self._batch_watch.require_unchanged(batch)

    def begin_batch(self, fetched: Any) -> list[Any]:
        shards = self._agree_on_counts(combine(fetched))
        if is_unequal(shards.counts) and self._anyone(self._stage in self._communicating):
            shards = self._in_equal_shards(fetched, shards)
        training, before = self.trainer.training, (0, 0)
        if self.trainer.predicting:
            before = self._predicted.get(loader := inside.loader_in_progress(self.trainer), before)
            self._predicted[loader] = before[0] + sum(map(bool, shards.counts)), before[1] + sum(shards.counts)
        for position, (rank, pieces) in enumerate(zip(self.batch.local_ranks, shards.pieces or ())):
            pieces.fit(self.loaders.planning[training].limits.get(rank))  # it may have been planned before a shortage
            shards.batches[position] = pieces.first
        self.batch = Batch(shards, self.batch.local_ranks, self.logs, before)
        self._training_batches += training
        self._evaluation_batches += not training
        due = drift.is_due(self._training_batches if training else self._evaluation_batches)
        first_of_epoch = training and not inside.batch_in_progress(self.trainer)[1]
        self._inspecting = (due or first_of_epoch) and (
            sum(map(bool, shards.counts)) > 1 or bool(self.options.micro_batch)
        )
        self._inspecting &= training or self._evaluation_batches <= _INSPECTED_EVALUATION_BATCHES
        self._was_cut = self._inspecting and len(self.batch.inputs()) > len(self.batch.shards)
        for batcher in self._batchers.values() if self._inspecting else ():
            batcher.look_again()
        return self.batch.shards

    # Micro-batches and measurements

    def _new_batcher(self, position: int) -> MicroBatcher:
        return MicroBatcher(self.trainer, self.module, self.interceptor, self.batch.local_ranks[position])

    def _run_shard(
        self, position: int, name: str, args: tuple[Any, ...], call: Callable[[tuple[Any, ...]], Any]
    ) -> list[Any]:
        """The outputs of `call(args)` for one of this process's shards: one, or in evaluation one for each input."""
        batch, replica = self.batch, self._local_replicas()[position]
        planning = self.loaders.planning.get(self._step.training)
        if planning and planning.measures and not isinstance(replica.stopwatch, Stopwatch):
            replica.stopwatch = Stopwatch(replica.device)
        numbered = name == "predict_step" and len(args) > 1
        number = batch.numbers()[sum(batch.calls_by_shard()[:position])] if numbered else 0

        def on(shard: Any, samples_before: int = 0) -> Any:
            return call((shard, number + samples_before, *args[2:]) if numbered else (shard, *args[1:]))

        if not (planning and planning.micro_batch):
            with replica.stopwatch:
                return [on(args[0])]
        pieces = batch.pieces[position] if batch.pieces else Pieces([[None]], args[:1], lambda _: (), len)
        if not pieces.was_made_anew:  # Lightning has transferred the first, as if it were the whole shard
            pieces.pieces[0].batch, pieces.pieces[0].transferred = args[0], True
        if position not in self._batchers:
            self._batchers[position] = self._new_batcher(position)
        samples = batch.counts[batch.local_ranks[position]]
        return self._batchers[position].run(Job(pieces, planning, samples, sum(batch.counts), on, self._dataloader_idx))

    def _call_step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs = self._run_shard(0, name, args, lambda args: self._call_module(name, args, kwargs))
        self.batch.outputs.extend(() if self._step.training else outputs)
        return outputs[0]

    def _call_module(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super()._call_step(name, args, kwargs)

    def transfer_rest(self, first: Any, dataloader_idx: int) -> None:
        self.batch.shards[0], self._dataloader_idx = first, dataloader_idx
        self._transfer_pieces(0, self.module)

    def _transfer_pieces(self, position: int, module: Any) -> None:
        """Of a shard whose first micro-batch has been transferred as if it were the whole."""
        for k, piece in enumerate(self.batch.pieces[position].pieces if self.batch.pieces else ()):
            own = (
                inside.transfer(self.trainer, module, piece.batch, self._dataloader_idx)
                if k
                else self.batch.shards[position]
            )
            piece.batch, piece.transferred = own, True

    def _news(self) -> list[Any]:
        """For `feedback.act_on`, from each replica of this process. Empty if no option plans batches."""
        planning, news = self.loaders.planning.get(self.trainer.training), []
        for position, rank in enumerate(self.batch.local_ranks if planning else ()):
            assert planning is not None
            batcher = self._batchers.get(position)
            news.append((tuple(planning.meters[rank].read()), batcher and batcher.take_shortage()))
        return news

    def _act_on_news(self, news: Sequence[Any]) -> None:
        if news:
            feedback.act_on(self.loaders.planning[self.trainer.training], news)

    def begin_evaluation(self) -> None:
        self._predicted = {}
        if self.replica.reads_losses and not self.trainer.predicting:
            self._during_evaluation.enter_context(noting_divisors(self._note_mean))
        if (planning := self.loaders.planning) and planning[True].tuner.tuning != Tuning():
            planning[False].tuner.tuning = planning[True].tuner.tuning

    def end_evaluation(self) -> None:
        self._during_evaluation.close()

    # Short batches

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
        state_watch.compare(self.differences, self.module, written)
        if written and self._was_cut:
            state_watch.note_repeated_edits(self.differences, written[0])
        is_cut = sum(map(bool, self.batch.counts)) > 1 or self._was_cut
        layers = set(local_batch_norms(self.module, self.strategy.syncs_batchnorm) if is_cut else ())
        for name, layer in self.module.named_modules() if layers else ():
            if layer in layers and (layer.training or layer.running_mean is None):
                part, fix = "device's shard", "Set `Trainer(sync_batchnorm=True)`"
                if self.options.micro_batch:
                    part, fix = (
                        "micro-batch",
                        "Use GroupNorm or LayerNorm, or `sync_batchnorm=True` without `micro_batch`",
                    )
                message = f"BatchNorm, as in `{name}`, takes its statistics from each {part} alone. {fix}."
                return self.differences.note("batchnorm", message)
        return None

    def end_batch(self) -> None:
        self._batch_watch, self._dataloader_idx, self._means = None, 0, {}
        for position, (rank, replica) in enumerate(zip(self.batch.local_ranks, self._local_replicas())):
            if isinstance(replica.stopwatch, Stopwatch):
                redone = (
                    self.batch.pieces
                    and position < len(self.batch.pieces)
                    and self.batch.pieces[position].was_made_anew
                )
                sizes = [] if redone else self.batch.padded_sizes(position)
                feedback.measure(replica.stopwatch, rank, self.loaders.planning, self.trainer.training, sizes)
            replica.losses.begin_step(0)
            for about, message in replica.losses.flaws.items():
                self.differences.note("loss", message, about)
        self.batch = Batch(Shards(self.batch.counts, []), self.batch.local_ranks, self.logs)
        self.logs.stand_for(None)
        metric_sync.forget_batch()

    def shard_sizes(self) -> tuple[int, ...]:
        return self.batch.counts

    def shard_elements(self) -> Sequence[int]:
        if self.batch.pieces:
            return [sum(elements_in(piece.batch) for piece in shard.pieces) for shard in self.batch.pieces]
        return list(map(elements_in, self.batch.shards))

    def in_short_batch(self) -> bool:
        return bool(self.batch.shards) and self.replica.stepping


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
