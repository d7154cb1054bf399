"""Backward passes inside `autograd.grad(is_grads_batched=True)`, whose tensors each hide a leading dimension."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.compat.autograd import EngineCall


def is_batched(call: EngineCall) -> bool:
    return any(each is not None and torch._C._functorch.is_legacy_batchedtensor(each) for each in call.grad_outputs)


def row_by_row(run: Callable[[EngineCall], Sequence[Any]], call: EngineCall) -> tuple[Tensor | None, ...]:
    """`run(call)` as one pass for each row, since such tensors cannot be sent."""
    level = torch._C._vmapmode_decrement_nesting() + 1
    try:
        columns = [each if each is None else torch._remove_batch_dim(each, level, 1, 0) for each in call.grad_outputs]
        rows = max(len(each) for each in columns if each is not None)
        results = [
            run(
                replace(
                    call,
                    grad_outputs=[each if each is None else each[row % len(each)] for each in columns],
                    retain_graph=call.retain_graph or row < rows - 1,
                )
            )
            for row in range(rows)
        ]
        with torch.set_grad_enabled(call.create_graph):
            stacked = [None if each[0] is None else torch.stack(each) for each in zip(*results)]
    finally:
        torch._C._vmapmode_increment_nesting()
    return tuple(each if each is None else torch._add_batch_dim(each, 0, level) for each in stacked)
