"""What a copy of the module gets in place of the one optimizer and its scheduler."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from lightning_dpx.strategy.closures import split_step
from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica


class OptimizerView:
    """Has the copy's parameters. Its other attributes are copied when a step first asks for them, so that what the
    optimizer's hooks write on this replica goes nowhere."""

    def __init__(self, optimizer: Any, state: Callable[[], ModuleReplica], step: Callable[[Any], Any]) -> None:
        self._dpx = optimizer, state, step

    def forget_copies(self) -> None:
        self.__dict__ = {"_dpx": self._dpx}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dpx[0])

    @property
    def optimizer(self) -> "OptimizerView":
        return self

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        optimizer, state, _ = self._dpx
        return [{**group, "params": list(map(state().twin_of, group["params"]))} for group in optimizer.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad = None if set_to_none else torch.zeros_like(parameter.grad)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, _, step = self._dpx
        return step(split_step(optimizer.step, args, kwargs)[1])

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        with self._dpx[1]().root.toggled_optimizer(self):
            yield

    def __getattr__(self, name: str) -> Any:
        optimizer, state, _ = self._dpx
        value = getattr(optimizer, name)
        is_method = getattr(value, "__self__", None) is optimizer
        if is_method and name.startswith("_"):  # a hook's helper
            return MethodType(value.__func__, self)
        if is_method and name != "state_dict":
            raise TypeError(
                f"`optimizer.{name}()` was called in a DP step, where the one optimizer can only be driven through"
                ' `step` and `zero_grad`. Call it from a hook, or use `DPXStrategy(mode="ddp")`.'
            )
        return vars(self).setdefault(name, _copied(value, state()))


def _copied(value: Any, state: ModuleReplica) -> Any:
    """Replica 0 may be writing to it meanwhile, so containers are read in one move."""
    if isinstance(value, nn.Module | nn.Parameter):
        return state.twin_of(value)
    if isinstance(value, torch.Tensor):
        return state.to_own_device(value.detach().clone())
    if isinstance(value, dict):
        items = list((own := copy.copy(value)).items())
        own.clear()
        own.update({_copied(key, state): _copied(item, state) for key, item in items})
        return own
    return type(value)(_copied(item, state) for item in list(value)) if type(value) in (list, tuple, set) else value


class SchedulerView:
    """Shows a scheduler that only replica 0 steps."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._scheduler)

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)
