"""Moving many tensors as a few flat ones."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_dpx.compat.autograd import add_all, copy_all, flatten, unflatten

# Bounds the scratch memory of a flat copy.
_PIECE_BYTES = 64 << 20
# Between GPUs, a transfer of this size already runs near the link's speed.
_TRANSFER_BYTES = 2 << 20


def pieces(tensors: Sequence[Tensor], cap_bytes: float = _PIECE_BYTES) -> Iterable[list[int]]:
    """Positions of tensors of one type and device, in runs that pass `cap_bytes` only when they hold one tensor."""
    runs: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for position, tensor in enumerate(tensors):
        key = (tensor.dtype, tensor.device)
        run, size = runs.get(key, ([], 0))
        if run and size + tensor.nbytes > cap_bytes:
            yield run
            run, size = [], 0
        run.append(position)
        runs[key] = (run, size + tensor.nbytes)
    for run, _ in runs.values():
        yield run


def copy_across(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, which may be on another device."""
    for some_targets, some_sources in _beside(targets, sources, move_large=False):
        copy_all(some_targets, some_sources)


def add_across(targets: Sequence[Tensor], sources: Sequence[Tensor], factor: float) -> None:
    for some_targets, some_sources in _beside(targets, sources, move_large=True):
        add_all(some_targets, some_sources, factor)


def _beside(
    targets: Sequence[Tensor], sources: Sequence[Tensor], move_large: bool
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Runs of targets, with their sources on the same device. Small sources are moved together, as one flat piece at a
    time. One that is a piece by itself is moved only with `move_large`."""
    routes: dict[torch.device | None, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources):
        route = routes.setdefault(None if target.device == source.device else target.device, ([], []))
        route[0].append(target)
        route[1].append(source)
    if None in routes:
        yield routes.pop(None)
    for device, (targets, sources) in routes.items():
        for run in pieces(sources, _TRANSFER_BYTES):
            piece = [sources[i] for i in run]
            if len(piece) > 1 or move_large:
                piece = unflatten(flatten(piece).to(device), piece)
            yield [targets[i] for i in run], piece
