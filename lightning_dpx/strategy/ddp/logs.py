"""Logged values in DDP."""

import math
import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_dpx.autograd.loss import shares
from lightning_dpx.autograd.loss.parts import SUMMED, Loss
from lightning_dpx.autograd.replica import Replica
from lightning_dpx.autograd.weights import Number, reduce_values
from lightning_dpx.compat.results import Entry, LogReducer, Results
from lightning_dpx.distributed.group import Group
from lightning_dpx.distributed.messages import pickled
from lightning_dpx.nested import leaves, mapped, tensors_in
from lightning_dpx.strategy.ddp.batch_means import BatchMeans, own_totals
from lightning_dpx.strategy.differences import Differences
from lightning_dpx.strategy.metric_sync import ShardValue, batch_value, shard_value

#: What a rank's value stands for: its shards; all its samples of the epoch, being logged in an epoch hook; all ranks.
Scope = Literal["shards", "epoch", "all"]


class ProcessLogReducer(LogReducer):
    """Each rank accumulates its own values with no communication. Step values ride in the next header, and
    epoch values are merged in one message, whatever keys each rank has."""

    spans_processes = True

    def __init__(self, group: Group, replica: Replica, differences: Differences) -> None:
        self._group, self._replica, self._differences = group, replica, differences
        self._module: Any = replica.module
        self._device = replica.device
        #: For each key: its entry's label, and what its value stands for.
        self._entries: dict[str, tuple[Any, Scope]] = {}
        #: This rank's samples so far in the epoch, for training and for evaluation.
        self._samples_in_epoch = {True: 0, False: 0}
        self._unsent_metrics: dict[str, ShardValue] = {}
        self._sent_metrics: dict[str, ShardValue] = {}
        self._unsent: dict[str | None, tuple[Tensor, float]] = {}
        self._sent: dict[str | None, tuple[Tensor, float]] = {}
        #: Logged tensors that may be losses, each with its key's total for the epoch without it.
        self._unread: dict[str, tuple[Entry, Any]] = {}
        #: The same totals for those that were sent, and what they and the loss were read as.
        self._totals: dict[str, Any] = {}
        self._read: dict[str | None, Loss | None] = {}
        self._window_size = 1
        self._batch_means: defaultdict[str, BatchMeans] = defaultdict(BatchMeans)
        self._batches = 0
        #: The keys that all ranks know, and so can name by number.
        self._numbers: dict[str, int] = {}
        self._labels: list[Any] = []
        #: The global loss, once the ranks have exchanged what they offered.
        self.loss: Tensor | None = None

    def begin_epoch(self, training: bool) -> None:
        self._samples_in_epoch[training] = 0

    def begin_batch(self, training: bool, samples: int) -> None:
        self._samples_in_epoch[training] += samples
        self._batches += 1
        self.stand_for(samples)

    def log(self, results: Results, entry: Entry) -> None:
        is_number, scope, entry = isinstance(entry.value, Tensor), self._scope(entry), entry.weighed(self.samples)
        if is_number and (self.samples == 0 or entry.batch_size == 0):
            return
        if entry.source and entry.reduction == "mean" and not entry.rank_zero_only:
            if results.training or entry.options["on_step"]:
                self._unread[results.key_of(entry)] = entry, results.running_total(entry)
            else:
                means, divisor = self._batch_means[results.key_of(entry)], entry.source.parts[0].divisor
                means.add(self._batches, entry.value, divisor, entry.batch_size or 0)
                entry = entry._replace(value=torch.zeros_like(entry.value))  # until `settle_epoch`
        key = results.store(entry)
        if key not in self._entries:
            self._entries[key] = (entry.label, scope)
        if entry.options["on_step"] and not entry.rank_zero_only and self.samples != 0:
            if is_number:
                self._unsent[key] = (entry.value, float(entry.batch_size or 0))
            elif (
                not entry.value.dist_sync_on_step
                and (shard := shard_value(entry.value, entry.batch_size or 0)).value is not None
            ):
                self._unsent_metrics[key] = shard

    def _scope(self, entry: Entry) -> Scope:
        if entry.rank_zero_only:
            return "all"
        weighed_by_user = entry.synced and (entry.batch_size is not None or entry.reduction != "mean")
        return "shards" if self.samples is not None or weighed_by_user else "epoch"

    def offer_loss(self, loss: Tensor | None, window_size: int = 1) -> None:
        """The global loss will be divided by `window_size`."""
        self.loss, self._window_size, self._read[None] = None, window_size, self._replica.read_loss(loss)
        self._unsent.pop(None, None)
        if loss is not None:
            self._unsent[None] = (loss.detach().reshape(()) if loss.numel() == 1 else loss.detach().mean(), 1.0)

    def drop_unsent(self) -> bool:
        unsent, self._unsent, self._unsent_metrics = self._unsent | self._unsent_metrics, {}, {}
        self._unread, self._read = {}, {}
        return any(key is not None for key in unsent)

    def pack(self) -> list[tuple[Any, ...]]:
        """For each value: its key, itself or a metric's states as bytes, its weight, and its parts if it was read as a
        loss. What is on a GPU is left out of the header, since reading it would wait for the device."""
        self._sent, self._unsent, unread, self._unread = self._unsent, {}, self._unread, {}
        for key, (entry, total) in unread.items():
            if loss := self._replica.read(entry.source, entry.value):
                self._read[key], self._sent[key] = loss, (entry.value, float(entry.batch_size or 0))
                self._totals.update({key: total} if entry.options["on_epoch"] else {})
        self._sent_metrics, self._unsent_metrics = self._unsent_metrics, {}
        numbers = [
            (key, _on_host(value), weight, _parts_of(self._read.get(key)))
            for key, (value, weight) in self._sent.items()
        ]
        metrics = [
            (key, pickled(mapped(shard, Tensor, _left_on_gpu)), 0, None) for key, shard in self._sent_metrics.items()
        ]
        return [
            (key and self._numbers.get(key, (key, self._entries[key][0])), *rest) for key, *rest in (*numbers, *metrics)
        ]

    def unpack(self, results: Results, headers: Sequence[Any], loss_weights: Sequence[Number]) -> bool:
        """Set the step values from all ranks' headers, and say whether there were any."""
        table: dict[str | None, dict[int, tuple[Any, Any]]] = {}
        parts: dict[str | None, dict[int, Any]] = {}
        metrics: dict[str, dict[int, ShardValue]] = {}
        for rank, header in enumerate(headers):
            for name, value, weight, own_parts in header:
                if isinstance(name, tuple) and name[0] not in self._numbers:
                    self._numbers[name[0]] = len(self._labels)
                    self._labels.append(name)
                key = name[0] if isinstance(name, tuple) else None if name is None else self._labels[name][0]
                if key and isinstance(value, bytes):
                    metrics.setdefault(key, {})[rank] = pickle.loads(value)
                else:
                    table.setdefault(key, {})[rank] = (value, loss_weights[rank] if key is None else weight)
                    parts.setdefault(key, {})[rank] = own_parts
        for key, shards in metrics.items():
            self._set_metric_value(results, key, shards)
        labels = {key: None if key is None else self._labels[self._numbers[key]][1] for key in table}
        summed = self._replica.summed
        ways = {key: label[2]["reduce_fx"] if label else "sum" if summed else "mean" for key, label in labels.items()}
        in_parts = {key: names for key in table if (names := _weigh_by_divisors(key, table, ways, parts[key]))}
        on_device = {
            key: cells for key, cells in table.items() if key in in_parts or any(map(_is_on_device, cells.values()))
        }
        merged = self._merge_on_device(on_device, ways, in_parts) if on_device else {}
        for key, label in labels.items():
            number = merged[key] if key in merged else reduce_values(ways[key], *zip(*table[key].values()))
            number = number if key or self._window_size == 1 else number / self._window_size
            own = self._sent.get(key)
            dtype = torch.promote_types(own[0].dtype if own else self._module.dtype, torch.float32)
            value = torch.as_tensor(number, dtype=dtype, device=self._device if key in merged else "cpu")
            if key and label:
                self._entries.setdefault(key, (label, "shards"))
                results.set_step_value(results.ensure(Entry(label[0], label[1], value, label[2], 1, False)), value)
                if key in self._totals and own:
                    results.set_running_total(key, self._totals[key] + value.to(own[0].device) * own[1])
            else:
                self.loss = value
        self._sent, self._sent_metrics, self._totals, self._read = {}, {}, {}, {}
        return bool(metrics) or any(key is not None for key in table)

    def _set_metric_value(self, results: Results, key: str, shards: dict[int, ShardValue]) -> None:
        hook, name, options = label = self._labels[self._numbers[key]][1]
        metric: Any = self._module.get_submodule(options["metric_attribute"])
        if missing := [leaf for leaf in leaves(shards) if isinstance(leaf, Tensor) and leaf.is_meta]:
            # Each rank writes its own states into its part of one tensor, which is all-reduced.
            parts = torch.zeros(sum(map(Tensor.numel, missing)), dtype=torch.float64, device=self._device)
            pieces = dict(zip(map(id, missing), parts.split(list(map(Tensor.numel, missing)))))
            for place, own in zip(tensors_in(shards.get(self._group.rank)), tensors_in(self._sent_metrics.get(key))):
                if place.is_meta:
                    pieces[id(place)].copy_(own.detach().reshape(-1))
            self._group.all_reduce([parts])
            shards = mapped(shards, Tensor, lambda x: pieces[id(x)].view(x.shape).to(x.dtype) if x.is_meta else x)
        if (value := batch_value(metric, list(shards.values()))) is not None:
            self._entries.setdefault(key, (label, "shards"))
            results.set_step_value(results.ensure(Entry(hook, name, metric, options, 1, False)), value)

    def _merge_on_device(
        self, table: dict[Any, dict[int, tuple[Any, Any]]], ways: dict[Any, str], in_parts: dict[Any, list[str]]
    ) -> dict[Any, Tensor]:
        """Each rank fills its row of a table, and the table is summed. Where the host knows the weights, a rank writes
        its share of the result, so that the kernels do not grow in number with the ranks. A loss `in_parts` has a
        stretch of the row for each."""
        rank, whole = self._group.rank, {key: cells for key, cells in table.items() if key not in in_parts}
        widths = [len(whole), *(shares.ROW * len(names) for names in in_parts.values())]
        everything = torch.zeros(self._group.size, sum(widths), dtype=torch.float64, device=self._device)
        rows, *stretches = everything.split(widths, 1)
        tables = {key: stretch.unflatten(1, (-1, shares.ROW)) for key, stretch in zip(in_parts, stretches)}
        factors = {key: _factors(ways[key], cells) for key, cells in whole.items()}
        for column, (key, cells) in enumerate(whole.items()):
            if factor := (factors[key] or dict.fromkeys(cells, 1.0)).get(rank):
                number = cells[rank][0]
                rows[rank, column].fill_(factor * (self._sent[key][0].detach().double() if number is None else number))
        weights = {key: [table[key].get(r, (0, 0))[1] for r in range(self._group.size)] for key in in_parts}
        for key in in_parts:
            if weights[key][rank] and (loss := self._read.get(key)):
                shares.fill_rows(tables[key][rank], loss, weights[key][rank], with_values=True)
        self._group.all_reduce([everything])
        sums = rows.sum(0) if whole else rows
        return {key: shares.device_value(names, tables[key], weights[key]) for key, names in in_parts.items()} | {
            key: sums[column]
            if factors[key]
            else reduce_values(ways[key], [rows[r, column] for r in cells], [weight for _, weight in cells.values()])
            for column, (key, cells) in enumerate(whole.items())
        }

    def settle_epoch(self, results: Results) -> None:
        if not results.training:
            for key, amount in own_totals(self._group, self._batch_means).items():
                results.add_to_running_total(key, amount)
            self._batch_means.clear()
        own = {key: (*self._entries[key], total) for key, total in results.epoch_totals().items()}
        samples = self._samples_in_epoch[results.training]
        ranks: list[Any] = self._group.all_gather_checked("the end of an epoch", (own, samples))
        for key in sorted({key for rank, _ in ranks for key in rank}):
            holders = [(*rank[key], samples) for rank, samples in ranks if key in rank]
            (hook, name, options), scope, total, _ = holders[0]
            self._entries.setdefault(key, holders[0][:2])
            if total is None:
                metric = self._module.get_submodule(options["metric_attribute"])
                results.set_epoch_value(results.ensure(Entry(hook, name, metric, options, 1, False)), None)
                continue
            totals = [total] if scope == "all" else [holder[2] for holder in holders]
            values, weights = (
                [value / weight if weight else math.nan for value, weight in totals],
                [w for _, w in totals],
            )
            if scope != "epoch":
                value = reduce_values(options["reduce_fx"], values, weights)
            else:
                value = self._epoch_mean(hook, name, values, [holder[3] for holder in holders])
            blank = torch.zeros((), dtype=torch.promote_types(self._module.dtype, torch.float32), device=self._device)
            results.set_epoch_value(results.ensure(Entry(hook, name, blank, options, 1, False)), value)

    def _epoch_mean(self, hook: str, name: str, values: list[float], samples: list[int]) -> float:
        """Of what the ranks have logged in an epoch hook. That is one device's value if it is a mean over samples."""
        if all(math.isclose(value, values[0], rel_tol=1e-6) or repr(value) == repr(values[0]) for value in values):
            return values[0]
        message = (
            f"`{hook}` logs {name!r} with a different value on each rank, so it got their mean, weighted by samples. If"
            " it is computed from outputs that you collect in a list, compute it from"
            " `lightning_dpx.gather(self.outputs)`."
        )
        self._differences.note("logging", message, about=name)
        return reduce_values("mean", values, samples if any(samples) else [1] * len(values))


def _on_host(value: Tensor) -> float | None:
    return float(value) if value.is_cpu else None


def _parts_of(loss: Loss | None) -> Any:
    """Its outline, and the parts' values if there are several."""
    return loss and (loss.outline, list(map(_on_host, loss.values())) if len(loss.parts) > 1 else None)


def _weigh_by_divisors(
    key: Any, table: dict[Any, Any], ways: dict[Any, str], parts: dict[int, Any]
) -> list[str] | None:
    """Change a loss's cells in the table to what its divisors say. Returns the parts' names if only the device can."""
    if not any(parts.values()):
        return None
    cells, outlines = table[key], tuple([own and own[0] for own in parts.values()])
    samples = tuple([weight for _, weight in cells.values()])
    if (names := shares.common_names(outlines, samples)) is None:
        return None
    if (by_part := shares.host_shares(outlines, samples)) is None:
        return names
    if len(names) == 1:
        ways[key] = "sum" if names == [SUMMED] else "mean"
        table[key] = {rank: (value, share) for (rank, (value, _)), share in zip(cells.items(), by_part[0])}
        return None
    values = [own[1] if own and weight else () for own, weight in zip(parts.values(), samples)]
    if any(None in own for own in values):
        return names
    table[key] = {min(cells): (shares.host_value(by_part, [own or [0.0] * len(names) for own in values]), 1.0)}
    return None


def _left_on_gpu(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta") if tensor.is_cuda else tensor.detach()


def _is_on_device(cell: tuple[Any, Any]) -> bool:
    value, weight = cell
    return value is None or isinstance(weight, Tensor)


def _factors(reduction: str, cells: dict[int, tuple[Any, Any]]) -> dict[int, float] | None:
    """By rank, what its value is multiplied by if the result is a sum of such products."""
    if reduction not in ("mean", "sum") or any(isinstance(weight, Tensor) for _, weight in cells.values()):
        return None
    weights = {rank: weight for rank, (_, weight) in cells.items() if weight} or {min(cells): 1.0}
    total = sum(weights.values())
    return {rank: weight / total if reduction == "mean" else 1.0 for rank, weight in weights.items()}
