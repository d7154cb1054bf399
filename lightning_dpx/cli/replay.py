"""Giving every run of `dpx check` the very same samples, however the script draws and augments them."""

import pickle
from collections.abc import Callable, Iterator
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, SequentialSampler

from lightning_dpx.compat.loaders import as_map_style, is_made_of_loaders, is_plain_batch_sampler
from lightning_dpx.data.pieces import samples_at
from lightning_dpx.data.plan import cut
from lightning_dpx.data.planning import lengths_of

_MOST_SAMPLES = 8


class UncheckableError(Exception):
    """The script is of a kind that the check cannot run on one device and on replicas alike."""


class _Replayed(Dataset):
    """Some samples, and otherwise the script's dataset."""

    __getitems__ = None

    def __init__(self, samples: list[Any], lengths: list[float], dataset: Any) -> None:
        self._samples, self._lengths, self._dataset = samples, lengths, dataset

    def replayed_lengths(self) -> list[float]:
        return self._lengths

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dataset"), name)


def global_batch(per_device: int) -> int:
    """The check's whole batch. Half of one device's leaves room for float64, but two replicas need two samples each to
    show anything about pairs, if the script has as many.

    >>> [global_batch(size) for size in (1, 2, 4, 8, 12, 256)]
    [2, 2, 4, 4, 6, 8]
    """
    return min(_MOST_SAMPLES, max(per_device // 2, min(per_device, 4), 2))


def replayed(loader: Any, path: Path, per_device: Callable[[int], int], batches: int, lengths: Any) -> DataLoader:
    """A loader of a few small global batches, and then a short one unless the script drops those.

    The first call for a `path` takes the samples from `loader`, and saves them. `per_device` says how much of a
    batch the script gives a device at once. `lengths` is the strategy's option, if that applies to this loader.
    """
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None or is_made_of_loaders(loader):
        raise UncheckableError(
            "A loader yields ready-made batches, so there is no global batch to give one device. Use a `DataLoader`"
            " with a `batch_size` or a `batch_sampler`."
        )
    plain = is_plain_batch_sampler(loader.batch_sampler)
    if not path.exists():
        taken = _cut_anew(loader, per_device, batches) if plain else _shortened(loader, per_device, batches)
        own_lengths = [1.0] * sum(map(len, taken))
        if not isinstance(loader.dataset, IterableDataset):
            if lengths is not None:
                own_lengths = lengths_of(lengths, loader.dataset)[list(chain(*taken))].tolist()
            taken = [_fetched(loader.dataset, indices) for indices in taken]
        try:
            path.write_bytes(pickle.dumps((taken, own_lengths)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UncheckableError(f"The dataset's samples cannot be pickled for the other runs: {error}") from error
    taken, own_lengths = pickle.loads(path.read_bytes())
    dataset = _Replayed(list(chain(*taken)), own_lengths, loader.dataset)
    if plain and taken:
        return as_map_style(loader, dataset, BatchSampler(SequentialSampler(dataset), len(taken[0]), drop_last=False))
    return as_map_style(loader, dataset, cut(list(range(len(dataset))), list(map(len, taken))))


def _cut_anew(loader: Any, per_device: Callable[[int], int], batches: int) -> list[list[Any]]:
    """Batches of indices, or of a stream's samples."""
    size = global_batch(per_device(loader.batch_sampler.batch_size))
    sizes = [size] * batches + [max(1, size - 1 - size % 2)] * (not loader.batch_sampler.drop_last)
    source = loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.batch_sampler.sampler
    items = list(islice(cycle(source), sum(sizes)))
    return cut(items, sizes) if items else []


def _shortened(loader: Any, per_device: Callable[[int], int], batches: int) -> list[list[Any]]:
    """A composed batch, such as a bucket of one length, is never mixed with another."""
    composed: Iterator[Any] = islice(loader.batch_sampler, batches + 1)
    return [list(indices)[: global_batch(per_device(len(indices)))] for indices in composed]


def _fetched(dataset: Any, indices: list[Any]) -> list[Any]:
    samples = samples_at(dataset, indices)
    if not isinstance(samples, list) or len(samples) != len(indices):
        raise UncheckableError("The dataset's `__getitems__` yields whole batches. Have it return a list of samples.")
    return samples
