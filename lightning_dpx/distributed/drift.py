"""Noticing that replicas no longer hold the same values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.distributed.group import Group

_EVERY = 256


def is_due(step: int) -> bool:
    """Often at first, when a mistake is cheapest to learn of, and then rarely."""
    return step % _EVERY == 0 or (step < _EVERY and step & (step - 1) == 0)


def check(group: Group, tensors: Sequence[Tensor | None], what: str, optimizers: Sequence[Any] = ()) -> None:
    """Raise on every member if their tensors differ by more than rounding. This waits for the device.

    Settings of the `optimizers` that differ too are named as the cause.
    """
    rows = []
    for tensor in tensors:
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()):
            flat = tensor.detach().to_dense().resolve_conj().reshape(-1)
            flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
            wide = torch.promote_types(flat.dtype, torch.float32)
            norm = torch.linalg.vector_norm(flat, dtype=wide)
            slack = norm * (64 * torch.finfo(wide).eps)
            rows.append(torch.stack([flat.sum(dtype=wide), flat[::2].sum(dtype=wide), norm, slack]).double())
    own = torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []
    first, *others = (
        torch.tensor(rows, dtype=torch.float64, device="cpu")
        for rows in group.all_gather_checked("a weight check", own)
    )
    if any(len(other) != len(first) or (own and ((other - first).abs() > first[:, 3:]).any()) for other in others):
        _blame_settings(group, optimizers)
        raise error(what)


def _blame_settings(group: Group, optimizers: Sequence[Any]) -> None:
    own = {
        (name, f"group {number} of `{type(optimizer).__name__}`", position): repr(value)
        for position, optimizer in enumerate(optimizers)
        for number, settings in enumerate(optimizer.param_groups)
        for name, value in settings.items()
        for value in [value.item() if isinstance(value, Tensor) and value.numel() == 1 else value]
        if isinstance(value, int | float | tuple)
    }
    first, *others = group.all_gather_checked("a weight check", own)
    for rank, settings in enumerate(others, 1):
        for key in filter(lambda key: settings.get(key) != first[key], first):
            name, where, _ = key
            raise RuntimeError(
                f"The replicas' weights differ, because their optimizers do: `{name}` in {where} is {first[key]} on"
                f" rank 0 and {settings.get(key)} on rank {rank}. Give every rank the same learning rate and other"
                " settings: step schedulers on all ranks, and drive them by a logged or gathered value."
            )


def error(what: str) -> RuntimeError:
    return RuntimeError(
        f"The replicas' {what} differ, so each would be updated from its own shard. If the update comes from"
        " `torch.autograd.grad`, set `DPXStrategy(second_order=True)`, or take it from `lightning_dpx.grad`."
        " `torch.func`, `local()` and hooks are never global. If the module edits its weights from data, as"
        " `Embedding(max_norm=...)` does, make that edit yourself, based on `lightning_dpx.gather`."
    )
