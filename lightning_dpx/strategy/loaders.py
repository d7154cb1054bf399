"""Putting sharded loaders in the place of the user's."""

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.loaders import copy_with, has_state
from lightning_dpx.compat.modules import local_batch_norms
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.planning import Planning
from lightning_dpx.data.proxy import LoaderProxy
from lightning_dpx.data.sharding import Rules, require_lengths_fit, shard, shard_in_proportion
from lightning_dpx.data.source import Source, WholeSource
from lightning_dpx.strategy.options import Options
from lightning_dpx.strategy.resume import ResumeState


class Loaders:
    """The loaders of one run."""

    def __init__(
        self, trainer: pl.Trainer, options: Options, context: ShardContext, resume: ResumeState, headline: str
    ) -> None:
        """`headline` is printed with the first loader's batch sizes."""
        self._trainer, self._options, self._context, self._resume = trainer, options, context, resume
        self._syncs_batchnorm = getattr(trainer.strategy, "syncs_batchnorm", False)
        self._headline: str | None = headline
        #: The global batch of the first training loader, if it has one size.
        self.global_batch: int | None = None
        #: For training (True) and for evaluation, if an option asks for it.
        self.planning: dict[bool, Planning] = {}
        repeatable = torch.are_deterministic_algorithms_enabled()
        if options.balance and repeatable:
            raise ValueError(
                "You set `DPXStrategy(balance=True)` and `Trainer(deterministic=True)`, but shards that follow measured"
                " times differ from run to run, and so do rounding and dropout. Drop one."
            )
        if options.micro_batch or (context.replicas > 1 and (options.lengths is not None or options.balance)):
            settings = (
                options.micro_batch,
                options.lengths,
                options.balance,
                context.replicas,
                context.local,
                repeatable,
            )
            self.planning = {training: Planning(*settings) for training in (True, False)}

    def prepare(self, loader: Any, stage: RunningStage, batch: str | None = None) -> Any:
        """What Lightning iterates in place of `loader`. `batch` overrides the strategy's option."""
        rules = Rules(
            per_device=(batch or self._options.batch) == "per_device",
            split_iterable=self._options.split_iterable,
            presharded=not inside.uses_distributed_sampler(self._trainer),
            training=stage == RunningStage.TRAINING,
            predicting=stage == RunningStage.PREDICTING,
            singles=not self._has_local_batch_statistics(training=stage == RunningStage.TRAINING),
            planning=self.planning.get(stage == RunningStage.TRAINING),
        )
        alone = self._context.replicas == 1 and not self.planning
        if alone and rules.training and self._options.lengths is not None:  # as it would be on more devices
            require_lengths_fit(loader, self._options.lengths)
        if alone and (whole := WholeSource(loader)).loader is loader and not (rules.training and has_state(loader)):
            self._announce(rules, whole.global_batch)
            return loader

        def build(loader: Any) -> Source:
            whole = WholeSource(loader) if alone else None
            own = whole.loader if whole is not None else copy_with(loader) if isinstance(loader, DataLoader) else loader
            inside.prepare_workers(self._trainer, own, f"{stage.dataloader_prefix}_dataloader")
            source = shard(own, self._context, rules) if whole is None else whole
            self._announce(rules, source.global_batch)
            return source

        return LoaderProxy(loader, build)

    def _has_local_batch_statistics(self, training: bool) -> bool:
        """Whether a BatchNorm layer will normalize by each shard alone."""
        layers = local_batch_norms(self._trainer.lightning_module, self._syncs_batchnorm)
        return any(training or layer.running_mean is None for layer in layers)

    def begin_pass(self, loaders: list[Any], combination: str, training: bool) -> None:
        """Before Lightning iterates these loaders, which it combines in this mode."""
        for loader in loaders:
            if isinstance(loader, LoaderProxy):
                loader.follow_edits()
        steps_done = self._resume.begin_pass() if training else 0
        if self.planning and len(loaders) > 1 and combination != "sequential":
            raise ValueError(
                "`micro_batch`, `lengths` and `balance` plan one loader's batches, and a step that takes several"
                " loaders' needs the same share of each. Have one dataset yield the samples side by side, or drop"
                " these options."
            )
        if self._context.replicas > 1 and combination != "sequential":
            shard_in_proportion([loader.source for loader in loaders], combination == "max_size_cycle", steps_done)

    def close(self, loaders: list[Any]) -> list[Any]:
        return [loader.close() if isinstance(loader, LoaderProxy) else loader for loader in loaders]

    def _announce(self, rules: Rules, global_batch: int | None) -> None:
        if self._trainer.state.fn == TrainerFn.FITTING and not rules.training:
            return
        if self._headline or len(inside.training_loaders(self._trainer)) < 2:
            self.global_batch = global_batch
            self._resume.note_global_batch(global_batch)
        if self._headline:
            sizes = "batch sizes are the loader's own"
            if global_batch is not None:
                share, extra = divmod(global_batch, self._context.replicas)
                sizes = f"batch {share}{f' or {share + 1}' if extra else ''} per device, {global_batch} global"
            rank_zero_info(f"{self._headline}; {sizes}.")
            self._headline = None
