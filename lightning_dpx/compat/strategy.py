"""The part of our strategy that has to use `DDPStrategy`'s private names."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from lightning.fabric.utilities.optimizer import _optimizers_to_device
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.call import _call_and_handle_interrupt
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

Launcher = _Launcher


class ReplicaView(NamedTuple):
    """How the strategy looks from inside a DP step."""

    rank: int
    world_size: int
    #: Gives what this replica has in place of an optimizer or a scheduler.
    stand_in: Callable[[Any], Any]


class BaseStrategy(DDPStrategy):
    """All that a mode knows of the strategy."""

    @property
    def num_replicas(self) -> int:
        """Devices × nodes, in both modes."""
        return len(self.parallel_devices or ()) * self.num_nodes

    def starts_processes(self) -> bool:
        raise NotImplementedError

    def replica_view(self) -> ReplicaView | None:
        raise NotImplementedError

    def own_launcher(self) -> Launcher | None:
        """What starts the other ranks in place of Lightning's launcher."""
        raise NotImplementedError

    def run_as_launched(self, trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """In a process that a launcher has started: run one of the Trainer's entry points, with its error handling."""
        self._launcher = None
        _call_and_handle_interrupt(trainer, function, *args, **kwargs)

    def _as_seen(self, optimizers: list[Any]) -> list[Any]:
        view = self.replica_view()
        return list(map(view.stand_in, optimizers)) if view and view.rank else optimizers

    @property
    def all_optimizers(self) -> list[Any]:
        """The optimizers themselves, whichever replica asks."""
        return self._optimizers

    @property
    def optimizers(self) -> list[Any]:
        return self._as_seen(self._optimizers)

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        Strategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @property
    def wrapped_optimizers(self) -> list[Any]:
        """The optimizers as `self.optimizers()` gives them to the user's module."""
        return vars(self)["_lightning_optimizers"]

    @property
    def _lightning_optimizers(self) -> Any:
        return self._as_seen(self.wrapped_optimizers)

    @_lightning_optimizers.setter
    def _lightning_optimizers(self, optimizers: Any) -> None:
        vars(self)["_lightning_optimizers"] = optimizers  # under the name that pickling looks for

    def optimizers_to_device(self) -> None:
        _optimizers_to_device(self.optimizers, self.root_device)

    @property
    def start_method(self) -> str:
        return self._start_method

    @property
    def process_timeout(self) -> timedelta | None:
        return self._timeout

    @property
    def child_processes(self) -> list[Any]:
        return self.launcher.procs if isinstance(self.launcher, _SubprocessScriptLauncher) else []

    def _configure_launcher(self) -> None:
        if self.starts_processes():
            super()._configure_launcher()
            self._launcher = self.own_launcher() or self._launcher

    @property
    def syncs_batchnorm(self) -> bool:
        """Whether the user has set `Trainer(sync_batchnorm=True)`."""
        return type(self._layer_sync) is TorchSyncBatchNorm

    @property
    def custom_layer_sync(self) -> LayerSync | None:
        return None if self.syncs_batchnorm else self._layer_sync

    def _register_ddp_hooks(self) -> None:
        """Lightning skips this on CPU."""
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)  # type: ignore[arg-type]

    @property
    def averages_models(self) -> bool:
        """Whether the user has asked for post-local SGD, under which weights differ by design."""
        return self._model_averaging_period is not None

    def start_model_averaging(self) -> None:
        if isinstance(self._ddp_comm_state, PostLocalSGDState):
            self._enable_model_averaging()


def use_gloo(strategy: DDPStrategy) -> None:
    strategy._process_group_backend = "gloo"
