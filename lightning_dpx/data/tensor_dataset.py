"""Fetching a `TensorDataset` batch with one index operation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from lightning_dpx.compat.loaders import copy_with
from lightning_dpx.data.pieces import as_is


class _Rows(Dataset):
    """Gives the batch that `default_collate` would make of the dataset's items."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[Any]) -> list[Tensor]:
        dataset, rows = self._dataset, indices
        while type(dataset) is Subset:
            inner = dataset.indices
            rows = inner[rows] if isinstance(inner, Tensor | np.ndarray) else [inner[row] for row in rows]
            dataset = dataset.dataset
        positions = np.asarray(rows)
        if positions.dtype != np.int64 or positions.ndim != 1 or not len(positions) or positions.min() < 0:
            return default_collate([self._dataset[index] for index in indices])
        index = torch.from_numpy(positions)
        return [
            tensor.index_select(0, index.to(tensor.device, non_blocking=True)).contiguous()
            for tensor in dataset.tensors
        ]


def with_fast_indexing(loader: Any) -> Any:
    """A loader that gives the same batches faster, or the same loader if there is no such shortcut."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return loader
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or (loader.num_workers and loader.worker_init_fn):
        return loader
    if not all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in dataset.tensors):
        return loader
    return copy_with(loader, dataset=_Rows(loader.dataset), collate_fn=as_is)
