"""DP's one optimizer. It runs on the main thread, and calls on the other replicas for closures and for derivatives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_dpx.autograd.accumulation import take_gradients
from lightning_dpx.autograd.graph import walk_graph
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.loss.reader import global_loss_behind
from lightning_dpx.autograd.replica import Peers
from lightning_dpx.autograd.weights import LossWeight
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.compat.strategy import BaseStrategy
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import GroupOfOne
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy.closures import Closure, loss_in, with_loss
from lightning_dpx.strategy.dp.optimizer_views import OptimizerView, SchedulerView
from lightning_dpx.strategy.dp.replicas import Replicas
from lightning_dpx.strategy.replicated import with_value

# Under this key, the global loss's node holds every replica's own.
_LOSSES = "dpx_losses"
# Stands, on a copy, for an input of a derivative that only replica 0 has.
_NOTHING = torch.zeros((), requires_grad=True, device="cpu")


class OptimizerDriver:
    """Runs the optimizer's step on replica 0, while the others wait to be called on."""

    def __init__(self, strategy: BaseStrategy, root: BackwardInterceptor, replicas: Callable[[], Replicas]) -> None:
        self._strategy, self._root, self._replicas = strategy, root, replicas
        self._views: dict[tuple[int, int], OptimizerView] = {}
        self._result: Any = None

    def stand_in(self, rank: int, value: Any) -> Any:
        """What a copy gets for one of the Trainer's optimizers or for its scheduler; None for anything else."""
        if isinstance(value, LRScheduler | ReduceLROnPlateau):
            return self.stand_in(rank, value.optimizer) and SchedulerView(value)
        optimizer = value.optimizer if isinstance(value, LightningOptimizer) else value
        if not any(optimizer is known for known in self._strategy.all_optimizers):
            return None
        if (key := (rank, id(optimizer))) not in self._views:
            step = partial(self._wait_for_step, rank, optimizer)
            self._views[key] = OptimizerView(optimizer, lambda: self._replicas().copies[rank - 1].state, step)
        return self._views[key]

    def begin_step(self) -> None:
        for view in self._views.values():
            OptimizerView.forget_copies(view)

    def manual_step(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None, hooked: bool) -> Any:
        """Replica 0's `optimizer.step`, while the others are inside theirs. If it is `hooked`, a hook may edit any
        weight or gradient as it begins."""
        replicas, counts = self._replicas(), self._root.replica.peers.counts
        closures = self._arrive(
            0, optimizer if optimizer in self._strategy.all_optimizers else optimizer.optimizer, closure
        )
        own = [p for group in optimizer.param_groups for p in group["params"]]

        def closure_on_all(*args: Any, **kwargs: Any) -> Any:
            def work(rank: int) -> Any:
                with (interceptor := replicas.interceptors[rank]).in_closure():
                    result = closures[rank](*args, **kwargs)
                    interceptor.replica.note_closure_loss(loss_in(result))
                    return result

            replicas.catch_up(len(counts), own, gradients_too=False)
            with phase["forward"], self._root.in_closure():
                results = replicas.run(work, counts)
                losses = list(map(loss_in, results))
                loss = with_value(losses[0], replicas.global_loss(losses, counts))
            if isinstance(loss, Tensor) and loss.grad_fn:
                vars(loss.grad_fn)[_LOSSES] = losses
            return with_loss(results[0], loss)

        with self.alone(counts):
            self._result = step(closure and closure_on_all)
        replicas.catch_up(len(counts), self._root.parameters if hooked else own, gradients_too=hooked)
        replicas.threads.dismiss(len(counts))
        return self._result

    def _wait_for_step(self, rank: int, optimizer: Any, closure: Closure | None) -> Any:
        self._arrive(rank, optimizer, closure)
        self._replicas().threads.serve(rank)
        return self._result

    def _arrive(self, rank: int, optimizer: Any, closure: Closure | None) -> Sequence[Any]:
        """Wait until all replicas have called this optimizer's `step`, and return their closures."""
        own = self._replicas().interceptors[rank]
        purpose = (
            f"the step of optimizer {self._strategy.all_optimizers.index(optimizer)}{' with a closure' * bool(closure)}"
        )
        closures, local = zip(*own.group.all_gather_checked(purpose, (closure, own.made_local_pass)))
        if any(local) and own.replica.step.checks_drift:
            positions = [self._root.reducer.position(p) for group in optimizer.param_groups for p in group["params"]]
            drift.check(own.group, [own.parameters[i].grad for i in positions if i is not None], "gradients")
        return closures

    def alone(self, counts: tuple[int, ...]) -> AbstractContextManager[None]:
        """Let replica 0 run alone, with the others joining any derivative that it takes."""
        return self._root.replica.among(Peers.of(GroupOfOne(), run_on_all=partial(self._run_on_all, counts)))

    def _run_on_all(self, counts: tuple[int, ...], call: EngineCall) -> Any:
        positions = [self._root.reducer.position(x) for x in call.inputs]
        node = global_loss_behind(call.outputs[0]) if len(call.outputs) == 1 else None
        losses, factor = getattr(node, _LOSSES, None), None
        if node and losses:  # the optimizer may have reshaped or scaled the loss
            edge = GradientEdge(node, 0)
            (factor,) = replace(call, inputs=[edge], retain_graph=True, accumulate_grad=False).run()
        of_closure = factor is not None and not factor.requires_grad
        if not of_closure and not (graph := walk_graph(call.outputs, past_all_reduces=False)).all_reduces:
            if not self._root.may_reach_parameters(graph):
                return call.run()
            raise RuntimeError(
                "The optimizer took a derivative of the first replica's own loss, which in DP covers one shard. Take it"
                " in `training_step` or in the closure. If it is not about the batch, put it under"
                " `with lightning_dpx.local():`."
            )

        def work(rank: int) -> Any:
            own = self._replicas().interceptors[rank]
            inputs = [_NOTHING if i is None else own.parameters[i] for i in positions] if rank else call.inputs
            with phase["backward" if of_closure else "hvp"]:
                if of_closure:
                    assert losses and factor is not None
                    loss = losses[rank]
                    return own.run(replace(call, outputs=[loss], grad_outputs=[factor.to(loss)], inputs=inputs))
                if not rank:
                    return own.run(call, LossWeight(1))
                own.run(replace(call, outputs=(), grad_outputs=(), inputs=inputs), LossWeight(0))
            return take_gradients(own.parameters) if call.accumulate_grad and own.replica.step.automatic else None

        return self._replicas().run(work, counts)[0]
