"""DP's one optimizer. It runs on the main thread, and calls on the followers for closures and for derivatives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_dpx.autograd.accumulation import take_gradients
from lightning_dpx.autograd.all_reduce import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.replica import LossWeight
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import GroupOfOne
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy.dp.copies import OptimizerView, SchedulerView
from lightning_dpx.strategy.dp.hook_guard import reaches_parameters
from lightning_dpx.strategy.dp.replicas import Replicas
from lightning_dpx.strategy.mode import Closure
from lightning_dpx.strategy.replicated import with_value

# Stands, on a follower, for an input of a derivative that only the primary has.
_NOTHING = torch.zeros((), requires_grad=True, device="cpu")


class OptimizerDriver:
    def __init__(
        self, crew: Callable[[], Replicas], primary: BackwardInterceptor, optimizers: Callable[[], list[Any]]
    ) -> None:
        self._get_crew, self._primary, self._optimizers = crew, primary, optimizers
        #: Whether to compare the replicas' gradients at this step, if they may be local.
        self.checks_gradients = False
        #: Whether a hook may edit the primary's gradients as the optimizer's step begins.
        self.hooked = False
        self._views: dict[tuple[int, int], OptimizerView] = {}
        self._result: Any = None
        #: What each replica's closure has returned, and what the optimizer got for it.
        self._losses: list[Any] = []
        self._loss: Any = None

    @property
    def _crew(self) -> Replicas:
        return self._get_crew()

    def stand_in(self, rank: int, value: Any) -> Any:
        """What a follower gets for one of the Trainer's optimizers or for its scheduler; None for anything else."""
        if isinstance(value, LRScheduler | ReduceLROnPlateau):
            return self.stand_in(rank, value.optimizer) and SchedulerView(value)
        optimizer = value.optimizer if isinstance(value, LightningOptimizer) else value
        if not any(optimizer is known for known in self._optimizers()):
            return None
        if (rank, id(optimizer)) not in self._views:
            step = partial(self._follow, rank, optimizer)
            self._views[rank, id(optimizer)] = OptimizerView(
                optimizer, lambda: self._crew.followers[rank - 1].mirror, step
            )
        return self._views[rank, id(optimizer)]

    def lead(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        """The primary's `optimizer.step` under manual optimization, while the followers are inside theirs."""
        crew, counts = self._crew, self._primary.replica.counts
        closures = self._meet(0, optimizer if optimizer in self._optimizers() else optimizer.optimizer, closure)
        own = {p for group in optimizer.param_groups for p in group["params"]}

        def refresh() -> None:
            with phase["replicate"]:
                for follower in crew.followers[: len(counts) - 1]:
                    follower.mirror.refresh_weights(own)

        def everywhere() -> Any:
            refresh()
            with phase["forward"]:
                self._losses = crew.run(lambda rank: closures[rank](), counts)
            self._loss = with_value(self._losses[0], crew.global_loss(self._losses, counts))
            return self._loss

        with self.driving(counts):
            self._result = step(closure and everywhere)
        self._losses, self._loss = [], None
        if self.hooked:
            crew.catch_up(len(counts))
        else:
            refresh()
        crew.threads.dismiss(len(counts))
        return self._result

    def _follow(self, rank: int, optimizer: Any, closure: Closure | None) -> Any:
        self._meet(rank, optimizer, closure)
        self._crew.threads.serve(rank)
        return self._result

    def _meet(self, rank: int, optimizer: Any, closure: Closure | None) -> list[Any]:
        passes = self._crew.passes[rank]
        doing = f"the step of optimizer {self._optimizers().index(optimizer)}{' with a closure' * bool(closure)}"
        closures, local = zip(*passes.group.all_gather_checked(doing, (closure, passes.went_local)))
        if any(local) and self.checks_gradients:
            positions = [self._primary.position(p) for group in optimizer.param_groups for p in group["params"]]
            drift.check(passes.group, [passes.parameters[i].grad for i in positions if i is not None], "gradients")
        return list(closures)

    @contextmanager
    def driving(self, counts: tuple[int, ...]) -> Iterator[None]:
        """Let the primary run alone, with the followers joining any derivative that it takes."""
        passes, replica = self._primary, self._primary.replica
        before = (replica.group, replica.counts, passes.driver)
        replica.group, replica.counts, passes.driver = GroupOfOne(), (1,), partial(self._drive, counts)
        try:
            yield
        finally:
            replica.group, replica.counts, passes.driver = before

    def _drive(self, counts: tuple[int, ...], call: EngineCall) -> Any:
        positions = [self._primary.position(x) for x in call.inputs]
        of_closure = len(call.outputs) == 1 and call.outputs[0] is self._loss
        if not of_closure and not walk_graph(call.outputs, through_joints=False).joints:
            if not reaches_parameters(self._primary, call):
                return call.run()
            raise RuntimeError(
                "The optimizer took a derivative of the first replica's own loss, which in DP covers one shard. Take it"
                " in `training_step` or in the closure. If it is not about the batch, put it under"
                " `with lightning_dpx.local():`."
            )

        def work(rank: int) -> Any:
            passes = self._crew.passes[rank]
            inputs = [_NOTHING if i is None else passes.parameters[i] for i in positions] if rank else call.inputs
            with phase["backward" if of_closure else "hvp"]:
                if of_closure:
                    loss, seed = self._losses[rank], call.seeds[0]
                    assert seed is not None
                    return passes.run(replace(call, outputs=[loss], seeds=[seed.to(loss)], inputs=inputs))
                if not rank:
                    return passes.run(call, claim=LossWeight(1))
                passes.run(replace(call, outputs=(), seeds=(), inputs=inputs), claim=LossWeight(0))
            return take_gradients(passes.parameters) if call.accumulate_grad and passes.automatic else None

        return self._crew.run(work, counts)[0]
