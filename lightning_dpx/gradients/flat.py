"""Moving many tensors as a few flat ones."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_dpx._private.autograd import flatten, unflatten

# Bounds the scratch memory of a flat copy.
_PIECE_BYTES = 64 << 20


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


def moved(tensors: Sequence[Tensor], beside: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor on the device of its counterpart in `beside`, with one transfer for each flat piece."""
    result = list(tensors)
    away: dict[torch.device, list[int]] = {}
    for position, (tensor, other) in enumerate(zip(tensors, beside)):
        if tensor.device != other.device:
            away.setdefault(other.device, []).append(position)
    for device, positions in away.items():
        for run in pieces([tensors[position] for position in positions]):
            piece = [tensors[positions[i]] for i in run]
            for i, arrived in zip(run, unflatten(flatten(piece).to(device), piece)):
                result[positions[i]] = arrived
    return result
