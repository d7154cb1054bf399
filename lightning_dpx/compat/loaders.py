"""The insides of `DataLoader`."""

import copy
import sys
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, _DatasetKind

from lightning_dpx.nested import leaves

Loader = TypeVar("Loader", bound=DataLoader)


def copy_with(loader: Loader, **attributes: Any) -> Loader:
    """A copy of the loader with other attributes. Rebuilding it instead would fail on most subclasses."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def fetching_only(loader: DataLoader, batches: list[Any]) -> DataLoader:
    """A loader like this one that fetches these lists of indices in this process, and draws no seed from the user's."""
    settings = {"batch_sampler": batches, "generator": torch.Generator(), "num_workers": 0, "timeout": 0}
    if has_plain_iter(loader):
        return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **settings)  # type: ignore[arg-type]
    return copy_with(loader, **settings, persistent_workers=False, prefetch_factor=None)


def as_map_style(loader: Loader, dataset: Any, batch_sampler: Any) -> Loader:
    """A copy of the loader that fetches these batches of another dataset, in this process."""
    sampler = getattr(batch_sampler, "sampler", range(len(dataset)))
    sampling = {
        "sampler": sampler,
        "batch_sampler": batch_sampler,
        "batch_size": getattr(batch_sampler, "batch_size", None),
    }
    workers = {"num_workers": 0, "timeout": 0, "persistent_workers": False, "prefetch_factor": None}
    return copy_with(loader, dataset=dataset, _dataset_kind=_DatasetKind.Map, **sampling, **workers)


def is_made_of_loaders(loader: DataLoader) -> bool:
    """Whether it has an `__iter__` of its own, and holds other loaders."""
    held = (leaf for value in attributes_of(loader).values() for leaf in islice(leaves(value), 64))
    return not has_plain_iter(loader) and any(isinstance(leaf, DataLoader) for leaf in held)


def stop_workers(loader: Any) -> None:
    if (iterator := getattr(loader, "_iterator", None)) is not None and isinstance(loader, DataLoader):
        getattr(iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _torchdata(module: str, name: str) -> Any:
    """One of torchdata's classes, if the user has imported that package."""
    return getattr(sys.modules.get(f"torchdata.stateful_dataloader.{module}"), name, None)


def is_torchdata_loader(loader: Any) -> bool:
    stateful = _torchdata("stateful_dataloader", "StatefulDataLoader")
    return stateful is not None and type(loader).__iter__ is stateful.__iter__


def is_plain_batch_sampler(sampler: Any) -> bool:
    """Whether it only cuts another sampler's sequence at one size."""
    return type(sampler) in (BatchSampler, _torchdata("sampler", "BatchSampler"))


def attributes_of(loader: Any) -> dict[str, Any]:
    """All that a loader holds, except its running iteration."""
    return {name: value for name, value in vars(loader).items() if name != "_iterator"}


def has_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def has_plain_iter(loader: DataLoader) -> bool:
    """Whether nothing of the user's sees the loader's batches after `collate_fn`."""
    return type(loader).__iter__ is DataLoader.__iter__ or is_torchdata_loader(loader)
