"""Noticing that the parameters to be kept in step are no longer the same objects."""

from collections.abc import Sequence
from contextlib import ExitStack
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.modules import module as hooks


class ParameterWatch:
    """Listing a large module's parameters takes too long to do for every step, so this says when it is needed."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._optimized: list[Tensor] = []
        self._stale = True
        cleanup.callback(hooks.register_module_parameter_registration_hook(self.invalidate).remove)
        cleanup.callback(hooks.register_module_module_registration_hook(self.invalidate).remove)

    def invalidate(self, *_: Any) -> None:
        self._stale = True

    def may_have_changed(self, optimizers: Sequence[Any]) -> bool:
        """Since the last call."""
        optimized = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        same = len(optimized) == len(self._optimized) and all(map(is_, optimized, self._optimized))
        stale, self._stale, self._optimized = self._stale, False, optimized
        return stale or not same
