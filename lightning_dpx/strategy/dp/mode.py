"""A DP run."""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import take_gradients
from lightning_dpx.autograd.interceptor import BackwardInterceptor, current_interceptor
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.autograd import EngineCall, has_accumulation_hooks
from lightning_dpx.compat.strategy import ReplicaView
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.rng import derived_seed, generator_of
from lightning_dpx.distributed import drift
from lightning_dpx.nested import mapped, moved
from lightning_dpx.profiler.timeline import Timeline, phase
from lightning_dpx.strategy import state_watch
from lightning_dpx.strategy.closures import Closure
from lightning_dpx.strategy.dp import gradient_guard, update_guard
from lightning_dpx.strategy.dp.logs import ThreadLogReducer
from lightning_dpx.strategy.dp.optimizer import OptimizerDriver
from lightning_dpx.strategy.dp.replicas import Replicas
from lightning_dpx.strategy.micro_batcher import MicroBatcher, loss_of
from lightning_dpx.strategy.rehearsal import Probe, rehearse
from lightning_dpx.strategy.replicated import Replicated, with_value

T = TypeVar("T")


class DP(Replicated):
    """Lightning's loop, the hooks and the optimizer run once. Each step and its backward pass run on all replicas."""

    name = "dp"
    logs: ThreadLogReducer

    # Life cycle

    def open(self) -> None:
        self.devices, self.logs = list(self.strategy.parallel_devices or ()), ThreadLogReducer()
        self._replicas: Replicas | None = None
        #: Each replica's loss, and the global one that Lightning got in their place.
        self._losses: list[Tensor | None] = []
        self._returned_loss: Tensor | None = None
        self._scattered = False
        #: In evaluation: the weights' versions when they were last copied, and whether batch hooks may edit them.
        self._versions: list[int] | None = None
        self._hooks_may_edit = False
        #: Whether those hooks read the batch before the step; the outputs; the batch after the step.
        self._start_reads_batch = self._end_reads_outputs = self._end_reads_batch = False
        self.cleanup.callback(self._free_replicas)
        interceptor = BackwardInterceptor(self._new_replica(hooks_run_everywhere=False), Reducer(), "gather")
        self._open(interceptor, ShardContext(len(self.devices), range(len(self.devices))))
        self._optimizer = OptimizerDriver(self.strategy, interceptor, lambda: self.replicas)
        self._update_guard = update_guard.UpdateGuard(interceptor)
        self.cleanup.callback(self._update_guard.end_batch)

    def start(self) -> None:
        super().start()
        enter, has_hook = self.cleanup.enter_context, partial(inside.has_hook, self.trainer)
        self._hooks = set(filter(has_hook, (*gradient_guard.HOOKS, "optimizer_step") if self.fitting else ()))
        if hooks := self._hooks.intersection(gradient_guard.HOOKS):
            enter(inside.around_hooks(hooks, lambda hook, _: gradient_guard.watching(self.interceptor, hook)))
        if "optimizer_step" in self._hooks:
            enter(inside.around_hooks(["optimizer_step"], lambda *_: self._optimizer.alone(self.batch.counts)))

    @property
    def replicas(self) -> Replicas:
        """Built at the first batch, when hooks such as `on_fit_start` have finished the module."""
        if self._replicas is None:
            self._replicas = Replicas(
                self.module, self.interceptor, self.devices, self._optimizer.stand_in, self.differences, self.cleanup
            )
            if not self.fitting:
                self._seed_devices()
        return self._replicas

    def _free_replicas(self) -> None:
        """Before Lightning empties the allocator's cache. Replicas are full of reference cycles."""
        self._replicas = None
        if len(set(self.devices)) > 1:
            self.end_batch()
            gc.collect()

    def time_threads(self, make_timeline: Callable[[torch.device], Timeline] | None) -> list[Timeline]:
        timelines = list(map(make_timeline, self.devices[1:])) if make_timeline else []
        self.replicas.threads.time_with(timelines)
        return timelines

    def ask_for_turns(self, wanted: bool) -> bool:
        return self.replicas.threads.ask_for_turns(wanted)

    # The generators of the other GPUs

    def _generators(self) -> dict[int, torch.Generator]:
        return {rank: generator_of(device) for rank, device in enumerate(self.devices) if device != self.device}

    def _seed_devices(self) -> None:
        for rank, generator in self._generators().items():
            generator.manual_seed(derived_seed(rank, self.trainer.current_epoch))

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._seed_devices()

    def own_random_state(self) -> Any:
        return [generator.get_state() for generator in self._generators().values()]

    def load_own_random_state(self, saved: Any) -> None:
        for generator, state in zip(self._generators().values(), saved if isinstance(saved, list) else ()):
            generator.set_state(state)

    # Batches

    @property
    def _active(self) -> tuple[int, ...]:
        """The samples of each replica that has any."""
        return self.batch.counts[: len(self.batch.shards)]

    def _local_replicas(self) -> Sequence[Replica]:
        return [each.replica for each in self._replicas.interceptors] if self._replicas else []

    def _new_batcher(self, position: int) -> MicroBatcher:
        replicas = self.replicas
        on_redo = partial(replicas.metrics.forget, position) if position else lambda: None
        return MicroBatcher(
            self.trainer, replicas.modules[position], replicas.interceptors[position], position, on_redo
        )

    def settle_batch(self) -> None:
        self._act_on_news(self._news())

    def begin_evaluation(self) -> None:
        super().begin_evaluation()
        stage = "predict" if self.trainer.predicting else "test" if self.trainer.testing else "validation"
        start, end = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        self._versions, self._hooks_may_edit = None, any(inside.has_hook(self.trainer, hook) for hook in (start, end))
        self._start_reads_batch = inside.hook_reads(self.trainer, start, 0)
        self._end_reads_outputs, self._end_reads_batch = (inside.hook_reads(self.trainer, end, k) for k in (0, 1))

    def begin_batch(self, fetched: Any) -> list[Any]:
        shards = super().begin_batch(fetched)
        self.logs.stand_for(sum(self.batch.counts))
        self._scattered = False
        checked = self.trainer.training and len(shards) > 1 and drift.is_due(self._training_batches)
        if checked and update_guard.is_needed(self.strategy.all_optimizers, bool(self._hooks)):
            self._update_guard.begin_batch()
        return shards

    def end_batch(self) -> None:
        self._losses, self._returned_loss = [], None
        self._update_guard.end_batch()
        super().end_batch()

    def _scatter(self, dataloader_idx: int) -> None:
        """Take each copy's shard through the transfer hooks."""
        replicas, shards, hooked = self.replicas, self.batch.shards, self._hooks_transfer
        if hooked:
            self._refresh()
        with phase["scatter"]:
            for rank, copy in enumerate(replicas.copies[: len(shards) - 1], 1):
                with copy.running():
                    shards[rank] = inside.transfer(self.trainer, copy.module, shards[rank], dataloader_idx)
                    if not self.trainer.training:
                        self._transfer_pieces(rank, copy.module)
            if hooked:
                replicas.collect(self._active)
        self._scattered = True

    def transferred(self, batch: Any) -> None:
        if self.trainer.training and self.batch.shards and not self._scattered:
            self._scatter(0)
            super().transferred(batch)

    def transfer_rest(self, first: Any, dataloader_idx: int) -> None:
        super().transfer_rest(first, dataloader_idx)
        self._scatter(dataloader_idx)
        if self._start_reads_batch:  # the hooks run on the user's module, and may edit what they get
            self.batch.shards[1:] = map(self._to_root_device, self.batch.shards[1:])
            for shard, pieces in zip(self.batch.shards[1:], (self.batch.pieces or ())[1:]):
                for k, piece in enumerate(pieces.pieces):
                    piece.batch = self._to_root_device(piece.batch) if k else shard

    def for_end_hooks(self, shard: T) -> T:
        return self._to_root_device(shard) if self._end_reads_batch else shard

    def _to_root_device(self, value: T) -> T:
        if len(set(self.devices)) == 1:
            return value
        return mapped(value, Tensor, lambda tensor: tensor.to(self.device) if tensor.is_cuda else tensor)

    # Steps

    def _track(self, parameters: list[Tensor]) -> None:
        self.replicas.track(parameters)

    def _refresh(self) -> None:
        """Evaluation copies the weights for its first batch, and again only if something may have edited them."""
        if self.trainer.training:
            self.replicas.refresh(len(self.batch.shards))
            return
        versions = self.replicas.copies[0].state.weight_versions()
        stale = versions != self._versions or self._hooks_may_edit
        self.replicas.refresh(len(self.devices if stale else self.batch.shards), weights=stale)
        self._versions = versions

    def _own_devices(self) -> Sequence[torch.device]:
        return self.devices

    def _rehearse(self, probe: Probe, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        replicas = self.replicas
        self._begin_step(name, replicas.interceptors)
        self._refresh()

        def work(rank: int) -> None:
            def step(shard: Any) -> Any:
                return self._call_on(rank, name, (shard, *args[1:]), kwargs)[0]

            with phase["hvp"], inside.running_as(module := replicas.modules[rank], name):
                rehearse(module, replicas.interceptors[rank], step, self.batch.shards[rank] if rank else args[0], probe)
            if rank:
                replicas.metrics.forget(rank)

        with self._precision(name), replicas.metrics.during_step():
            replicas.run(work, self._active)

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._probe_if_asked(name, args, kwargs)
        with phase["scatter"]:
            self._begin_step(name, self.replicas.interceptors)
            replicas, step = self.replicas, self._step
            self._refresh()
            self._optimizer.begin_step()
            if step.checks_drift and any(map(has_accumulation_hooks, self.interceptor.parameters)):
                raise RuntimeError(
                    "A parameter has a hook from `register_post_accumulate_grad_hook`, but in DP its gradient is whole"
                    " only after the backward pass. Do that work in `on_after_backward`."
                )
            for rank, copy in enumerate(replicas.copies if step.training and not step.automatic else (), 1):
                if rank < len(self.batch.shards):
                    copy.refresh_gradients(self.interceptor.parameters)
                else:
                    copy.sit_out_manual_step()
            self._attributes = replicas.parameter_attributes() if step.checks_drift else None
            self.logs.begin_step(len(self.batch.shards))
            inspected = replicas.modules[: len(self.batch.shards)] if self._inspecting else []
            snapshots = list(map(state_watch.snapshot, inspected))
            # Some precision contexts set the process's default type, so this one has to outlast those of the threads.
            with self._precision(name):
                with replicas.metrics.during_step():
                    outputs = replicas.run(partial(self._step_of, name, args, kwargs), self._active)
                with phase["gather"]:
                    # A backward hook may take from a list what a forward hook has put there, so lists wait for it.
                    lists = not (step.training and step.automatic)
                    replicas.collect(self._active, evaluating=not step.training, lists=lists)
                    self.logs.end_step(self.module, self._local_replicas())
            if snapshots:
                written = partial(state_watch.written_since, training=step.training)
                self._note_differences(list(map(written, snapshots, inspected, self._active)))
            self._end_step(outputs)
            replicas.refuse_new_attributes(self._attributes)
            if self.replica.called_stand_in:
                self._communicating.add(self._stage)
            with phase["gather"]:
                outputs = list(chain(*outputs))
                if step.training:
                    return self._merged(outputs)
                self.batch.outputs.extend(self._to_root_device(outputs) if self._end_reads_outputs else outputs)
                return outputs[0]

    def _call_on(self, rank: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        def call(args: tuple[Any, ...]) -> Any:
            if not rank:
                self._update_guard.mark(args[0])
            if rank and self._start_reads_batch and not self._step.training:
                args = (moved(args[0], self.device, self.devices[rank]), *args[1:])
            with self._precision(name):
                return getattr(self.replicas.modules[rank], name)(*args, **kwargs)

        return self._run_shard(rank, name, args, call)

    def _step_of(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], rank: int) -> list[Any]:
        module, interceptor = self.replicas.modules[rank], self.replicas.interceptors[rank]
        with phase["forward" if self._step.training else "validation"], inside.running_as(module, name):
            outputs = self._call_on(rank, name, (self.batch.shards[rank], *args[1:]) if rank else args, kwargs)
        self._announce(interceptor.replica, loss_of(outputs[0]), scalings=1)
        interceptor.require_same_outcome()
        if self._step.checks_drift:
            drift.check(interceptor.group, interceptor.parameters, "weights")
        return outputs

    def _merged(self, outputs: list[Any]) -> Any:
        """The first replica's output, with the global loss in place of its own."""
        losses = [loss_of(output) for output in outputs]
        first = next((k for k, output in enumerate(outputs) if output is not None), 0)
        output = self._to_root_device(outputs[first]) if first else outputs[0]
        if (own := losses[first]) is None or not (self._step.automatic or own.numel() == 1):
            return output
        loss = self.replicas.global_loss(losses, self.batch.counts).clone()
        if self._step.automatic:
            loss = with_value(losses[0], loss).requires_grad_()
            self._losses, self._returned_loss = losses, loss
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _release_graphs(self, of_gradients: bool) -> None:
        for interceptor in self.replicas.interceptors:
            interceptor.release_graphs(of_gradients)

    # Backward passes and updates

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if self._returned_loss is None:
            return self._manual_backward(loss, optimizer, args, kwargs)
        plugin = self.strategy.precision_plugin
        loss = plugin.pre_backward(loss, self.module)
        with phase["scatter"]:  # finds what Lightning has multiplied the loss by, for accumulation and loss scaling
            (factor,) = EngineCall(
                [loss], [torch.ones_like(loss)], False, False, [self._returned_loss], False, False
            ).run()
        self._backward_on_all(
            lambda own, module: plugin.backward(own * factor.to(own), module, optimizer, *args, **kwargs)
        )
        return plugin.post_backward(loss, self.module)

    def _manual_backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Each replica makes this call. The hooks around it run on replica 0 alone, and all may read their work."""
        plugin, own = self.strategy.precision_plugin, current_interceptor() or self.interceptor
        if own is self.interceptor:
            loss = super().backward(loss, optimizer, args, kwargs)
        else:
            scaler, module = getattr(plugin, "scaler", None), self.replicas.modules[own.group.rank]
            self._announce(own.replica, loss, scalings=0)
            with own.via_lightning():
                plugin.backward(scaler.scale(loss) if scaler else loss, module, optimizer, *args, **kwargs)
            loss = loss.detach()
        if (
            self._hooks & {"on_before_backward", "on_after_backward"}
            and own.replica.has_peers
            and not current.local_depth
        ):
            own.group.barrier("the hooks of `manual_backward`")
            if own is self.interceptor:
                self.replicas.catch_up(own.group.size, own.parameters, gradients_too=True)
            own.group.barrier("the hooks of `manual_backward`")
        return loss

    def _backward_on_all(self, backward: Callable[[Tensor, Any], None] | None) -> None:
        """Replicas without a loss take part too, since they may hold gradients from earlier in the window."""
        replicas, step = self.replicas, self._step
        losses, self._losses, self._returned_loss = self._losses, [], None
        exchange = any(each.needs_metadata_exchange or each.replica.made_collective for each in replicas.interceptors)

        def work(rank: int) -> None:
            own, module = replicas.interceptors[rank], replicas.modules[rank]
            if exchange:
                own.require_metadata_exchange()
            loss = losses[rank] if backward and rank < len(losses) else None
            if backward and loss is not None:
                with phase["backward"], own.via_lightning(), inside.running_as(module, "backward"):
                    backward(loss, module)
            own.require_same_outcome()
            if not own.made_loop_pass:
                if loss is not None and own.made_local_pass:
                    raise drift.error("gradients")
                own.join_loop_pass()
            if rank and (step.closes_window or step.reduces_every_batch):
                take_gradients(own.parameters)

        with phase["scatter"]:
            replicas.run(work, self.batch.counts, gradients_to_all=False)
        with phase["gather"]:
            replicas.collect(self._active)
        replicas.refuse_new_attributes(self._attributes)

    def end_closure(self, loss: Any) -> Any:
        if self._step.automatic and not self.interceptor.made_loop_pass:
            self._backward_on_all(None)  # no replica had a loss, or a callback has turned the backward pass off
        return loss

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        with self._update_guard.update(getattr(optimizer, "optimizer", optimizer)):
            if self.module.automatic_optimization:
                with self._optimizer.alone(self.batch.counts):
                    return super()._update(optimizer, step, closure)
            if not self.replica.has_peers:
                return super()._update(optimizer, step, closure)
            return self._optimizer.manual_step(optimizer, step, closure, "on_before_optimizer_step" in self._hooks)

    # What the strategy shows the calling thread

    def broadcast(self, value: T, source: int) -> T:
        if (replica := self.replica_with_peers()) is None:
            return value
        value = replica.group.all_gather_checked("`broadcast`", value)[source]
        if isinstance(value, Tensor) and replica.group.rank != source:
            value = value.to(replica.device if value.device == self.devices[source] else value.device, copy=True)  # type: ignore[assignment]
        replica.group.barrier("`broadcast`")
        return value

    def root_device(self) -> torch.device:
        return current.replica.device if current.replica else self.device

    def replica_view(self) -> ReplicaView | None:
        if (replica := self.replica_with_peers()) is None:
            return None
        rank = replica.group.rank
        return ReplicaView(rank, replica.group.size, lambda value: self._optimizer.stand_in(rank, value) or value)
