"""What a copy of the module gets in place of the one optimizer and its scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica
from lightning_dpx.strategy.mode import closure_among


class OptimizerView:
    """Has the copy's parameters, and no state of its own."""

    def __init__(self, optimizer: Any, state: Callable[[], ModuleReplica], step: Callable[[Any], Any]) -> None:
        self._optimizer, self._state, self._step = optimizer, state, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._optimizer)

    @property
    def optimizer(self) -> "OptimizerView":
        return self

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{**group, "params": [self._state().twin_of(p) for p in group["params"]]} for group in groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad = None if set_to_none else torch.zeros_like(parameter.grad)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(closure_among(args, kwargs))

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        with self._state().root.toggled_optimizer(self):
            yield

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._optimizer, name)
        if callable(value) and name != "state_dict":
            raise TypeError(
                f"`optimizer.{name}()` was called in a DP step, where the one optimizer can only be driven through"
                ' `step` and `zero_grad`. Call it from a hook, or use `DPXStrategy(mode="ddp")`.'
            )
        return value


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
