"""Keeping DDP's buffers in step without broadcasting all of them before every batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx.compat.modules import is_norm, own_buffers, shared_state
from lightning_dpx.distributed.processes import ProcessGroup

# Broadcast every buffer for this many steps, until the headers have shown which ones a step or its hooks modify.
_SUSPECT_STEPS = 2


class Buffers:
    """Decides which buffers to broadcast, and when.

    Running statistics are left to each rank until evaluation, since training never reads them. Any other buffer is
    broadcast before each step once some rank has seen it change. On CUDA all of those are, because looking for a
    change would wait for the device and a broadcast does not. A buffer whose shape differs by rank is a cache, and is
    left alone.
    """

    def __init__(self, module: nn.Module, group: ProcessGroup, on_host: bool) -> None:
        self._module, self._group, self._on_host = module, group, on_host
        self._names: set[tuple[str, str]] = set()
        self._slots: list[tuple[dict[str, Tensor | None], str]] = []
        self._read_in_steps: list[int] = []
        self._constant: dict[int, Tensor | None] = {}
        self._caches: set[int] = set()
        self._shapes_unsure = True
        self._suspect_steps, self._source = _SUSPECT_STEPS, 0

    def after_hooks(self) -> None:
        """Hooks between epochs may have edited buffers, or registered new ones, as pruning does."""
        self._suspect_steps = max(1, self._suspect_steps)
        shared = set(shared_state(self._module, self._module.named_buffers()))
        new = {
            (path, name): part
            for path, part in self._module.named_modules()
            for name, buffer in own_buffers(part).items()
            if (path, name) not in self._names and (buffer is None or buffer in shared)
        }
        first, *others = self._group.all_gather_checked("the buffers' names", list(new))
        everywhere = set(first).intersection(*others)
        for path, name in filter(everywhere.__contains__, first):
            part, k = new[path, name], len(self._slots)
            self._names.add((path, name))
            self._slots.append((own_buffers(part), name))
            if not is_norm(part):
                self._read_in_steps.append(k)
                self._constant.update({k: _copy(self._get(k))} if self._on_host else {})

    def _get(self, k: int) -> Tensor | None:
        owner, name = self._slots[k]
        return owner.get(name)

    def _shapes(self) -> list[tuple[int, ...]]:
        return [(-1,) if (buffer := self._get(k)) is None else tuple(buffer.shape) for k in self._read_in_steps]

    def changes(self) -> tuple[list[int], int]:
        """For a header: the buffers that have changed for the first time, and a hash of all shapes."""
        return [k for k, copy in self._constant.items() if not _same(self._get(k), copy)], hash(tuple(self._shapes()))

    def note_changes(self, ranks: Iterable[Any]) -> None:
        changed, shapes = zip(*ranks)
        for k in set().union(*changed):
            self._constant.pop(k, None)
        self._shapes_unsure |= bool(self._caches) or len(set(shapes)) > 1

    def before_step(self, counts: tuple[int, ...]) -> None:
        suspect, self._suspect_steps = self._suspect_steps > 0, self._suspect_steps - 1
        self._shapes_unsure |= suspect
        self._share(self._source, [k for k in self._read_in_steps if suspect or k not in self._constant])
        self._source = next(rank for rank, samples in enumerate(counts) if samples)

    def before_evaluation(self) -> None:
        """Give every rank the buffers that get saved."""
        self._shapes_unsure, self._suspect_steps = True, max(1, self._suspect_steps)
        if self._source:
            self._share(self._source, self._read_in_steps)
        self._share(0, list(range(len(self._slots))))
        self._shapes_unsure = True

    def after_training(self, share: bool) -> None:
        """The hooks that end training may fold buffers into the weights, as pruning does."""
        self.after_hooks()
        self._shapes_unsure = True
        self._share(self._source, self._read_in_steps if share else [])

    def _share(self, source: int, due: list[int]) -> None:
        if due and self._read_in_steps and self._shapes_unsure:
            ranks = self._group.all_gather_checked("the buffers' shapes", self._shapes())
            self._caches = {k for k, shapes in zip(self._read_in_steps, zip(*ranks)) if len(set(shapes)) > 1}
            self._shapes_unsure = False
        buffers = (self._get(k) for k in due if k not in self._caches)
        self._group.broadcast_tensors(source, [buffer for buffer in buffers if buffer is not None])


def _copy(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or buffer.layout != torch.strided else buffer.detach().clone()


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.layout != torch.strided or torch.equal(a, b)
