"""Our hooks on the parameters. They stay for the whole run, because registering them at every step is slow."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_dpx.compat.autograd import OwnHook, is_last_accumulation_hook
from lightning_dpx.compat.patches import assigned


class GradientReadyHooks:
    """Tells a listener the position of each parameter whose `.grad` has just been written."""

    def __init__(self) -> None:
        self._listener: Callable[[int], None] | None = None
        self._handles: dict[int, RemovableHandle] = {}

    def ensure(self, position: int, parameter: Tensor) -> None:
        """Ours has to run after any hook of the user's, because the listener takes the gradient away."""
        handle = self._handles.get(position)
        if handle is None or not is_last_accumulation_hook(parameter, handle):
            if handle is not None:
                handle.remove()
            hook = OwnHook(partial(self._ready, position))
            self._handles[position] = parameter.register_post_accumulate_grad_hook(hook)

    def _ready(self, position: int, parameter: Tensor) -> None:
        if self._listener is not None:
            self._listener(position)

    def telling(self, listener: Callable[[int], None]) -> AbstractContextManager[None]:
        return assigned(self, "_listener", listener)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


class GradientMask:
    """Turns the gradients of a pass into zeros, NaN included, if a flag on the device is false."""

    def __init__(self) -> None:
        self._keep: Tensor | None = None
        self._handles: dict[Tensor, RemovableHandle] = {}

    def unless(self, keep: Tensor, parameters: Sequence[Tensor]) -> AbstractContextManager[None]:
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self._handles:
                self._handles[parameter] = parameter.register_hook(OwnHook(self._masked))
        return assigned(self, "_keep", keep)

    def _masked(self, gradient: Tensor | None) -> Any:
        if self._keep is None or gradient is None:
            return None
        keep = self._keep.to(gradient.device)
        if not gradient.is_sparse:
            return torch.where(keep, gradient, 0)
        gradient = gradient.coalesce()
        values = torch.where(keep, gradient.values(), 0)
        return torch.sparse_coo_tensor(gradient.indices(), values, gradient.shape, check_invariants=False)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()
