"""One device: no replicas and no process group."""

from typing import Any

from lightning.pytorch.trainer.states import RunningStage

from lightning_dpx.batching.fetch import quickened
from lightning_dpx.modes.base import Mode


class Single(Mode):
    name = "single"

    def prepare(self, loader: Any, stage: RunningStage) -> Any:
        size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        self._announce(stage, size if isinstance(size, int) else None)
        if (quick := quickened(loader)) is not loader:
            quick.view = loader
        return quick
