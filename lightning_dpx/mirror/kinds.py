"""Which objects a follower gets a copy of, and which it shares with the primary."""

import argparse
import enum
import sys
import threading
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities import AttributeDict
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_dpx.mirror.links import MOST_ITEMS

ATOMS = frozenset({type(None), bool, int, float, str, bytes, set, type, torch.dtype, torch.Size})
DICTS = (dict, OrderedDict, defaultdict, AttributeDict)
_SHARED = (Dataset, DataLoader, types.ModuleType, types.FunctionType, type, enum.Enum)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)


def is_copied_dict(value: dict[Any, Any]) -> bool:
    return len(value) <= MOST_ITEMS or _holds_tensors(value, ())


def is_plain(value: Any) -> bool:
    """Whether all of an object's state is in its `__dict__`."""
    return type(value).__new__ is object.__new__ and not getattr(type(value), "__slots__", None)


def is_copied_object(value: Any, shared: tuple[type, ...], is_hook: bool) -> bool:
    """An object that a step may change is copied, so that it changes once and not once for each replica. One that
    stands for something outside the program, or is made to be shared, is not."""
    if isinstance(value, nn.Module):
        return True
    if isinstance(value, (*_SHARED, *shared, Mapping)) or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    if _holds_tensors(value, shared) or isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return True
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    guarded = hasattr(type(value), "__del__") or any(isinstance(part, _LOCKS) for part in vars(value).values())
    return is_plain(value) and not standard and not guarded and bool(is_hook or vars(value))


def _holds_tensors(value: Any, shared: tuple[type, ...], depth: int = 4) -> bool:
    """Whether there are modules or tensors near the top of `value`. Of a large dict, only weights count."""
    if isinstance(value, Tensor | nn.Module):
        return True
    if not depth or isinstance(value, (*_SHARED, *shared)):
        return False
    if isinstance(value, dict) and len(value) > MOST_ITEMS:
        return any(isinstance(part, nn.Module | nn.Parameter) for part in next(iter(value.items())))
    if isinstance(value, dict):
        parts: Iterable[Any] = value.values()
    else:
        parts = value[:8] if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return any(type(part) not in ATOMS and _holds_tensors(part, shared, depth - 1) for part in parts)
