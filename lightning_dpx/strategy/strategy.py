"""`DPXStrategy`: checks its options, picks the mode, and delegates to it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partialmethod
from inspect import signature
from typing import Any, Literal, TypeVar

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_dpx.autograd import collectives
from lightning_dpx.autograd.replica import LossReached, Replica, current
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.strategy import BaseStrategy, ReplicaView
from lightning_dpx.profiler.monitor import PhaseMonitor
from lightning_dpx.strategy import resume
from lightning_dpx.strategy.choice import Choice, choose
from lightning_dpx.strategy.ddp.notebook import NotebookLauncher
from lightning_dpx.strategy.mode import Mode
from lightning_dpx.strategy.options import Options

T = TypeVar("T")


class DPXStrategy(BaseStrategy):
    """Data parallelism that trains, validates, tests and predicts as one device does with the global batch.

    >>> trainer = pl.Trainer(devices=2, strategy=DPXStrategy())  # doctest: +SKIP

    Args:
        mode: "dp" runs a thread for each device in one process, and "ddp" a process for each device. "auto" uses no
            replicas on one device, DP in a notebook, and DDP otherwise.
        batch: Whether a loader's `batch_size` is "per_device", or is the "global" total that the devices share.
        loss_reduction: "auto" reads off the loss's graph what each of its terms is a mean or a sum of. "mean" and "sum"
            say that the whole loss is that over the samples.
        second_order: Whether every derivative with respect to the parameters is global. None turns this on for
            optimizers that are known to need it.
        compression: "bf16" or "powersgd" sends less in DDP, and changes the result.
        split_iterable: In DDP, True deals an `IterableDataset`'s batches out, and False takes it as sharded by you.
            None is as False, but raises if the ranks turn out to read the same stream.
        reducer: "torch" runs DDP through `DistributedDataParallel`, and takes all of its options.
        profile: Whether to add a `PhaseMonitor` if the Trainer has none.
        micro_batch: The most samples in one call of a step. A shard then takes several calls, and is still one batch to
            Lightning. "auto" cuts when a device runs out of memory, and with `lengths` where that saves time.
        lengths: Each training sample's length, or a function from any dataset to its samples' lengths. Each global
            batch is then shared out by length, which saves padding.
        balance: Whether faster devices take more of each global batch.

    The other arguments are those of `DDPStrategy`.
    """

    strategy_name = "dpx"

    def __init__(
        self,
        mode: Literal["auto", "dp", "ddp"] = "auto",
        batch: Literal["per_device", "global"] = "per_device",
        loss_reduction: Literal["auto", "mean", "sum"] = "auto",
        second_order: bool | None = None,
        compression: Literal["bf16", "powersgd"] | None = None,
        split_iterable: bool | None = None,
        reducer: Literal["dpx", "torch"] = "dpx",
        profile: bool = True,
        *,
        micro_batch: int | Literal["auto"] | None = None,
        lengths: Any = None,
        balance: bool = False,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        bucket_cap_mb: float | None = None,
        **ddp_options: Any,
    ) -> None:
        ddp = {
            name: value for name, value in {"bucket_cap_mb": bucket_cap_mb, **ddp_options}.items() if value is not None
        }
        for name in (
            ddp.keys() - signature(DDPStrategy).parameters.keys() - signature(DistributedDataParallel).parameters.keys()
        ):
            raise TypeError(f"`DPXStrategy` has no option `{name}`. Its own are: {', '.join(Options.names())}.")
        self.options = Options(
            mode,
            batch,
            loss_reduction,
            second_order,
            compression,
            split_iterable,
            reducer,
            profile,
            micro_batch,
            lengths,
            balance,
            ddp,
        )
        #: Runs the current `fit`, `validate`, `test` or `predict`.
        self.runner: Mode | None = None
        self._choice: Choice | None = None
        self._state_after_fit: dict[str, Any] | None = None
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            **ddp,
        )

    def __repr__(self) -> str:
        """Lightning shows this when it is given the strategy of its other namespace."""
        return f"<{type(self).__name__} for `{pl.__name__}`; {inside.import_advice('DPXStrategy')}>"

    # The mode

    @property
    def mode(self) -> str:
        """ "single", "dp" or "ddp" once a Trainer has the strategy, and until then what was asked for."""
        return self._choice.mode.name if self._choice else self.options.mode

    @override
    def starts_processes(self) -> bool:
        return self._choice is None or self._choice.mode.name == "ddp"

    @override
    def set_world_ranks(self) -> None:
        assert self.parallel_devices and self.cluster_environment is not None
        if self._choice is None:
            self._choice = choose(
                self.options, self.parallel_devices, self.num_nodes, self.cluster_environment, self.start_method
            )
        if self.starts_processes():
            super().set_world_ranks()
        else:
            rank_zero_only.rank = 0  # type: ignore[attr-defined]

    @override
    def own_launcher(self) -> NotebookLauncher | None:
        started = self.cluster_environment is not None and self.cluster_environment.creates_processes_externally
        alone = self.start_method == "popen" and self.num_nodes == 1 and not started
        return NotebookLauncher(self) if alone and inside.is_interactive() else None

    @override
    def replica_view(self) -> ReplicaView | None:
        return self.runner.replica_view() if self.runner else None

    @property
    @override
    def num_processes(self) -> int:
        return super().num_processes if self.starts_processes() else 1

    @property
    @override
    def global_rank(self) -> int:
        if view := self.replica_view():
            return view.rank
        return super().global_rank if self.starts_processes() else 0

    @property
    @override
    def local_rank(self) -> int:
        return super().local_rank if self.starts_processes() else self.global_rank

    @property
    @override
    def world_size(self) -> int:
        if view := self.replica_view():
            return view.world_size
        return super().world_size if self.starts_processes() else 1

    @property
    @override
    def root_device(self) -> torch.device:
        return super().root_device if self.runner is None else self.runner.root_device()

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        if (view := self.replica_view()) is None or not view.rank:
            return self._schedulers
        return [replace(config, scheduler=view.stand_in(config.scheduler)) for config in self._schedulers]

    @lr_scheduler_configs.setter
    def lr_scheduler_configs(self, configs: list[Any]) -> None:
        self._schedulers = configs

    @property
    def _running(self) -> Mode:
        assert self.runner is not None, "The strategy's steps run inside `fit`, `validate`, `test` or `predict`."
        return self.runner

    # Life cycle

    @override
    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        trainer: Any = inside.trainer_of(model)
        if (
            self.options.profile
            and getattr(trainer, "strategy", None) is self
            and not trainer.barebones
            and not any(isinstance(c, PhaseMonitor) for c in trainer.callbacks)
        ):
            checkpoints = len(trainer.checkpoint_callbacks)  # which Lightning keeps last
            trainer.callbacks.insert(len(trainer.callbacks) - checkpoints, PhaseMonitor())

    @override
    def setup_environment(self) -> None:
        assert self._choice is not None and self.lightning_module is not None
        Strategy.setup_environment(self)
        self.runner = self._choice.mode(self, self.lightning_module.trainer, self.options, self._choice.reason)
        self.runner.open()

    @override
    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        runner = self._running
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        runner.place_module()
        if runner.fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if runner.fitting:
            self.optimizers_to_device()
        runner.start()

    @override
    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        if self.runner is not None:
            self.runner.fail(exception)

    @override
    def teardown(self) -> None:
        runner, self.runner = self.runner, None
        if runner is not None:
            with runner.cleanup:
                if runner.fitting and not runner.trainer.interrupted:
                    self._state_after_fit = runner.state_dict()
        self.model = self.lightning_module
        ParallelStrategy.teardown(self)
        if isinstance(self.launcher, NotebookLauncher):
            self.launcher.after_teardown()

    # Checkpoints

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        state = self.runner.state_dict() if self.runner and self.runner.fitting else self._state_after_fit
        if state and "optimizer_states" in checkpoint:
            checkpoint[resume.KEY] = state
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self.runner and self.runner.fitting:
            # Lightning converts afterwards, which would round float64 weights on their way through a float32 module.
            self.precision_plugin.convert_module(self.runner.module)
            self.runner.resume.load(checkpoint)
        super().load_model_state_dict(checkpoint, strict)

    # Steps

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if self.runner is not None:
            self.runner.transferred(batch)
        return batch

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._running.on_train_batch_start(batch)

    def _run_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._running.step(name, args, kwargs)

    training_step = partialmethod(_run_step, "training_step")
    validation_step = partialmethod(_run_step, "validation_step")
    test_step = partialmethod(_run_step, "test_step")
    predict_step = partialmethod(_run_step, "predict_step")

    @override
    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        if current.rehearsing:
            raise LossReached(closure_loss)
        return self._running.backward(closure_loss, optimizer, args, kwargs)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Lightning runs each closure that only accumulates inside this context."""
        with nullcontext() if self._running.reduces_every_batch else super().block_backward_sync():
            yield
            if self._running.module.automatic_optimization:
                self._running.end_closure(None)

    @override
    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        step = super().optimizer_step
        return self._running.update(optimizer, lambda wrapped: step(optimizer, wrapped, model, **kwargs), closure)

    # Collective calls

    def _is_ours(self, group: Any) -> bool:
        """Whether a call spans the replicas of a run, as opposed to a group of the user's or processes between runs."""
        whole = group is None or group is torch.distributed.group.WORLD
        return not self.starts_processes() or (self.runner is not None and whole)

    def _replica_with_peers(self) -> Replica | None:
        return self.runner.replica_with_peers() if self.runner else None

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_ours(None):
            super().barrier(*args, **kwargs)
        elif replica := self._replica_with_peers():
            replica.group.barrier("`barrier`")

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if not self._is_ours(None):
            return super().broadcast(obj, src)
        return self.runner.broadcast(obj, src) if self.runner else obj

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self._is_ours(group):
            return super().reduce(tensor, group, reduce_op)
        replica = self._replica_with_peers()
        return collectives.reduce(replica, tensor, reduce_op) if replica and isinstance(tensor, Tensor) else tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._is_ours(None):
            return super().reduce_boolean_decision(decision, all)
        replica = self._replica_with_peers()
        votes = replica.group.all_gather_checked("a decision", bool(decision)) if replica else [bool(decision)]
        return False not in votes if all else True in votes

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._is_ours(group):
            return super().all_gather(tensor, group, sync_grads)
        replica = self._replica_with_peers()
        if not replica:
            return tensor[None] if self.runner and self.runner.in_short_batch() else tensor
        return collectives.stack(replica, tensor if sync_grads else tensor.detach())
