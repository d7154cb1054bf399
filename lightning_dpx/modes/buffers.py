"""Keeping DDP's buffers in step without broadcasting all of them before every batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx._private.modules import is_norm, own_buffers, shared_state
from lightning_dpx.gradients.processes import ProcessGroup

# Until a header has told of changes made by both a step and its hooks, every buffer is suspected.
_SUSPECT_STEPS = 2


class Buffers:
    """Running statistics are left to each rank until evaluation, since training never reads them. Any other buffer is
    broadcast before each step once some rank has seen it change. On CUDA all of those are, because looking for a
    change would wait for the device and a broadcast does not. A buffer whose shape differs by rank is a cache, and is
    left alone."""

    def __init__(self, module: nn.Module, group: ProcessGroup, on_host: bool) -> None:
        self._group = group
        shared = set(shared_state(module, module.named_buffers()))
        slots = [
            (own_buffers(part), name, is_norm(part))
            for part in module.modules()
            for name, buffer in own_buffers(part).items()
            if buffer is None or buffer in shared
        ]
        self._slots = [(owner, name) for owner, name, _ in slots]
        self._trained = [k for k, (_, _, statistic) in enumerate(slots) if not statistic]
        self._constant = {k: _copy(self._get(k)) for k in self._trained} if on_host else {}
        self._caches: set[int] = set()
        self._shapes_unsure = True
        self._steps = self._source = 0

    def _get(self, k: int) -> Tensor | None:
        owner, name = self._slots[k]
        return owner.get(name)

    def _shapes(self) -> list[tuple[int, ...]]:
        return [(-1,) if (buffer := self._get(k)) is None else tuple(buffer.shape) for k in self._trained]

    def news(self) -> tuple[list[int], int]:
        """For a header: the buffers that have changed for the first time, and a hash of all shapes."""
        return [k for k, copy in self._constant.items() if not _same(self._get(k), copy)], hash(tuple(self._shapes()))

    def hear(self, news: Iterable[Any]) -> None:
        changed, shapes = zip(*news)
        for k in set().union(*changed):
            self._constant.pop(k, None)
        self._shapes_unsure |= bool(self._caches) or len(set(shapes)) > 1

    def before_step(self, counts: tuple[int, ...]) -> None:
        self._steps += 1
        suspect = self._steps <= _SUSPECT_STEPS
        self._shapes_unsure |= suspect
        self._share(self._source, [k for k in self._trained if suspect or k not in self._constant])
        self._source = next(rank for rank, samples in enumerate(counts) if samples)

    def before_evaluation(self) -> None:
        """Give every rank the buffers that get saved."""
        self._shapes_unsure = True
        if self._source:
            self._share(self._source, self._trained)
        self._share(0, list(range(len(self._slots))))
        self._shapes_unsure = True

    def _share(self, source: int, due: list[int]) -> None:
        if due and self._trained and self._shapes_unsure:
            ranks = self._group.meet("the buffers' shapes", self._shapes())
            self._caches = {k for k, shapes in zip(self._trained, zip(*ranks)) if len(set(shapes)) > 1}
            self._shapes_unsure = False
        buffers = (self._get(k) for k in due if k not in self._caches)
        self._group.copy_from(source, [buffer for buffer in buffers if buffer is not None])


def _copy(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or buffer.layout != torch.strided else buffer.detach().clone()


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.layout != torch.strided or torch.equal(a, b)
