"""Following, operation by operation, which tensors' values depend on some given ones."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_dpx.compat.patches import assigned

aten = torch.ops.aten
# These take no values from their first argument.
_LIKE = {aten.empty_like, aten.zeros_like, aten.full_like, aten.rand_like, aten.randn_like}
_LIKE |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.randint_like}


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for x in tree_leaves(values):
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and torch._C._has_storage(x):
            yield x.untyped_storage()


class Taint(TorchDispatchMode):
    """Marks storages, so that views and `.data` share a mark. It also sees the operations of a backward pass."""

    supports_higher_order_operators = True

    def __init__(self, read_matters: Callable[[], bool]) -> None:
        super().__init__()
        self._read_matters = read_matters
        self._marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        #: Whether a marked tensor has been read as a Python number, which cannot be followed, while that mattered.
        self.was_read = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    @contextmanager
    def following(self) -> Iterator[None]:
        with self, assigned(_thread, "taint", self):
            yield

    def mark(self, tensors: Iterable[Any]) -> None:
        self._marked.update(_storages(list(tensors)))

    def clear(self, tensors: Iterable[Any]) -> None:
        self._marked.difference_update(_storages(list(tensors)))

    def has_any(self, tensors: Iterable[Any]) -> bool:
        return any(storage in self._marked for storage in _storages(list(tensors)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):  # such as `torch.cond` or `flex_attention`
            result = func(*args, **kwargs or {})
            self.mark([result] if self.has_any([args, kwargs]) else [])
            return result
        if args and isinstance(args[0], int | float) and isinstance(func._schema.arguments[0].type, torch.TensorType):
            # A number that autograd has saved as a tensor arrives here as a number again.
            args = (
                torch.tensor(args[0], dtype=torch.float64 if isinstance(args[0], float) else None, device="cpu"),
                *args[1:],
            )
        result = func(*args, **kwargs or {})
        if func.is_view or func.overloadpacket in _LIKE or not self.has_any([args, kwargs]):
            return result
        self.was_read |= func is aten._local_scalar_dense.default and self._read_matters()
        given = {**dict(zip((each.name for each in func._schema.arguments), args)), **(kwargs or {})}
        written = [
            given.get(each.name) for each in func._schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        self.mark([result, written])
        return result


class _Thread(threading.local):
    """The marks that the calling thread follows."""

    taint: Taint | None = None


_thread = _Thread()


def now_shared(tensors: Callable[[], Iterable[Any]]) -> None:
    """These hold all replicas' values from here on, and so lose their marks."""
    if _thread.taint is not None:
        _thread.taint.clear(tensors())
