"""Making what replicas log add up to what one device would."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.results import Entry, Results
from lightning_dpx.distributed.group import Group


def combine(reduction: str, values: Sequence[Any], weights: Sequence[Any]) -> Any:
    """Reduce numbers, or tensors on one device. A value without weight is left out, even if it is NaN."""
    if isinstance(weights[0], Tensor):  # `loss_weight`'s, which must stay on the device
        return sum(torch.where(w > 0, _widened(value) * w, 0) for value, w in zip(values, weights)) / sum(weights)
    pairs = [(value, weight) for value, weight in zip(values, weights) if weight] or [(values[0], 1.0)]
    if len(pairs) == 1:
        return pairs[0][0]
    if reduction == "mean":
        total = sum(weight for _, weight in pairs)
        return sum(_widened(value) * weight for value, weight in pairs) / total
    if reduction == "sum":
        return sum(_widened(value) for value, _ in pairs)
    kept = [value for value, _ in pairs]
    if isinstance(kept[0], Tensor):
        return getattr(torch.stack(kept), reduction)()
    return max(kept) if reduction == "max" else min(kept)


def _widened(value: Any) -> Any:
    return value.to(torch.promote_types(value.dtype, torch.float32)) if isinstance(value, Tensor) else value


class LogReducer:
    spans_processes = False

    def __init__(self) -> None:
        #: The samples that a value logged now stands for, or None outside a batch.
        self.samples: int | None = None

    def log(self, results: Results, entry: Entry) -> None:
        raise NotImplementedError

    def settle_epoch(self, results: Results) -> None:
        """Make the epoch-level values the same everywhere."""

    def _weighed(self, entry: Entry, samples: int | None) -> Entry:
        return entry if entry.batch_size is not None else entry._replace(batch_size=1 if samples is None else samples)


class ThreadLogReducer(LogReducer):
    """Keeps what each of DP's replicas logs during a step, and logs it once afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[list[tuple[Results, Entry]]] = []
        #: Raises if a hook must not log this.
        self.vet: Callable[[Entry], None] = lambda entry: None

    def open(self, replicas: int) -> None:
        self._kept = [[] for _ in range(replicas)]

    def log(self, results: Results, entry: Entry) -> None:
        replica = current.replica
        if self._kept and replica is not None and replica.has_peers:
            rank = replica.group.rank
            self._kept[rank].append((results, self._weighed(entry, replica.counts[rank])))
        else:
            self.vet(entry)
            results.store(self._weighed(entry, self.samples))

    def close(self, module: torch.nn.Module, device: torch.device) -> None:
        calls: dict[tuple[str, str, int], list[tuple[Results, Entry]]] = {}
        kept, self._kept = self._kept, []
        for entries in kept:
            repeats: dict[tuple[str, str], int] = {}
            for results, entry in entries:
                repeat = repeats[entry[:2]] = repeats.get(entry[:2], -1) + 1
                calls.setdefault((*entry[:2], repeat), []).append((results, entry))
        for call in calls.values():
            results, first = call[0]
            if not isinstance(first.value, Tensor):
                results.store(first._replace(value=module.get_submodule(first.options["metric_attribute"])))
                continue
            weights = [float(entry.batch_size or 0) for _, entry in call]
            home = device if any(entry.value.is_cuda for _, entry in call) else first.value.device
            value = combine(first.reduction, [entry.value.to(home) for _, entry in call], weights)
            results.store(first._replace(value=value, batch_size=sum(entry.batch_size or 0 for _, entry in call)))


class ProcessLogReducer(LogReducer):
    """Each rank accumulates its own values with no communication. Step values ride in the next header, and
    epoch values are merged in one message, whatever keys each rank has."""

    spans_processes = True

    def __init__(self, group: Group, module: torch.nn.Module, device: torch.device) -> None:
        super().__init__()
        self._group, self._module, self._device = group, module, device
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
        entry = self._weighed(entry, self.samples)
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

    def unpack(self, results: Results, parcels: list[Any], loss_weights: Sequence[Any], summed: bool) -> bool:
        """Set the step values from all ranks' parcels, and say whether there were any."""
        table: dict[str | None, dict[int, tuple[Any, Any]]] = {}
        for rank, parcel in enumerate(parcels):
            for name, value, weight in parcel:
                if isinstance(name, tuple) and name[0] not in self._numbers:
                    self._numbers[name[0]] = len(self._labels)
                    self._labels.append(name)
                key = name[0] if isinstance(name, tuple) else None if name is None else self._labels[name][0]
                table.setdefault(key, {})[rank] = (value, loss_weights[rank] if key is None else weight)
        labels = {key: None if key is None else self._labels[self._numbers[key]][1] for key in table}
        ways = {key: label[2]["reduce_fx"] if label else "sum" if summed else "mean" for key, label in labels.items()}
        on_device = {key: cells for key, cells in table.items() if any(map(_is_on_device, cells.values()))}
        merged = self._merge_on_device(on_device, ways) if on_device else {}
        for key, label in labels.items():
            number = merged[key] if key in merged else combine(ways[key], *zip(*table[key].values()))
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
            else combine(ways[key], [rows[r, column] for r in cells], [weight for _, weight in cells.values()])
            for column, (key, cells) in enumerate(table.items())
        }

    def settle_epoch(self, results: Results) -> None:
        own = {key: (*self._entries[key], total) for key, total in results.epoch_totals().items()}
        ranks = self._group.all_gather_checked("the end of an epoch", own)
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
            value = combine(reduction, means, [weight for _, weight in totals])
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
