"""The insides of torchmetrics."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_dpx._private.modules import OWN_ATTRIBUTES
from lightning_dpx.patching import replaced

METRICS = (Metric, MetricCollection)


def metrics_in(owners: Iterable[Any]) -> list[Any]:
    """Every metric and collection in these objects: as submodules, as attributes, or in a dict or list of either."""
    parts = [part for owner in owners for part in (owner.modules() if isinstance(owner, nn.Module) else [owner])]
    values = [value for part in parts for name, value in vars(part).items() if name not in OWN_ATTRIBUTES]
    for _ in range(2):
        values += [
            item
            for value in values
            if isinstance(value, dict | list | tuple)
            for item in islice(value.values() if isinstance(value, dict) else value, 256)
            if isinstance(item, nn.Module | dict)
        ]
    roots = [*parts, *(part for value in values if isinstance(value, nn.Module) for part in value.modules())]
    return list({id(metric): metric for metric in roots if isinstance(metric, METRICS)}.values())


def forget_computed(metrics: Iterable[Any]) -> None:
    """A rank that answers `compute` from its cache would leave the others waiting."""
    for metric in metrics:
        if isinstance(metric, Metric):
            metric._computed = None


def clone(module: nn.Module) -> nn.Module:
    """A deep copy, even of a metric whose last value still has a graph."""
    values = [value for part in module.modules() for value in vars(part).values()]
    return copy.deepcopy(module, {id(v): v.detach() for v in values if isinstance(v, Tensor) and not v.is_leaf})


def step_value(metric: Metric) -> Any:
    """What `self.log(name, metric)` reports for the step."""
    return metric._forward_cache


def set_step_value(metric: Metric, value: Any) -> None:
    metric._forward_cache = value


class Interceptor:
    """Hands each outermost call of some metrics' four main methods to `handler(metric, name, run, call)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self.depth = 0

    def watching(self, metrics: Iterable[Any]) -> ExitStack:
        stack = ExitStack()
        for metric in metrics:
            for name in ("forward", "update", "compute", "reset"):
                stack.enter_context(replaced(metric, name, partial(self._call, metric, name, getattr(metric, name))))
        return stack

    def _call(self, metric: Any, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.depth:
            return method(*args, **kwargs)
        self.depth += 1
        try:
            return self._handler(metric, name, partial(method, *args, **kwargs), (args, kwargs))
        finally:
            self.depth -= 1


@contextmanager
def state_kept(metric: Any) -> Iterator[None]:
    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    saved = [(part._copy_state_dict(), part._update_count) for part in parts]
    try:
        yield
    finally:
        for part, (state, updates) in zip(parts, saved):
            vars(part).update(state, _update_count=updates, _computed=None)


def synced_in_one_message() -> AbstractContextManager[None]:
    """torchmetrics gathers state by state, and hangs or crashes if a rank's lists are shorter or empty."""
    stock = Metric._sync_dist

    def sync(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        if dist_sync_fn is not gather_all_tensors or not metric._reductions:
            return stock(metric, dist_sync_fn, process_group)
        group = process_group or metric.process_group
        own = {name: move_data_to_device(getattr(metric, name), "cpu") for name in metric._reductions}
        for name, reduction in metric._reductions.items():
            if reduction is dim_zero_cat and isinstance(own[name], list) and own[name]:
                own[name] = [dim_zero_cat(own[name])]
        ranks: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(ranks, (metric.update_called, own), group)
        states = [state for updated, state in ranks if updated] or [state for _, state in ranks]
        for name, reduction in metric._reductions.items():
            parts = move_data_to_device(
                [state[name] for state in states], "cpu" if _on_cpu(metric, name) else metric.device
            )
            merged = (
                torch.stack(parts) if isinstance(parts[0], Tensor) and _stackable(parts, reduction) else _joined(parts)
            )
            setattr(metric, name, reduction(merged) if callable(reduction) and len(merged) else merged)
        return None

    return replaced(Metric, "_sync_dist", sync)


def _on_cpu(metric: Metric, name: str) -> bool:
    return metric.compute_on_cpu and isinstance(getattr(metric, name), list)


def _stackable(parts: list[Tensor], reduction: Any) -> bool:
    return reduction is not dim_zero_cat or len({part.shape for part in parts}) == 1


def _joined(parts: list[Any]) -> list[Any]:
    return [item for part in parts for item in (part if isinstance(part, list) else [part])]
