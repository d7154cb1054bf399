"""What the strategy asks of a mode, and what all modes do alike."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.autograd.interceptor import BackwardInterceptor, route
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Replica, current
from lightning_dpx.compat import loops
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.autograd import EnginePatch
from lightning_dpx.compat.patches import replaced, warning_ignored
from lightning_dpx.data.proxy import LoaderProxy
from lightning_dpx.profiler.timeline import Timeline, phase
from lightning_dpx.strategy import second_order as curvature
from lightning_dpx.strategy.parameters import ParameterWatch
from lightning_dpx.strategy.resume import ResumeState

if TYPE_CHECKING:
    from lightning_dpx.strategy.strategy import DPXStrategy

T = TypeVar("T")
Closure = Callable[[], Any]

_AS_IT_IS = nullcontext()
_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


def closure_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Closure | None:
    """The closure that an optimizer's `step` was called with. Some optimizers take a loss in its place."""
    return kwargs.get("closure") or next(filter(callable, args[:1]), None)


class Mode:
    """Runs one call of `fit`, `validate`, `test` or `predict`."""

    name: str
    #: Whether each replica is a process.
    multiprocess = False
    sharded = False

    def __init__(self, strategy: "DPXStrategy", trainer: pl.Trainer) -> None:
        self.strategy, self.trainer, self.options = strategy, trainer, strategy.options
        self.module = trainer.lightning_module
        self.device = strategy.root_device
        self.fitting = trainer.state.fn == TrainerFn.FITTING
        self.resume = ResumeState(trainer, self.device, self)
        #: Whether this epoch's loaders have been waiting for a checkpoint's random state.
        self.loaders_waited = False
        #: Whether SLURM has asked for the job to be requeued.
        self.requeue_asked = False
        #: Undoes, when closed, all that the mode has done to the Trainer, the module and torch.
        self.cleanup = ExitStack()
        self.second_order = False
        #: The real samples that each replica has in the latest batch, if the mode counts them.
        self.counts: tuple[int, ...] = ()
        #: The global batch of the first training loader, if it has one size.
        self.global_batch: int | None = None
        self._optimizers: list[Any] = []
        self._adopted = self.cleanup.enter_context(ExitStack())
        self._steps = 0
        self._updating = self._updated = False
        self._announced = False
        self._graph_warning_muted = False

    # Life cycle

    def open(self) -> None:
        """Before the module's `setup` hook."""
        self.replica = self._make_replica()
        self.passes = self._make_passes(self.replica, self._make_reducer())
        self.cleanup.callback(self.passes.track, [])
        self.cleanup.enter_context(loops.adapt(self.trainer, self, self.sharded))
        self._interception = self.cleanup.enter_context(EnginePatch(route))
        self._parameter_watch = ParameterWatch(self.cleanup)
        if self.fitting or self.sharded or self.trainer.predicting:
            self.cleanup.enter_context(inside.requeue_only_noted(self.trainer, self._note_requeue_signal))
        self.cleanup.callback(setattr, current, "replica", current.replica)
        current.replica = self.replica

    def _make_replica(self) -> Replica:
        replica = Replica(self.device)
        replica.module = self.module
        return replica

    def _make_reducer(self) -> Reducer:
        return Reducer(self.replica.group)

    def _make_passes(self, replica: Replica, reducer: Reducer) -> BackwardInterceptor:
        return BackwardInterceptor(replica, reducer, summed=self.options.loss_reduction == "sum")

    def place_module(self) -> None:
        """Once the module is on its device, and before there are optimizers."""

    def start(self) -> None:
        """Once there are optimizers."""
        hooks = ("on_before_backward", "backward", "on_after_backward") if self.fitting else ()
        self.passes.reduces_every_batch = any(inside.has_hook(self.trainer, hook) for hook in hooks)
        if self.fitting:
            self.second_order = curvature.is_wanted(self.trainer, self.options, self.strategy.num_replicas)

    def _adopt_optimizers(self) -> None:
        self._optimizers = self.strategy.all_optimizers
        self._adopted.close()
        if self.fitting and not self.module.automatic_optimization:
            for optimizer in (*self._optimizers, *inside.lightning_optimizers(self.strategy)):
                self._adopted.enter_context(replaced(optimizer, "step", self._stepping_through_mode(optimizer)))

    def _stepping_through_mode(self, optimizer: Any) -> Callable[..., Any]:
        step = optimizer.step

        @wraps(step)
        def through(*args: Any, **kwargs: Any) -> Any:
            closure = closure_among(args, kwargs)
            if closure is None:
                return self.update(optimizer, lambda _: step(*args, **kwargs), None)
            if "closure" in kwargs:
                return self.update(optimizer, lambda wrapped: step(*args, **{**kwargs, "closure": wrapped}), closure)
            return self.update(optimizer, lambda wrapped: step(wrapped, *args[1:], **kwargs), closure)

        return through

    def fail(self, exception: BaseException) -> None:
        """The run is ending with an exception, which other processes may know nothing of."""

    def _note_requeue_signal(self) -> None:
        self.requeue_asked = True

    def requeue_if_asked(self) -> None:
        """Between two steps, where a checkpoint can be saved."""
        if self.requeue_asked:
            self.requeue_asked = False
            inside.requeue(self.trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.resume.state()

    def from_all_ranks(self, value: Any) -> list[Any]:
        return [value]

    def own_random_state(self) -> Any:
        """The state of the generators that only this process's replicas draw from."""

    def load_own_random_state(self, saved: Any) -> None:
        pass

    def attach(self, make_timeline: Callable[[torch.device], Timeline] | None) -> list[Timeline]:
        """Give each follower in this process a timeline, or with None, take them away."""
        return []

    def wish_for_turns(self, wanted: bool) -> None:
        """Have this process's replicas run one at a time, or side by side again, as far as they can."""

    @property
    def takes_turns(self) -> bool:
        return False

    # Data

    def prepare(self, loader: Any, stage: RunningStage) -> Any:
        raise NotImplementedError

    def begin_pass(self, loaders: list[Any], combination: str, training: bool) -> None:
        """Before Lightning iterates these loaders, which it combines in this mode."""
        for loader in loaders:
            if isinstance(loader, LoaderProxy):
                loader.follow_edits()
        if training:
            self.resume.begin_pass()

    def close_loaders(self, loaders: list[Any]) -> list[Any]:
        return [loader.close() if isinstance(loader, LoaderProxy) else loader for loader in loaders]

    def _announce(self, stage: RunningStage, global_batch: int | None) -> None:
        if self.fitting and stage != RunningStage.TRAINING:
            return
        if self._announced and len(inside.training_loaders(self.trainer)) > 1:
            return
        self.global_batch = global_batch
        self.resume.note_global_batch(global_batch)
        if self._announced:
            return
        self._announced = True
        replicas = self.strategy.num_replicas
        sizes = "batch sizes are the loader's own"
        if global_batch is not None:
            share, extra = divmod(global_batch, replicas)
            sizes = f"batch {share}{f' or {share + 1}' if extra else ''} per device, {global_batch} global"
        devices = f"{replicas} {self.device.type.upper()} device{'s' * (replicas > 1)}"
        mode = self.name.upper() if replicas > 1 else "no replicas"
        rank_zero_info(f"DPX: {mode} on {devices} ({self.strategy.reason}); {sizes}.")

    def before_epoch(self) -> None:
        """Before the hooks that start a training epoch."""
        self.loaders_waited = self.resume.before_epoch()

    def begin_epoch(self) -> None:
        """After those hooks."""
        self.second_order = curvature.is_wanted(self.trainer, self.options, self.strategy.num_replicas)
        if self.second_order and not self._graph_warning_muted:  # we break the cycle that it warns of
            self._graph_warning_muted = True
            self.cleanup.enter_context(warning_ignored(r"Using backward\(\) with create_graph=True"))
        self._parameter_watch.invalidate()

    def transferred(self, batch: Any) -> None:
        """After a batch of the user's module has been through the transfer hooks."""

    def on_train_batch_start(self, batch: Any) -> None:
        """After the user's hooks of that name."""

    # Steps

    def _parameters(self) -> list[Tensor]:
        optimized = (
            p for optimizer in self.strategy.all_optimizers for group in optimizer.param_groups for p in group["params"]
        )
        return list(dict.fromkeys([*self.module.parameters(), *optimized]))

    def _track(self, parameters: list[Tensor]) -> None:
        self.passes.track(parameters)

    def _follow_parameters(self) -> None:
        if self._parameter_watch.may_have_changed(self._optimizers):
            self._track(self._parameters())

    def _begin_step(self, name: str, everyone: Iterable[BackwardInterceptor]) -> None:
        if self._optimizers is not self.strategy.all_optimizers:
            self._adopt_optimizers()
        self._interception.require()
        self._follow_parameters()
        self._steps += 1
        self._updated = False
        automatic = name == "training_step" and self.module.automatic_optimization
        size = self.trainer.accumulate_grad_batches if automatic else 1
        opens = name == "training_step" and (size == 1 or self.trainer.fit_loop.batch_idx % size == 0)
        closes = size == 1 or inside.closes_window(self.trainer)
        for passes in everyone:
            passes.replica.begin_step(self._steps)
            passes.begin_step(opens)
            passes.automatic, passes.window_size, passes.closes_window = automatic, size, closes
            passes.reduces_every_batch = self.passes.reduces_every_batch
            passes.training = name == "training_step"
            passes.second_order = self.second_order and name == "training_step"

    def _precision(self, name: str) -> AbstractContextManager[Any]:
        return getattr(self.strategy.precision_plugin, _CONTEXTS[name])()

    def _twice_differentiable(self) -> AbstractContextManager[Any]:
        """The fused attention kernels have no second derivative."""
        return sdpa_kernel(SDPBackend.MATH) if self.second_order else _AS_IT_IS

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._begin_step(name, [self.passes])
        with self._twice_differentiable():
            output = self._call_step(name, args, kwargs)
        self._end_step(name, output)
        return output

    def _call_step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._precision(name):
            return getattr(self.module, name)(*args, **kwargs)

    def _end_step(self, name: str, output: Any) -> None:
        if not self.passes.automatic:
            self._release(gradients=self._updated)

    def _release(self, gradients: bool) -> None:
        self.passes.release(gradients)

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        with Official(self.passes):
            return Strategy.backward(self.strategy, loss, optimizer, *args, **kwargs)

    def end_closure(self, loss: Any) -> Any:
        """After a step and its backward pass, if it had one. Returns the loss that the optimizer should see."""
        self.passes.require_same_outcome()
        if self.passes.automatic and not self.passes.loop_pass_made:
            self.passes.join_loop_pass()
        return loss

    def update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        """Run `step(closure)`, which is the optimizer's step."""
        if self._updating:
            return step(closure)
        self._updating = True
        try:
            with self._twice_differentiable(), _AS_IT_IS if self.passes.automatic else phase["optimizer"]:
                return self._update(optimizer, step, closure)
        finally:
            self._updating, self._updated = False, True
            if self.passes.automatic:
                self._release(gradients=True)

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        return step(closure and partial(self._run_closure, closure))

    def _run_closure(self, closure: Closure) -> Any:
        with _AS_IT_IS if self.passes.automatic else phase["forward"]:
            return self.end_closure(closure())

    # The strategy's view of other replicas

    @property
    def peers(self) -> Replica | None:
        """The calling thread's replica, if others are running the same code."""
        replica = current.replica
        return replica if replica is not None and replica.has_peers else None

    @property
    def in_short_batch(self) -> bool:
        """Whether a step is running that other replicas would be running too, if the batch had samples for them."""
        return False

    def barrier(self) -> None:
        if replica := self.peers:
            replica.group.all_gather_checked("`barrier`")

    def broadcast(self, value: T, source: int) -> T:
        return value

    def seen_from_here(self, what: str, value: T) -> T:
        """The strategy's attribute `what`, as the calling thread's replica should see it."""
        return value


class Official:
    """Marks a pass as one that was asked for through Lightning."""

    def __init__(self, passes: BackwardInterceptor) -> None:
        self._passes = passes

    def __enter__(self) -> None:
        self._passes.via_lightning = True

    def __exit__(self, *exception: object) -> None:
        self._passes.via_lightning = False
