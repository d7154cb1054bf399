"""The sampler that a copy of the user's loader gets in place of the user's own."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning_dpx.compat.loaders import has_state


class SamplerPass:
    """One pass. It has a state if the pass over the user's sampler has, and that state is the same."""

    def __init__(self, source: Any, transform: Callable[["SamplerPass"], Iterator[Any]]) -> None:
        self.source = source
        self.state_loaded = False
        self._items = transform(self)
        if has_state(source):
            self.state_dict, self.load_state_dict = self.source.state_dict, self._load_state_dict

    def _load_state_dict(self, state: Any) -> None:
        self.source.load_state_dict(state)
        self.state_loaded = True

    def __iter__(self) -> "SamplerPass":
        return self

    def __next__(self) -> Any:
        return next(self._items)


class SamplerWrapper:
    """Yields what `transform` makes of a pass over the user's sampler, and otherwise is that sampler: its attributes
    are read and set there, so a loader that saves or edits its sampler's state finds it."""

    def __init__(
        self, sampler: Any, transform: Callable[[SamplerPass], Iterator[Any]], length: Callable[[], int]
    ) -> None:
        vars(self).update(_wrapped=sampler, _transform=transform, _length=length)
        if has_state(sampler):  # a check against a `Protocol` does not ask `__getattr__`
            vars(self).update(state_dict=sampler.state_dict, load_state_dict=sampler.load_state_dict)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_wrapped"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __iter__(self) -> SamplerPass:
        return SamplerPass(iter(self._wrapped), self._transform)

    def __len__(self) -> int:
        return self._length()
