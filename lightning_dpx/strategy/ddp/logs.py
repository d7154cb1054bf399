"""Logged values in DDP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.weights import Number, reduce_values
from lightning_dpx.compat.results import Entry, LogReducer, Results
from lightning_dpx.distributed.group import Group


class ProcessLogReducer(LogReducer):
    """Each rank accumulates its own values with no communication. Step values ride in the next header, and
    epoch values are merged in one message, whatever keys each rank has."""

    spans_processes = True

    def __init__(self, group: Group, module: torch.nn.Module, device: torch.device, summed: bool) -> None:
        self._group, self._module, self._device, self._summed = group, module, device, summed
        #: For each key: its entry, and whether its value covers all ranks rather than being rank 0's.
        self._entries: dict[str, tuple[Any, bool]] = {}
        self._unsent: dict[str | None, tuple[Tensor, float]] = {}
        self._sent: dict[str | None, tuple[Tensor, float]] = {}
        #: The keys that all ranks know, and so can name by number.
        self._numbers: dict[str, int] = {}
        self._labels: list[Any] = []
        #: The global loss, once the ranks have exchanged what they offered.
        self.loss: Tensor | None = None

    def log(self, results: Results, entry: Entry) -> None:
        is_number = isinstance(entry.value, Tensor)
        entry = entry.weighed(self.samples)
        if is_number and (self.samples == 0 or entry.batch_size == 0):
            return
        key = results.store(entry)
        if key not in self._entries:
            self._entries[key] = (entry.label, entry.synced or (self.samples is not None and not entry.rank_zero_only))
        if is_number and entry.options["on_step"] and not entry.rank_zero_only:
            self._unsent[key] = (entry.value, float(entry.batch_size or 0))

    def offer_loss(self, loss: Tensor | None) -> None:
        self.loss = None
        self._unsent.pop(None, None)
        if loss is not None:
            self._unsent[None] = (loss.detach().reshape(()) if loss.numel() == 1 else loss.detach().mean(), 1.0)

    def drop_unsent(self) -> bool:
        unsent, self._unsent = self._unsent, {}
        return any(key is not None for key in unsent)

    def pack(self) -> list[tuple[Any, float | None, float]]:
        """A value on a GPU is left out of the header, since reading it would wait for the device."""
        self._sent, self._unsent = self._unsent, {}
        return [
            (
                key and self._numbers.get(key, (key, self._entries[key][0])),
                float(value) if value.is_cpu else None,
                weight,
            )
            for key, (value, weight) in self._sent.items()
        ]

    def unpack(self, results: Results, headers: Sequence[Any], loss_weights: Sequence[Number]) -> bool:
        """Set the step values from all ranks' headers, and say whether there were any."""
        table: dict[str | None, dict[int, tuple[Any, Any]]] = {}
        for rank, header in enumerate(headers):
            for name, value, weight in header:
                if isinstance(name, tuple) and name[0] not in self._numbers:
                    self._numbers[name[0]] = len(self._labels)
                    self._labels.append(name)
                key = name[0] if isinstance(name, tuple) else None if name is None else self._labels[name][0]
                table.setdefault(key, {})[rank] = (value, loss_weights[rank] if key is None else weight)
        labels = {key: None if key is None else self._labels[self._numbers[key]][1] for key in table}
        ways = {
            key: label[2]["reduce_fx"] if label else "sum" if self._summed else "mean" for key, label in labels.items()
        }
        on_device = {key: cells for key, cells in table.items() if any(map(_is_on_device, cells.values()))}
        merged = self._merge_on_device(on_device, ways) if on_device else {}
        for key, label in labels.items():
            number = merged[key] if key in merged else reduce_values(ways[key], *zip(*table[key].values()))
            own = self._sent.get(key)
            dtype = torch.promote_types(own[0].dtype if own else self._module.dtype, torch.float32)  # type: ignore[arg-type]
            value = torch.as_tensor(number, dtype=dtype, device=self._device if key in merged else "cpu")
            if key and label:
                self._entries.setdefault(key, (label, True))
                results.set_step_value(results.ensure(Entry(label[0], label[1], value, label[2], 1, False)), value)
            else:
                self.loss = value
        self._sent = {}
        return any(key is not None for key in table)

    def _merge_on_device(self, table: dict[Any, dict[int, tuple[Any, Any]]], ways: dict[Any, str]) -> dict[Any, Tensor]:
        """Each rank fills its row of a table, and the table is summed. Where the host knows the weights, a rank writes
        its share of the result, so that the kernels do not grow in number with the ranks."""
        rank = self._group.rank
        rows = torch.zeros(self._group.size, len(table), dtype=torch.float64, device=self._device)
        shares = {key: _shares(ways[key], cells) for key, cells in table.items()}
        for column, (key, cells) in enumerate(table.items()):
            if share := (shares[key] or dict.fromkeys(cells, 1.0)).get(rank):
                number = cells[rank][0]
                rows[rank, column].fill_(share * (self._sent[key][0].detach().double() if number is None else number))
        self._group.all_reduce([rows])
        sums = rows.sum(0)
        return {
            key: sums[column]
            if shares[key]
            else reduce_values(ways[key], [rows[r, column] for r in cells], [weight for _, weight in cells.values()])
            for column, (key, cells) in enumerate(table.items())
        }

    def settle_epoch(self, results: Results) -> None:
        own = {key: (*self._entries[key], total) for key, total in results.epoch_totals().items()}
        ranks: list[Any] = self._group.all_gather_checked("the end of an epoch", own)
        for key in sorted({key for rank in ranks for key in rank}):
            holders = [rank[key] for rank in ranks if key in rank]
            (hook, name, options), covers_all, total = holders[0]
            self._entries.setdefault(key, holders[0][:2])
            if total is None:
                metric = self._module.get_submodule(options["metric_attribute"])
                results.set_epoch_value(results.ensure(Entry(hook, name, metric, options, 1, False)), None)
                continue
            totals = [total for _, _, total in holders] if covers_all else [total]
            reduction = options["reduce_fx"]
            means = [value / weight if weight else float("nan") for value, weight in totals]
            value = reduce_values(reduction, means, [weight for _, weight in totals])
            blank = torch.zeros((), dtype=torch.promote_types(self._module.dtype, torch.float32), device=self._device)  # type: ignore[arg-type]
            results.set_epoch_value(results.ensure(Entry(hook, name, blank, options, 1, False)), value)


def _is_on_device(cell: tuple[Any, Any]) -> bool:
    value, weight = cell
    return value is None or isinstance(weight, Tensor)


def _shares(reduction: str, cells: dict[int, tuple[Any, Any]]) -> dict[int, float] | None:
    """By rank, what its value is multiplied by if the result is a sum of such products."""
    if reduction not in ("mean", "sum") or any(isinstance(weight, Tensor) for _, weight in cells.values()):
        return None
    weights = {rank: weight for rank, (_, weight) in cells.items() if weight} or {min(cells): 1.0}
    total = sum(weights.values())
    return {rank: weight / total if reduction == "mean" else 1.0 for rank, weight in weights.items()}
