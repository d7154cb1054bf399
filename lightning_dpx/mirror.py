"""A follower's copy of the user's module, kept in step with it.

`deepcopy` would copy too much (datasets, loggers), fail on too much (`weight_norm`, locks), and say nothing of later
changes. A mirror instead links each module, container and tensor to its twin, and shares everything else.
"""

import copy
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import is_
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_dpx._private.autograd import copy_all, gradient_hooks, version
from lightning_dpx._private.metrics import METRICS, clone
from lightning_dpx._private.modules import BUFFERS, HOOKS, NOT_COPIED, OWN_ATTRIBUTES
from lightning_dpx.gradients.flat import moved

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, set, type, torch.dtype, torch.Size})
_DICTS = (dict, OrderedDict, defaultdict)
# Past this many items, a list's further items and a dict as a whole are shared, so that a step's cost stays bounded.
_MOST_ITEMS = 256
# A larger tensor that is not on the module's device is data, and is shared.
_MOST_STRAY_BYTES = 1 << 20


def _alike(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class _Link:
    """Ties one of the primary's objects to its twin. A link lives as long as the links of its containers do."""

    def __init__(self, source: Any, twin: Any) -> None:
        self.source, self.twin = source, twin
        self.children: list[_Link] = []


class _Weight(_Link):
    """A parameter or buffer. It is copied before every step, since an edit through `.data` leaves no sign."""

    hooks = 0


class _Value(_Link):
    """Any other tensor."""

    versions = (0, 0)

    def changed(self) -> bool:
        return self.versions != (version(self.source), version(self.twin))

    def sync(self, mirror: "Mirror") -> None:
        self.twin.data = self.source.detach().to(self.twin.device, copy=True)
        self.versions = (version(self.source), version(self.twin))


class _Dict(_Link):
    #: "attributes" for an object's `__dict__`, the name of one of `nn.Module`'s own dicts, or "" for the user's.
    role = ""

    def __init__(self, source: Any, twin: Any) -> None:
        super().__init__(source, twin)
        self.seen: dict[Any, Any] = {}
        self.given: dict[Any, Any] = {}
        self._own: dict[Any, Any] = {}

    def changed(self) -> bool:
        return not (
            _alike([*self.source, *self.source.values()], [*self.seen, *self.seen.values()])
            and _alike(list(self.twin.values()), list(self.given.values()))
        )

    def sync(self, mirror: "Mirror") -> None:
        children: list[_Link] = []
        fresh = {}
        for key, value in self.source.items():
            if self.role == "attributes" and key in NOT_COPIED:
                fresh[key] = self.twin.get(key)
            elif key in self._own and self._own[key] is value and key in self.twin:
                fresh[key] = self.twin[key]
            else:
                role = key if self.role == "attributes" and key in OWN_ATTRIBUTES else ""
                fresh[mirror.twin(key, children)] = mirror.twin(value, children, role, within=self.role)
        self.twin.clear()
        self.twin.update(fresh)
        self.children, self.seen, self.given = children, dict(self.source), fresh

    def collect(self, mirror: "Mirror") -> None:
        if self.role not in ("", "attributes"):
            return
        self._own = {key: value for key, value in self._own.items() if self.source.get(key) is value}
        for key, value in self.twin.items():
            if isinstance(key, Tensor) or (key in self.given and self.given[key] is value):
                continue
            theirs = self.source.get(key)
            if key not in self.given and type(value) is list and type(theirs) is list:
                theirs.extend(mirror.brought_home(value))
            elif key not in self.given and key not in self.source and (not self.role or type(value) is list):
                self.source[key] = mirror.brought_home(value)
            elif isinstance(value, Tensor | tuple) and theirs is not self.seen.get(key):
                self._own[key] = theirs  # both steps assigned it, as with a recurrent state: each keeps its own


class _List(_Link):
    def __init__(self, source: Any, twin: Any) -> None:
        super().__init__(source, twin)
        self._length = 0
        self._seen: list[Any] = []
        self._given: list[Any] = []

    @staticmethod
    def _ends(items: list[Any]) -> list[Any]:
        return items[:_MOST_ITEMS] + items[-1:]

    def changed(self) -> bool:
        if not len(self.source) == len(self.twin) == self._length:
            return True
        return not (_alike(self._ends(self.source), self._seen) and _alike(self._ends(self.twin), self._given))

    def sync(self, mirror: "Mirror") -> None:
        source, twin, length = self.source, self.twin, self._length
        if 0 < length <= min(len(source), len(twin)) and source[length - 1] is self._seen[-1]:
            twin[length:] = source[length:]
        else:
            twin[:] = source
        head = len(source) if source and isinstance(source[0], nn.Module | nn.Parameter) else _MOST_ITEMS
        children: list[_Link] = []
        twin[:head] = [mirror.twin(item, children) for item in source[:head]]
        self.children, self._length = children, len(source)
        self._seen, self._given = self._ends(source), self._ends(twin)

    def collect(self, mirror: "Mirror") -> None:
        if len(self.twin) > self._length:
            self.source.extend(mirror.brought_home(self.twin[self._length :]))
            del self.twin[self._length :]


class _Whole(_Link):
    """A metric or a scripted module, whose insides are its own business."""

    def changed(self) -> bool:
        return self.source.training != self.twin.training

    def sync(self, mirror: "Mirror") -> None:
        for source, twin in zip(self.source.modules(), self.twin.modules()):
            twin.training = source.training


class Mirror:
    def __init__(self, root: Any, home: torch.device, device: torch.device, shared: tuple[type, ...] = ()) -> None:
        """Objects of the `shared` types are never copied."""
        self._home, self.device = home, device
        self._shared = (Dataset, DataLoader, types.ModuleType, types.FunctionType, type, *shared)
        self._links: weakref.WeakValueDictionary[int, _Link] = weakref.WeakValueDictionary()
        self._roots: list[_Link] = []
        #: Dicts that have never changed are checked together, in one sweep. All else is checked link by link.
        self._cold: list[_Dict] = []
        self._hot: weakref.WeakSet[Any] = weakref.WeakSet()
        self._weights: list[_Weight] | None = None
        with torch.inference_mode(False), torch.no_grad():
            self.root = self.twin(root, self._roots)
            for part in self.root.modules() if isinstance(self.root, nn.Module) else ():
                if isinstance(part, nn.RNNBase):
                    part.flatten_parameters()
        self._cold = [link for link in self._hot if isinstance(link, _Dict)]
        self._hot -= set(self._cold)
        self._freeze()

    def twin_of(self, value: Any) -> Any:
        """The twin of an object that the mirror may not have met yet. It is kept from now on."""
        link = self._links.get(id(value))
        with torch.inference_mode(False), torch.no_grad():
            return self.twin(value, self._roots) if link is None else link.twin

    def wholes(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(link.source, link.twin) for link in self._hot if isinstance(link, _Whole)]

    def twin(self, value: Any, children: list[_Link], role: str = "", within: str = "") -> Any:
        """What stands for `value` in the copy. `children` gets the links that this depends on."""
        kind = type(value)
        if kind in _ATOMS:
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
                items = [self.twin(item, children) for item in value] if len(value) <= _MOST_ITEMS else value
                if all(map(is_, items, value)):
                    return value
                return kind(*items) if hasattr(kind, "_fields") else kind(items)
            if callable(value) and (rebound := self._rebound(value, children, is_hook=within in HOOKS)) is not None:
                return rebound
            link = self._link(value, role, within)
        children.append(link)
        return link.twin

    def _rebound(self, value: Any, children: list[_Link], is_hook: bool) -> Any:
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

    def _link(self, value: Any, role: str, within: str) -> _Link:
        link: Any
        if isinstance(value, Tensor):
            return self._link_tensor(value, is_weight=isinstance(value, nn.Parameter) or within == BUFFERS)
        if isinstance(value, (*METRICS, torch.jit.ScriptModule)):
            return self._link_whole(value)
        if type(value) is list:
            link = _List(value, [])
        elif type(value) in _DICTS and (role or len(value) <= _MOST_ITEMS or _holds_state(value, self._shared)):
            link = _Dict(value, copy.copy(value))
            link.role = role
        elif isinstance(value, nn.Module) or (
            not isinstance(value, dict) and _holds_state(value, self._shared) and hasattr(value, "__dict__")
        ):
            twin = (
                object.__new__(type(value))
                if isinstance(value, nn.Module | torch.optim.Optimizer)
                else copy.copy(value)
            )
            owner = self._links[id(value)] = _Link(value, twin)
            link = _Dict(vars(value), vars(twin))
            link.role = "attributes"
            owner.children.append(link)
            self._hot.add(link)
            link.sync(self)
            return owner
        else:
            link = self._links[id(value)] = _Link(value, value)
            return link
        self._links[id(value)] = link
        self._hot.add(link)
        link.sync(self)
        return link

    def _link_tensor(self, value: Tensor, is_weight: bool) -> _Link:
        link: _Link
        at_home = value.device == self._home
        if not is_weight and (value.layout != torch.strided or (not at_home and value.nbytes > _MOST_STRAY_BYTES)):
            link = _Link(value, value.to(self.device) if at_home else value)
        else:
            twin = value.detach().to(self.device if at_home else value.device, copy=True)
            if isinstance(value, nn.Parameter):
                twin = nn.Parameter(twin, value.requires_grad)
                vars(twin).update(vars(value))
            if is_weight or (value.is_leaf and value.requires_grad):
                link, self._weights = _Weight(value, twin), None
            else:
                link = _Value(value, twin)
                link.versions = (version(value), version(twin))
                self._hot.add(link)
        self._links[id(value)] = link
        return link

    def _link_whole(self, value: nn.Module) -> _Link:
        link = self._links[id(value)] = _Whole(value, clone(value).to(self.device))
        pairs = zip(chain(value.parameters(), value.buffers()), chain(link.twin.parameters(), link.twin.buffers()))
        link.children = [self._links.setdefault(id(source), _Weight(source, twin)) for source, twin in pairs]
        link.children += [
            self._links.setdefault(id(a), _Link(a, b)) for a, b in zip(value.modules(), link.twin.modules())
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
        if not _alike(_items(self._sources), self._seen):
            self._thaw()
        with torch.inference_mode(False), torch.no_grad():
            for link in [link for link in self._hot if link.changed()]:
                if isinstance(link, _Dict) and not link.role and len(link.source) > _MOST_ITEMS >= len(link.seen):
                    self._relink(link)
                else:
                    link.sync(self)
                if isinstance(link, _Dict) and link.role == BUFFERS:
                    self._weights = None

    def _relink(self, grown: _Dict) -> None:
        """A dict has outgrown copying, so whatever holds it looks at it afresh."""
        self._links.pop(id(grown.source), None)
        self._hot.discard(grown)
        for link in [*self._cold, *self._hot]:
            if grown in link.children:
                link.sync(self)
        self._freeze()

    def _weight_links(self) -> list[_Weight]:
        if self._weights is None:
            self._weights = [link for link in self._links.values() if isinstance(link, _Weight)]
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
                if source.shape != twin.shape or source.dtype != twin.dtype or source.is_sparse:
                    twin.data = source.data.to(twin.device, copy=True)
                elif source.device == self._home:
                    sources.append(source.data)
                    twins.append(twin.data)
                else:
                    twin.data.copy_(source.data)
                if only is None and twin.is_leaf and source.is_leaf:
                    twin.requires_grad = source.requires_grad
                    if source.requires_grad and len(hooks := gradient_hooks(source)) > link.hooks:
                        for hook in islice(hooks, link.hooks, None):
                            twin.register_hook(hook)
                        link.hooks = len(hooks)
            copy_all(twins, moved(sources, self.device))

    def collect(self) -> None:
        """Add to the primary's lists and dicts what the follower has added to its own."""
        if not _alike(_values(self._twins), self._given):
            self._thaw()
        for link in list(self._hot):
            if isinstance(link, _List) or (isinstance(link, _Dict) and link.changed()):
                link.collect(self)

    def brought_home(self, value: Any) -> Any:
        """`value`, with every tensor that is on the follower's device moved to the primary's."""
        if self.device == self._home:
            return value
        return apply_to_collection(
            value, Tensor, lambda x: x.to(self._home) if x.device == self.device else x, allow_frozen=True
        )


def _values(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, filter(None, dicts))))


def _items(dicts: list[dict[Any, Any]]) -> list[Any]:
    """Keys too, since pruning renames a parameter and keeps the tensor."""
    filled = list(filter(None, dicts))
    return [*chain.from_iterable(map(dict.keys, filled)), *_values(filled)]


def _holds_state(value: Any, shared: tuple[type, ...], depth: int = 4) -> bool:
    """Whether there are modules or tensors near the top of `value`. Of a large dict, only weights count."""
    if isinstance(value, Tensor | nn.Module):
        return True
    if not depth or isinstance(value, shared):
        return False
    if isinstance(value, dict) and len(value) > _MOST_ITEMS:
        return any(isinstance(part, nn.Module | nn.Parameter) for part in next(iter(value.items())))
    if isinstance(value, dict):
        parts: Iterable[Any] = value.values()
    else:
        parts = value[:8] if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return any(type(part) not in _ATOMS and _holds_state(part, shared, depth - 1) for part in parts)
