"""Lightning's loops for validation, testing and prediction, taught to take a global batch and to call on the mode."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice, repeat
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.loops import _EvaluationLoop, _PredictionLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from lightning_dpx.compat.loop_hooks import LoopHooks, ShardedLoopHooks
from lightning_dpx.compat.patches import Patch
from lightning_dpx.nested import mapped


def refuse_dataloader_iter(fetcher: Any) -> None:
    if isinstance(fetcher, _DataLoaderIterDataFetcher):
        raise TypeError(
            "A step that takes `dataloader_iter` fetches its own batches, so they cannot be shared among devices. Have"
            " it take `batch`, or use one device."
        )


def _heed_signals(loop: Any) -> None:
    """After a batch of evaluation or prediction."""
    if loop.trainer.state.fn != TrainerFn.FITTING:
        loop.hooks.between_steps()
    if not loop.batch_progress.is_last_batch and loop.trainer.received_sigterm:
        raise SIGTERMException


def _transferred(loop: Any, fetched: Any, dataloader_idx: int) -> list[Any]:
    """This process's non-empty shards, or their micro-batches, after the transfer hooks."""
    trainer, hooks = loop.trainer, loop.hooks
    refuse_dataloader_iter(loop._data_fetcher)
    batches = hooks.begin_batch(fetched)
    if not batches:
        return []
    batch = trainer.precision_plugin.convert_input(batches[0])
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=dataloader_idx)
    hooks.transfer_rest(batch, dataloader_idx)
    return hooks.batch.inputs()


def _on_host(output: Any) -> Any:
    """Lightning moves only what has a method `to`. What is left would stay on each replica's own GPU."""
    if type(output) is Tensor:
        return output.cpu()
    return mapped(move_data_to_device(output, "cpu"), Tensor, Tensor.cpu)


def _call_hooks(trainer: pl.Trainer, name: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


class ShardedEvaluation(_EvaluationLoop):
    """Runs the step once for all of this process's shards, and the batch hooks once for each."""

    hooks: ShardedLoopHooks

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, hooks, connector = self.trainer, self.hooks, self.trainer._logger_connector
        stage, step = ("test", "test_step") if trainer.testing else ("validation", "validation_step")
        number = dataloader_idx if self._is_sequential and self.num_dataloaders > 1 else None
        try:
            shards = _transferred(self, batch, dataloader_idx)
            self.batch_progress.increment_ready()
            connector.on_batch_start(shards[0] if shards else None, number)
            arguments = [self._build_kwargs(shard, batch_idx, number) for shard in shards]
            for kwargs in hooks.batch.each_input(arguments):
                _call_hooks(trainer, f"on_{stage}_batch_start", *kwargs.values())
            self.batch_progress.increment_started()
            if shards:
                step_args = self._build_step_args_from_hook_kwargs(arguments[0], step)
                call._call_strategy_hook(trainer, step, *step_args)
            else:
                hooks.sit_out(step)
            self.batch_progress.increment_processed()
            for output, shard in hooks.batch.each_input(zip(hooks.batch.outputs, hooks.batch.inputs())):
                kwargs = self._build_kwargs(hooks.for_end_hooks(shard), batch_idx, number)
                _call_hooks(trainer, f"on_{stage}_batch_end", output, *kwargs.values())
        finally:
            hooks.end_batch()
        connector.on_batch_end()
        self.batch_progress.increment_completed()
        if not trainer.sanity_checking:
            self._has_run = True
            connector.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
            self._seen_batches_per_dataloader[dataloader_idx] += 1
        _heed_signals(self)

    def on_run_start(self) -> None:
        super().on_run_start()
        self.hooks.begin_evaluation()

    def on_run_end(self) -> Any:
        self.hooks.end_evaluation()
        return super().on_run_end()

    def _store_dataloader_outputs(self) -> None:
        self.hooks.logs.settle_epoch(self._results)
        super()._store_dataloader_outputs()


class Prediction(_PredictionLoop):
    """Heeds signals, which Lightning's does not."""

    hooks: LoopHooks

    def _predict_step(self, *args: Any, **kwargs: Any) -> None:
        super()._predict_step(*args, **kwargs)
        _heed_signals(self)


class ShardedPrediction(_PredictionLoop):
    """As `ShardedEvaluation`, and brings the predictions to rank 0 in order."""

    hooks: ShardedLoopHooks
    #: For each loader, the rank that holds each shard so far. This rank's own that came out as None are None.
    holders: list[list[int | None]]
    #: For each loader, how many predictions each of this process's shards has given.
    calls: list[list[int]]

    def on_run_start(self) -> None:
        super().on_run_start()
        self.hooks.begin_evaluation()
        self.holders = [[] for _ in range(self.num_dataloaders)]
        self.calls = [[] for _ in range(self.num_dataloaders)]

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, hooks, holders = self.trainer, self.hooks, self.holders[dataloader_idx]
        number = dataloader_idx if self.num_dataloaders > 1 else None
        writes_epoch = any(isinstance(c, BasePredictionWriter) and c.interval.on_epoch for c in trainer.callbacks)  # type: ignore[attr-defined]
        try:
            shards = _transferred(self, batch, dataloader_idx)
            first = len(holders) + sum(map(bool, hooks.batch.counts[: hooks.batch.local_ranks[0]]))
            holders += [rank for rank, count in enumerate(hooks.batch.counts) if count]
            if not shards and hooks.batch.counts[hooks.batch.local_ranks[0]]:
                holders[first] = None
            self.batch_progress.increment_ready()
            for kwargs in self._each_input(number):
                _call_hooks(trainer, "on_predict_batch_start", *kwargs.values())
            self.batch_progress.increment_started()
            if shards:
                kwargs = self._build_kwargs(shards[0], hooks.batch.numbers()[0], number)
                step_args = self._build_step_args_from_hook_kwargs(kwargs, "predict_step")
                call._call_strategy_hook(trainer, "predict_step", *step_args)
            else:
                hooks.sit_out("predict_step")
            self.batch_progress.increment_processed()
            self.calls[dataloader_idx] += hooks.batch.calls_by_shard()
            for kwargs, output in zip(self._each_input(number), hooks.batch.outputs):
                kwargs["batch"] = hooks.for_end_hooks(kwargs["batch"])
                with self._bar_counting_steps(batch_idx):
                    _call_hooks(trainer, "on_predict_batch_end", output, *kwargs.values())
                if writes_epoch and hooks.batch.indices():
                    self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
                if self._return_predictions or writes_epoch:
                    self._predictions[dataloader_idx].append(_on_host(output))
        finally:
            hooks.end_batch()
        hooks.settle_batch()
        self.batch_progress.increment_completed()
        _heed_signals(self)

    def _each_input(self, dataloader_idx: int | None) -> Iterator[Any]:
        """The arguments of the hooks for each shard or micro-batch, with the loop showing its indices."""
        batch = self.hooks.batch
        indices = map(list, batch.indices() or repeat([]))
        for shard, number, self.current_batch_indices in batch.each_input(
            zip(batch.inputs(), batch.numbers(), indices)
        ):
            yield self._build_kwargs(shard, number, dataloader_idx)

    def _bar_counting_steps(self, step: int) -> Any:
        """The progress bar's total is in steps, while hooks get shard numbers."""
        bar = self.trainer.progress_bar_callback
        if not isinstance(bar, ProgressBar):
            return nullcontext()
        hook: Any = bar.on_predict_batch_end
        return Patch.HOOKS.set(bar, "on_predict_batch_end", lambda *args: hook(*args[:4], step, *args[5:]))

    def _on_predict_epoch_end(self) -> Any:
        hooks = self.hooks
        hooks.end_evaluation()
        if super()._on_predict_epoch_end() is None:
            return None
        for k, (own, calls, holders) in enumerate(zip(map(iter, self._predictions), self.calls, self.holders)):
            self._predictions[k] = list(chain(*hooks.collect([list(islice(own, n)) for n in calls], holders)))
        return self.predictions if self.trainer.is_global_zero else []
