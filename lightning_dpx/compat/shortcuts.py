"""Leaving out work that Lightning repeats for every batch to no effect. That pays for the strategy's own."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loops import evaluation_loop, prediction_loop, training_epoch_loop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

from lightning_dpx.compat.patches import Patch

# Unless overridden, these hooks do nothing, and those return the batch. The profiler ends a step at the module's
# `on_train_batch_end`, which is therefore always called.
_EMPTY = ["on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"]
_EMPTY += ["on_before_optimizer_step"]
_EMPTY += [f"on_{stage}_batch_{edge}" for stage in ("validation", "test", "predict") for edge in ("start", "end")]
_PASSING = ("on_before_batch_transfer", "on_after_batch_transfer")


def taken(trainer: Any) -> ExitStack:
    """Until the stack is closed."""
    stack = ExitStack()

    def replace(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        stack.enter_context(Patch.SHORTCUTS.set(owner, name, wrap(getattr(owner, name))))

    replace(_ResultMetric, "to", _unless_there)
    for loop in (training_epoch_loop, evaluation_loop, prediction_loop):
        replace(loop, "is_param_in_hook_signature", _cached)
    if type(trainer.profiler) is PassThroughProfiler:  # any other lists the empty hooks too
        replace(call, "_call_lightning_module_hook", _unless_empty)
        replace(call, "_call_callback_hooks", _unless_all_empty)
    return stack


def _cached(stock: Callable[..., bool]) -> Callable[..., bool]:
    cached = cache(stock)
    return lambda step, *args, **kwargs: (cached if isinstance(step, Hashable) else stock)(step, *args, **kwargs)


def _unless_there(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Each `self.log` moves its key's entry to the value's device, by a walk over all the entry's attributes."""

    def to(entry: Any, *args: Any, **kwargs: Any) -> Any:
        held = [vars(entry).get(name) for name in ("value", "cumulated_batch_size", "_forward_cache", "_computed")]
        if len(args) == 1 and not kwargs and all(x is None or getattr(x, "device", None) == args[0] for x in held):
            return entry
        return stock(entry, *args, **kwargs)

    return to


def _unless_empty(stock: Callable[..., Any]) -> Callable[..., Any]:
    empty = {name: getattr(pl.LightningModule, name) for name in (*_EMPTY, *_PASSING)}

    def call_hook(trainer: pl.Trainer, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in empty and getattr(getattr(trainer.lightning_module, name), "__func__", None) is empty[name]:
            return args[0] if name in _PASSING else None
        return stock(trainer, name, *args, **kwargs)

    return call_hook


def _unless_all_empty(stock: Callable[..., Any]) -> Callable[..., Any]:
    empty = {name: getattr(pl.Callback, name) for name in (*_EMPTY, "on_train_batch_end")}

    def call_hooks(trainer: Any, name: str, *args: Any, **kwargs: Any) -> None:
        for callback in trainer.callbacks:
            hook = getattr(callback, name)
            if hook is not None and getattr(hook, "__func__", hook) is not empty.get(name):
                return stock(trainer, name, *args, **kwargs)
        return None

    return call_hooks
