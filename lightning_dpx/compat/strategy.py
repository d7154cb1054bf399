"""The underscore names that a subclass of `DDPStrategy` has to override."""

from typing import Any

from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
from lightning.pytorch.strategies import DDPStrategy


class Base(DDPStrategy):
    def starts_processes(self) -> bool:
        raise NotImplementedError

    def seen_from_here(self, what: str, value: Any) -> Any:
        raise NotImplementedError

    @property
    def start_method(self) -> str:
        return self._start_method

    def _configure_launcher(self) -> None:
        if self.starts_processes():
            super()._configure_launcher()

    def _register_ddp_hooks(self) -> None:
        """Lightning skips this on CPU."""
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)  # type: ignore[arg-type]

    @property
    def _lightning_optimizers(self) -> Any:
        return self.seen_from_here("lightning_optimizers", vars(self)["_lightning_optimizers"])

    @_lightning_optimizers.setter
    def _lightning_optimizers(self, optimizers: Any) -> None:
        vars(self)["_lightning_optimizers"] = optimizers
