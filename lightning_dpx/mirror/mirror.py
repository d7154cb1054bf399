"""A follower's copy of the user's module, kept in step with it.

`deepcopy` would copy too much (datasets, loggers), fail on too much (`weight_norm`, locks), and say nothing of later
changes. A mirror instead links each module, container and tensor to its twin, and shares everything else.
"""

import copy
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx._private.autograd import copy_all, version
from lightning_dpx._private.metrics import METRICS, clone
from lightning_dpx._private.modules import BUFFERS, HOOKS
from lightning_dpx.gradients.flat import moved
from lightning_dpx.mirror.kinds import ATOMS, DICTS, is_copied_dict, is_copied_object, is_plain
from lightning_dpx.mirror.links import MOST_ITEMS, DictLink, Link, ListLink, ValueLink, WeightLink, WholeLink, alike
from lightning_dpx.nested import mapped

# A larger tensor is copied only when its version changes. If it is not on the module's device, it is shared.
_MOST_STRAY_BYTES = 1 << 20


class Mirror:
    def __init__(
        self,
        root: Any,
        home: torch.device,
        device: torch.device,
        shared: tuple[type, ...] = (),
        stand_in: Callable[[Any], Any] = lambda value: None,
    ) -> None:
        """Objects of the `shared` types are never copied, nor are those that `stand_in` returns something for."""
        self._home, self.device, self._shared, self._stand_in = home, device, shared, stand_in
        #: The attributes that both steps had assigned a number or a larger tensor to, at the latest `collect`.
        self.overruled: list[str] = []
        self._links: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()
        self._roots: list[Link] = []
        #: Dicts that have never changed are checked together, in one sweep. All else is checked link by link.
        self._cold: list[DictLink] = []
        self._hot: weakref.WeakSet[Any] = weakref.WeakSet()
        self._weights: list[WeightLink] | None = None
        with torch.inference_mode(False), torch.no_grad():
            self.root = self.twin(root, self._roots)
            for part in self.root.modules() if isinstance(self.root, nn.Module) else ():
                if isinstance(part, nn.RNNBase):
                    part.flatten_parameters()
        self._cold = [link for link in self._hot if isinstance(link, DictLink)]
        self._hot -= set(self._cold)
        self._freeze()

    def twin_of(self, value: Any) -> Any:
        """The twin of an object that the mirror may not have met yet. It is kept from now on."""
        link = self._links.get(id(value))
        with torch.inference_mode(False), torch.no_grad():
            return self.twin(value, self._roots) if link is None else link.twin

    def wholes(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(link.source, link.twin) for link in self._hot if isinstance(link, WholeLink)]

    def twin(self, value: Any, children: list[Link], role: str = "", within: str = "") -> Any:
        """What stands for `value` in the copy. `children` gets the links that this depends on."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind is torch.device:
            return self.device if value == self._home else value
        if kind in weakref.ProxyTypes:
            with suppress(ReferenceError):
                if isinstance(value, nn.Module):
                    return weakref.proxy(self.twin(value.train.__self__, children))  # type: ignore[attr-defined]
            return value
        if (link := self._links.get(id(value))) is None:
            if isinstance(value, tuple):
                items = [self.twin(item, children) for item in value] if len(value) <= MOST_ITEMS else value
                if all(map(is_, items, value)):
                    return value
                return kind(*items) if hasattr(kind, "_fields") else kind(items)
            if callable(value) and (rebound := self._rebound(value, children, is_hook=within in HOOKS)) is not None:
                return rebound
            link = self._link(value, role, within)
        children.append(link)
        return link.twin

    def _rebound(self, value: Any, children: list[Link], is_hook: bool) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.twin(value.__self__, children))
        if isinstance(value, weakref.ref):
            target = value()
            return weakref.ref(self.twin(target, children)) if isinstance(target, Tensor | nn.Module) else value
        if type(value) is partial:
            keywords = {key: self.twin(item, children) for key, item in value.keywords.items()}
            return partial(self.twin(value.func, children), *self.twin(value.args, children), **keywords)
        if is_hook and isinstance(value, types.FunctionType) and value.__closure__:
            # A hook that stores activations on `self` has to store each replica's on that replica.
            cells = tuple(types.CellType(self.twin(cell.cell_contents, children)) for cell in value.__closure__)
            hook = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
            hook.__kwdefaults__ = value.__kwdefaults__
            return hook
        return None

    def _link(self, value: Any, role: str, within: str) -> Link:
        link: Any
        if isinstance(value, Tensor):
            return self._link_tensor(value, within)
        if isinstance(value, (*METRICS, torch.jit.ScriptModule)):
            return self._link_whole(value)
        if type(value) is list:
            link = ListLink(value, [])
        elif type(value) in DICTS and (role or is_copied_dict(value)):
            link = DictLink(value, copy.copy(value))
            link.role = role
        elif (stand_in := self._stand_in(value)) is not None:
            link = self._links[id(value)] = Link(value, stand_in)
            return link
        elif is_copied_object(value, self._shared, is_hook=within in HOOKS):
            twin = object.__new__(type(value)) if is_plain(value) else copy.copy(value)
            owner = self._links[id(value)] = Link(value, twin)
            link = DictLink(vars(value), vars(twin))
            link.role, link.owner = "attributes", type(value)
            owner.children.append(link)
            self._hot.add(link)
            link.sync(self)
            return owner
        else:
            link = self._links[id(value)] = Link(value, value)
            return link
        self._links[id(value)] = link
        self._hot.add(link)
        link.sync(self)
        return link

    def _link_tensor(self, value: Tensor, within: str) -> Link:
        link: Link
        is_weight = isinstance(value, nn.Parameter) or within == BUFFERS
        at_home = value.device == self._home
        if not is_weight and (value.layout != torch.strided or (not at_home and value.nbytes > _MOST_STRAY_BYTES)):
            link = Link(value, value.to(self.device) if at_home else value)
        else:
            twin = value.detach().to(self.device if at_home else value.device, copy=True)
            if isinstance(value, nn.Parameter):
                twin = nn.Parameter(twin, value.requires_grad)
                vars(twin).update(vars(value))
            if is_weight or (value.is_leaf and value.requires_grad):
                link, self._weights = WeightLink(value, twin), None
            else:
                always = within == "attributes" and value.is_leaf and value.nbytes <= _MOST_STRAY_BYTES
                link = ValueLink(value, twin, always)
                self._hot.add(link)
        self._links[id(value)] = link
        return link

    def _link_whole(self, value: nn.Module) -> Link:
        link = self._links[id(value)] = WholeLink(value, clone(value))
        if getattr(value, "device", self._home) == self._home:
            link.twin.to(self.device)
        pairs = zip(chain(value.parameters(), value.buffers()), chain(link.twin.parameters(), link.twin.buffers()))
        link.children = [self._links.setdefault(id(source), WeightLink(source, twin)) for source, twin in pairs]
        link.children += [
            self._links.setdefault(id(a), Link(a, b)) for a, b in zip(value.modules(), link.twin.modules())
        ]
        self._hot.add(link)
        self._weights = None
        return link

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
        """Bring over whatever has changed in the primary's attributes, and undo the follower's own changes."""
        if not alike(_items(self._sources), self._seen):
            self._thaw()
        with torch.inference_mode(False), torch.no_grad():
            for link in [link for link in self._hot if link.changed()]:
                if isinstance(link, DictLink) and not link.role and len(link.source) > MOST_ITEMS >= len(link.seen):
                    self._relink(link)
                else:
                    link.sync(self)
                if isinstance(link, DictLink) and link.role == BUFFERS:
                    self._weights = None

    def _relink(self, grown: DictLink) -> None:
        """A dict has outgrown copying, so whatever holds it looks at it afresh."""
        self._links.pop(id(grown.source), None)
        self._hot.discard(grown)
        for link in [*self._cold, *self._hot]:
            if grown in link.children:
                link.sync(self)
        self._freeze()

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
                        link.follow_hooks()
            copy_all(twins, moved(sources, twins))

    def collect(self) -> None:
        """Add to the primary's lists and dicts what the follower has added to its own."""
        if not alike(_values(self._twins), self._given):
            self._thaw()
        self.overruled = []
        for link in list(self._hot):
            if isinstance(link, ListLink | ValueLink) or (isinstance(link, DictLink) and link.changed()):
                link.collect(self)

    def brought_home(self, value: Any) -> Any:
        """`value`, with every tensor that is on the follower's device moved to the primary's."""
        if self.device == self._home:
            return value
        return mapped(value, Tensor, lambda x: x.to(self._home) if x.device == self.device else x)


def _values(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, filter(None, dicts))))


def _items(dicts: list[dict[Any, Any]]) -> list[Any]:
    """Keys too, since pruning renames a parameter and keeps the tensor."""
    filled = list(filter(None, dicts))
    return [*chain.from_iterable(map(dict.keys, filled)), *_values(filled)]
