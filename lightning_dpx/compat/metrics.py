"""The insides of torchmetrics."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import _squeeze_if_scalar
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import BootStrapper, MinMaxMetric, Running

from lightning_dpx.compat.modules import OWN_ATTRIBUTES
from lightning_dpx.compat.patches import Patch
from lightning_dpx.nested import leaves

METRICS = (Metric, MetricCollection)
# Wrappers whose `forward` resets and computes the metrics inside. Those are intercepted, and the wrapper runs as it is.
_TRANSPARENT = (MinMaxMetric, BootStrapper)


def metrics_in(owners: Iterable[Any]) -> list[Any]:
    """Every metric and collection in these objects: as submodules, as attributes, or in a dict or list of either."""
    parts = [part for owner in owners for part in (owner.modules() if isinstance(owner, nn.Module) else [owner])]
    values = [value for part in parts for name, value in vars(part).items() if name not in OWN_ATTRIBUTES]
    values += [
        leaf for value in values if isinstance(value, dict | list | tuple) for leaf in islice(leaves(value), 1024)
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


class MetricInterceptor:
    """Hands each outermost call of some metrics' four main methods to `handler(metric, name, run, call)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler
        self.depth = 0

    def watching(self, metrics: Iterable[Any]) -> ExitStack:
        stack = ExitStack()
        for metric in metrics:
            for name in () if isinstance(metric, _TRANSPARENT) else ("forward", "update", "compute", "reset"):
                stack.enter_context(
                    Patch.METRIC_CALLS.set(metric, name, partial(self._call, metric, name, getattr(metric, name)))
                )
        return stack

    def _call(self, metric: Any, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.depth:
            return method(*args, **kwargs)
        self.depth += 1
        try:
            return self._handler(metric, name, partial(method, *args, **kwargs), (args, kwargs))
        finally:
            self.depth -= 1


def saved_state(metric: Any) -> Callable[[], None]:
    """A function that puts the metric's states back as they are now."""
    parts = [part for part in metric.modules() if isinstance(part, Metric)]
    saved = [({name: _copied(getattr(part, name)) for name in part._defaults}, part._update_count) for part in parts]
    windows = [(window, updates_seen(window)) for window in windows_in(parts)]

    def restore() -> None:
        for part, (state, updates) in zip(parts, saved):
            vars(part).update(state, _update_count=updates, _computed=None)
        for window, seen in windows:
            window._num_vals_seen = seen

    return restore


def _copied(state: Any) -> Any:
    """An update adds to a list, and leaves its items as they are."""
    return state.detach().clone() if isinstance(state, Tensor) else copy.copy(state)


@contextmanager
def state_kept(metric: Any) -> Iterator[None]:
    """Afterwards the metric is as if the block had added no samples to it."""
    restore = saved_state(metric)
    try:
        yield
    finally:
        restore()
        for window in windows_in(metric.modules()):
            skip_updates(window, 1)


# `Running` keeps a slot for each of the latest updates.


def windows_in(metrics: Iterable[Any]) -> list[Running]:
    return [metric for metric in metrics if isinstance(metric, Running)]


def updates_seen(window: Running) -> int:
    return window._num_vals_seen


def skip_updates(window: Running, count: int) -> None:
    """Move on as if by updates with no samples."""
    for _ in range(count):
        for name, default in window.base_metric._defaults.items():
            blank: Any = default.clone().to(window.device) if isinstance(default, Tensor) else []
            setattr(window, f"{name}_{window._num_vals_seen % window.window}", blank)
        window._num_vals_seen += 1


@contextmanager
def adding_to_slot(window: Running, age: int) -> Iterator[None]:
    """Have the block's update add to the one that was made `age` updates ago, counted from 1."""
    seen = window._num_vals_seen
    if not 0 < age <= min(seen, window.window):
        yield
        return
    window._num_vals_seen -= age
    for name in window.base_metric._defaults:
        setattr(window.base_metric, name, getattr(window, f"{name}_{window._num_vals_seen % window.window}"))
    yield
    window._num_vals_seen = seen


# Synchronizing


def reductions(metric: Metric) -> dict[str, Any]:
    return metric._reductions


def defaults(metric: Metric) -> dict[str, Any]:
    return metric._defaults


def inside_forward(metric: Metric) -> bool:
    return not metric._should_unsync


def computed_without_sync(metric: Metric) -> Any:
    return _squeeze_if_scalar(type(metric).compute(metric))


def gathers_for_itself(metric: Metric) -> bool:
    return type(metric)._sync_dist is not Metric._sync_dist


def interleaved(lists: Iterable[list[Any]]) -> list[Any]:
    """Item by item over the ranks, which is torchmetrics' order, for lists of any lengths."""
    absent = object()
    return [item for items in zip_longest(*lists, fillvalue=absent) for item in items if item is not absent]


def synced_by(sync: Callable[[Metric, Callable[[], None]], None], wanted: Callable[[Metric], bool | None]) -> ExitStack:
    """Have `sync(metric, stock)` gather a metric's states, unless the user has given it a group or a function for that.

    `wanted(metric)` is called before each `compute`, and says whether there are other ranks, or None to ask the metric.
    """
    stock_sync, stock_gather = Metric.sync, Metric._sync_dist

    def begin(metric: Metric, *args: Any, **kwargs: Any) -> None:
        if (distributed := wanted(metric)) is not None and len(args) < 4:
            kwargs["distributed_available"] = lambda: distributed
        stock_sync(metric, *args, **kwargs)

    def gather(metric: Metric, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        stock = partial(stock_gather, metric, dist_sync_fn, process_group)
        whole = (process_group or metric.process_group) in (None, dist.group.WORLD)
        return sync(metric, stock) if dist_sync_fn is gather_all_tensors and whole and metric._reductions else stock()

    stack = ExitStack()
    stack.enter_context(Patch.METRIC_SYNC.set(Metric, "sync", begin))
    stack.enter_context(Patch.METRIC_SYNC.set(Metric, "_sync_dist", gather))
    # It gathers masks itself, and needs as many images on every rank.
    if precision := getattr(sys.modules.get("torchmetrics.detection.mean_ap"), "MeanAveragePrecision", None):
        stack.enter_context(Patch.METRIC_SYNC.set(precision, "_gather_tuple_list", staticmethod(_gather_masks)))
    return stack


def _gather_masks(list_to_gather: list[Any], process_group: Any = None) -> list[Any]:
    lists: list[Any] = [None] * dist.get_world_size(process_group)
    dist.all_gather_object(lists, list_to_gather, process_group)
    return interleaved(lists)
