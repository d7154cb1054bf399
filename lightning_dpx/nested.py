"""Finding and replacing the tensors in a user's value: containers, dataclasses and other objects, nested at will."""

import argparse
import copy
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

ATOMS = frozenset({type(None), bool, int, float, str, bytes, type})
_SEQUENCES = (list, tuple, deque)
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_dpx")


@lru_cache(maxsize=1024)
def is_record(cls: type) -> bool:
    """Whether objects of this class are data, as opposed to a part of the run or something outside the program."""
    if issubclass(cls, argparse.Namespace | types.SimpleNamespace):
        return True
    if issubclass(cls, Tensor | nn.Module | Optimizer | Dataset | DataLoader | type):
        return False
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__]
    return packages[0] not in sys.stdlib_module_names and not set(packages).intersection(_FRAMEWORKS)


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, or the attributes of a record. None for a leaf."""
    if type(value) in ATOMS or isinstance(value, Tensor):
        return None
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if not is_record(type(value)):  # type: ignore[arg-type]
        return None
    slots = chain.from_iterable(vars(base).get("__slots__", ()) for base in type(value).__mro__)
    filled = [(name, getattr(value, name)) for name in slots if not name.startswith("__") and hasattr(value, name)]
    return [*getattr(value, "__dict__", {}).items(), *filled] or None


def leaves(value: Any, _seen: dict[int, Any] | None = None) -> Iterator[Any]:
    """Everything in `value` that has no parts, in order."""
    seen = {} if _seen is None else _seen
    if (parts := _parts(value)) is None:
        yield value
    elif id(value) not in seen:
        seen[id(value)] = value
        for _, part in parts:
            yield from leaves(part, seen)


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def mapped(value: Any, kind: Any, function: Callable[[Any], Any], _done: dict[int, Any] | None = None) -> Any:
    """`value`, with `function` applied to everything of that `kind`. Only what holds a changed part is copied."""
    if isinstance(value, kind):
        return function(value)
    if (parts := _parts(value)) is None:
        return value
    done = {} if _done is None else _done
    if id(value) not in done:
        done[id(value)] = value, value  # what a part that refers back to it gets
        changed = {key: new for key, old in parts if (new := mapped(old, kind, function, done)) is not old}
        done[id(value)] = value, _rebuilt(value, changed) if changed else value
    return done[id(value)][1]


def _rebuilt(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = [changed.get(position, item) for position, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    twin = copy.copy(value)
    for key, part in changed.items():
        if isinstance(twin, (*_SEQUENCES, Mapping)):
            twin[key] = part  # type: ignore[index]
        else:
            object.__setattr__(twin, key, part)
    return twin


def moved(value: Any, source: Any, target: Any) -> Any:
    """`value`, with the tensors that are on the device `source` moved to `target`."""
    return value if source == target else mapped(value, Tensor, lambda x: x.to(target) if x.device == source else x)


def guess_size(batch: Any) -> int:
    """The samples in a batch that came ready-made: the length of its first array, as Lightning assumes."""
    for leaf in leaves(batch):
        if shape := getattr(leaf, "shape", None):
            return max(1, shape[0])
    return len(batch) if isinstance(batch, list) and batch else 1


def elements_in(batch: Any) -> int:
    """Of its first few tensors."""
    parts = batch if type(batch) in (list, tuple) and all(type(part) is Tensor for part in batch[:8]) else leaves(batch)
    return sum(part.numel() for part in islice(parts, 8) if isinstance(part, Tensor))


def counterparts(part: Any, value: Any, other: Any, _seen: set[int] | None = None) -> Iterator[Any]:
    """What `other` has in the first place where `value` has the very object `part`, if there is such a place."""
    seen = set() if _seen is None else _seen
    if value is part:
        yield other
    elif id(value) not in seen:
        seen.add(id(value))
        theirs = dict(_parts(other) or ())
        inner = (counterparts(part, own, theirs[key], seen) for key, own in _parts(value) or () if key in theirs)
        yield from islice(chain.from_iterable(inner), 1)
