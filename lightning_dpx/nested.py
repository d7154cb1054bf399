"""Replacing the tensors in a user's nested value."""

import copy
import dataclasses
from abc import ABC
from collections.abc import Callable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection


class _Frozen(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return getattr(getattr(other, "__dataclass_params__", None), "frozen", False)


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Lightning's `apply_to_collection`, for frozen dataclasses and ranges too, which that cannot rebuild."""

    def visit(part: Any) -> Any:
        if isinstance(part, kind):
            return function(part)
        if isinstance(part, range):
            return part
        twin = copy.copy(part)
        for field in dataclasses.fields(part):
            object.__setattr__(twin, field.name, mapped(getattr(part, field.name), kind, function))
        return twin

    return apply_to_collection(value, (kind, range, _Frozen), visit)
