"""Noticing that replicas no longer hold the same values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_dpx.gradients.flat import moved
from lightning_dpx.gradients.group import Group

_EVERY = 256


def is_due(step: int) -> bool:
    """Often at first, when a mistake is cheapest to learn of, and then rarely."""
    return step % _EVERY == 0 or (step < _EVERY and step & (step - 1) == 0)


def check(group: Group, tensors: Sequence[Tensor | None], what: str) -> None:
    """Raise on every member if their tensors differ by more than rounding. This waits for the device."""
    rows = []
    for tensor in tensors:
        if tensor is not None and tensor.is_floating_point():
            flat = tensor.detach().to_dense().reshape(-1)
            wide = torch.promote_types(flat.dtype, torch.float32)
            norm = torch.linalg.vector_norm(flat, dtype=wide)
            slack = norm * (64 * torch.finfo(wide).eps)
            rows.append(torch.stack([flat.sum(dtype=wide), flat[::2].sum(dtype=wide), norm, slack]).double())
    own = torch.stack(moved(rows, rows[:1] * len(rows))).tolist() if rows else []
    first, *others = (
        torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in group.meet("a weight check", own)
    )
    if any(len(other) != len(first) or (own and ((other - first).abs() > first[:, 3:]).any()) for other in others):
        raise error(what)


def error(what: str) -> RuntimeError:
    return RuntimeError(
        f"The replicas' {what} differ, so each would be updated from its own shard. If the update comes from"
        " `torch.autograd.grad`, set `DPXStrategy(second_order=True)`, or take it from `lightning_dpx.grad`."
        " `torch.func`, `local()` and hooks are never global. If the module edits its weights from data, as"
        " `Embedding(max_norm=...)` does, make that edit yourself, based on `lightning_dpx.gather`."
    )
