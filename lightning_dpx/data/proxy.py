"""What Lightning iterates in place of the user's loader."""

import copy
from collections.abc import Callable, Iterator
from inspect import signature
from typing import Any

from torch.utils.data import DataLoader

from lightning_dpx.compat.loaders import attributes_of, has_state, is_plain_batch_sampler, stop_workers
from lightning_dpx.data.sampler import SamplerWrapper
from lightning_dpx.data.source import Source

# The attributes that a source is built around.
_SETTINGS = frozenset(signature(DataLoader).parameters)
_ABSENT = object()


class LoaderProxy:
    """The user's loader, the view of it that the Trainer shows, and the copy that fetches behave as one loader: an
    attribute that is set on any of them reaches the others before the next pass."""

    def __init__(self, original: Any, build: Callable[[Any], Source]) -> None:
        self.original, self._build = original, build
        self.source = build(original)
        self._remember()
        self._kept: dict[str, Any] | None = None
        # Lightning looks for these on a loader: to call `set_epoch`, to size the data, and to save its position.
        for name in ("sampler", "batch_sampler", "dataset"):
            setattr(self, name, getattr(original, name, None))
        if has_state(original):
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    @property
    def view(self) -> Any:
        return self.source.view

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        self._kept = None
        return iter(self.source)

    # Edits

    def _remember(self) -> None:
        loaders = (self.original, self.view, self.source.loader) if isinstance(self.original, DataLoader) else ()
        self._seen = [(loader, attributes_of(loader)) for loader in loaders]
        self._batching = _batching(self.original), _batching(self.view)

    def _share_edits(self) -> set[str]:
        edits = {
            name: value
            for loader, seen in self._seen
            for name, value in attributes_of(loader).items()
            if seen.get(name, _ABSENT) is not value
        }
        for loader, _ in self._seen:
            vars(loader).update(edits)
        return set(edits)

    def follow_edits(self) -> None:
        """Before a pass."""
        if (batching := _batching(self.view)) != self._batching[1] and batching and self.view is not self.original:
            (size, drop_last), factor = batching, self.source.sharing.factor
            if size % factor:
                raise ValueError(
                    f"You set the batch size of the Trainer's loader to {size}, the total for {factor} devices."
                    f' Make it a multiple of {factor}, or use `DPXStrategy(batch="global")`.'
                )
            self.original.batch_sampler.batch_size, self.original.batch_sampler.drop_last = size // factor, drop_last
        if self._share_edits() & _SETTINGS or _batching(self.original) != self._batching[0]:
            stop_workers(self.source.loader)
            self.source = self._build(self.original)
        self._remember()

    def close(self) -> Any:
        """End the workers, and return what the Trainer should show from now on."""
        self._share_edits()
        stop_workers(self.source.loader)
        ours = any(isinstance(getattr(self.view, name, None), SamplerWrapper) for name in ("sampler", "batch_sampler"))
        return self.original if ours else self.view

    # Checkpoints

    def position(self) -> dict[str, Any]:
        """Where this process stands in a loader that has a state, after the batch that is being trained on."""
        if self._kept is not None:
            return self._kept
        source = self.source
        return {
            "state": source.loader.state_dict() if source.reader is not None else {},
            "ran_out": source.ran_out,
            "own_data": source.reads_own_data,
            "fetches_per_step": source.fetches_per_step,
        }

    def keep_position(self) -> None:
        """Before a batch is fetched ahead of its step."""
        self._kept = None
        self._kept = copy.deepcopy(self.position())

    def load_finished_pass(self, state: Any) -> None:
        """Load a state so that the next pass is a new one. A loader goes on with the pass that its state was saved in,
        and may need a further, empty one to notice that it has ended. A trial shows how many."""
        source = self.source.reader
        if source is None:
            return
        source.loader.load_state_dict(copy.deepcopy(state))
        empty = next((k for k in range(2) if next(iter(source), _ABSENT) is not _ABSENT), 2)
        source.loader.load_state_dict(state)
        for _ in range(empty):
            next(iter(source), None)
        if not empty:
            iter(source)

    def _state_dict(self) -> Any:
        return self.position()["state"]

    def _load_state_dict(self, state: Any) -> None:
        if self.source.reader is not None:
            self.source.loader.load_state_dict(state)


def _batching(loader: Any) -> tuple[int, bool] | None:
    batches: Any = getattr(loader, "batch_sampler", None)
    return (batches.batch_size, batches.drop_last) if is_plain_batch_sampler(batches) else None
