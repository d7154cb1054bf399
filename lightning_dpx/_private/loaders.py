"""The insides of `DataLoader`."""

import copy
from typing import Any, TypeVar

from torch.utils.data import DataLoader

Loader = TypeVar("Loader", bound=DataLoader)


def altered(loader: Loader, **attributes: Any) -> Loader:
    """A copy of the loader with other attributes. Rebuilding it instead would fail on most subclasses."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def stop_workers(loader: Any) -> None:
    if (iterator := getattr(loader, "_iterator", None)) is not None and isinstance(loader, DataLoader):
        getattr(iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None
