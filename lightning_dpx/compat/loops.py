"""Lightning's loops, taught to take `Shards` and to call on the mode."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import BasePredictionWriter, ProgressBar
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_dpx.compat.combined_loader import combining
from lightning_dpx.compat.patches import replaced
from lightning_dpx.compat.results import Results
from lightning_dpx.nested import mapped


def _mode(loop: Any) -> Any:
    return loop.trainer.strategy.runner


def _refuse_dataloader_iter(fetcher: Any) -> None:
    if isinstance(fetcher, _DataLoaderIterDataFetcher):
        raise TypeError(
            "A step that takes `dataloader_iter` fetches its own batches, so they cannot be shared among devices. Have"
            " it take `batch`, or use one device."
        )


class _Unwrapping:
    """A fetcher that hands the step's shards to the mode, and this process's first batch to the loop."""

    def __init__(self, fetcher: Any, mode: Any) -> None:
        self._fetcher, self._mode = fetcher, mode

    def __next__(self) -> tuple[Any, int, int]:
        tree, batch_idx, dataloader_idx = next(self._fetcher)
        return next(iter(self._mode.begin_batch(tree)), None), batch_idx, dataloader_idx

    @property
    def done(self) -> bool:
        return self._fetcher.done


@lru_cache(maxsize=1)
def _takes_batch_idx(training_step: Any) -> bool:
    return is_param_in_hook_signature(training_step, "batch_idx", min_args=2)


class EpochLoop(_TrainingEpochLoop):
    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> Any:
        """As Lightning's, which reads the step's signature anew for every batch."""
        kwargs["batch"] = batch
        if _takes_batch_idx(self.trainer.lightning_module.training_step):
            kwargs["batch_idx"] = batch_idx
        return kwargs

    def on_run_start(self, data_fetcher: Any) -> None:
        mode, fit_loop = _mode(self), self.trainer.fit_loop
        mode.begin_epoch()
        if mode.loaders_waited:
            data_fetcher.combined_loader.waiting = False
            mode.resume.before_pass()
            if self.trainer.current_epoch == 0 or fit_loop.is_resuming or self.restarting:  # or Lightning does it
                iter(data_fetcher)
        super().on_run_start(data_fetcher)
        mode.resume.inside_pass(fetched=False)

    def advance(self, data_fetcher: Any) -> None:
        mode = _mode(self)
        if self.restarting and mode.loaders_waited:
            skip = mode.resume.drawing_nothing()(self.val_loop.increment_progress_to_evaluation_end)
            resuming: Any = replaced(self.val_loop, "increment_progress_to_evaluation_end", skip)
        else:
            resuming = nullcontext()
        mode.resume.in_batch = True
        with resuming:
            super().advance(data_fetcher)
        mode.resume.in_batch = False

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        # A checkpoint holds no gradients, and Lightning does not resume well between an epoch's last batch and its end.
        if not (self._should_accumulate() or self._is_training_done):
            _mode(self).requeue_if_asked()


class ShardedEpochLoop(EpochLoop):
    def _broadcast_sigterm_tensor(self) -> None:
        """The reducer's header carries SIGTERM."""

    def advance(self, data_fetcher: Any) -> None:
        _refuse_dataloader_iter(data_fetcher)
        mode = _mode(self)
        try:
            super().advance(_Unwrapping(data_fetcher, mode))
        except StopIteration:
            if mode.batches:
                mode.skip_rest_of_epoch()
            raise
        finally:
            mode.end_batch()
        mode.settle_stopping()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Under a `val_check_interval` that is a time, go by what the ranks have agreed, not by this rank's clock."""
        trainer: Any = self.trainer
        if trainer._val_check_time_interval is None or (due := _mode(self).validation_is_due) is None:
            return super()._should_check_val_fx(data_fetcher)
        with replaced(trainer, "_last_val_time", -math.inf if due else math.inf):
            return super()._should_check_val_fx(data_fetcher)

    @property
    def done(self) -> bool:
        _mode(self).settle_stopping()
        return super().done


class _Automatic(_AutomaticOptimization):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _mode(self).with_global_loss(super().run(*args, **kwargs))

    def _training_step(self, kwargs: Any) -> Any:
        """As Lightning's, but a rank may return None."""
        output = call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        self.trainer.strategy.post_training_step()
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


class _Fit(_FitLoop):
    def _load_combined_loader_states(self) -> None:
        states, self._combined_loader_states_to_load = self._combined_loader_states_to_load, []
        loaders: Any = self._combined_loader
        loaders.waiting = _mode(self).resume.restore_loaders(states if self.restarting else [])

    def on_advance_start(self) -> None:
        _mode(self).before_epoch()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        _mode(self).resume.in_batch = False
        super().on_advance_end()
        _mode(self).requeue_if_asked()


class _ShardedFit(_Fit):
    def on_run_start(self) -> None:
        super().on_run_start()
        _mode(self).settle_stopping()

    def on_advance_end(self) -> None:
        mode, results = _mode(self), self.epoch_loop._results
        mode.end_epoch()
        mode.logs.settle_epoch(results)
        call_hook = call._call_lightning_module_hook

        def then_settle(trainer: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
            output = call_hook(trainer, name, *args, **kwargs)
            if name == "on_train_epoch_end" and trainer is self.trainer:
                mode.logs.settle_epoch(results)  # before the callbacks that monitor a value
            return output

        with replaced(call, "_call_lightning_module_hook", then_settle):
            super().on_advance_end()
        mode.settle_stopping()

    def on_run_end(self) -> None:
        _mode(self).end_training()
        super().on_run_end()


def _heed_signals(loop: Any) -> None:
    """After a batch of evaluation or prediction."""
    if not _mode(loop).fitting:
        _mode(loop).requeue_if_asked()
    if not loop.batch_progress.is_last_batch and loop.trainer.received_sigterm:
        raise SIGTERMException


def _transferred(loop: Any, tree: Any, dataloader_idx: int) -> list[Any]:
    """This process's non-empty shards, after the transfer hooks."""
    trainer, mode = loop.trainer, _mode(loop)
    _refuse_dataloader_iter(loop._data_fetcher)
    batches = mode.begin_batch(tree)
    if not batches:
        return []
    batch = trainer.precision_plugin.convert_input(batches[0])
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=dataloader_idx)
    return mode.shards_for_hooks(batch, dataloader_idx)


def _on_host(output: Any) -> Any:
    """Lightning moves only what has a method `to`. What is left would stay on each replica's own GPU."""
    return mapped(move_data_to_device(output, "cpu"), Tensor, Tensor.cpu)


def _call_hooks(trainer: pl.Trainer, name: str, *args: Any) -> None:
    call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


class _Evaluation(_EvaluationLoop):
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, mode, connector = self.trainer, _mode(self), self.trainer._logger_connector
        stage = "test" if trainer.testing else "validation"
        number = dataloader_idx if self._is_sequential and self.num_dataloaders > 1 else None
        try:
            shards = _transferred(self, batch, dataloader_idx)
            self.batch_progress.increment_ready()
            connector.on_batch_start(shards[0] if shards else None, number)
            arguments = [self._build_kwargs(shard, batch_idx, number) for shard in shards]
            for kwargs in mode.each_shard(arguments):
                _call_hooks(trainer, f"on_{stage}_batch_start", *kwargs.values())
            self.batch_progress.increment_started()
            if shards:
                step_args = self._build_step_args_from_hook_kwargs(arguments[0], f"{stage}_step")
                call._call_strategy_hook(trainer, f"{stage}_step", *step_args)
            else:
                mode.sit_out(f"{stage}_step")
            self.batch_progress.increment_processed()
            for output, kwargs in mode.each_shard(zip(mode.outputs, arguments)):
                kwargs["batch"] = mode.for_end_hooks(kwargs["batch"])
                _call_hooks(trainer, f"on_{stage}_batch_end", output, *kwargs.values())
        finally:
            mode.end_batch()
        connector.on_batch_end()
        self.batch_progress.increment_completed()
        if not trainer.sanity_checking:
            self._has_run = True
            connector.update_eval_step_metrics(self._seen_batches_per_dataloader[dataloader_idx])
            self._seen_batches_per_dataloader[dataloader_idx] += 1
        _heed_signals(self)

    def on_run_start(self) -> None:
        super().on_run_start()
        _mode(self).begin_evaluation()

    def on_run_end(self) -> Any:
        _mode(self).end_evaluation()
        return super().on_run_end()

    def _store_dataloader_outputs(self) -> None:
        _mode(self).logs.settle_epoch(self._results)
        super()._store_dataloader_outputs()


class _Prediction(_PredictionLoop):
    def _predict_step(self, *args: Any, **kwargs: Any) -> None:
        super()._predict_step(*args, **kwargs)
        _heed_signals(self)


class _ShardedPrediction(_PredictionLoop):
    def on_run_start(self) -> None:
        super().on_run_start()
        _mode(self).begin_evaluation()
        #: For each loader, the rank that holds each shard so far. This rank's own that came out as None are None.
        self._holders: list[list[int | None]] = [[] for _ in range(self.num_dataloaders)]

    def _predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        trainer, mode, holders = self.trainer, _mode(self), self._holders[dataloader_idx]
        number = dataloader_idx if self.num_dataloaders > 1 else None
        writes_epoch = any(isinstance(c, BasePredictionWriter) and c.interval.on_epoch for c in trainer.callbacks)  # type: ignore[attr-defined]
        try:
            shards = _transferred(self, batch, dataloader_idx)
            first = len(holders) + sum(map(bool, mode.counts[: mode.context.local[0]]))
            holders += [rank for rank, count in enumerate(mode.counts) if count]
            if not shards and mode.counts[mode.context.local[0]]:
                holders[first] = None
            indices = [list(shard) for shard in batch.indices or [[]] * len(shards)]
            arguments = [self._build_kwargs(shard, first + k, number) for k, shard in enumerate(shards)]
            self.batch_progress.increment_ready()
            for kwargs, self.current_batch_indices in mode.each_shard(zip(arguments, indices)):
                _call_hooks(trainer, "on_predict_batch_start", *kwargs.values())
            self.batch_progress.increment_started()
            if shards:
                step_args = self._build_step_args_from_hook_kwargs(arguments[0], "predict_step")
                call._call_strategy_hook(trainer, "predict_step", *step_args)
            else:
                mode.sit_out("predict_step")
            self.batch_progress.increment_processed()
            for output, kwargs, self.current_batch_indices in mode.each_shard(zip(mode.outputs, arguments, indices)):
                kwargs["batch"] = mode.for_end_hooks(kwargs["batch"])
                with self._bar_counting_steps(batch_idx):
                    _call_hooks(trainer, "on_predict_batch_end", output, *kwargs.values())
                if writes_epoch and batch.indices:
                    self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
                if self._return_predictions or writes_epoch:
                    self._predictions[dataloader_idx].append(_on_host(output))
        finally:
            mode.end_batch()
        mode.settle_batch(None)
        self.batch_progress.increment_completed()
        _heed_signals(self)

    def _bar_counting_steps(self, step: int) -> Any:
        """The progress bar's total is in steps, while hooks get shard numbers."""
        bar = self.trainer.progress_bar_callback
        if not isinstance(bar, ProgressBar):
            return nullcontext()
        hook: Any = bar.on_predict_batch_end
        return replaced(bar, "on_predict_batch_end", lambda *args: hook(*args[:4], step, *args[5:]))

    def _on_predict_epoch_end(self) -> Any:
        mode = _mode(self)
        mode.end_evaluation()
        if super()._on_predict_epoch_end() is None:
            return None
        self._predictions = [mode.collect(own, holders) for own, holders in zip(self._predictions, self._holders)]
        return self.predictions if self.trainer.is_global_zero else []


@contextmanager
def _recast(instance: Any, cls: type) -> Iterator[None]:
    before = type(instance)
    instance.__class__ = cls if issubclass(cls, before) else type(cls.__name__, (cls, before), {})
    try:
        yield
    finally:
        instance.__class__ = before


def adapt(trainer: pl.Trainer, mode: Any, sharded: bool) -> ExitStack:
    """Fit the Trainer to `mode` until the returned stack is closed."""
    stack = ExitStack()
    stack.callback(_takes_batch_idx.cache_clear)
    fit, epoch, connector = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer._logger_connector
    evaluations = (epoch.val_loop, trainer.validate_loop, trainer.test_loop)
    for loop in (fit, *evaluations, trainer.predict_loop):
        stack.enter_context(combining(loop, mode, trains=loop is fit))
    stack.callback(vars(trainer.predict_loop).pop, "_holders", None)
    stock_prepare = trainer._data_connector._prepare_dataloader

    def prepare(loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        runner = _mode(fit)
        if not sharded and mode == RunningStage.PREDICTING:
            with replaced(trainer._accelerator_connector, "use_distributed_sampler", False):
                loader = stock_prepare(loader, shuffle, mode)
        return runner.prepare(loader, mode)

    stack.enter_context(replaced(trainer._data_connector, "_prepare_dataloader", prepare))
    stack.enter_context(_recast(fit, _ShardedFit if sharded else _Fit))
    stack.enter_context(_recast(epoch, ShardedEpochLoop if sharded else EpochLoop))
    stack.enter_context(_recast(trainer.predict_loop, _ShardedPrediction if sharded else _Prediction))
    if not sharded:
        return stack

    stack.enter_context(_recast(epoch.automatic_optimization, _Automatic))
    for loop in evaluations:
        stack.enter_context(_recast(loop, _Evaluation))
    for results in (epoch._results, *(loop._results for loop in evaluations)):
        stack.enter_context(_recast(results, Results))
        stack.enter_context(replaced(results, "logs", mode.logs))
    for name, settle in (("on_batch_end", mode.settle_batch), ("on_epoch_end", mode.logs.settle_epoch)):
        stack.enter_context(
            replaced(connector, name, partial(_settle_first, trainer, settle, getattr(connector, name)))
        )
    return stack


def _settle_first(trainer: pl.Trainer, settle: Any, then: Any) -> None:
    settle(trainer._results)
    then()


def active_results(trainer: pl.Trainer) -> Any:
    return trainer._results
