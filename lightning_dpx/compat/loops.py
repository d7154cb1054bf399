"""Lightning's training loops, taught to take a global batch and to call on the mode."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage

from lightning_dpx.compat import shortcuts
from lightning_dpx.compat.combined_loader import combining
from lightning_dpx.compat.evaluation_loops import (
    Prediction,
    ShardedEvaluation,
    ShardedPrediction,
    refuse_dataloader_iter,
)
from lightning_dpx.compat.loop_hooks import LoopHooks, ShardedLoopHooks
from lightning_dpx.compat.patches import Patch
from lightning_dpx.compat.results import Results


class _FirstShardFetcher:
    """Hands each global batch to the mode, and this process's first shard to the loop."""

    def __init__(self, fetcher: Any, hooks: ShardedLoopHooks) -> None:
        self._fetcher, self._hooks = fetcher, hooks
        self.has_shard = False

    def __next__(self) -> tuple[Any, int, int]:
        fetched, batch_idx, dataloader_idx = next(self._fetcher)
        shards = self._hooks.begin_batch(fetched)
        self.has_shard = bool(shards)
        return shards[0] if shards else None, batch_idx, dataloader_idx

    @property
    def done(self) -> bool:
        return self._fetcher.done


class Epoch(_TrainingEpochLoop):
    """Resumes exactly, and answers SLURM between steps."""

    hooks: LoopHooks

    def on_run_start(self, data_fetcher: Any) -> None:
        resume = self.hooks.resume
        self.hooks.begin_epoch()
        if resume.loaders_waited:
            data_fetcher.combined_loader.stop_waiting()
            resume.before_pass()
            if self.trainer.current_epoch == 0 or self.trainer.fit_loop.is_resuming or self.restarting:
                iter(data_fetcher)  # in any other case, Lightning does it
        super().on_run_start(data_fetcher)
        resume.inside_pass(fetched=False)

    def advance(self, data_fetcher: Any) -> None:
        resume, name = self.hooks.resume, "increment_progress_to_evaluation_end"
        skip = self.restarting and resume.loaders_waited and resume.drawing_nothing()(getattr(self.val_loop, name))  # type: ignore[operator]
        resume.note_batch(under_way=True)
        with Patch.LOOPS.set(self.val_loop, name, skip) if skip else nullcontext():
            super().advance(data_fetcher)
        resume.note_batch(under_way=False)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        # A checkpoint holds no gradients, and Lightning does not resume well between an epoch's last batch and its end.
        if not (self._should_accumulate() or self._is_training_done):
            self.hooks.between_steps()


class ShardedEpoch(Epoch):
    """Takes global batches, and leaves decisions that ranks have to share to the mode."""

    hooks: ShardedLoopHooks

    def _broadcast_sigterm_tensor(self) -> None:
        """The step's header carries SIGTERM."""

    def advance(self, data_fetcher: Any) -> None:
        refuse_dataloader_iter(data_fetcher)
        try:
            super().advance(fetcher := _FirstShardFetcher(data_fetcher, self.hooks))
        except StopIteration:
            if fetcher.has_shard:
                self.hooks.skip_rest_of_epoch()
            raise
        finally:
            self.hooks.end_batch()
        self.hooks.settle_stopping()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Under a `val_check_interval` that is a time, go by what the ranks have agreed, not by this rank's clock."""
        trainer: Any = self.trainer
        if trainer._val_check_time_interval is None or (due := self.hooks.validation_is_due()) is None:
            return super()._should_check_val_fx(data_fetcher)
        with Patch.LOOPS.set(trainer, "_last_val_time", -math.inf if due else math.inf):
            return super()._should_check_val_fx(data_fetcher)

    @property
    def done(self) -> bool:
        self.hooks.settle_stopping()
        return super().done


class ShardedOptimization(_AutomaticOptimization):
    """Lets a rank return None, and gives hooks the global loss."""

    hooks: ShardedLoopHooks

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.hooks.with_global_loss(super().run(*args, **kwargs))

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        if self.hooks.clears_gradients_first and (zero_grad := closure._zero_grad_fn):
            closure._step_fn, closure._zero_grad_fn = partial(_in_turn, zero_grad, closure._step_fn), None
        return closure

    def _training_step(self, kwargs: Any) -> Any:
        output = call._call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        self.trainer.strategy.post_training_step()
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


class Fit(_FitLoop):
    """Leaves the loaders' states to the mode."""

    hooks: LoopHooks

    def _load_combined_loader_states(self) -> None:
        states, self._combined_loader_states_to_load = self._combined_loader_states_to_load, []
        if self.hooks.resume.restore_loaders(states if self.restarting else []):
            self._combined_loader.wait()  # type: ignore[union-attr]

    def on_advance_start(self) -> None:
        self.hooks.resume.before_epoch()
        super().on_advance_start()

    def on_advance_end(self) -> None:
        self.hooks.resume.note_batch(under_way=False)
        super().on_advance_end()
        self.hooks.between_steps()


class ShardedFit(Fit):
    """Has the ranks agree on an epoch's logged values before a callback acts on them."""

    hooks: ShardedLoopHooks

    def on_run_start(self) -> None:
        super().on_run_start()
        self.hooks.settle_stopping()

    def on_advance_end(self) -> None:
        hooks, results = self.hooks, self.epoch_loop._results
        hooks.end_epoch()
        hooks.logs.settle_epoch(results)
        call_hook = call._call_lightning_module_hook

        def then_settle(trainer: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
            output = call_hook(trainer, name, *args, **kwargs)
            if name == "on_train_epoch_end" and trainer is self.trainer:
                hooks.logs.settle_epoch(results)  # before the callbacks that monitor a value
            return output

        with Patch.HOOKS.set(call, "_call_lightning_module_hook", then_settle):
            super().on_advance_end()
        hooks.settle_stopping()

    def on_run_end(self) -> None:
        self.hooks.end_training()
        super().on_run_end()


def adapt(trainer: pl.Trainer, hooks: LoopHooks) -> ExitStack:
    """Fit the Trainer to a mode until the returned stack is closed."""
    stack, sharded = ExitStack(), isinstance(hooks, ShardedLoopHooks)
    stack.enter_context(shortcuts.taken(trainer))
    fit, epoch, predict = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.predict_loop
    evaluations = (epoch.val_loop, trainer.validate_loop, trainer.test_loop)
    for loop in (fit, *evaluations, predict):
        stack.enter_context(combining(loop, hooks, trains=loop is fit))
    stock_prepare = trainer._data_connector._prepare_dataloader

    def prepare(loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        if not sharded and mode == RunningStage.PREDICTING:
            with Patch.LOADERS.set(trainer._accelerator_connector, "use_distributed_sampler", False):
                loader = stock_prepare(loader, shuffle, mode)
        return hooks.loaders.prepare(loader, mode)

    stack.enter_context(Patch.LOADERS.set(trainer._data_connector, "_prepare_dataloader", prepare))
    classes: dict[Any, type] = {fit: Fit, epoch: Epoch, predict: Prediction}
    if isinstance(hooks, ShardedLoopHooks):
        classes = {fit: ShardedFit, epoch: ShardedEpoch, epoch.automatic_optimization: ShardedOptimization}
        classes.update(dict.fromkeys(evaluations, ShardedEvaluation))
        stack.enter_context(Patch.LOOPS.recast(predict, ShardedPrediction, hooks=hooks, holders=[], calls=[]))
        for results in (epoch._results, *(loop._results for loop in evaluations)):
            stack.enter_context(Patch.LOGGING.recast(results, Results, logs=hooks.logs))
        connector = trainer._logger_connector
        settlers = {
            "on_batch_end": hooks.settle_batch,
            "on_epoch_end": lambda: hooks.logs.settle_epoch(trainer._results),
        }
        for name, settle in settlers.items():
            stack.enter_context(Patch.LOGGING.set(connector, name, partial(_in_turn, settle, getattr(connector, name))))
    for loop, cls in classes.items():
        stack.enter_context(Patch.LOOPS.recast(loop, cls, hooks=hooks))
    return stack


def _in_turn(first: Callable[[], None], second: Callable[[], Any]) -> Any:
    first()
    return second()
