"""The ties between the primary's objects and their twins, one kind for each kind of object."""

from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lightning_dpx._private.autograd import gradient_hooks, version
from lightning_dpx._private.metrics import metrics_in
from lightning_dpx._private.modules import NOT_COPIED, OWN_ATTRIBUTES, tree_flatten

if TYPE_CHECKING:
    from lightning_dpx.mirror.mirror import Mirror

# Past this many items, a list's further items and a dict as a whole are shared, so that a step's cost stays bounded.
MOST_ITEMS = 256

_ABSENT = object()


def alike(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class Link:
    """Ties one of the primary's objects to its twin. A link lives as long as the links of its containers do."""

    def __init__(self, source: Any, twin: Any) -> None:
        self.source, self.twin = source, twin
        self.children: list[Link] = []


class WeightLink(Link):
    """A parameter or buffer. It is copied before every step, since an edit through `.data` leaves no sign."""

    #: The source's gradient hooks, and the handles of the same hooks on the twin.
    hooks: tuple[list[Any], list[Any]] = ([], [])

    def follow_hooks(self) -> None:
        if not alike(hooks := list(gradient_hooks(self.source)), self.hooks[0]):
            for handle in self.hooks[1]:
                handle.remove()
            self.hooks = (hooks, [self.twin.register_hook(hook) for hook in hooks])


class ValueLink(Link):
    """Any other tensor. One that an attribute holds is copied before every step if it is small, as a weight is."""

    def __init__(self, source: Tensor, twin: Tensor, always: bool) -> None:
        super().__init__(source, twin)
        self._always = always
        self._versions = (version(source), version(twin))
        #: What the twin held before the step.
        self._before: Tensor | None = twin.clone() if always else None

    def changed(self) -> bool:
        return self._always or self._versions != (version(self.source), version(self.twin))

    def sync(self, mirror: "Mirror") -> None:
        self.twin.data = self.source.detach().to(self.twin.device, copy=True)
        self._versions = (version(self.source), version(self.twin))
        self._before = self.twin.clone() if self._always else None

    def collect(self, mirror: "Mirror") -> None:
        """Take over the elements that only the follower has written, as in `self.scores[indices] = ...`."""
        source, before = self.source, self._before
        if (
            before is None
            or version(self.twin) == self._versions[1]
            or not source.shape == self.twin.shape == before.shape
        ):
            return
        written, before = self.twin.detach().to(source.device), before.to(source.device)
        untouched = (source == before) | (source.isnan() & before.isnan())
        source.data.copy_(torch.where(untouched, written, source))


class DictLink(Link):
    #: "attributes" for an object's `__dict__`, the name of one of `nn.Module`'s own dicts, or "" for the user's.
    role = ""
    #: The class of the object whose attributes these are.
    owner: type | None = None

    def __init__(self, source: Any, twin: Any) -> None:
        super().__init__(source, twin)
        self.seen: dict[Any, Any] = {}
        self.given: dict[Any, Any] = {}
        self._own: dict[Any, Any] = {}

    def changed(self) -> bool:
        return not (
            alike([*self.source, *self.source.values()], [*self.seen, *self.seen.values()])
            and alike(list(self.twin.values()), list(self.given.values()))
        )

    def sync(self, mirror: "Mirror") -> None:
        children: list[Link] = []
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
        for key, value in self.twin.items():
            if isinstance(value, nn.Module) and value is not self.given.get(key) and _has_counted(value):
                raise RuntimeError(
                    f"Your step creates the metric {key!r}, and DP cannot join the ones that its replicas have each"
                    " made. Create it in `__init__`, in `setup`, or in a hook such as `on_validation_batch_start`."
                )
        if self.role not in ("", "attributes"):
            return
        self._own = {key: value for key, value in self._own.items() if self.source.get(key) is value}
        for key, value in self.twin.items():
            given = self.given.get(key, _ABSENT)
            if given is value or isinstance(key, Tensor) or (self.role and key in NOT_COPIED):
                continue
            theirs = self.source.get(key, _ABSENT)
            if theirs is self.seen.get(key, _ABSENT):
                if not (self.role and (key.startswith("_") or callable(value))):
                    self.source[key] = mirror.brought_home(value)
            elif given is _ABSENT and isinstance(value, list | dict):
                if not isinstance(getattr(self.owner, str(key), None), cached_property):
                    _merge(theirs, mirror.brought_home(value))
            elif type(value) is type(theirs) is type(given) is list and alike(value[: len(given)][-1:], given[-1:]):
                theirs.extend(mirror.brought_home(value[len(given) :]))  # as in `self.kept = self.kept + [...]`
            else:
                if isinstance(value, Tensor | tuple):
                    self._own[key] = theirs  # both steps assigned it, as with a recurrent state: each keeps its own
                if self.role and _may_add_up(given, value):
                    mirror.overruled.append(key)


def _may_add_up(before: Any, value: Any) -> bool:
    """A number, or a tensor that has grown. The latter may just as well be a recurrent state, so it is not joined."""
    if not isinstance(value, Tensor):
        return type(value) in (int, float)
    return not value.dim() or (isinstance(before, Tensor) and value.numel() > before.numel())


def _has_counted(module: nn.Module) -> bool:
    return any(getattr(metric, "update_called", False) for metric in metrics_in([module]))


def _merge(theirs: Any, own: Any) -> None:
    """Join two containers that the primary and a follower have each made in this step."""
    if isinstance(theirs, list) and isinstance(own, list):
        # One that lists the module's own parts has been built to be kept, and collects nothing.
        if not any(isinstance(leaf, nn.Parameter | nn.Module) for leaf in tree_flatten(own[:1])[0]):
            theirs.extend(own)
    elif isinstance(theirs, dict) and isinstance(own, dict):
        for key, value in own.items():
            if key in theirs:
                _merge(theirs[key], value)
            elif not isinstance(key, Tensor):
                theirs[key] = value


class ListLink(Link):
    def __init__(self, source: Any, twin: Any) -> None:
        super().__init__(source, twin)
        self._length = 0
        self._seen: list[Any] = []
        self._given: list[Any] = []

    @staticmethod
    def _ends(items: list[Any]) -> list[Any]:
        return items[:MOST_ITEMS] + items[-1:]

    def changed(self) -> bool:
        if not len(self.source) == len(self.twin) == self._length:
            return True
        return not (alike(self._ends(self.source), self._seen) and alike(self._ends(self.twin), self._given))

    def sync(self, mirror: "Mirror") -> None:
        source, twin, length = self.source, self.twin, self._length
        if 0 < length <= min(len(source), len(twin)) and source[length - 1] is self._seen[-1]:
            twin[length:] = source[length:]
        else:
            twin[:] = source
        head = len(source) if source and isinstance(source[0], nn.Module | nn.Parameter) else MOST_ITEMS
        children: list[Link] = []
        twin[:head] = [mirror.twin(item, children) for item in source[:head]]
        self.children, self._length = children, len(source)
        self._seen, self._given = self._ends(source), self._ends(twin)

    def collect(self, mirror: "Mirror") -> None:
        if len(self.twin) > self._length:
            self.source.extend(mirror.brought_home(self.twin[self._length :]))
            del self.twin[self._length :]


class WholeLink(Link):
    """A metric or a scripted module, whose insides are its own business."""

    def changed(self) -> bool:
        return self.source.training != self.twin.training

    def sync(self, mirror: "Mirror") -> None:
        for source, twin in zip(self.source.modules(), self.twin.modules()):
            twin.training = source.training
