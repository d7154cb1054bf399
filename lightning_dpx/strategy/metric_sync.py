"""Gathering a torchmetrics object's states where torchmetrics' own way would hang, crash or lose a gradient.

It needs every rank to hold states of the same form, so it fails after a short batch. And it passes no gradient between
ranks. Everywhere else it does the work.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric, NormalizedRootMeanSquaredError
from torchmetrics.utilities.data import dim_zero_cat

from lightning_dpx.autograd.collectives import concatenate
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.autograd.weights import reduce_values
from lightning_dpx.compat import metrics as inside
from lightning_dpx.distributed.group import Group
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.distributed.torch_group import ReplicaProcessGroup
from lightning_dpx.nested import mapped

States = dict[str, Any]


class ShardValue(NamedTuple):
    """What calling a metric has given on one shard."""

    #: Those of each micro-batch. None for a metric that wraps others.
    states: list[States] | None
    value: Any
    samples: float


#: By `id`: each metric that has been called in this batch, and its states for that call alone.
_of_batch: dict[int, tuple[Metric, list[States] | None]] = {}
forget_batch = _of_batch.clear


def installed(among_processes: bool) -> AbstractContextManager[Any]:
    def has_other_ranks(metric: Metric) -> bool | None:
        in_forward = inside.inside_forward(metric)
        if in_forward and current.replica and (among_processes or not current.replica.hooks_run_everywhere):
            _of_batch[id(metric)] = (
                metric,
                [mapped(states, Tensor, Tensor.detach)] if (states := _states(metric)) else None,
            )
        # Among threads, `compute` has the other replicas' updates already, and only `dist_sync_on_step` gathers.
        return None if among_processes else in_forward and _among_threads()

    return inside.synced_by(_sync, has_other_ranks)


def _states(metric: Metric) -> States:
    return {name: list(x) if isinstance(x := getattr(metric, name), list) else x for name in inside.reductions(metric)}


def shard_value(metric: Metric, samples: float) -> ShardValue:
    return ShardValue(_of_batch.get(id(metric), (None, None))[1], inside.step_value(metric), samples)


def batch_value(metric: Metric, shards: Sequence[ShardValue]) -> Any:
    """What calling the metric on all shards at once would give. For a wrapper, the weighted mean of their values."""
    if all(shard.states for shard in shards) and not inside.gathers_for_itself(metric):
        before = {name: getattr(metric, name) for name in inside.reductions(metric)}
        try:
            _merge(metric, [states for shard in shards for states in shard.states or ()])
            return inside.computed_without_sync(metric)
        finally:
            vars(metric).update(before)
    values = [shard.value.detach() for shard in shards if isinstance(shard.value, Tensor)]
    alike = len(values) == len(shards) and len({value.shape for value in values}) == 1
    return reduce_values("mean", values, [shard.samples for shard in shards]) if alike else None


def join_calls(metric: Metric, pieces: Sequence[ShardValue]) -> None:
    """Make it as if the metric had been called once on the whole shard, and not on each of its micro-batches."""
    if (value := batch_value(metric, pieces)) is not None:
        inside.set_step_value(metric, value)
    if all(piece.states for piece in pieces):
        _of_batch[id(metric)] = metric, [states for piece in pieces for states in piece.states or ()]


def _among_threads() -> bool:
    replica = current.replica
    return replica is not None and replica.has_peers and not isinstance(replica.group, ProcessGroup)


def _sync(metric: Metric, stock: Callable[[], None]) -> None:
    replica = current.replica
    if replica is None or not replica.has_peers:
        return stock()
    own = _own_states(metric, replica)
    purpose = f"`{type(metric).__name__}.compute`"
    forms, tracked = zip(*replica.group.all_gather_checked(purpose, (_form(metric, own, replica), bool(_tracked(own)))))
    alike = forms[0] is not None and len(set(forms)) == 1
    group, whole = replica.group, not isinstance(dist.group.WORLD, ReplicaProcessGroup)
    if alike and whole and not (any(tracked) or isinstance(metric, NormalizedRootMeanSquaredError)):
        with group.as_own_calls() if isinstance(group, ProcessGroup) else nullcontext():
            return stock()
    settings = _settings(metric) if None in forms else {}
    ranks = replica.group.all_gather_checked(purpose, mapped((own, list(_tracked(own)), settings), Tensor, _to_host))
    everyone = [move_data_to_device(states, metric.device) for states, _, _ in ranks]
    if any(tracked):
        _connect(replica, own, everyone, [places for _, places, _ in ranks])
    for _, _, settings in ranks if own is None else ():
        unset = {name: value for name, value in settings.items() if vars(metric).get(name) is None}
        vars(metric).update(move_data_to_device(unset, metric.device))
    if counted := [states for states in everyone if states is not None]:
        _merge(metric, counted)
    return None


def _own_states(metric: Metric, replica: Replica) -> States | None:
    """None if they stand for no samples."""
    own = _states(metric)
    blank = not metric.update_called and all(_equal(own[name], x) for name, x in inside.defaults(metric).items())
    if blank or (not replica.samples and inside.inside_forward(metric)):
        return None
    for name, reduction in inside.reductions(metric).items():
        if reduction is dim_zero_cat and isinstance(own[name], list) and _all_tensors(own[name]) and own[name][1:]:
            own[name] = [dim_zero_cat(own[name])]
    return own


def _settings(metric: Metric) -> dict[str, Any]:
    """Plain attributes. `update` may set some that `compute` reads, such as the inputs' type."""
    public = (name for name in vars(metric).keys() - inside.reductions(metric).keys() if not name.startswith("_"))
    return {name: x for name in public if isinstance(x := vars(metric)[name], int | float | str | torch.dtype | Tensor)}


def _equal(state: Any, default: Any) -> bool:
    return torch.equal(state.cpu(), default.to("cpu", state.dtype)) if isinstance(default, Tensor) else not len(state)


def _all_tensors(items: list[Any]) -> bool:
    return all(isinstance(item, Tensor) for item in items)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _form(metric: Metric, own: States | None, replica: Replica) -> str | None:
    """What torchmetrics needs to be the same on all ranks, or None if it cannot gather these states in any case."""
    if own is None:
        return None
    form: list[Any] = []
    for state in own.values():
        tensors = state if isinstance(state, list) else [state]
        if not _all_tensors(tensors):
            if not inside.gathers_for_itself(metric):
                return None
        elif any(tensor.device != replica.device for tensor in tensors):
            return None
        else:
            form.append([(x.dtype, x.dim() if isinstance(state, list) else x.shape) for x in tensors])
    return hashlib.sha256(repr(form).encode()).hexdigest()


def _tracked(states: States | None) -> dict[tuple[str, int | None], Tensor]:
    """The tensors that have a graph, by their state's name and their position in it."""
    items = chain.from_iterable(
        [((name, k), item) for k, item in enumerate(state)] if isinstance(state, list) else [((name, None), state)]
        for name, state in (states or {}).items()
    )
    return {place: x for place, x in items if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()}


def _connect(replica: Replica, own: States | None, everyone: list[Any], places: list[list[Any]]) -> None:
    """Replace the gathered copies at these places with ones through which gradients flow back to their ranks."""
    slots = [
        [(states, name) if k is None else (states[name], k) for name, k in own_places]
        for states, own_places in zip(everyone, places)
    ]
    sizes = [[holder[key].numel() for holder, key in rank] for rank in slots]
    nothing = torch.zeros(0, dtype=torch.float64, device=replica.device, requires_grad=True)
    flat = torch.cat([nothing, *(x.reshape(-1).to(nothing) for x in _tracked(own).values())])
    pieces = concatenate(replica, flat, list(map(sum, sizes))).split(list(chain(*sizes)))
    for (holder, key), piece in zip(chain(*slots), pieces):
        holder[key] = piece.view_as(holder[key]).to(holder[key])


def _merge(metric: Metric, ranks: list[States]) -> None:
    for name, reduction in inside.reductions(metric).items():
        parts = [states[name] for states in ranks]
        merged: Any
        if _all_tensors(parts):
            ragged = reduction is dim_zero_cat and len({part.shape for part in parts}) > 1
            merged = parts if ragged else torch.stack(parts)
        else:
            merged = inside.interleaved(part if isinstance(part, list) else [part] for part in parts)
            if not _all_tensors(merged) and inside.gathers_for_itself(metric):
                continue
            merged = move_data_to_device(merged, "cpu") if metric.compute_on_cpu else merged
        reducible = callable(reduction) and len(merged) and (isinstance(merged, Tensor) or _all_tensors(merged))
        setattr(metric, name, reduction(merged) if reducible else merged)
    if isinstance(metric, NormalizedRootMeanSquaredError):
        _pool_moments(metric)


def _pool_moments(metric: NormalizedRootMeanSquaredError) -> None:
    """Its own pooling of the ranks' moments is inexact on two ranks, and fails on more."""
    counts, means = metric.total, metric.mean_val
    metric.total = counts.sum(0)
    metric.mean_val = (counts * means).sum(0) / metric.total
    metric.var_val = (metric.var_val + counts * (means - metric.mean_val).square()).sum(0)
    metric.min_val, metric.max_val = metric.min_val.amin(0), metric.max_val.amax(0)
    metric.target_squared = metric.target_squared.sum(0)


def align_windows(group: Group, metrics: list[Any]) -> None:
    """After a batch that some ranks sat out: move their running metrics on as far as the others'."""
    if windows := inside.windows_in(metrics):
        seen = group.all_gather_checked("the end of a short batch", list(map(inside.updates_seen, windows)))
        for window, counts in zip(windows, zip(*seen)):
            inside.skip_updates(window, max(counts) - inside.updates_seen(window))
