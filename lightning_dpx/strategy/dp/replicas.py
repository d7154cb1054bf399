"""DP's replicas: the user's module on the calling thread, and a copy with a thread for each other device."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from lightning_dpx.autograd.graph import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.loss.shares import global_value
from lightning_dpx.autograd.replica import Peers, current
from lightning_dpx.autograd.weights import LossWeight, reduce_values, values_of
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.compat.modules import is_compiled
from lightning_dpx.compat.patches import Patch
from lightning_dpx.compat.taint import now_shared
from lightning_dpx.distributed.group import GroupOfOne
from lightning_dpx.distributed.replica_threads import ReplicaThreads, sharing_cores
from lightning_dpx.distributed.threads import ThreadGroup
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy.differences import Differences
from lightning_dpx.strategy.dp.copies import ReplicaCopy
from lightning_dpx.strategy.dp.metrics import MetricReplay
from lightning_dpx.strategy.dp.state.kinds import holds_tensors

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
    """Runs jobs on all replicas, and moves state between the user's module and its copies."""

    def __init__(
        self,
        module: pl.LightningModule,
        interceptor: BackwardInterceptor,
        devices: Sequence[torch.device],
        stand_in: Callable[[int, Any], Any],
        differences: Differences,
        cleanup: ExitStack,
    ) -> None:
        if any(map(is_compiled, module.modules())):
            raise ValueError(
                "DP cannot run a module made by `torch.compile`: its compiled code is bound to one copy of the weights."
                ' Use `DPXStrategy(mode="ddp")`, or do without `torch.compile`.'
            )
        reduction = interceptor.replica.loss_reduction
        self.copies = [
            ReplicaCopy(module, d, reduction, partial(stand_in, rank)) for rank, d in enumerate(devices) if rank
        ]
        self.interceptors = [interceptor, *(copy.interceptor for copy in self.copies)]
        self.modules = [module, *(copy.module for copy in self.copies)]
        self.metrics = MetricReplay([copy.state for copy in self.copies])
        if devices[0].type == "cpu" and "OMP_NUM_THREADS" not in os.environ:  # as Lightning does for processes
            cleanup.enter_context(sharing_cores(len(devices)))
        # Threads that draw from one generator repeat their draws only if they always run in the same order.
        self.threads = ReplicaThreads(devices, take_turns=torch.are_deterministic_algorithms_enabled())
        cleanup.callback(self.threads.close)
        cleanup.enter_context(Patch.RNG_STATE.set(torch, "get_rng_state", partial(self._in_turn, torch.get_rng_state)))
        self._differences = differences
        self._groups: dict[tuple[int, int], list[ThreadGroup]] = {}

    def _in_turn(self, get_rng_state: Callable[[], Tensor]) -> Tensor:
        """Activation checkpointing rewinds the CPU's generator to repeat a block's draws. Other replicas would draw
        from it in between, so from the first checkpoint on they take turns."""
        replica = current.replica
        if replica is not None and replica.group.size > 1 and any(replica is i.replica for i in self.interceptors):
            self.threads.insist_on_turns(replica.group.rank)
        return get_rng_state()

    def _group(self, size: int) -> list[ThreadGroup]:
        key = (self.threads.failures, size)  # a job that failed may have left calls half made
        if key not in self._groups:
            self._groups[key] = ThreadGroup.for_each_rank(self.threads, size)
        return self._groups[key]

    def run(self, job: Callable[[int], T], counts: Sequence[int], *, gradients_to_all: bool = True) -> list[T]:
        """`job(rank)` on one replica for each of `counts`. Only those with samples take part in the step's
        collectives."""
        active = tuple(filter(None, counts))
        everyone, stepping = self._group(len(counts)), self._group(len(active))

        def work(rank: int) -> T:
            group, own_counts = (stepping[rank], active) if rank < len(active) else (GroupOfOne(), (0,))
            peers = Peers(
                group, own_counts, everyone[rank], tuple(counts), receives_gradients=gradients_to_all or not rank
            )
            interceptor = self.interceptors[rank]
            with interceptor.replica.among(peers), self.copies[rank - 1].running() if rank else nullcontext():
                checks = rank and interceptor.replica.step.checks_drift
                with interceptor.observed_by(self._refuse_original_weights) if checks else nullcontext():
                    return job(rank)

        with Patch.RANK_ZERO.set(rank_zero_only, "rank", _RankOfThread()):
            return self.threads.run(work, len(counts))

    def _refuse_original_weights(self, call: EngineCall) -> None:
        """On one device this would pass unnoticed, and then fail or mislead on two GPUs."""
        for leaf in walk_graph(call.outputs).leaves:
            if self.interceptors[0].reducer.position(leaf) is not None:
                name = next((name for name, p in self.modules[0].named_parameters() if p is leaf), "a parameter")
                raise RuntimeError(
                    f"A DP replica computed with `{name}` of the original module, not with its own copy. A lambda or"
                    " closure that captures `self` does this, and so does a global that holds the module. Make it a"
                    ' method, or use `DPXStrategy(mode="ddp")`.'
                )

    def parameter_attributes(self) -> dict[tuple[int, str], Any]:
        """Those of the first copy's parameters that hold tensors."""
        parameters = enumerate(self.interceptors[1].parameters)
        return {(i, name): value for i, p in parameters for name, value in vars(p).items() if holds_tensors(value)}

    def refuse_new_attributes(self, before: dict[tuple[int, str], Any] | None) -> None:
        """Libraries for per-sample gradients keep what their hooks see on the parameters."""
        for (i, name), value in self.parameter_attributes().items() if before is not None else ():
            if value is not (before or {}).get((i, name)):
                raise RuntimeError(
                    f"A hook has stored `{name}` on a parameter, as Opacus does with per-sample gradients. In DP the"
                    ' one optimizer would see that for the first shard only. Use `DPXStrategy(mode="ddp")`.'
                )

    def track(self, parameters: list[Tensor]) -> None:
        self.interceptors[0].reducer.track(parameters)
        for copy in self.copies:
            copy.state.refresh_state()
            copy.interceptor.reducer.track([copy.state.twin_of(parameter) for parameter in parameters])

    def refresh(self, active: int, weights: bool = True) -> None:
        """Before a step of the first `active` replicas."""
        with phase["replicate"]:
            for copy in self.copies[: active - 1]:
                copy.state.refresh_state()
                if weights:
                    copy.state.refresh_weights()
            self.metrics.watch_new_metrics()

    def catch_up(self, active: int, parameters: Sequence[Tensor], gradients_too: bool) -> None:
        """Inside a manual step, while the copies wait: pass on what an optimizer or a hook has done."""
        with phase["replicate"]:
            for copy in self.copies[: active - 1]:
                if gradients_too:
                    copy.refresh_gradients(self.interceptors[0].parameters, edited=True)
                copy.state.refresh_weights(set(parameters))

    def collect(self, counts: Sequence[int], evaluating: bool = False, *, lists: bool = True) -> None:
        """Bring the copies' metric updates, and with `lists` their appended items, to the user's module in order."""
        for copy in self.copies[: len(counts) - 1] if lists else ():
            for name, certain in copy.state.collect().items():
                if evaluating or certain:
                    message = (
                        f"Your step writes to `self.{name}`, and in DP only the first replica's value is kept. If it"
                        " collects results, append them to a list, or use `self.log`, a metric or `gather`."
                    )
                    self._differences.note("state", message, about=name)
        self.metrics.replay(counts)

    def global_loss(self, losses: Sequence[Any], counts: Sequence[int]) -> Any:
        """The value of the global batch's loss, from each replica's own or None."""
        value = self._global_loss(losses, counts)
        now_shared(lambda: [value])
        return value

    def _global_loss(self, losses: Sequence[Any], counts: Sequence[int]) -> Any:
        root = self.interceptors[0].replica
        held = [
            (each.replica, loss, LossWeight(samples, each.replica.loss_weight.items))
            for each, loss, samples in zip(self.interceptors, losses, counts)
            if loss is not None
        ]
        read = [replica.read_loss(loss) for replica, loss, _ in held]
        if (value := global_value(read, [weight.samples for *_, weight in held], root.device)) is not None:
            return value.reshape(held[0][1].shape)
        weights: list[Any] = values_of([weight for *_, weight in held], root.summed)
        if any(weight.is_unread for *_, weight in held):
            weights = [replica.on_device(weight).to(root.device) for replica, _, weight in held]
        values = [loss.detach().to(root.device) if isinstance(loss, Tensor) else loss for _, loss, _ in held]
        return reduce_values("sum" if root.summed else "mean", values, weights) if held else None
