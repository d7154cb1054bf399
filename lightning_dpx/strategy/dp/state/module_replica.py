"""A copy of the user's module for another replica.

A replica's Python state is its own, as a DDP rank's is. It starts as a copy, and follows what is changed outside a
step. Of what its steps change, only the items that they append to lists reach the original.

`deepcopy` would copy too much (datasets, loggers), fail on too much (`weight_norm`, locks), and say nothing of later
changes. So each module, container and tensor is linked to its twin, and all else is shared.
"""

import copy
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dpx.compat.autograd import version
from lightning_dpx.compat.metrics import METRICS, clone
from lightning_dpx.compat.modules import BUFFERS, HOOKS, OWN_ATTRIBUTES, parameter_like
from lightning_dpx.distributed.flat import copy_across
from lightning_dpx.nested import mapped, moved
from lightning_dpx.strategy.dp.state.containers import DequeLink, DictLink, ListLink, RecordingDeque
from lightning_dpx.strategy.dp.state.kinds import (
    ATOMS,
    MOST_BYTES,
    MOST_ITEMS,
    holds_tensors,
    is_copied_dict,
    is_copied_object,
    is_dict,
    is_frozen_dataclass,
    is_plain,
)
from lightning_dpx.strategy.dp.state.links import (
    HOOK,
    STATEFUL,
    HookLink,
    Link,
    StateLink,
    TensorLink,
    WeightLink,
    WholeLink,
    alike,
)


class ModuleReplica:
    """Keeps `root`, a copy of a module on `device`, in step with the original, which is on `root_device`."""

    def __init__(
        self,
        module: Any,
        root_device: torch.device,
        device: torch.device,
        stand_in: Callable[[Any], Any] = lambda value: None,
    ) -> None:
        """An object that `stand_in` returns something for is replaced by that."""
        self._root_device, self.device, self._stand_in = root_device, device, stand_in
        self._dropped: dict[str, bool] = {}
        self._links: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self._roots: list[Link] = []
        #: Dicts that have never changed are checked together, in one sweep. All else is checked link by link.
        self._cold: list[DictLink] = []
        self._hot: weakref.WeakSet[Link] = weakref.WeakSet()
        self._weights: list[WeightLink] | None = None
        self.root = self.twin_of(module)
        for part in self.root.modules():
            if isinstance(part, nn.RNNBase):
                with torch.inference_mode(False):
                    part.flatten_parameters()
        self._cold = [link for link in self._hot if isinstance(link, DictLink)]
        self._hot -= set(self._cold)
        self._freeze()

    # Making twins

    def twin_of(self, value: Any) -> Any:
        """The twin of an object that may not have been met yet. It is kept from now on."""
        link = self._links.get(id(value))
        with torch.inference_mode(False), torch.no_grad():
            return self.twin(value, self._roots) if link is None else link.twin

    def twin(self, value: Any, links: list[Link], name: Any = "", within: str = "") -> Any:
        """What stands for `value` in the copy. `links` gets the links that this depends on."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is torch.device:
            return self.device if value == self._root_device else value
        if kind in weakref.ProxyTypes:
            with suppress(ReferenceError):
                if isinstance(value, nn.Module):
                    return weakref.proxy(self.twin(value.train.__self__, links))  # type: ignore[attr-defined]
            return value
        if (link := self._links.get(id(value))) is None:
            within = HOOK if within in HOOKS else within
            if (rebuilt := self._rebuilt(value, links, name, within)) is not None:
                return rebuilt
            link = self._link(value, name, within)
        links.append(link)
        return link.twin

    def _rebuilt(self, value: Any, links: list[Link], name: Any, within: str) -> Any:
        """The twin of something that cannot change, and so needs no link of its own."""
        if isinstance(value, tuple):
            copied = len(value) <= MOST_ITEMS or holds_tensors(value)
            items = [self.twin(item, links, name) for item in value] if copied else value
            if alike(items, value):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if is_frozen_dataclass(value) and not hasattr(value, "__dict__"):
            return mapped(value, (Tensor, nn.Module), lambda part: self.twin(part, links, name))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.twin(value.__self__, links))
        if isinstance(value, weakref.ref):
            target = value()
            return weakref.ref(self.twin(target, links)) if isinstance(target, Tensor | nn.Module) else value
        if type(value) is partial:
            keywords = {key: self.twin(item, links) for key, item in value.keywords.items()}
            return partial(self.twin(value.func, links, name, within), *self.twin(value.args, links), **keywords)
        return None

    def _link(self, value: Any, name: Any, within: str) -> Link:
        kind, own_dict = type(value), within == "attributes" and name in OWN_ATTRIBUTES
        if isinstance(value, Tensor):
            return self._link_tensor(value, name, within)
        if isinstance(value, (*METRICS, torch.jit.ScriptModule)):
            return self._link_whole(value)
        if kind is list:
            return self._add(ListLink(value, [], name))
        if kind is deque:
            return self._add(DequeLink(value, RecordingDeque(maxlen=value.maxlen), name))
        if is_dict(kind) and (own_dict or is_copied_dict(value)):
            (twin := copy.copy(value)).clear()
            return self._add(DictLink(value, twin, name, name if own_dict else ""))
        if isinstance(value, np.ndarray) and (
            kind is not np.ndarray or value.nbytes > MOST_BYTES or value.dtype.hasobject
        ):
            (view := value.view()).flags.writeable = False
            return self._add(Link(value, view))
        if kind in STATEFUL and not own_dict and (kind is not set or len(value) <= MOST_ITEMS):
            return self._add(StateLink(value, name, self.twin(value.device, []) if kind is torch.Generator else None))
        if kind is types.FunctionType and within == HOOK:
            return self._add(HookLink(value))
        if (stand_in := self._stand_in(value)) is not None:
            return self._add(Link(value, stand_in))
        if not is_copied_object(value, is_hook=within == HOOK):
            return self._add(Link(value, value))
        link = self._add(Link(value, object.__new__(kind) if is_plain(value) else copy.copy(value)))
        link.children.append(self._add(DictLink(vars(value), vars(link.twin), name, "attributes", kind)))
        return link

    def _add(self, link: Link, follow: bool = True) -> Link:
        self._links[id(link.source)] = link
        if type(link) is WeightLink:
            self._weights = None
        elif type(link) is not Link:
            self._hot.add(link)
            if follow:
                link.follow(self)
        return link

    def _link_tensor(self, value: Tensor, name: Any, within: str) -> Link:
        twin = value.detach().to(self.twin(value.device, []), copy=True)
        if isinstance(value, nn.Parameter):
            return self._add(WeightLink(value, parameter_like(value, twin)))
        if within == BUFFERS or (value.is_leaf and value.requires_grad):
            return self._add(WeightLink(value, twin))
        by_value = within in ("attributes", HOOK) and value.layout == torch.strided and value.nbytes <= MOST_BYTES
        return self._add(TensorLink(value, twin, name, by_value and value.is_leaf), follow=False)

    def _link_whole(self, value: nn.Module) -> Link:
        link = self._add(WholeLink(value, clone(value)))
        if getattr(value, "device", self._root_device) == self._root_device:
            link.twin.to(self.device)
        weights = zip(chain(value.parameters(), value.buffers()), chain(link.twin.parameters(), link.twin.buffers()))
        for cls, pairs in ((WeightLink, weights), (Link, zip(value.modules(), link.twin.modules()))):
            link.children += [self._links.get(id(a)) or self._add(cls(a, b)) for a, b in pairs]
        return link

    def pair(self, source: Any, twin: Any, links: list[Link], name: Any, *, was_empty: bool = False) -> None:
        """Link what the original's step and this replica's have each made, so that a hook's edits of it are followed.

        With `was_empty`, all that is in the twin's lists counts as appended.
        """
        link: Any = self._links.get(id(source))
        if type(source) is not type(twin) or source is twin or type(source) in ATOMS:
            return
        if link is not None:
            links.append(link)
        elif isinstance(source, tuple):
            for theirs, own in zip(source, twin):
                self.pair(theirs, own, links, name)
        elif isinstance(source, Tensor):
            links.append(self._add(TensorLink(source, twin, name, by_value=False), follow=False))
        elif type(source) is list:
            links.append(link := self._add(ListLink(source, twin, name), follow=False))
            (link.settle if was_empty else link.keep_own)(self)
        elif is_dict(type(source)) or (not isinstance(source, nn.Module) and is_copied_object(source, False)):
            dicts = (source, twin, name) if is_dict(type(source)) else (vars(source), vars(twin), name, "attributes")
            links.append(link := self._add(DictLink(*dicts), follow=False))
            link.given = {} if was_empty else dict.fromkeys(link.twin)
            link.settle(self)

    def to_root_device(self, value: Any) -> Any:
        return moved(value, self.device, self._root_device)

    def to_own_device(self, value: Any) -> Any:
        return moved(value, self._root_device, self.device)

    def note_dropped(self, name: Any, *, certain: bool = False) -> None:
        self._dropped[name] = certain

    def wholes(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(link.source, link.twin) for link in self._hot if isinstance(link, WholeLink)]

    # Around a step

    def _freeze(self) -> None:
        self._sources, self._twins = [link.source for link in self._cold], [link.twin for link in self._cold]
        self._seen = _items([link.seen for link in self._cold])
        self._given = _values(link.given for link in self._cold)

    def _thaw(self) -> None:
        changed = {link for link in self._cold if link.changed()}
        self._hot |= changed
        self._cold = [link for link in self._cold if link not in changed]
        self._freeze()

    def refresh_state(self) -> None:
        """Before a step: follow what has been changed in the original since the last one."""
        if not alike(_items(self._sources), self._seen):
            self._thaw()
        with torch.inference_mode(False), torch.no_grad():
            for link in list(self._hot):
                if isinstance(link, DictLink) and link.role == BUFFERS and link.changed():
                    self._weights = None
                link.follow(self)

    def collect(self) -> dict[str, bool]:
        """After a step: append to the original's lists what it has appended to this replica's.

        Returns the names of what else it has written that may be a result, each with whether it surely is one.
        """
        if not (alike(_values(self._twins), self._given) and alike(_items(self._sources), self._seen)):
            self._thaw()
        self._dropped = {}
        for link in list(self._hot):
            link.settle(self)
        return self._dropped

    def _weight_links(self) -> list[WeightLink]:
        if self._weights is None:
            self._weights = [link for link in self._links.values() if isinstance(link, WeightLink)]
        return self._weights

    def weight_versions(self) -> list[int]:
        return [version(link.source) for link in self._weight_links()]

    def refresh_weights(self, only: set[Tensor] | None = None) -> None:
        links = [link for link in self._weight_links() if only is None or link.source in only]
        # Through `.data`, so that a graph that outlives an optimizer's step stays valid.
        sources, twins = [], []
        with torch.inference_mode(False):
            for link in links:
                source, twin = link.source, link.twin
                if source.shape != twin.shape or source.dtype != twin.dtype or source.layout != torch.strided:
                    if not source.is_sparse_csr:
                        twin.data = source.data.to(twin.device, copy=True)
                else:
                    sources.append(source.data)
                    twins.append(twin.data)
                if only is None and twin.is_leaf and source.is_leaf:
                    twin.requires_grad = source.requires_grad
                    if source.requires_grad:
                        link.follow_hooks(self)
            copy_across(twins, sources)


def _values(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, filter(None, dicts))))


def _items(dicts: list[dict[Any, Any]]) -> list[Any]:
    """Keys too, since pruning renames a parameter and keeps the tensor."""
    filled = list(filter(None, dicts))
    return [*chain.from_iterable(map(dict.keys, filled)), *_values(filled)]
