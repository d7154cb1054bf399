"""Checksums of tensors, and noticing by them that replicas no longer hold the same values."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_dpx.distributed.group import Group

_EVERY = 256


def is_due(step: int) -> bool:
    """Whether to make a check that waits for the device: often at first, when a mistake is cheapest to learn of."""
    return step % _EVERY == 0 or (step < _EVERY and step & (step - 1) == 0)


def checksums(tensors: Iterable[Tensor | None], most_values: int | None = None) -> list[list[float]]:
    """For each tensor that is not of integers: two sums, its norm, and how much rounding could change those.

    Of a tensor with over `most_values`, about that many count. This waits for the device.
    """
    rows = []
    for tensor in tensors:
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()):
            values = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach().to_dense()
            flat = (torch.view_as_real(values.resolve_conj()) if values.is_complex() else values).reshape(-1)
            flat = flat[:: 1 + len(flat) // most_values] if most_values else flat
            wide = torch.float64 if most_values else torch.promote_types(flat.dtype, torch.float32)
            norm = torch.linalg.vector_norm(flat, dtype=wide)
            sums = flat.sum(dtype=wide), flat[::2].sum(dtype=wide)
            rows.append(torch.stack([*sums, norm, norm * (64 * torch.finfo(wide).eps)]).double())
    return torch.stack([row.to(rows[0].device) for row in rows]).tolist() if rows else []


def fingerprint(tensors: Iterable[Tensor]) -> list[float]:
    """Three numbers that differ if the tensors or their order do, and that fit in a header."""
    rows = checksums(tensors)
    return [sum(row[column] * position for position, row in enumerate(rows, 1)) for column in range(3)]


def check(group: Group, tensors: Sequence[Tensor | None], what: str, optimizers: Sequence[Optimizer] = ()) -> None:
    """Raise on every rank if their tensors differ by more than rounding.

    Settings of the `optimizers` that differ too are named as the cause.
    """
    ranks = group.all_gather_checked("a weight check", checksums(tensors))
    first, *others = (torch.tensor(rows, dtype=torch.float64, device="cpu").view(-1, 4) for rows in ranks)
    if any(len(other) != len(first) or ((other - first).abs() > first[:, 3:]).any() for other in others):
        _blame_settings(group, optimizers)
        raise error(what)


def _blame_settings(group: Group, optimizers: Sequence[Optimizer]) -> None:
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
