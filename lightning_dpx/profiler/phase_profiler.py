"""Hearing what Lightning does, through `trainer.profiler`, and charging it to phases."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from time import perf_counter
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.profilers import PassThroughProfiler, Profiler
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_dpx.compat.autograd import EngineCall, EnginePatch
from lightning_dpx.compat.patches import Patch
from lightning_dpx.compat.trainer import TRANSFER_HOOKS, unprofiled_methods
from lightning_dpx.profiler import timeline as t

_PHASE_OF = {
    "train_dataloader_next": t.DATA,
    "train_dataloader": t.DATA,
    "batch_to_device": t.TRANSFER,
    "training_step": t.FORWARD,
    "backward": t.BACKWARD,
    "optimizer_step": t.OPTIMIZER,
    "optimizer_zero_grad": t.OPTIMIZER,
    "lr_scheduler_step": t.OPTIMIZER,
    "save_checkpoint": t.CHECKPOINT,
}


class _Hook:
    """Charges a hook to `hooks`, and keeps its own total, so that the slowest can be named."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._start = perf_counter()
        t.phase["hooks"].__enter__()

    def __exit__(self, *exception: object) -> None:
        t.phase["hooks"].__exit__()
        self.seconds += perf_counter() - self._start


class _EndingStep:
    """The last action of a training batch."""

    def __init__(self, action: Any, end_step: Callable[[], None]) -> None:
        self.action, self._end_step = action, end_step

    def __enter__(self) -> None:
        self.action.__enter__()

    def __exit__(self, kind: object, *exception: object) -> None:
        self.action.__exit__(None, None, None)
        if kind is None:
            self._end_step()


#: For an action that stays in the phase around it.
_SILENT = nullcontext()


class PhaseProfiler(Profiler):
    """Stands in for the Trainer's profiler while it trains, and passes everything on to that one."""

    def __init__(self, trainer: pl.Trainer, timeline: t.Timeline, end_step: Callable[[], None]) -> None:
        self._trainer, self._timeline, self._end_step = trainer, timeline, end_step
        self._inner = trainer.profiler  # type: ignore[attr-defined]
        self._chained = type(self._inner) is not PassThroughProfiler
        self._actions: dict[str, Any] = {}
        self._hooks: dict[str, _Hook] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_inner"], name) if "_inner" in vars(self) else object.__getattribute__(self, name)

    def __del__(self) -> None:
        """The files are the user's profiler's to close."""

    def installed(self, intercepts_backward: bool) -> ExitStack:
        """Unless the strategy `intercepts_backward`, a manual step may call `backward` and `step` behind Lightning's
        back."""
        stack, trainer = ExitStack(), self._trainer
        stack.enter_context(Patch.PROFILER.set(trainer, "profiler", self))
        methods = unprofiled_methods(trainer)
        methods["wait"] += [(trainer.strategy, name) for name in ("barrier", "broadcast", "all_gather")]
        if not intercepts_backward and not trainer.lightning_module.automatic_optimization:
            stack.enter_context(EnginePatch(_within(t.phase["backward"], EngineCall.run)))
            methods["optimizer"] = [(optimizer, "step") for optimizer in trainer.optimizers]
        for name, places in methods.items():
            for owner, method in places:
                stack.enter_context(Patch.PROFILER.set(owner, method, _within(t.phase[name], getattr(owner, method))))
        return stack

    def slowest_hook(self) -> tuple[str, float]:
        return max(((name, hook.seconds) for name, hook in self._hooks.items()), key=lambda h: h[1], default=("", 0.0))

    def _action(self, name: str) -> Any:
        if t.active.timeline is not self._timeline:
            return _SILENT  # another DP replica's thread
        if (action := self._actions.get(name)) is None:
            action = self._classify(name)
            if name.startswith(("[Callback]", "[Lightning", "[Strategy]", "[_")) or action is not _SILENT:
                self._actions[name] = action
        return action

    def _classify(self, name: str) -> Any:
        owner, _, hook = name.rpartition(".")
        trainer: Any = self._trainer
        if hook in _PHASE_OF and (owner.startswith("[") or not owner):
            return t.Phase(_PHASE_OF[hook])
        if owner.startswith("[Callback]"):
            owners = [c for c in trainer.callbacks if f"[Callback]{c.state_key}" == owner]
        elif owner.startswith(("[LightningModule]", "[LightningDataModule]")):
            owners = [trainer.lightning_module if owner.startswith("[LightningModule]") else trainer.datamodule]
        else:
            return _SILENT
        action: Any = _SILENT
        if any(is_overridden(hook, instance) for instance in owners):
            if hook in TRANSFER_HOOKS or hook == "configure_gradient_clipping":
                return t.Phase(t.TRANSFER if hook in TRANSFER_HOOKS else t.OPTIMIZER)
            action = _Hook()
            if "validation" not in hook and "Checkpoint" not in owner:
                self._hooks[f"{type(owners[0]).__name__}.{hook}"] = action
        elif hook == "configure_gradient_clipping":
            return t.Phase(t.OPTIMIZER) if trainer.gradient_clip_val else _SILENT
        if hook == "on_train_batch_end" and owner.startswith("[LightningModule]"):
            return _EndingStep(action, self._end_step)
        return action

    def start(self, action_name: str) -> None:
        self._action(action_name).__enter__()
        self._inner.start(action_name)

    def stop(self, action_name: str) -> None:
        self._inner.stop(action_name)
        self._action(action_name).__exit__(None, None, None)

    def profile(self, action_name: str) -> Any:
        action = self._actions.get(action_name)
        if self._chained:
            return self._chain(action_name)
        return action if action is _SILENT else self._action(action_name)

    @contextmanager
    def _chain(self, name: str) -> Iterator[str]:
        with self._action(name), self._inner.profile(name):
            yield name

    def summary(self) -> str:
        return self._inner.summary()


def _within(phase: t.Phase, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        with phase:
            return function(*args, **kwargs)

    return charged
