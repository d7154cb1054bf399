"""A list of tensors as one vector of real numbers, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_vector(tensors: Sequence[Tensor]) -> Tensor:
    parts = [
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (x.detach().to_dense() for x in tensors)
    ]
    flat = torch.cat([part.reshape(-1) for part in parts])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def shaped_like(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([x.numel() * (1 + x.is_complex()) for x in like])
    return [
        (torch.complex(part[::2], part[1::2]) if x.is_complex() else part).view(x.shape).to(x.dtype)
        for part, x in zip(parts, like)
    ]
