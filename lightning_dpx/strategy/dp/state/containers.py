"""The ties between the original module's dicts and lists and a replica's copies of them."""

from collections import deque
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_dpx.compat.metrics import metrics_in
from lightning_dpx.compat.modules import NOT_COPIED
from lightning_dpx.nested import leaves
from lightning_dpx.strategy.dp.state.kinds import ATOMS, MOST_ITEMS, holds_tensors
from lightning_dpx.strategy.dp.state.links import Link, Linker, alike

_ABSENT = object()


class DictLink(Link):
    """What a step assigns stays the replica's own, until the original's entry is assigned outside a step."""

    def __init__(self, source: Any, twin: Any, name: Any, role: str = "", owner: type | None = None) -> None:
        """`role` is "attributes" for the `__dict__` of an object of the class `owner`, the name of one of
        `nn.Module`'s own dicts, or "" for a dict of the user's."""
        super().__init__(source, twin, name)
        self.role, self._owner = role, owner
        #: What the source and the twin held when they were last looked at.
        self.seen: dict[Any, Any] = {}
        self.given: dict[Any, Any] = {}
        self.children = {}

    @property
    def _keeps_own(self) -> bool:
        """Parameters, buffers, submodules and hooks are always the original's."""
        return self.role in ("", "attributes")

    def changed(self) -> bool:
        return not (
            alike([*self.source, *self.source.values()], [*self.seen, *self.seen.values()])
            and alike(list(self.twin.values()), list(self.given.values()))
        )

    def follow(self, linker: Linker) -> None:
        if not self.changed():
            return
        children, fresh = {}, {}
        keep = self.twin if self._keeps_own else {}
        for key, value in self.source.items():
            links: list[Link] = []
            own_key = key if type(key) in ATOMS else linker.twin(key, links)
            if self.role == "attributes" and key in NOT_COPIED:
                fresh[key] = self.twin.get(key)
            elif not self._keeps_own or self.seen.get(key, _ABSENT) is not value:
                fresh[own_key] = linker.twin(value, links, key if self.role else self.name, within=self.role)
            elif own_key in keep:
                fresh[own_key], links = keep[own_key], self.children.get(key, links)
            if links:
                children[key] = links
        if others := [key for key in keep if key not in fresh]:
            deleted = {linker.twin(key, []) for key in self.seen.keys() - self.source.keys()}
            fresh.update({key: keep[key] for key in others if key not in deleted})
        self.twin.clear()
        self.twin.update(fresh)
        self.children, self.seen, self.given = children, dict(self.source), fresh

    def settle(self, linker: Linker) -> None:
        if not self.changed():
            return
        for key, value in self.twin.items():
            before = self.given.get(key, _ABSENT)
            if before is value or (self.role == "attributes" and key in NOT_COPIED):
                continue
            if isinstance(value, nn.Module) and any(getattr(m, "update_called", False) for m in metrics_in([value])):
                raise RuntimeError(
                    f"Your step creates the metric {key!r}, and DP cannot join the ones that its replicas have each"
                    " made. Create it in `__init__`, in `setup`, or in a hook such as `on_validation_batch_start`."
                )
            if self._keeps_own and not isinstance(key, Tensor | nn.Module):
                self._settle_entry(linker, key, before, value)
        if self._keeps_own:
            self.seen, self.given = dict(self.source), dict(self.twin)

    def _settle_entry(self, linker: Linker, key: Any, before: Any, value: Any) -> None:
        """The replica's step has assigned `value`."""
        name, links = key if self.role else self.name, []  # type: ignore[var-annotated]
        if before is _ABSENT and self._collects(key, value):
            if key not in self.source:
                self.source[key] = value.copy()
                self.source[key].clear()
            linker.pair(self.source[key], value, links, name, was_empty=True)
        elif self.source.get(key, _ABSENT) is not self.seen.get(key, _ABSENT):
            linker.pair(self.source.get(key), value, links, name)
        if not self.role and key not in self.source:
            linker.note_dropped(name, certain=True)
        elif self.role and _may_add_up(before, value):
            linker.note_dropped(name)
        self.children[key] = links

    def _collects(self, key: Any, value: Any) -> bool:
        """A list under a new name counts as an empty one that the step has appended to, unless it is a cache."""
        if isinstance(value, dict):
            return any(self._collects(None, part) for part in value.values())
        cached = isinstance(getattr(self._owner, str(key), None), cached_property)
        is_list = type(value) is list and not cached
        return is_list and not any(isinstance(leaf, nn.Parameter | nn.Module) for leaf in leaves(value[:1]))


def _may_add_up(before: Any, value: Any) -> bool:
    """Whether an assignment looks like a count or a collection of results, and is worth a warning."""
    if isinstance(value, Tensor):
        return not value.dim() or (isinstance(before, Tensor) and value.numel() > before.numel())
    return type(value) in (int, float) or (type(value) is type(before) is list and len(value) > len(before))


class ListLink(Link):
    """What a step appends goes to the original's list, and from there to every replica's."""

    def __init__(self, source: Any, twin: Any, name: Any) -> None:
        super().__init__(source, twin, name)
        #: What the source and the twin held when they were last looked at.
        self.seen: list[Any] = []
        self.given: list[Any] = []
        #: How many of the source's items steps have put there, if the replica's are among them.
        self._collected = 0

    def follow(self, linker: Linker) -> None:
        source, before = _listed(self.source), self.children
        if not _begins_with(source, self.seen):
            self.children, self.seen, self.given, self._collected = [], [], [], 0
        elif len(source) == len(self.seen):
            return
        for position in range(len(self.seen), len(source)):
            item = source[position]
            if position < MOST_ITEMS or (position >= self._collected and holds_tensors(item)):
                self.given.append(linker.twin(item, self.children, self.name))
            else:
                self.given.append(linker.to_own_device(item) if position < self._collected else item)
            self.seen.append(item)
        del before  # which has kept the links of the items that are still there
        self._set_twin(self.given)

    def _set_twin(self, items: list[Any]) -> None:
        self.twin[:] = items

    def _appended(self) -> list[Any] | None:
        """What the replica's step has appended, or None if it has made another change."""
        return self.twin[len(self.given) :] if _begins_with(self.twin, self.given) else None

    def settle(self, linker: Linker) -> None:
        if (appended := self._appended()) is None:
            self.keep_own(linker)
        elif appended:
            self.source.extend(linker.to_root_device(appended))
            self._set_twin(self.given)
            self._collected = len(self.source)

    def keep_own(self, linker: Linker) -> None:
        if self._collected and len(self.twin) > len(self.given):
            raise RuntimeError(
                f"Your step adds to `{self.name}` in another way than by appending. DP joins what replicas append"
                " to a list, and has done so for this one. Use `append` or `extend`, and reorder it in a hook."
            )
        source, twin, before = _listed(self.source), _listed(self.twin), self.children
        self.children = []
        for theirs, own in zip(source, twin) if len(source) == len(twin) else ():
            linker.pair(theirs, own, self.children, self.name)
        del before  # which has kept the links of the items that are still there
        self.seen, self.given, self._collected = list(source), list(twin), 0


class RecordingDeque(deque[Any]):
    """A replica's copy of a deque. A full one keeps its length, so what is appended has to be noted as it comes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.appended: list[Any] = []

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        super().extend(items := list(items))
        self.appended += items

    def __iadd__(self, items: Iterable[Any]) -> "RecordingDeque":
        self.extend(items)
        return self


class DequeLink(ListLink):
    """As for a list."""

    def _set_twin(self, items: list[Any]) -> None:
        self.twin.clear()
        deque.extend(self.twin, items)

    def _appended(self) -> list[Any] | None:
        appended, self.twin.appended = self.twin.appended, []
        return appended if alike(self.twin, deque([*self.given, *appended], self.twin.maxlen)) else None


def _listed(items: Any) -> list[Any]:
    return items if isinstance(items, list) else list(items)


def _begins_with(items: list[Any], start: list[Any]) -> bool:
    """Past the first items this compares by `==`, which passes over identical objects many times as fast as `is`."""
    head = min(len(start), MOST_ITEMS)
    try:
        return alike(items[:head], start[:head]) and (head == len(start) or items[: len(start)] == start)
    except (RuntimeError, ValueError):  # two different tensors or arrays
        return False
