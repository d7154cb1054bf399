"""Keeping DDP's buffers in step without broadcasting all of them before every batch."""

import torch
from torch import Tensor, nn

from lightning_dpx._private.modules import is_norm, own_buffers, shared_state
from lightning_dpx.gradients.processes import ProcessGroup

# Until a header has told of changes made by both a step and its hooks, every buffer is suspected.
_SUSPECT_STEPS = 2


class Buffers:
    """Running statistics are left to each rank until evaluation, since training never reads them. Any other buffer is
    broadcast before each step once some rank has seen it change. On CUDA all of those are, because looking for a
    change would wait for the device and a broadcast does not."""

    def __init__(self, module: nn.Module, group: ProcessGroup, on_host: bool) -> None:
        self._module, self._group, self._on_host = module, group, on_host
        shared = set(shared_state(module, module.named_buffers()))
        self._slots = [
            (own_buffers(part), name)
            for part in module.modules()
            if not is_norm(part)
            for name, buffer in own_buffers(part).items()
            if buffer is None or buffer in shared
        ]
        self._constant = {k: self._copy(k) for k in range(len(self._slots))} if on_host else {}
        self._steps = 0
        self._source = 0

    def _get(self, k: int) -> Tensor | None:
        owner, name = self._slots[k]
        return owner.get(name)

    def _copy(self, k: int) -> Tensor | None:
        buffer = self._get(k)
        return None if buffer is None else buffer.detach().clone()

    def changed(self) -> list[int]:
        return [k for k, copy in self._constant.items() if not _same(self._get(k), copy)]

    def note_changed(self, changed: set[int]) -> None:
        for k in changed:
            self._constant.pop(k, None)

    def before_step(self, counts: tuple[int, ...]) -> None:
        self._steps += 1
        self._share()
        self._source = next(rank for rank, samples in enumerate(counts) if samples)

    def _share(self) -> None:
        due = (k for k in range(len(self._slots)) if k not in self._constant or self._steps <= _SUSPECT_STEPS)
        self._group.copy_from(self._source, [buffer for k in due if (buffer := self._get(k)) is not None])

    def before_evaluation(self) -> None:
        """Give every rank the buffers that get saved."""
        if self._source:
            self._share()
        self._group.copy_from(0, shared_state(self._module, self._module.named_buffers()))


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.layout != torch.strided or torch.equal(a, b)
