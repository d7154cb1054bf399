"""One of DP's replicas other than the user's own module."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.autograd import copy_all
from lightning_dpx.compat.metrics import METRICS, Interceptor, adding_to_slot, step_value, windows_in
from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica
from lightning_dpx.strategy.mode import closure_among


class ForeignTensorError(RuntimeError):
    """A replica has computed with a tensor that was not copied for it."""


class ReplicaCopy:
    def __init__(
        self,
        primary: pl.LightningModule,
        passes: BackwardInterceptor,
        stand_in: Callable[[Any], Any],
        compute: Callable[..., Any],
    ) -> None:
        """`stand_in` gives what replaces an optimizer or a scheduler, and `compute` answers a metric's `compute`."""
        self._compute = compute
        self.passes, self.replica, self.device = passes, passes.replica, passes.replica.device
        self.mirror = ModuleReplica(primary, primary.device, self.device, stand_in)
        self.module = self.replica.module = self.mirror.root
        #: Whether it has missed gradients that manual optimization may have kept, as by sitting out a step.
        self.stale = False
        self._originals: dict[int, Any] = {}
        self._watched = ExitStack()
        self._metric_calls: list[tuple[Any, str, Any]] = []
        self._interceptor = Interceptor(self._record)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """For the user's code that runs for this replica. Errors that come from its being a copy say so."""
        before, current.device = current.device, self.device
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            if "same device" not in str(error) or isinstance(error, ForeignTensorError):
                raise
            raise ForeignTensorError(
                f"DP's replica on {self.device} met a tensor that is on another device. A replica gets its own copy of"
                " what the LightningModule holds, but not of what a global, a closure, a callback or the DataModule"
                ' holds. Make that tensor a buffer, move it with `.to(self.device)` in the step, or use `mode="ddp"`.'
                f" torch said: {error}"
            ) from error
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise ValueError(
                "Your step writes to a large NumPy array, which DP's replicas share and may only read. Append the"
                ' values to a list and write them in a hook, or use `DPXStrategy(mode="ddp")`.'
            ) from error
        finally:
            current.device = before

    def refresh(self, weights: bool = True) -> None:
        self.mirror.refresh_state()
        if weights:
            self.mirror.refresh_weights()
        for source, twin in self.mirror.wholes():
            if isinstance(twin, METRICS) and id(twin) not in self._originals:
                twin.reset()
                pairs = [(a, b) for a, b in zip(source.modules(), twin.modules()) if isinstance(b, METRICS)]
                self._originals.update({id(b): a for a, b in pairs})
                self._watched.enter_context(self._interceptor.watching(b for _, b in pairs))

    @property
    def metrics(self) -> list[Any]:
        """The primary's metrics that this follower has twins of."""
        return list(self._originals.values())

    def refresh_gradients(self, parameters: list[Tensor]) -> None:
        """Follow what hooks have done to the primary's `.grad` between steps, and catch up on missed steps."""
        targets, sources = [], []
        for source, twin in zip(parameters, self.passes.parameters):
            if source.grad is None:
                twin.grad = None
            elif twin.grad is None or (self.stale and source.grad.is_sparse):
                twin.grad = source.grad.detach().to(twin.device, copy=True)
            elif self.stale:
                targets.append(twin.grad.detach())
                sources.append(source.grad.detach())
        copy_all(targets, sources)
        self.stale = False

    def _record(self, metric: Any, name: str, run: Callable[[], Any], call: Any) -> Any:
        if name == "compute":
            return self._compute(self._originals[id(metric)], run)
        if name == "reset":
            within = set(map(id, metric.modules()))
            self._metric_calls = [entry for entry in self._metric_calls if id(entry[0]) not in within]
        else:
            self._metric_calls.append((metric, name, call))
        return run()

    def replay_metrics(self, note_value: Callable[[Any, Any, bool], None]) -> None:
        """Repeat on the primary's metrics what the step did to the follower's, and empty those.

        `note_value(metric, value, own)` hears each metric's step value before the replay, and after it.
        """
        calls, self._metric_calls = self._metric_calls, []
        to_come = Counter(id(twin) for twin, _, _ in calls)
        for twin, name, call in calls:
            original = self._originals[id(twin)]
            if getattr(original, "dist_sync_on_step", False):
                name = "update"  # its value for the step already covers all replicas
            parts = [part for part in original.modules() if isinstance(part, METRICS[0]) and name == "forward"]
            for part in parts:
                note_value(part, step_value(part), False)
            args, kwargs = self.mirror.to_root_device(call)
            with torch.no_grad(), ExitStack() as slots:
                for window in windows_in(original.modules()):
                    slots.enter_context(adding_to_slot(window, age=to_come[id(twin)]))
                getattr(original, name)(*args, **kwargs)
            to_come[id(twin)] -= 1
            for part in parts:
                note_value(part, step_value(part), True)
        for twin in {id(twin): twin for twin, _, _ in calls}.values():
            type(twin).reset(twin)


class OptimizerView:
    """A follower's stand-in for one of the primary's optimizers: the follower's parameters, and no state."""

    def __init__(self, optimizer: Any, mirror: Callable[[], ModuleReplica], step: Callable[[Any], Any]) -> None:
        self._optimizer, self._mirror, self._step = optimizer, mirror, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._optimizer)

    @property
    def optimizer(self) -> "OptimizerView":
        return self

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{**group, "params": [self._mirror().twin_of(p) for p in group["params"]]} for group in groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad = None if set_to_none else torch.zeros_like(parameter.grad)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(closure_among(args, kwargs))

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        with self._mirror().root.toggled_optimizer(self):
            yield

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._optimizer, name)
        if callable(value) and name != "state_dict":
            raise TypeError(
                f"`optimizer.{name}()` was called in a DP step, where the one optimizer can only be driven through"
                ' `step` and `zero_grad`. Call it from a hook, or use `DPXStrategy(mode="ddp")`.'
            )
        return value


class SchedulerView:
    """A follower's stand-in for a scheduler, which only the primary steps."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._scheduler)

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)
