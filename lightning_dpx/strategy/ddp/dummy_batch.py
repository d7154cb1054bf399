"""A DDP rank with no samples runs its training step on a dummy batch, to stay in step. None of it may leave a trace."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl

from lightning_dpx.compat.metrics import METRICS, MetricInterceptor, metrics_in, state_kept
from lightning_dpx.compat.modules import OWN_ATTRIBUTES, is_batch_norm, is_norm, local_batch_norms


def _muted(metric: Any, name: str, run: Callable[[], Any], call: Any) -> Any:
    if name in ("reset", "compute"):
        return run()
    with state_kept(metric):
        return run() if name == "forward" else None


def leaving_no_trace(trainer: pl.Trainer, sync_batchnorm: bool) -> tuple[ExitStack, Callable[[], None]]:
    """Mute metrics until the stack is closed. The function takes back running statistics and appends to lists."""
    module = trainer.lightning_module
    parts = [part for part in module.modules() if not isinstance(part, METRICS)]
    local = [*local_batch_norms(module, sync_batchnorm), *(p for p in parts if is_norm(p) and not is_batch_norm(p))]
    statistics = [(buffer, buffer.clone()) for part in local for buffer in part.buffers(recurse=False)]

    def lists() -> list[list[Any]]:
        values = [value for part in parts for name, value in vars(part).items() if name not in OWN_ATTRIBUTES]
        values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
        return [value for value in values if isinstance(value, list)]

    lengths = {id(value): (value, len(value)) for value in lists()}
    dicts = [
        (v, set(v)) for part in parts for k, v in vars(part).items() if isinstance(v, dict) and k not in OWN_ATTRIBUTES
    ]

    def take_back() -> None:
        for buffer, before in statistics:
            buffer.data.copy_(before)
        for value, length in lengths.values():
            del value[length:]
        for mapping, keys in dicts:
            for key in mapping.keys() - keys:
                if isinstance(mapping[key], list):
                    mapping[key].clear()

    stack = MetricInterceptor(_muted).watching(metrics_in([module, *trainer.callbacks]))  # type: ignore[attr-defined]
    stack.callback(take_back)
    return stack, take_back
