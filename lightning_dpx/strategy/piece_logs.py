"""What a shard's micro-batches log, held back and then logged once."""

from itertools import count
from typing import Any

from torch import Tensor

from lightning_dpx.autograd.loss.parts import Loss
from lightning_dpx.autograd.loss.piecewise import PiecewiseLoss
from lightning_dpx.autograd.replica import Replica
from lightning_dpx.autograd.weights import reduce_values
from lightning_dpx.compat.results import Entry, Results
from lightning_dpx.strategy.metric_sync import join_calls, shard_value


class PieceLogs:
    """For one step of one replica."""

    def __init__(self, replica: Replica, samples: int, global_samples: int) -> None:
        self._replica, self._sizes = replica, (max(1, samples), global_samples)
        self._of_piece: list[tuple[Results, Entry]] = []
        #: By hook, key, and how often that key had come up in the micro-batch: each entry, with its samples and with
        #: what it was read as, or for a metric its value.
        self._calls: dict[tuple[str, str, int], list[tuple[Results, Entry, int, Any]]] = {}

    def take(self, results: Results, entry: Entry) -> None:
        self._of_piece.append((results, entry))

    def end_piece(self, samples: int) -> None:
        """After its step, and before its backward pass frees the graph."""
        seen: set[tuple[str, str, int]] = set()
        for results, entry in self._of_piece:
            seen.add(name := next(name for repeat in count() if (name := (entry.hook, entry.name, repeat)) not in seen))
            if isinstance(entry.value, Tensor):
                detail: Any = (
                    entry.source and entry.reduction == "mean" and self._replica.read(entry.source, entry.value)
                )
            else:
                detail = shard_value(entry.value, samples)
            self._calls.setdefault(name, []).append((results, entry._replace(source=None), samples, detail))
        self._of_piece = []

    def log(self) -> None:
        for calls in self._calls.values():
            (results, *_), entries, samples, details = zip(*calls)
            first = entries[0]
            weights = [entry.weighed(size).batch_size for entry, size in zip(entries, samples)]
            first = (
                first
                if first.batch_size is None and sum(samples) == self._sizes[0]
                else first._replace(batch_size=sum(weights))
            )
            if not isinstance(first.value, Tensor):
                if len(calls) > 1 and first.options["on_step"]:
                    join_calls(first.value, details)
            elif len(calls) == 1:
                first = first._replace(source=details[0] or None)
            elif loss := self._joined(entries, samples, details):
                first = first._replace(value=loss.value, source=loss)
            else:
                values = [entry.value.to(first.value.device) for entry in entries]
                first = first._replace(value=reduce_values(first.reduction, values, weights))
            results.logs.log(results, first)

    def _joined(self, entries: tuple[Entry, ...], samples: tuple[int, ...], details: tuple[Any, ...]) -> Loss | None:
        if not all(details):
            return None
        loss = PiecewiseLoss(*self._sizes, summed=False)
        for entry, size, read in zip(entries, samples, details):
            loss.add(entry.value, read, size)
        return loss.result()
