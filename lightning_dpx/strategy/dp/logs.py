"""Logged values in DP."""

from collections.abc import Sequence
from itertools import chain, count

import torch
from torch import Tensor

from lightning_dpx.autograd.loss.shares import global_value
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.autograd.weights import reduce_values
from lightning_dpx.compat.results import Entry, LogReducer, Results
from lightning_dpx.compat.taint import now_shared


class ThreadLogReducer(LogReducer):
    """Keeps what each replica logs during a step, and logs it once afterwards."""

    def __init__(self) -> None:
        #: Each replica's calls of `self.log`, by their hook, their key and how often that key had come up before.
        self._calls: list[dict[tuple[str, str, int], tuple[Results, Entry]]] = []

    def begin_step(self, replicas: int) -> None:
        self._calls = [{} for _ in range(replicas)]

    def log(self, results: Results, entry: Entry) -> None:
        replica = current.replica
        if self._calls and replica is not None and replica.has_peers:
            own = self._calls[replica.group.rank]
            name = next(name for repeat in count() if (name := (entry.hook, entry.name, repeat)) not in own)
            own[name] = results, entry.weighed(replica.samples)
            return
        super().log(results, entry)

    def end_step(self, module: torch.nn.Module, replicas: Sequence[Replica]) -> None:
        ranks, self._calls = self._calls, []
        for name in dict.fromkeys(chain(*ranks)):
            holders = [(replica, *calls[name]) for replica, calls in zip(replicas, ranks) if name in calls]
            (_, results, first), entries = holders[0], [entry for *_, entry in holders]
            if not isinstance(first.value, Tensor):
                results.store(first._replace(value=module.get_submodule(first.options["metric_attribute"])))
                continue
            weights = [entry.batch_size or 0 for entry in entries]
            home = replicas[0].device if any(entry.value.is_cuda for entry in entries) else first.value.device
            losses = [entry.source and replica.read(entry.source, entry.value) for replica, _, entry in holders]
            value = global_value(losses, weights, home) if first.reduction == "mean" else None
            if value is None:
                value = reduce_values(first.reduction, [entry.value.to(home) for entry in entries], weights)
            now_shared(lambda: [value])  # noqa: B023
            results.store(first._replace(value=value, batch_size=sum(weights)))
