"""DP's replicas: the user's module on the calling thread, and a follower with a thread for each other device."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only, rank_zero_warn
from torch import Tensor

from lightning_dpx.autograd.all_reduce import Graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import LossWeight, Replica, any_unread, current, weight_on_device, weights_of
from lightning_dpx.compat.metrics import Interceptor, set_step_value
from lightning_dpx.compat.modules import is_compiled
from lightning_dpx.compat.patches import replaced
from lightning_dpx.distributed.group import GroupOfOne
from lightning_dpx.distributed.replica_threads import ReplicaThreads, sharing_cores
from lightning_dpx.distributed.threads import ThreadGroup
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy.dp.copies import ReplicaCopy
from lightning_dpx.strategy.logs import combine

T = TypeVar("T")


class _RankOfThread(int):
    """What `rank_zero_only` takes for the rank during a step: 0 on replica 0's thread alone."""

    def __eq__(self, other: object) -> bool:
        return self._rank() == other

    def __ne__(self, other: object) -> bool:
        return self._rank() != other

    def __gt__(self, other: int) -> bool:
        return self._rank() > other

    __hash__ = int.__hash__

    @staticmethod
    def _rank() -> int:
        return current.replica.group.rank if current.replica else 0


class Replicas:
    def __init__(
        self,
        primary: pl.LightningModule,
        passes: BackwardInterceptor,
        devices: Sequence[torch.device],
        stand_in: Callable[[int, Any], Any],
        cleanup: ExitStack,
    ) -> None:
        if any(map(is_compiled, primary.modules())):
            raise ValueError(
                "DP cannot run a module made by `torch.compile`: its compiled code is bound to one copy of the weights."
                ' Use `DPXStrategy(mode="ddp")`, or do without `torch.compile`.'
            )
        self.followers = []
        for rank, device in enumerate(devices[1:], 1):
            replica = Replica(device)
            replica.hooks_run_everywhere = False
            own = BackwardInterceptor(replica, Reducer(replica.group), summed=passes.summed)
            self.followers.append(ReplicaCopy(primary, own, partial(stand_in, rank), self._compute))
        self._interceptor = Interceptor(
            lambda metric, name, run, _: self._compute(metric, run) if name == "compute" else run()
        )
        self.passes = [passes, *(follower.passes for follower in self.followers)]
        for each in self.passes:
            each.bookkeeping = "gather"
        self.modules = [primary, *(follower.module for follower in self.followers)]
        if devices[0].type == "cpu" and "OMP_NUM_THREADS" not in os.environ:  # as Lightning does for processes
            cleanup.enter_context(sharing_cores(len(devices)))
        self.threads = ReplicaThreads(devices)
        cleanup.callback(self.threads.close)
        self._warned_of: set[str] = set()
        self._groups: dict[tuple[int, int], list[ThreadGroup]] = {}
        cleanup.enter_context(replaced(torch, "get_rng_state", self._alone_with(torch.get_rng_state)))

    def _alone_with(self, get_rng_state: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Activation checkpointing rewinds the CPU's generator to repeat a block's draws. Other replicas
        would draw from it in between, so from the first checkpoint on they take turns."""

        def get() -> Tensor:
            replica = current.replica
            if replica is not None and replica.group.size > 1 and replica in (p.replica for p in self.passes):
                self.threads.insist_on_turns(replica.group.rank)
            return get_rng_state()

        return get

    def _members(self, size: int) -> list[ThreadGroup]:
        key = (self.threads.failures, size)
        if key not in self._groups:
            self._groups[key] = ThreadGroup.members(self.threads, size)
        return self._groups[key]

    def run(self, job: Callable[[int], T], counts: Sequence[int], *, gradients_to_all: bool = True) -> list[T]:
        """`job(rank)` on one replica for each of `counts`. Only those with samples take part in collective calls."""
        active = tuple(filter(None, counts))
        everyone, stepping = self._members(len(counts)), self._members(len(active))
        primary = self.passes[0]
        before = [(p.replica.group, p.replica.counts, p.reducer.group, p.driver) for p in self.passes]
        for rank, passes in enumerate(self.passes[: len(counts)]):
            replica = passes.replica
            replica.group, replica.counts = (stepping[rank], active) if rank < len(active) else (GroupOfOne(), (0,))
            passes.reducer.group, passes.all_counts = everyone[rank], tuple(counts)
            passes.reducer.receives = gradients_to_all or passes is primary
            passes.driver = None

        def work(rank: int) -> T:
            current.replica = self.passes[rank].replica
            with self.followers[rank - 1].on_device() if rank else nullcontext():
                return job(rank)

        try:
            with replaced(rank_zero_only, "rank", _RankOfThread()):
                return self.threads.run(work, len(counts))
        finally:
            for passes, (group, own_counts, reducing, driver) in zip(self.passes, before):
                passes.replica.group, passes.replica.counts = group, own_counts
                passes.reducer.group, passes.driver = reducing, driver

    def track(self, parameters: list[Tensor]) -> None:
        self.passes[0].track(parameters)
        for follower in self.followers:
            follower.mirror.refresh_state()
            follower.passes.track([follower.mirror.twin_of(parameter) for parameter in parameters])

    def refresh(self, active: int, weights: bool = True) -> None:
        with phase["replicate"]:
            for follower in self.followers[: active - 1]:
                follower.refresh(weights)

    def catch_up(self, active: int) -> None:
        """Inside a manual step, while the followers wait: pass on what a hook has done to gradients and weights."""
        with phase["replicate"]:
            for follower in self.followers[: active - 1]:
                follower.stale = True
                follower.refresh_gradients(self.passes[0].parameters)
                follower.mirror.refresh_weights(set(self.passes[0].parameters))

    def watching_metrics(self) -> ExitStack:
        """For the length of a step, have the primary's `compute` calls wait for the followers' updates."""
        return self._interceptor.watching(self.followers[0].metrics)

    def _compute(self, metric: Any, run: Callable[[], Any]) -> Any:
        """A metric's `compute` inside a step covers every replica's updates so far, as it does in DDP."""
        replica = current.replica
        if replica is None or not replica.has_peers or not getattr(metric, "sync_on_compute", True):
            return run()
        doing = f"`{type(metric).__name__}.compute`"
        replica.group.all_gather_checked(doing)
        if replica.group.rank:
            return move_data_to_device(replica.group.all_gather_checked(doing)[0], replica.device)
        self._replay_metrics(replica.counts)
        return replica.group.all_gather_checked(doing, run())[0]

    def collect(self, counts: Sequence[int], evaluating: bool = False) -> None:
        """Bring the followers' appends and metric updates to the user's module, in replica order."""
        for follower in self.followers[: len(counts) - 1]:
            follower.mirror.collect()
            for name, certain in follower.mirror.dropped.items():
                if (evaluating or certain) and name not in self._warned_of:
                    self._warned_of.add(name)
                    rank_zero_warn(
                        f"Your step writes to `self.{name}`, and in DP only the first replica's value is kept. If it"
                        " collects results, append them to a list, or use `self.log`, a metric or `gather`."
                    )
        self._replay_metrics(counts)

    def _replay_metrics(self, counts: Sequence[int]) -> None:
        values: dict[int, tuple[Any, list[Any], list[float]]] = {}
        for follower, samples in zip(self.followers, counts[1:]):

            def note(metric: Any, value: Any, own: bool, samples: int = samples) -> None:
                if isinstance(value, Tensor) and (own or id(metric) not in values):
                    _, seen, weights = values.setdefault(id(metric), (metric, [], []))
                    seen.append(value.detach())
                    weights.append(samples if own else counts[0])

            follower.replay_metrics(note)
        for metric, seen, weights in values.values():
            if len({value.shape for value in seen}) == 1:
                set_step_value(metric, combine("mean", seen, weights))

    def global_loss(self, losses: Sequence[Any], counts: Sequence[int]) -> Any:
        """The value of the global batch's loss, from each replica's own or None."""
        primary = self.passes[0]
        claims = [
            LossWeight(0 if loss is None else samples, passes.replica.items)
            for passes, samples, loss in zip(self.passes, counts, losses)
        ]
        weights: list[Any] = weights_of(claims, primary.summed)
        if any_unread(claims):
            weights = [weight_on_device(p.replica, c).to(primary.replica.device) for p, c in zip(self.passes, claims)]
        weights = [weight for weight, loss in zip(weights, losses) if loss is not None]
        values = [
            x.detach().to(primary.replica.device) if isinstance(x, Tensor) else x for x in losses if x is not None
        ]
        return combine("sum" if primary.summed else "mean", values, weights) if values else None

    def watch_for_strays(self, watch: bool) -> None:
        for passes in self.passes[1:]:
            passes.inspect = self._refuse_strays if watch else None

    def _refuse_strays(self, seen: Graph) -> None:
        """On one device this would pass unnoticed, and then fail or mislead on two GPUs."""
        for leaf in seen.leaves:
            if self.passes[0].position(leaf) is not None:
                name = next((name for name, p in self.modules[0].named_parameters() if p is leaf), "a parameter")
                raise RuntimeError(
                    f"A DP replica computed with `{name}` of the original module, not with its own copy. A lambda or"
                    " closure that captures `self` does this, and so does a global that holds the module. Make it a"
                    ' method, or use `DPXStrategy(mode="ddp")`.'
                )
