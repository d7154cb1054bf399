"""Which objects a replica gets a copy of, and which it shares with the original module."""

import enum
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx import nested

ATOMS = nested.ATOMS | {torch.dtype, torch.Size}
#: Following changes costs every step time for each item. So a dict or set that is larger than this when the run
#: begins is taken for a lookup table and shared, as are the later items of a list, unless there are tensors in them.
MOST_ITEMS = 256
#: The largest tensor or array whose values are compared before each step.
MOST_BYTES = 1 << 20

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)


def is_dict(kind: type) -> bool:
    """`AttributeDict` is the class of `hparams`, in either of Lightning's namespaces."""
    return kind in (dict, OrderedDict, defaultdict) or (issubclass(kind, dict) and kind.__name__ == "AttributeDict")


def holds_tensors(value: Any) -> bool:
    return type(value) not in ATOMS and any(isinstance(leaf, Tensor | nn.Module) for leaf in nested.leaves(value))


def is_copied_dict(value: dict[Any, Any]) -> bool:
    return len(value) <= MOST_ITEMS or holds_tensors(list(islice(value, 1))) or any(map(holds_tensors, value.values()))


def is_frozen_dataclass(value: Any) -> bool:
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)


def is_plain(value: Any) -> bool:
    """Whether all of an object's state is in its `__dict__`."""
    return type(value).__new__ is object.__new__ and not getattr(type(value), "__slots__", None)


def is_copied_object(value: Any, is_hook: bool) -> bool:
    """An object that a step may change is copied, so that it changes once and not once for each replica. One that
    stands for something outside the program, or is made to be shared, is not."""
    if isinstance(value, nn.Module):
        return True
    if not nested.is_record(type(value)) or isinstance(value, dict | list | enum.Enum):  # type: ignore[arg-type]
        return False
    if not isinstance(getattr(value, "__dict__", None), dict):
        return False
    guarded = hasattr(type(value), "__del__") or any(isinstance(part, _LOCKS) for part in vars(value).values())
    stateful = (
        not isinstance(value, Mapping)
        and (is_plain(value) or type(value).__module__ == "types")
        and bool(is_hook or vars(value))
    )
    return (stateful and not guarded) or holds_tensors(value)
