"""The insides of the Trainer that the strategy and the monitor read or set."""

import dis
import inspect
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities import imports
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.callbacks import LambdaCallback, ThroughputMonitor
from lightning.pytorch.strategies import ddp
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _worker_check
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_dpx.compat.patches import Patch
from lightning_dpx.registry import NAMESPACES

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def import_advice(name: str) -> str:
    """How to get one of our classes for the namespace other than this module's."""
    other = next(theirs for theirs in NAMESPACES if theirs != pl.__name__)
    return f"for a Trainer of `{other}`, use `from {NAMESPACES[other]} import {name}`"


def is_interactive() -> bool:
    return bool(imports._IS_INTERACTIVE)


def uses_distributed_sampler(trainer: pl.Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def shard_every_loader(trainer: pl.Trainer) -> None:
    trainer._accelerator_connector.use_distributed_sampler = True


def prepare_workers(trainer: pl.Trainer, loader: Any, name: str) -> None:
    """What Lightning does for a loader that it iterates itself: seed its workers, and advise on their number."""
    _worker_check(trainer, loader, name)
    _auto_add_worker_init_fn(loader, trainer.global_rank)


def agree_on_sigterm(trainer: pl.Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


@contextmanager
def sigterm_only_noted(trainer: pl.Trainer, note: Callable[[], None]) -> Iterator[None]:
    """Lightning's handler makes a collective call of its own, at whatever point the signal strikes. This one passes
    the signal on to the child processes and leaves the rest to the next header."""

    def notifier(signum: Any, frame: Any) -> None:
        note()
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signum)

    with Patch.SIGNALS.set(trainer._signal_connector, "_sigterm_notifier_fn", notifier):
        yield


def requeue_only_noted(trainer: pl.Trainer, note: Callable[[], None]) -> AbstractContextManager[None]:
    """Lightning answers SLURM's requeue signal with a checkpoint, at whatever point the signal strikes."""
    return Patch.SIGNALS.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", lambda signum, frame: note())


def requeue(trainer: pl.Trainer) -> None:
    """Save a checkpoint and ask SLURM to run the job again, as Lightning's own handler does."""
    connector: Any = trainer._signal_connector
    signum = trainer._accelerator_connector.cluster_environment.requeue_signal  # type: ignore[attr-defined]
    type(connector)._slurm_sigusr_handler_fn(connector, signum, None)


def validation_time_has_come(trainer: Any) -> bool:
    """By this process's clock, if `val_check_interval` is a time."""
    interval = trainer._val_check_time_interval
    return interval is not None and time.monotonic() - getattr(trainer, "_last_val_time", math.inf) >= interval


def trainer_of(module: pl.LightningModule) -> pl.Trainer | None:
    return module._trainer


def overrides_transfer(trainer: pl.Trainer) -> bool:
    owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
    return any(is_overridden(hook, owner) for hook in TRANSFER_HOOKS for owner in owners)


def transfer(trainer: pl.Trainer, module: pl.LightningModule, batch: Any, dataloader_idx: int) -> Any:
    """Take a batch through precision conversion and the three transfer hooks, for one of DP's copies."""
    selector = trainer._data_connector._datahook_selector
    assert selector is not None
    batch = trainer.precision_plugin.convert_input(batch)
    for hook in TRANSFER_HOOKS:
        owner = selector.get_instance(hook)
        arguments = (module.device, dataloader_idx) if hook == "transfer_batch_to_device" else (dataloader_idx,)
        batch = getattr(module if owner is trainer.lightning_module else owner, hook)(batch, *arguments)
    return batch


@contextmanager
def running_as(module: Any, hook: str) -> Iterator[None]:
    """Tell one of DP's copies which hook it is in, as Lightning tells the user's module."""
    attributes = vars(module)
    before, attributes["_current_fx_name"] = attributes["_current_fx_name"], hook
    try:
        yield
    finally:
        attributes["_current_fx_name"] = before


def has_hook(trainer: pl.Trainer, hook: str) -> bool:
    """Whether the module, or a callback of the user's, has a hook of this name."""
    callbacks = (c for c in trainer.callbacks if not is_built_in(c))  # type: ignore[attr-defined]
    owners = [trainer.lightning_module, *(callbacks if hasattr(pl.Callback, hook) else ())]
    return any(is_overridden(hook, owner) for owner in owners)


def hook_reads(trainer: pl.Trainer, hook: str, position: int) -> bool:
    """Whether the module's hook of this name, or any callback's, may look at that argument, counted as the module's."""
    hooks = [(getattr(callback, hook), position + 2) for callback in trainer.callbacks]  # type: ignore[attr-defined]
    return any(_reads(*each) for each in (*hooks, (getattr(trainer.lightning_module, hook), position)) if each[0])


def _reads(function: Any, position: int) -> bool:
    """False only if the function's code never mentions the parameter."""
    if inspect.ismethod(function):
        function, position = function.__func__, position + 1
    if not inspect.isfunction(function):
        return True
    code = function.__code__
    name = code.co_varnames[position] if position < code.co_argcount else inspect.getargs(code).varargs
    mentioned = (i.argval if isinstance(i.argval, tuple) else (i.argval,) for i in dis.get_instructions(code))
    return any(word in (name, "locals", "vars") for word in chain(*mentioned) if isinstance(word, str))


@contextmanager
def counting_all_shards(trainer: pl.Trainer, other_shards: Callable[[], list[Any] | None]) -> Iterator[None]:
    """Have each `ThroughputMonitor` count a batch once, and whole. `other_shards` gives the rest of the batch while a
    hook has its first shard, and None while it has a later one."""

    def summed(measure: Callable[[Any], int]) -> Callable[[Any], int]:
        return lambda batch: sum(map(measure, [batch, *(other_shards() or ())]))

    def once(method: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: None if other_shards() is None else method(*args)

    wrappers = {"batch_size_fn": summed, "length_fn": summed, "_update": once, "_compute": once}
    with ExitStack() as stack:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for name, wrap in wrappers.items() if isinstance(callback, ThroughputMonitor) else ():
                if (function := getattr(callback, name)) is not None:
                    stack.enter_context(Patch.THROUGHPUT.set(callback, name, wrap(function)))  # type: ignore[operator]
        yield


def is_built_in(callback: pl.Callback) -> bool:
    return type(callback).__module__.startswith(
        ("lightning.", "pytorch_lightning.", "lightning_dpx.")
    ) and not isinstance(callback, LambdaCallback)


@contextmanager
def around_hooks(names: Collection[str], context: Callable[[str, Any], AbstractContextManager[Any]]) -> Iterator[None]:
    """Have the module's hooks of these names run under `context(name, args)`, and likewise those of all callbacks."""

    def within(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call_hook(trainer: pl.Trainer, hook_name: str, *args: Any, **kwargs: Any) -> Any:
            with context(hook_name, args) if hook_name in names else nullcontext():
                return stock(trainer, hook_name, *args, **kwargs)

        return call_hook

    with (
        Patch.HOOKS.set(call, "_call_callback_hooks", within(call._call_callback_hooks)),
        Patch.HOOKS.set(call, "_call_lightning_module_hook", within(call._call_lightning_module_hook)),
    ):
        yield


@contextmanager
def hooks_skipped(names: Collection[str]) -> Iterator[None]:
    """Call no hook of these names, be it the module's, the DataModule's or a callback's."""

    def skipping(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda trainer, name, *args, **kwargs: None if name in names else stock(trainer, name, *args, **kwargs)

    with ExitStack() as stack:
        for caller in ("_call_callback_hooks", "_call_lightning_module_hook", "_call_lightning_datamodule_hook"):
            stack.enter_context(Patch.HOOKS.set(call, caller, skipping(getattr(call, caller))))
        yield


def train_without_end(trainer: pl.Trainer, after_pass: Callable[[], None]) -> None:
    """Make the current epoch pass over its data again and again, with no validation."""
    loop: Any = trainer.fit_loop
    advance = loop.advance

    def endless() -> None:
        while True:
            trainer.should_stop = False
            advance()
            after_pass()
            if not trainer.current_epoch:  # in later ones, Lightning begins each pass itself
                iter(loop._data_fetcher)

    loop.advance, loop.epoch_loop.max_steps, trainer.limit_val_batches = endless, -1, 0
    for config in trainer.lr_scheduler_configs:
        config.strict = False  # what it monitors may come from validation


def batch_in_progress(trainer: pl.Trainer) -> tuple[str, int]:
    """The stage, and the number in it of the batch that has just been fetched."""
    if trainer.state.stage is RunningStage.TRAINING:
        return "training", trainer.fit_loop.epoch_loop.batch_progress.current.ready
    loop: Any = trainer.predict_loop if trainer.state.stage is RunningStage.PREDICTING else trainer._evaluation_loop
    stage = "prediction" if loop is trainer.predict_loop else "evaluation"
    return stage, loop.batch_progress.current.ready


def loader_in_progress(trainer: Any) -> int:
    """In prediction, the number of the loader whose batch has just been fetched."""
    return trainer.predict_loop._combined_loader._iterator._iterator_idx


def closes_window(trainer: pl.Trainer) -> bool:
    """Whether the optimizer steps after this batch."""
    return not trainer.fit_loop._should_accumulate()


def epoch_is_over(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_last_batch(trainer: pl.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def current_batch(trainer: pl.Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results.batch


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    """The user's training loaders, whatever stands in for them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else [getattr(loader, "original", loader) for loader in combined.flattened]


def logged_step(trainer: pl.Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def step_in_progress(trainer: pl.Trainer) -> float:
    """The step at which the loggers get this batch's values, and the part of its accumulation window that came
    before."""
    loop, window_size = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
    return loop._batches_that_stepped + (loop.batch_idx % window_size / window_size if window_size > 1 else 0)


def unprofiled_methods(trainer: pl.Trainer) -> dict[str, list[tuple[Any, str]]]:
    """The methods, by phase, in which Lightning spends time without telling its profiler."""
    epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    return {
        "data": [(epoch_loop, "on_run_start")],
        "hooks": [(connector, "log_metrics"), (connector, "on_batch_end")],
        # `strategy.reduce` itself must stay as it is: Lightning compares it between the calls of `self.log` for a key.
        "wait": [(epoch_loop, "_broadcast_sigterm_tensor"), (ddp, "_sync_ddp_if_available")],
        "validation": [(epoch_loop.val_loop, "run")],
    }


def result_kept(closure: Any) -> AbstractContextManager[None]:
    """Lightning's closure holds its latest result, for the hooks that end the batch."""
    return Patch.SILENCE.set(closure, "_result", closure._result) if hasattr(closure, "_result") else nullcontext()


def active_results(trainer: pl.Trainer) -> Any:
    return trainer._results
