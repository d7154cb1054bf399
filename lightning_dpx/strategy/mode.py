"""How a run goes on one device, which DP and DDP then vary."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.autograd import batchnorm
from lightning_dpx.autograd.interceptor import BackwardInterceptor, route
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Replica, Step, current
from lightning_dpx.autograd.trials import trials
from lightning_dpx.compat import loops
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.autograd import EnginePatch
from lightning_dpx.compat.loop_hooks import LoopHooks
from lightning_dpx.compat.patches import Patch, assigned, warning_ignored
from lightning_dpx.compat.strategy import BaseStrategy, ReplicaView
from lightning_dpx.data.context import ShardContext
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import Group, GroupOfOne
from lightning_dpx.distributed.torch_group import ReplicaProcessGroup
from lightning_dpx.profiler.run import ProfiledRun
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy import metric_sync, second_order
from lightning_dpx.strategy.closures import Closure, loss_in, split_step, with_loss
from lightning_dpx.strategy.differences import Differences
from lightning_dpx.strategy.loaders import Loaders
from lightning_dpx.strategy.options import Options
from lightning_dpx.strategy.parameters import ParameterWatch
from lightning_dpx.strategy.rehearsal import Probe, for_rehearsal, rehearse, unlogged
from lightning_dpx.strategy.resume import OwnState, ResumeState

T = TypeVar("T")

_MOST_POINTS = 512
_GLOBAL_DERIVATIVES: dict[bool | None, Any] = {True: "all", None: "optimizer", False: "none"}
_PRECISION_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


def _group_of_step() -> Group:
    return current.replica.group if current.replica and current.replica.has_peers else GroupOfOne()


def _note_raw_collective() -> None:
    if current.replica and (current.replica.has_peers or current.replica.stepping):
        current.replica.note_raw_collective()


class Mode(LoopHooks, ProfiledRun, OwnState):
    """Runs one call of `fit`, `validate`, `test` or `predict`."""

    name = "single"
    loaders: Loaders
    resume: ResumeState

    def __init__(self, strategy: BaseStrategy, trainer: pl.Trainer, options: Options, reason: str) -> None:
        """`reason` says why this mode was chosen."""
        self.strategy, self.trainer, self.options, self._reason = strategy, trainer, options, reason
        self.module, self.device = trainer.lightning_module, strategy.root_device
        self.fitting = trainer.state.fn == TrainerFn.FITTING
        self.resume, self.differences = ResumeState(trainer, self.device, self), Differences()
        #: Undoes, when closed, all that the mode has done to the Trainer, the module and torch.
        self.cleanup = ExitStack()
        self._step, self._training_batches = Step(), 0
        self._second_order = self._requeue_asked = self._updating = self._updated = self._in_trial = False
        self._probe: Probe | None = None
        self._curvature: dict[str, list[list[float]]] = {}
        self._optimizers: list[Any] = []
        self._optimizer_patches = self.cleanup.enter_context(ExitStack())
        self._for_second_order = self.cleanup.enter_context(ExitStack())

    # Life cycle

    def open(self) -> None:
        """Before the module's `setup` hook."""
        self._open(BackwardInterceptor(self._new_replica(), Reducer()), ShardContext(1, range(1)))

    def _new_replica(self, **options: Any) -> Replica:
        return Replica(self.device, module=self.module, loss_reduction=self.options.loss_reduction, **options)

    def _open(self, interceptor: BackwardInterceptor, context: ShardContext) -> None:
        self.interceptor, self.replica, replicas = interceptor, interceptor.replica, context.replicas
        devices = f"{replicas} {self.device.type.upper()} device{'s' * (replicas > 1)}"
        headline = f"DPX: {self.name.upper() if replicas > 1 else 'no replicas'} on {devices} ({self._reason})"
        self.loaders = Loaders(self.trainer, self.options, context, self.resume, headline)
        self.cleanup.callback(interceptor.reducer.track, [])
        self.cleanup.enter_context(loops.adapt(self.trainer, self))
        self._engine_patch = self.cleanup.enter_context(EnginePatch(route))
        self._parameter_watch = ParameterWatch(self.cleanup)
        if self.fitting or replicas > 1 or self.trainer.predicting:
            self.cleanup.enter_context(inside.requeue_only_noted(self.trainer, self._note_requeue_signal))
        self.cleanup.enter_context(interceptor.active())
        self.cleanup.enter_context(batchnorm.in_sync_batchnorm())
        self.cleanup.enter_context(metric_sync.installed(among_processes=context.group is not None))
        if context.group is None and not (dist.is_initialized() and dist.get_world_size() > 1):
            self.cleanup.enter_context(ReplicaProcessGroup(_group_of_step, _note_raw_collective).as_default())
            self.cleanup.enter_context(
                inside.sigterm_only_noted(self.trainer, partial(inside.agree_on_sigterm, self.trainer))
            )
            self.cleanup.enter_context(warning_ignored(r"It is recommended to use `self\.log\(.*sync_dist=True"))
        if not hasattr(self.module, "no_sync"):
            self.cleanup.enter_context(Patch.NO_SYNC.set(self.module, "no_sync", nullcontext))

    def place_module(self) -> None:
        """Once the module is on its device, and before there are optimizers."""

    def start(self) -> None:
        """Once there are optimizers."""
        hooks = ("on_before_backward", "backward", "on_after_backward") if self.fitting else ()
        self.reduces_every_batch = any(inside.has_hook(self.trainer, hook) for hook in hooks)
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        self._for_second_order.close()
        enter, replicas = self._for_second_order.enter_context, self.strategy.num_replicas
        self._second_order = self.fitting and second_order.is_wanted(self.trainer, self.options, replicas)
        if self._second_order or self.options.second_order:
            enter(sdpa_kernel(SDPBackend.MATH))  # the fused attention kernels have no second derivative
        if self._second_order:
            enter(warning_ignored(r"Using backward\(\) with create_graph=True"))  # we break the cycle that it warns of
            enter(second_order.own_steps_marked(self.trainer))

    def begin_epoch(self) -> None:
        self._follow_optimizers()
        self._parameter_watch.invalidate()

    def fail(self, exception: BaseException) -> None:
        """The run is ending with an exception, which other processes may know nothing of."""

    def _note_requeue_signal(self) -> None:
        self._requeue_asked = True

    def between_steps(self) -> None:
        if self._requeue_asked:
            self._requeue_asked = False
            inside.requeue(self.trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.resume.state()

    def settings(self) -> dict[str, Any]:
        options = self.options
        planning = {
            "micro_batch": options.micro_batch,
            "lengths": options.lengths is not None,
            "balance": options.balance,
        }
        return {"batch": options.batch, "compression": options.compression, **planning}

    def known_differences(self) -> list[dict[str, str]]:
        return self.differences.for_report()

    def note_curvature(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            points = self._curvature.setdefault(name, [])
            if len(points) >= _MOST_POINTS:
                del points[1::2]
            points += [[step, value]] * math.isfinite(value)

    def curvature(self) -> dict[str, list[list[float]]]:
        return {name: list(points) for name, points in self._curvature.items()}

    def global_batch(self) -> int | None:
        return self.loaders.global_batch

    def transferred(self, batch: Any) -> None:
        """After a batch of the user's module has been through the transfer hooks."""

    def on_train_batch_start(self, batch: Any) -> None:
        """After the user's hooks of that name."""

    # Steps

    def _parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.strategy.all_optimizers for group in optimizer.param_groups)
        return list(dict.fromkeys([*self.module.parameters(), *(p for group in groups for p in group["params"])]))

    def _track(self, parameters: list[Tensor]) -> None:
        self.interceptor.reducer.track(parameters)

    def _follow_parameters(self) -> None:
        if self._parameter_watch.may_have_changed(self._optimizers):
            self._track(self._parameters())

    def _begin_step(self, name: str, interceptors: Sequence[BackwardInterceptor]) -> None:
        if self._optimizers is not self.strategy.all_optimizers:
            self._adopt_optimizers()
        self._engine_patch.require()
        self._follow_parameters()
        self._updated, training = False, name == "training_step"
        automatic = training and self.module.automatic_optimization
        window_size = self.trainer.accumulate_grad_batches if automatic else 1
        self._step = Step(
            self._step.number + 1,
            training,
            automatic,
            training and (self._second_order or self._probe is not None) and not self._in_trial,
            window_size,
            opens_window=training and (window_size == 1 or self.trainer.fit_loop.batch_idx % window_size == 0),
            closes_window=window_size == 1 or inside.closes_window(self.trainer),
            reduces_every_batch=self.reduces_every_batch,
            checks_drift=training and drift.is_due(self._training_batches),
            has_random_shards=self.options.lengths is None,
            global_derivatives=_GLOBAL_DERIVATIVES[self.options.second_order] if training else "none",
        )
        for interceptor, samples in zip(interceptors, self._local_samples()):
            interceptor.begin_step(self._step, samples)

    def _local_samples(self) -> Sequence[int]:
        """Of each replica in this process, if its loss has to be weighed against others."""
        return (0,)

    def _precision(self, name: str) -> AbstractContextManager[Any]:
        return getattr(self.strategy.precision_plugin, _PRECISION_CONTEXTS[name])()

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._probe_if_asked(name, args, kwargs)
        self._begin_step(name, [self.interceptor])
        output = self._call_step(name, args, kwargs)
        self._end_step(output)
        return output

    def probe_next_step(self, probe: Probe) -> None:
        """Before the next training step, give `probe` each replica's loss from a rehearsal of it."""
        self._probe = probe

    def _probe_if_asked(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._probe is not None and name == "training_step":
            with phase["hvp"], for_rehearsal(self.trainer, self._own_devices()):
                self._rehearse(self._probe, name, args, kwargs)
            self._probe = None

    def _own_devices(self) -> Sequence[torch.device]:
        return [self.device]

    def _rehearse(self, probe: Probe, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._begin_step(name, [self.interceptor])
        rehearse(
            self.module,
            self.interceptor,
            lambda batch: self._call_step(name, (batch, *args[1:]), kwargs),
            args[0],
            probe,
        )

    def _call_step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._precision(name):
            return getattr(self.module, name)(*args, **kwargs)

    def _end_step(self, output: Any) -> None:
        if not self._step.automatic:
            self._release_graphs(of_gradients=self._updated)

    def _release_graphs(self, of_gradients: bool) -> None:
        self.interceptor.release_graphs(of_gradients)

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not self._step.automatic:
            self._announce(self.replica, loss, scalings=0)
        with self.interceptor.via_lightning():
            return Strategy.backward(self.strategy, loss, optimizer, *args, **kwargs)

    def _announce(self, replica: Replica, loss: Tensor | None, scalings: int) -> None:
        """Tell a replica which tensor is the user's loss, and how often Lightning scales it, a `GradScaler` aside."""
        if loss is not None and replica.reads_losses:
            replica.losses.announce(
                loss, scalings + (getattr(self.strategy.precision_plugin, "scaler", None) is not None)
            )

    def end_closure(self, loss: Any) -> Any:
        """After a step and its backward pass, if it had one. Returns the loss that the optimizer should see."""
        self.interceptor.require_same_outcome()
        if self._step.automatic and not self.interceptor.made_loop_pass:
            self.interceptor.join_loop_pass()
        return loss

    # Optimizers

    def _adopt_optimizers(self) -> None:
        """Under manual optimization, have every call of an optimizer's `step` go through `update`."""

        def through_update(optimizer: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self.update(optimizer, *split_step(step, args, kwargs))

        self._optimizers = self.strategy.all_optimizers
        self._optimizer_patches.close()
        if self.fitting and not self.module.automatic_optimization:
            for optimizer in (*self._optimizers, *self.strategy.wrapped_optimizers):
                step = wraps(optimizer.step)(partial(through_update, optimizer, optimizer.step))
                self._optimizer_patches.enter_context(Patch.OPTIMIZER.set(optimizer, "step", step))

    def update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        """Run `step(closure)`, which is the optimizer's step."""
        if self._updating:
            return step(closure)
        self._updating = True
        try:
            with (
                nullcontext() if self._step.automatic else phase["optimizer"],
                self.interceptor.in_optimizer(),
                assigned(trials, "context", partial(self._trial, closure)),
            ):
                return self._update(optimizer, step, closure)
        finally:
            self._updating, self._updated = False, True
            if self._step.automatic:
                self._release_graphs(of_gradients=True)

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        return step(closure and partial(self._run_closure, closure))

    def _run_closure(self, closure: Closure, /, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._step.automatic else phase["forward"], self.interceptor.in_closure():
            result = closure(*args, **kwargs)
            return with_loss(result, self.end_closure(loss_in(result)))

    @contextmanager
    def _trial(self, closure: Closure | None) -> Iterator[None]:
        """For an evaluation that only tries a point out. It keeps no graph, and is not what logs and hooks get."""
        with unlogged(self.trainer), inside.result_kept(closure), assigned(self, "_in_trial", True):
            yield

    # What the strategy shows the calling thread

    def replica_with_peers(self) -> Replica | None:
        """The calling thread's replica, if others are running the same code."""
        return current.replica if current.replica and current.replica.has_peers else None

    def in_short_batch(self) -> bool:
        """Whether a step is running that other replicas would be running too, if the batch had samples for them."""
        return False

    def broadcast(self, value: T, source: int) -> T:
        return value

    def root_device(self) -> torch.device:
        return self.device

    def replica_view(self) -> ReplicaView | None:
        return None
