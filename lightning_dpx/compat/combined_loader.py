"""Lightning's `CombinedLoader`, while it holds proxies in place of the user's loaders."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES

from lightning_dpx.compat.loaders import has_state
from lightning_dpx.compat.loop_hooks import LoopHooks
from lightning_dpx.compat.modules import tree_unflatten
from lightning_dpx.compat.patches import Patch, subclass_of


class ProxyCombinedLoader(CombinedLoader):
    """Iterates our proxies, and shows the user plain loaders."""

    hooks: LoopHooks
    #: The loop's own class of `CombinedLoader`, and the loop if it is the one that trains.
    stock: type
    fit_loop: Any
    #: Set while resuming: a pass has its length, and yields nothing.
    _waiting = False
    #: The loaders with a state, if Lightning fetches a batch ahead, as it does when a pass has no length.
    _read_ahead: tuple[Any, ...] = ()

    @property
    def iterables(self) -> Any:
        return tree_unflatten([getattr(loader, "view", loader) for loader in self._flattened], self._spec)

    def wait(self) -> None:
        self._waiting = True

    def stop_waiting(self) -> None:
        self._waiting = False

    def __iter__(self) -> Any:
        if self._waiting or self._iterator is None:  # or Lightning's teardown would hide an error from `begin_pass`
            self._drop_pass()
        if self._waiting:
            return self
        self.hooks.loaders.begin_pass(self._flattened, self._mode, training=self.fit_loop is not None)
        super().__iter__()
        ahead = isinstance(getattr(self.fit_loop, "_data_fetcher", None), _PrefetchDataFetcher)
        self._read_ahead = tuple(filter(has_state, self._flattened)) if ahead and sized_len(self) is None else ()
        return self

    def __next__(self) -> Any:
        if self._waiting:
            raise StopIteration
        for loader in self._read_ahead:
            loader.keep_position()
        batch = super().__next__()
        if self.fit_loop is not None:
            self.hooks.resume.inside_pass(fetched=True)
        return batch

    def _drop_pass(self) -> None:
        """Keep only what tells Lightning the length of a pass."""
        self._iterator = _SUPPORTED_MODES[self._mode]["iterator"](self._flattened, self._limits)

    def make_plain(self) -> None:
        """Become what Lightning would have left behind."""
        self.flattened = self.hooks.loaders.close(self._flattened)
        if self._iterator is not None:
            self._drop_pass()
        self.__class__ = self.stock
        for name in ("hooks", "stock", "fit_loop", "_waiting", "_read_ahead"):
            vars(self).pop(name, None)


@contextmanager
def combining(loop: Any, hooks: LoopHooks, trains: bool) -> Iterator[None]:
    """Have the loop keep its loaders in our class. Lightning writes into a `CombinedLoader`, so it gets a copy."""
    source = loop._data_source

    def dataloader() -> CombinedLoader:
        loaders: Any = type(source).dataloader(source)
        if isinstance(loaders, CombinedLoader):
            combined: Any = copy.copy(loaders)
        else:
            combined = CombinedLoader(loaders, "max_size_cycle" if trains else "sequential")
        stock = type(combined)
        combined.__class__ = subclass_of(stock, ProxyCombinedLoader)
        vars(combined).update(hooks=hooks, stock=stock, fit_loop=loop if trains else None)
        return combined

    try:
        with Patch.LOADERS.set(source, "dataloader", dataloader):
            yield
    finally:
        if isinstance(loop._combined_loader, ProxyCombinedLoader):
            loop._combined_loader.make_plain()
