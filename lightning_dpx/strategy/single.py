"""One device: no replicas and no process group."""

from typing import Any

from lightning.pytorch.trainer.states import RunningStage

from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.loaders import has_state
from lightning_dpx.data.proxy import LoaderProxy
from lightning_dpx.data.source import Source, WholeSource
from lightning_dpx.strategy.mode import Mode


class Single(Mode):
    name = "single"

    def prepare(self, loader: Any, stage: RunningStage) -> Any:
        def build(loader: Any) -> Source:
            source = WholeSource(loader)
            inside.prepare_workers(self.trainer, source.loader, f"{stage.dataloader_prefix}_dataloader")
            self._announce(stage, source.global_batch)
            return source

        plain = WholeSource(loader)
        if plain.loader is not loader or (has_state(loader) and stage == RunningStage.TRAINING):
            return LoaderProxy(loader, build)
        self._announce(stage, plain.global_batch)
        return loader
