"""Every patch of another package that a run makes, with its reason. All are undone when the run ends."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import Enum
from typing import Any

_ABSENT = object()


class assigned:
    """Sets `owner.name`, and afterwards puts back what the owner itself held, which may be nothing.

    This is for an object's own fields. Anything of another package's goes through `Patch`. A step enters several, so it
    is a class: a generator would take three times as long.
    """

    __slots__ = ("_before", "_name", "_owner", "_value")

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner = owner
        self._name = name
        self._value = value

    def __enter__(self) -> None:
        self._before = vars(self._owner).get(self._name, _ABSENT)
        setattr(self._owner, self._name, self._value)

    def __exit__(self, *exception: object) -> None:
        if self._before is not _ABSENT:
            setattr(self._owner, self._name, self._before)
        elif self._name in vars(self._owner):
            delattr(self._owner, self._name)


class Patch(Enum):
    """What is patched, and why."""

    # torch
    ENGINE = "`torch.autograd._engine_run_backward`: hooks can neither weigh a plain `backward` nor see `autograd.grad`"
    BATCH_NORM = "`F.batch_norm` and `SyncBatchNorm.forward`: torch's has no CPU kernel, and no second derivative"
    OPERANDS = "`+` and `-` of tensors: the global loss needs the value of each term, which the graph does not keep"
    MEAN_LOSSES = "The kernels of torch's losses, in evaluation: no graph shows what a logged mean has divided by"
    COMPILE = "`DistributedDataParallel._active_ddp_module`: Dynamo splits graphs at buckets only while that is set"
    RNG_STATE = "`torch.get_rng_state`, in DP: activation checkpointing rewinds a generator that the threads share"
    POWERSGD = "`torch.manual_seed` and `torch.cuda.synchronize`, in PowerSGD's hook: it reseeds and waits for all GPUs"
    OPTIMIZER = "`step` of each optimizer, under manual optimization: the step may call it without Lightning"
    DEFAULT_GROUP = "The default process group, in DP, on one device and in short batches: it has to span the replicas"
    # Lightning
    LOOPS = "The classes and some methods of the loops: they know of one batch on one device, and of one clock"
    LOADERS = "How loops get their loaders: Lightning would add a `DistributedSampler`, which repeats samples"
    LOGGING = "The class of each `_ResultCollection`, and the logger connector: `self.log` has to cover all replicas"
    LOGGED_TENSOR = "`LightningModule.__to_tensor`: it detaches a logged loss from the graph that holds its divisors"
    SILENCE = "The module's `log` and the closure's result, while a step runs only for its loss: neither may count"
    HOOKS = "The functions that call hooks: DP watches some, DDP settles logs between two, and a trial skips some"
    SHORTCUTS = "The calls of empty hooks, and the reading of signatures and moving of logged values at every batch"
    SIGNALS = "The handlers of SIGTERM and of SLURM's requeue signal: they would communicate in the middle of a step"
    NO_SYNC = "`no_sync` on the module: code that is written for DDP calls it on `trainer.model`"
    RANK_ZERO = "`rank_zero_only.rank`, during a DP step: each thread has a rank of its own"
    THROUGHPUT = "Methods of a `ThroughputMonitor`, in DP: it would count one shard for the batch"
    PROFILER = "`trainer.profiler`, and methods that Lightning does not profile: they are timed as phases"
    # torchmetrics
    METRIC_SYNC = "`Metric.sync` and `_sync_dist`: they fail after a short batch, and pass no gradient"
    METRIC_CALLS = "A metric's `update`, `forward`, `compute` and `reset`: DP repeats them; dummy batches skip them"

    def set(self, owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
        return assigned(owner, name, value)

    @contextmanager
    def recast(self, instance: Any, cls: type, **attributes: Any) -> Iterator[None]:
        """Make an object one of our subclass, with these attributes."""
        before = type(instance)
        instance.__class__ = subclass_of(before, cls)
        vars(instance).update(attributes)
        try:
            yield
        finally:
            instance.__class__ = before
            for name in attributes:
                delattr(instance, name)


def subclass_of(theirs: type, ours: type) -> type:
    """Our subclass of one of Lightning's classes, on top of the user's if they have one."""
    return ours if issubclass(ours, theirs) else type(theirs.__name__, (ours, theirs), {})


@contextmanager
def warning_ignored(message: str) -> Iterator[None]:
    """Unlike `catch_warnings`, this keeps the filters that others add meanwhile."""
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", message)
    added = warnings.filters[0]
    try:
        yield
    finally:
        if added not in before:
            with suppress(ValueError):
                warnings.filters.remove(added)  # type: ignore[attr-defined]
