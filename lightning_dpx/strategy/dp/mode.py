"""DP: one process, and a thread for each device."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import take_gradients
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.autograd import EngineCall, has_accumulation_hooks, version
from lightning_dpx.compat.patches import replaced
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.rng import derived_seed, generator_of
from lightning_dpx.distributed import drift
from lightning_dpx.nested import leaves, mapped, moved
from lightning_dpx.profiler.timeline import Timeline, phase
from lightning_dpx.strategy.dp import hook_guard
from lightning_dpx.strategy.dp.copies import SchedulerView
from lightning_dpx.strategy.dp.optimizer import OptimizerDriver
from lightning_dpx.strategy.dp.replicas import Replicas
from lightning_dpx.strategy.logs import ThreadLogReducer
from lightning_dpx.strategy.mode import Closure, Official
from lightning_dpx.strategy.replicated import Replicated, loss_of, with_value

T = TypeVar("T")


class DP(Replicated):
    name = "dp"
    logs: ThreadLogReducer

    def open(self) -> None:
        self.devices = list(self.strategy.parallel_devices or ())
        self.context = ShardContext(len(self.devices), range(len(self.devices)))
        self.logs = ThreadLogReducer()
        self._crew: Replicas | None = None
        self._scattered = self._hooks_may_edit = False
        #: Whether evaluation's batch hooks read the batch before the step; the outputs; the batch after the step.
        self._start_reads_batch = self._end_reads_outputs = self._end_reads_batch = False
        self._versions: list[int] | None = None
        self._batch_before_hooks: Any = None
        self._losses: list[Tensor | None] = []
        self._returned_loss: Tensor | None = None
        self.cleanup.callback(self._free_replicas)
        super().open()
        self.replica.hooks_run_everywhere = False
        self._updates = OptimizerDriver(lambda: self.crew, self.passes, lambda: self.strategy.all_optimizers)

    def _free_replicas(self) -> None:
        """Before Lightning empties the allocator's cache. Replicas are full of reference cycles."""
        crew, self._crew = self._crew, None
        if crew is not None and len(set(self.devices)) > 1:
            del crew
            self.batches, self.outputs, self._losses = [], [], []
            gc.collect()

    def start(self) -> None:
        super().start()
        self._hooks_see_batch = self._user_has("on_train_batch_start")
        others = inside.counting_all_shards(self.trainer, lambda: None if self.shard_in_hook else self.batches[1:])
        self.cleanup.enter_context(others)
        self._gradient_hooks = hooks = set(filter(self._user_has, hook_guard.HOOKS if self.fitting else ()))
        self._updates.hooked = "on_before_optimizer_step" in hooks
        if hooks:
            self.cleanup.enter_context(
                inside.around_hooks(hooks, lambda hook, _: hook_guard.watching(self.passes, hook))
            )
        for hook, shards in hook_guard.BATCH_HOOKS.items() if self.fitting else ():
            if self._user_has(hook) and any(inside.hook_reads(self.trainer, hook, k) for k in range(shards)):
                self.cleanup.enter_context(inside.around_hooks([hook], self._watching_logs))
        if self.fitting and self._user_has("optimizer_step"):
            driving = inside.around_hooks(["optimizer_step"], lambda *_: self._updates.driving(self.counts))
            self.cleanup.enter_context(driving)

    @contextmanager
    def _watching_logs(self, hook: str, arguments: tuple[Any, ...]) -> Iterator[None]:
        if len(self.batches) < 2:
            yield
            return
        with hook_guard.ShardTracker(hook, arguments) as tracker, replaced(self.logs, "vet", tracker.vet):
            yield

    @property
    def crew(self) -> Replicas:
        """Built at the first batch, when hooks such as `on_fit_start` have finished the module."""
        if self._crew is None:
            self._crew = Replicas(self.module, self.passes, self.devices, self._updates.stand_in, self.cleanup)
            # Threads that draw from one generator repeat their draws only if they always run in the same order.
            self._crew.threads.take_turns = torch.are_deterministic_algorithms_enabled()
            if not self.fitting:
                self._seed_devices()
        return self._crew

    @property
    def _active(self) -> tuple[int, ...]:
        return self.counts[: len(self.batches)]

    def _seed_devices(self) -> None:
        for rank, device in enumerate(self.devices):
            if device != self.device:
                generator_of(device).manual_seed(derived_seed(rank, self.trainer.current_epoch))

    def attach(self, make_timeline: Callable[[torch.device], Timeline] | None) -> list[Timeline]:
        timelines = [make_timeline(device) for device in self.devices[1:]] if make_timeline else []
        self.crew.threads.timelines = [None, *timelines] if timelines else [None] * len(self.devices)
        return timelines

    def wish_for_turns(self, wanted: bool) -> None:
        self.crew.threads.wish_for_turns(wanted)

    @property
    def takes_turns(self) -> bool:
        return self.crew.threads.take_turns

    # Batches

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self._seed_devices()

    def own_random_state(self) -> Any:
        return [generator_of(device).get_state() for device in self.devices if device != self.device]

    def load_own_random_state(self, saved: Any) -> None:
        others = [device for device in self.devices if device != self.device]
        for device, state in zip(others, saved if isinstance(saved, list) else ()):
            generator_of(device).set_state(state)

    def begin_evaluation(self) -> None:
        stage = "predict" if self.trainer.predicting else "test" if self.trainer.testing else "validation"
        start, end = f"on_{stage}_batch_start", f"on_{stage}_batch_end"
        self._versions, self._hooks_may_edit = None, self._user_has(start) or self._user_has(end)
        self._start_reads_batch = inside.hook_reads(self.trainer, start, 0)
        self._end_reads_outputs, self._end_reads_batch = (inside.hook_reads(self.trainer, end, k) for k in (0, 1))

    def begin_batch(self, tree: Any) -> list[Any]:
        batches = super().begin_batch(tree)
        self.logs.samples = sum(self.counts)
        self._scattered = False
        return batches

    def end_batch(self) -> None:
        self._batch_before_hooks, self._losses, self._returned_loss = None, [], None
        super().end_batch()

    def shards_for_hooks(self, first: Any, dataloader_idx: int) -> list[Any]:
        self._scatter(dataloader_idx)
        if self._start_reads_batch:  # the hooks run on the user's module, and may edit what they get
            self.batches[1:] = map(self._to_root_device, self.batches[1:])
        return [first, *self.batches[1:]]

    def for_end_hooks(self, shard: T) -> T:
        return self._to_root_device(shard) if self._end_reads_batch else shard

    def _scatter(self, dataloader_idx: int) -> None:
        crew, hooked = self.crew, inside.overrides_transfer(self.trainer)
        if hooked:
            self._refresh()
        with phase["scatter"]:
            for rank, follower in enumerate(crew.followers[: len(self.batches) - 1], 1):
                with follower.on_device():
                    self.batches[rank] = inside.transfer(
                        self.trainer, follower.module, self.batches[rank], dataloader_idx
                    )
            if hooked:
                crew.collect(self._active)
        self._scattered = True

    def transferred(self, batch: Any) -> None:
        if self.trainer.training and self.batches and not self._scattered:
            self._scatter(0)
            if self._hooks_see_batch:
                self._batch_before_hooks = _imprint(batch)

    def _user_has(self, hook: str) -> bool:
        return inside.has_hook(self.trainer, hook)

    def on_train_batch_start(self, batch: Any) -> None:
        before, self._batch_before_hooks = self._batch_before_hooks, None
        if before is not None and before[1] != _imprint(batch)[1]:
            raise RuntimeError(
                "`on_train_batch_start` edited the batch, but in DP it sees only the first replica's shard. Make the"
                " edit in `on_after_batch_transfer`, which runs for every shard."
            )

    def _to_root_device(self, value: T) -> T:
        if len(set(self.devices)) == 1:
            return value
        return mapped(value, Tensor, lambda tensor: tensor.to(self.device) if tensor.is_cuda else tensor)

    # Steps

    def _track(self, parameters: list[Tensor]) -> None:
        self.crew.track(parameters)

    def _refresh(self) -> None:
        """Evaluation copies the weights for its first batch, and again only if something may have edited them."""
        if self.trainer.training:
            self.crew.refresh(len(self.batches))
            return
        versions = self.crew.followers[0].mirror.weight_versions()
        stale = versions != self._versions or self._hooks_may_edit
        self.crew.refresh(len(self.devices) if stale else len(self.batches), weights=stale)
        self._versions = versions

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with phase["scatter"]:
            return self._step(name, args, kwargs)

    def _step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        crew, training = self.crew, name == "training_step"
        self._begin_step(name, crew.passes)
        self._refresh()
        manual = training and not self.passes.automatic
        checks = training and drift.is_due(self._training_batches)
        if checks and any(map(has_accumulation_hooks, self.passes.parameters)):
            raise RuntimeError(
                "A parameter has a hook from `register_post_accumulate_grad_hook`, but in DP its gradient is whole only"
                " after the backward pass. Do that work in `on_after_backward`."
            )
        crew.watch_for_strays(checks)
        self._updates.checks_gradients = checks
        if manual:
            for rank, follower in enumerate(crew.followers, 1):
                if rank < len(self.batches):
                    follower.refresh_gradients(self.passes.parameters)
                else:
                    follower.stale = True

        def work(rank: int) -> Any:
            own = (self.batches[rank], *args[1:]) if rank else args
            if rank and self._start_reads_batch and not training:
                own = (moved(own[0], self.device, self.devices[rank]), *own[1:])
            if name == "predict_step" and len(args) > 1:
                own = (own[0], args[1] + rank, *args[2:])
            with (
                phase["forward" if training else "validation"],
                self._precision(name),
                inside.running_as(crew.modules[rank], name),
            ):
                output = getattr(crew.modules[rank], name)(*own, **kwargs)
            crew.passes[rank].require_same_outcome()
            if checks:
                drift.check(crew.passes[rank].group, crew.passes[rank].parameters, "weights")
            return output

        self.logs.open(len(self.batches))
        # Some precision contexts set the process's default type, so this one has to outlast those of the threads.
        with self._twice_differentiable(), self._precision(name):
            with crew.watching_metrics():
                outputs = crew.run(work, self._active)
            with phase["gather"]:
                crew.collect(self._active, evaluating=not training)
                self.logs.close(self.module, self.device)
        self._end_step(name, outputs)
        if not training:
            self.outputs = [outputs[0], *map(self._to_root_device, outputs[1:])] if self._end_reads_outputs else outputs
            return outputs[0]
        with phase["gather"]:
            return self._merged(outputs, keep_graph=not manual)

    def _merged(self, outputs: list[Any], keep_graph: bool) -> Any:
        """The first replica's output, with the global loss in place of its own."""
        losses = [loss_of(output) for output in outputs]
        first = next((k for k, output in enumerate(outputs) if output is not None), 0)
        output = outputs[first] if not first else self._to_root_device(outputs[first])
        if (own := losses[first]) is None or not (keep_graph or own.numel() == 1):
            return output
        loss = self.crew.global_loss(losses, self.counts).clone()
        if keep_graph:
            loss = with_value(losses[0], loss).requires_grad_()
            self._losses, self._returned_loss = losses, loss
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _release(self, gradients: bool) -> None:
        for passes in self.crew.passes:
            passes.release(gradients)

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        plugin, replica = self.strategy.precision_plugin, current.replica
        if replica is not None and replica is not self.replica:
            assert replica.passes is not None
            scaler = getattr(plugin, "scaler", None)
            with Official(replica.passes):
                plugin.backward(scaler.scale(loss) if scaler else loss, replica.module, optimizer, *args, **kwargs)
            self._share_hooks_edits(replica)
            return loss.detach()
        if self._returned_loss is None:
            loss = super().backward(loss, optimizer, args, kwargs)
            self._share_hooks_edits(self.replica)
            return loss

        loss = plugin.pre_backward(loss, self.module)
        with phase["scatter"]:  # finds what Lightning has multiplied the loss by, for accumulation and loss scaling
            call = EngineCall([loss], [torch.ones_like(loss)], False, False, [self._returned_loss], False, False)
            (factor,) = call.run()
        self._backward_everywhere(factor, optimizer, args, kwargs)
        return plugin.post_backward(loss, self.module)

    def _share_hooks_edits(self, replica: Replica) -> None:
        """The hooks around `manual_backward` run on the primary alone, and the rest of the step may read their work."""
        hooked = self._gradient_hooks & {"on_before_backward", "on_after_backward"}
        if hooked and replica.has_peers and not replica.local_depth:
            replica.group.all_gather_checked("the hooks of `manual_backward`")
            if replica is self.replica:
                self.crew.catch_up(replica.group.size)
            replica.group.all_gather_checked("the hooks of `manual_backward`")

    def _backward_everywhere(self, factor: Any, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Replicas without a loss take part too, since they may hold gradients from earlier in the window."""
        crew = self.crew
        losses, self._losses, self._returned_loss = self._losses, [], None
        needs_metadata_exchange = any(
            passes.needs_metadata_exchange or passes.replica.entangled for passes in crew.passes
        )

        def work(rank: int) -> None:
            passes, module = crew.passes[rank], crew.modules[rank]
            passes.needs_metadata_exchange = needs_metadata_exchange
            loss = losses[rank] if rank < len(losses) else None
            if loss is not None:
                with phase["backward"], Official(passes), inside.running_as(module, "backward"):
                    self.strategy.precision_plugin.backward(loss * factor.to(loss), module, optimizer, *args, **kwargs)
            passes.require_same_outcome()
            if not passes.loop_pass_made:
                if loss is not None and passes.went_local:
                    raise drift.error("gradients")
                passes.join_loop_pass()
            if rank and (passes.closes_window or passes.reduces_every_batch):
                take_gradients(passes.parameters)

        with phase["scatter"]:
            crew.run(work, self.counts, gradients_to_all=False)
        with phase["gather"]:
            crew.collect(self._active)

    def end_closure(self, loss: Any) -> Any:
        if self.passes.automatic and not self.passes.loop_pass_made:
            self._losses = []  # a callback may have turned the backward pass off
            self._backward_everywhere(None, None, (), {})
        return loss

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        if self.module.automatic_optimization:
            with self._updates.driving(self.counts):
                return super()._update(optimizer, step, closure)
        return self._updates.lead(optimizer, step, closure) if self.replica.has_peers else step(closure)

    # The strategy's view of other replicas

    def broadcast(self, value: T, source: int) -> T:
        if (replica := self.peers) is None:
            return value
        value = replica.group.all_gather_checked("`broadcast`", value)[source]
        if isinstance(value, Tensor) and replica.group.rank != source:
            value = value.to(replica.device if value.device == self.devices[source] else value.device, copy=True)  # type: ignore[assignment]
        replica.group.all_gather_checked("`broadcast`")
        return value

    def seen_from_here(self, what: str, value: Any) -> Any:
        replica = current.replica
        if replica is None or replica.group.size == 1 or not replica.stepping:
            return value
        rank = replica.group.rank
        if what in ("rank", "world_size"):
            return rank if what == "rank" else replica.group.size
        if not rank:
            return value
        if what == "schedulers":
            return [replace(config, scheduler=SchedulerView(config.scheduler)) for config in value]
        return [self._updates.stand_in(rank, optimizer) for optimizer in self.strategy.all_optimizers]


def _imprint(batch: Any) -> tuple[list[Any], list[tuple[int, int]]]:
    """The batch's parts, kept alive so that their ids stay theirs, and what any edit would change."""
    parts = list(leaves(batch))
    return parts, [(id(part), version(part) if isinstance(part, Tensor) else 0) for part in parts]
