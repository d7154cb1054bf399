"""Taking back what a step has done to its module, so that it can be run again."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dpx.compat.autograd import copy_all
from lightning_dpx.compat.metrics import METRICS, metrics_in, saved_state
from lightning_dpx.compat.modules import OWN_ATTRIBUTES, own_buffers

# A larger tensor in a plain attribute, or a larger dict or set, is taken for a table that steps only read.
_MOST_BYTES, _MOST_ITEMS = 1 << 20, 4096


class Rollback:
    """Covers metrics, buffers, random generators, attributes, and the lists, dicts and small tensors in those. Listing
    the module's parts takes too long to do at every step, so this is made anew only now and then."""

    def __init__(self, module: nn.Module, callbacks: Sequence[Any], more: Sequence[dict[str, Any]] = ()) -> None:
        """`more` holds the attributes of other objects."""
        parts = [part for part in module.modules() if not isinstance(part, METRICS)]
        self._metrics = metrics_in([module, *callbacks])
        self._attributes = [vars(part) for part in parts if not type(part).__module__.startswith("torch.nn.")]
        self._attributes += more
        self._buffers = list(filter(None, map(own_buffers, parts)))
        self._copies: list[Tensor] = []

    def mark(self) -> Callable[[], None]:
        """A function that brings the module back to this point."""
        values = [value for each in self._attributes for name, value in each.items() if name not in OWN_ATTRIBUTES]
        tables: list[Any] = [value for value in values if isinstance(value, dict | set) and len(value) <= _MOST_ITEMS]
        values += [inner for table in tables if isinstance(table, dict) for inner in table.values()]
        lengths = [(value, len(value)) for value in values if isinstance(value, list)]
        tables += [*self._attributes, *self._buffers, *(value for value in values if isinstance(value, deque))]
        contents = [(table, table.copy()) for table in tables]
        tensors = [
            x for x in values if type(x) is Tensor and not x.requires_grad and _is_plain(x) and x.nbytes <= _MOST_BYTES
        ]
        tensors += [x for buffers in self._buffers for x in buffers.values() if x is not None and _is_plain(x)]
        with torch.inference_mode(False), torch.no_grad():
            if [(x.shape, x.dtype, x.device) for x in tensors] != [(x.shape, x.dtype, x.device) for x in self._copies]:
                self._copies = [torch.empty_like(x) for x in tensors]
            copy_all(self._copies, tensors)
        restorers = [*map(saved_state, self._metrics), *filter(None, map(_saved_generator, values))]

        def restore() -> None:
            for table, content in contents:
                for key in table.keys() - content.keys() if isinstance(table, dict) else ():
                    del table[key]
                if not isinstance(table, dict):  # other threads may be reading a module's attributes
                    table.clear()
                (table.extend if isinstance(table, deque) else table.update)(content)
            for items, length in lengths:
                del items[length:]
            for tensor, before in zip(tensors, self._copies):
                if tensor.shape != before.shape or not torch.equal(tensor, before):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data = before.clone()
            for restorer in restorers:
                restorer()

        return restore


def _saved_generator(value: Any) -> Callable[[], Any] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta
