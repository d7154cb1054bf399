"""torchmetrics objects in DP: what a step does to a copy's is done again to the user's own."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from lightning_dpx.autograd.replica import current
from lightning_dpx.compat import metrics as inside
from lightning_dpx.compat.metrics import METRICS, MetricInterceptor
from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica
from lightning_dpx.strategy.metric_sync import ShardValue, batch_value, shard_value


class _Recording:
    """The calls that one copy's step has made on its metrics."""

    def __init__(self, state: ModuleReplica, compute: Callable[[Any, Callable[[], Any]], Any]) -> None:
        self.state, self._compute = state, compute
        #: The user's metrics, by the `id` of their twins.
        self.originals: dict[int, Any] = {}
        self.calls: list[tuple[Any, str, Any]] = []
        self._interceptor, self._patches = MetricInterceptor(self._record), ExitStack()

    def watch_new_metrics(self) -> None:
        for source, twin in self.state.wholes():
            if isinstance(twin, METRICS) and id(twin) not in self.originals:
                twin.reset()
                pairs = [(a, b) for a, b in zip(source.modules(), twin.modules()) if isinstance(b, METRICS)]
                self.originals.update({id(b): a for a, b in pairs})
                self._patches.enter_context(self._interceptor.watching(b for _, b in pairs))

    def _record(self, metric: Any, name: str, run: Callable[[], Any], call: Any) -> Any:
        if name == "compute":
            return self._compute(self.originals[id(metric)], run)
        if name == "reset":
            within = set(map(id, metric.modules()))
            self.calls = [entry for entry in self.calls if id(entry[0]) not in within]
        else:
            self.calls.append((metric, name, call))
        return run()


class MetricReplay:
    """Records the updates of all copies, and repeats them in replica order."""

    def __init__(self, states: Sequence[ModuleReplica]) -> None:
        self._recordings = [_Recording(state, self._compute) for state in states]
        self._interceptor = MetricInterceptor(
            lambda m, name, run, _: self._compute(m, run) if name == "compute" else run()
        )

    def watch_new_metrics(self) -> None:
        for recording in self._recordings:
            recording.watch_new_metrics()

    def forget(self, rank: int) -> None:
        """What a copy's step has done so far, because it will be run again."""
        self._recordings[rank - 1].calls = []

    def during_step(self) -> ExitStack:
        """Have `compute` on the user's metrics wait for the copies' updates."""
        return self._interceptor.watching(self._recordings[0].originals.values())

    def _compute(self, metric: Any, run: Callable[[], Any]) -> Any:
        """A metric's `compute` inside a step covers every replica's updates so far, as it does in DDP."""
        replica = current.replica
        if replica is None or not replica.has_peers or not getattr(metric, "sync_on_compute", True):
            return run()
        group, purpose = replica.group, f"`{type(metric).__name__}.compute`"
        group.barrier(purpose)
        if group.rank:
            return move_data_to_device(group.all_gather_checked(purpose, None)[0], replica.device)
        self.replay(replica.peers.counts)
        return group.all_gather_checked(purpose, run())[0]

    def replay(self, counts: Sequence[int]) -> None:
        """Also empties the copies' metrics, and makes each value for the step cover all shards."""
        step_values: dict[int, tuple[Any, list[ShardValue]]] = {}
        for recording, samples in zip(self._recordings, counts[1:]):
            calls, recording.calls = recording.calls, []
            to_come = Counter(id(twin) for twin, _, _ in calls)
            for twin, name, call in calls:
                original = recording.originals[id(twin)]
                if getattr(original, "dist_sync_on_step", False):
                    name = "update"  # its value for the step already covers all replicas
                parts = [part for part in original.modules() if isinstance(part, METRICS[0]) and name == "forward"]
                for part in parts:
                    step_values.setdefault(id(part), (part, [shard_value(part, counts[0])]))
                args, kwargs = recording.state.to_root_device(call)
                with torch.no_grad(), ExitStack() as slots:
                    for window in inside.windows_in(original.modules()):
                        slots.enter_context(inside.adding_to_slot(window, age=to_come[id(twin)]))
                    getattr(original, name)(*args, **kwargs)
                to_come[id(twin)] -= 1
                for part in parts:
                    step_values[id(part)][1].append(shard_value(part, samples))
            for twin in {id(twin): twin for twin, _, _ in calls}.values():
                type(twin).reset(twin)
        for metric, shards in step_values.values():
            if (value := batch_value(metric, shards)) is not None:
                inside.set_step_value(metric, value)
