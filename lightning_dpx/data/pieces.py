"""A shard as several micro-batches, each collated by itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from lightning_dpx.compat.loaders import has_state
from lightning_dpx.data.planner import cut_to_fit


@dataclass
class Piece:
    """One micro-batch."""

    #: Its dataset indices, or for a stream its samples.
    items: list[Any]
    #: The length of its longest sample, or 1.
    longest: float
    batch: Any
    #: Whether `batch` has been through the transfer hooks.
    transferred: bool = False

    @property
    def padded_size(self) -> float:
        return len(self.items) * self.longest


class Pieces:
    """One replica's shard. Micro-batches that `collate_fn` has turned into None are left out."""

    def __init__(
        self,
        runs: Sequence[list[Any]],
        batches: Sequence[Any],
        collate: Callable[[list[list[Any]]], Sequence[Any]],
        longest: Callable[[list[Any]], float],
    ) -> None:
        """`collate` makes a batch of each of some lists of items."""
        self._collate, self._longest = collate, longest
        self.was_made_anew = False
        self._set(runs, batches)

    def _set(self, runs: Sequence[list[Any]], batches: Sequence[Any]) -> None:
        self.pieces = [Piece(run, self._longest(run), batch) for run, batch in zip(runs, batches) if batch is not None]

    @property
    def first(self) -> Any:
        return self.pieces[0].batch if self.pieces else None

    def wrap(self, container: Callable[[Any], Any]) -> None:
        """Put each batch in a container, as Lightning does for a loader that came in a list or a dict."""
        collate = self._collate
        self._collate = lambda runs: [batch if batch is None else container(batch) for batch in collate(runs)]
        for piece in self.pieces:
            piece.batch = container(piece.batch)

    def fit(self, padded_limit: float | None, *, anew: bool = False) -> None:
        """Cut what is over the limit. `anew`, every batch is made again, since a step may have edited it."""
        runs = [run for piece in self.pieces for run in cut_to_fit(piece.items, piece.longest, padded_limit)]
        if anew or len(runs) > len(self.pieces):
            self.pieces, self.was_made_anew = [], anew
            self._set(runs, self._collate(runs))


class InPieces(Dataset):
    """Takes the place of a loader's dataset, so that one fetch gives all the micro-batches of a shard. It is otherwise
    that dataset."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        vars(self).update(_dataset=dataset, _collate=collate)
        if has_state(dataset):  # a check against a `Protocol` does not ask `__getattr__`
            vars(self).update(state_dict=dataset.state_dict, load_state_dict=dataset.load_state_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dataset"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, runs: Sequence[list[Any]]) -> list[Any]:
        return [self._collate(samples_at(self._dataset, run)) for run in runs]


def samples_at(dataset: Any, indices: list[Any]) -> Any:
    return dataset.__getitems__(indices) if getattr(dataset, "__getitems__", None) else [dataset[i] for i in indices]


def as_is(batch: Any) -> Any:
    return batch
