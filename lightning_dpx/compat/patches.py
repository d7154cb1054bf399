"""Replacing an attribute, or ignoring a warning, for a while."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name`, and afterwards put back what the owner itself held, which may be nothing."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


@contextmanager
def warning_ignored(message: str) -> Iterator[None]:
    """Unlike `catch_warnings`, this keeps the filters that others add meanwhile."""
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", message)
    added = warnings.filters[0]
    try:
        yield
    finally:
        if added not in before:
            with suppress(ValueError):
                warnings.filters.remove(added)  # type: ignore[attr-defined]
