"""The ties between the original module's objects and a replica's copies of them, for all but containers."""

import copy
import pickle
import random
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import is_
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_dpx.compat.autograd import gradient_hooks, version

#: What holds a hook, as opposed to "attributes", the name of one of `nn.Module`'s own dicts, or "" for a container.
HOOK = "hook"


def alike(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class Linker(Protocol):
    """What a link asks of the replica that it belongs to."""

    def twin(self, value: Any, links: list["Link"], name: Any = "", within: str = "") -> Any: ...

    def pair(self, source: Any, twin: Any, links: list["Link"], name: Any, *, was_empty: bool = False) -> None: ...

    def to_root_device(self, value: Any) -> Any: ...

    def to_own_device(self, value: Any) -> Any: ...

    def note_dropped(self, name: Any, *, certain: bool = False) -> None: ...


class Link:
    """Ties one of the original's objects to its twin. A link lives as long as the links of its containers do."""

    def __init__(self, source: Any, twin: Any, name: Any = "") -> None:
        self.source, self.twin, self.name = source, twin, name
        self.children: Any = []

    def follow(self, linker: Linker) -> None:
        """Before a step: give the twin whatever has been changed in the source since the last one."""

    def settle(self, linker: Linker) -> None:
        """After a step: note how it has left both, so that its changes stay each replica's own."""


class WeightLink(Link):
    """A parameter or buffer. It is copied before every step, since an edit through `.data` leaves no sign."""

    #: The source's gradient hooks, and the handles of their twins on the twin.
    _hooks: tuple[list[Any], list[Any]] = ([], [])

    def follow_hooks(self, linker: Linker) -> None:
        if not alike(hooks := gradient_hooks(self.source), self._hooks[0]):
            for handle in self._hooks[1]:
                handle.remove()
            self.children = []
            twins = [linker.twin(hook, self.children, within=HOOK) for hook in hooks]
            self._hooks = (hooks, [self.twin.register_hook(hook) for hook in twins])


class TensorLink(Link):
    """Any other tensor. An edit through `.data` leaves its version as it was, so a small one's values count too."""

    def __init__(self, source: Tensor, twin: Tensor, name: Any, by_value: bool) -> None:
        super().__init__(source, twin, name)
        self._by_value, self._versions = by_value, (version(source), version(twin))
        #: Once a step has edited either in place: what the source held after the latest step.
        self._after_step: Tensor | None = None

    def follow(self, linker: Linker) -> None:
        source, twin, before = self.source.detach(), self.twin, self._after_step
        if version(self.source) != self._versions[0] or (
            self._by_value and (before is None or before.shape != source.shape)
        ):
            twin.data, self._after_step = source.to(twin.device, copy=True), None
        elif before is not None and twin.shape == source.shape:  # on the device, so that the host does not wait
            same = ((source == before) | (source.isnan() & before.isnan())).all()
            twin.data = torch.where(same.to(twin.device), twin.detach(), source.to(twin.device))
        self._versions = (version(self.source), version(twin))

    def settle(self, linker: Linker) -> None:
        versions = (version(self.source), version(self.twin))
        if versions[1] != self._versions[1]:
            linker.note_dropped(self.name)
        if self._by_value and (versions != self._versions or self._after_step is not None):
            self._after_step = self.source.detach().clone()
        self._versions = versions


class _Access(NamedTuple):
    """How to read an object's state as a value that can be compared, and how to give one object another's state."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


#: The classes whose state is hidden from Python's attributes.
STATEFUL: dict[type, _Access] = {
    torch.Generator: _Access(lambda g: g.get_state().numpy().tobytes(), lambda to, g: to.set_state(g.get_state())),
    random.Random: _Access(random.Random.getstate, lambda to, g: to.setstate(g.getstate())),
    np.random.Generator: _Access(
        lambda g: pickle.dumps(g.bit_generator.state),
        lambda to, g: setattr(to.bit_generator, "state", g.bit_generator.state),
    ),
    np.random.RandomState: _Access(
        lambda g: pickle.dumps(g.get_state(legacy=False)), lambda to, g: to.set_state(g.get_state(legacy=False))
    ),
    np.ndarray: _Access(np.ndarray.tobytes, np.copyto),
    set: _Access(frozenset, lambda to, items: (to.intersection_update(items), to.update(items))),
}


class StateLink(Link):
    """A random generator, an array or a set."""

    def __init__(self, source: Any, name: Any, device: torch.device | None = None) -> None:
        """`device` is where a `torch.Generator`'s twin belongs."""
        self._read, self._write = STATEFUL[type(source)]
        twin = torch.Generator(device) if device else copy.deepcopy(source) if type(source) is not set else set()
        super().__init__(source, twin, name)
        self._write(twin, source)
        self._seen = self._read(source)

    def follow(self, linker: Linker) -> None:
        if (state := self._read(self.source)) != self._seen:
            self._write(self.twin, self.source)
            self._seen = state

    def settle(self, linker: Linker) -> None:
        before, self._seen = self._seen, self._read(self.source)
        if isinstance(self.source, np.ndarray | set) and self._read(self.twin) not in (before, self._seen):
            linker.note_dropped(self.name)


class HookLink(Link):
    """A hook that is a function. Its twin captures the twins of what it captures, so that a mask is on the replica's
    device, and what the hook stores on `self` is stored on that replica."""

    def __init__(self, source: types.FunctionType) -> None:
        cells = tuple(types.CellType() for _ in source.__closure__ or ())
        super().__init__(source, types.FunctionType(source.__code__, source.__globals__, source.__name__, None, cells))
        self._seen: list[Any] = []

    def follow(self, linker: Linker) -> None:
        source, twin, filled = self.source, self.twin, []
        for theirs, own in zip(source.__closure__ or (), twin.__closure__ or ()):
            with suppress(ValueError):  # the variable has no value yet
                filled.append((own, theirs.cell_contents))
        if not alike(captured := [source.__defaults__, source.__kwdefaults__, *(x for _, x in filled)], self._seen):
            self._seen, links = captured, []  # type: ignore[var-annotated]
            twin.__defaults__, twin.__kwdefaults__, *values = (linker.twin(x, links, within=HOOK) for x in captured)
            for (cell, _), value in zip(filled, values):
                cell.cell_contents = value
            self.children = links


class WholeLink(Link):
    """A metric or a scripted module, whose insides are its own business."""

    def follow(self, linker: Linker) -> None:
        if self.source.training != self.twin.training:
            for source, twin in zip(self.source.modules(), self.twin.modules()):
                twin.training = source.training
