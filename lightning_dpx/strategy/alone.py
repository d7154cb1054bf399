"""A run on one device under `micro_batch`."""

from typing import Any

from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.compat.results import LogReducer
from lightning_dpx.data.context import ShardContext
from lightning_dpx.strategy import state_watch
from lightning_dpx.strategy.replicated import Replicated


class Alone(Replicated):
    """Its one shard is the global batch."""

    def open(self) -> None:
        self.logs = LogReducer()
        interceptor = BackwardInterceptor(self._new_replica(hooks_run_everywhere=False), Reducer())
        self._open(interceptor, ShardContext(1, range(1)))

    def place_module(self) -> None:
        """Nothing has to be the same anywhere else."""

    def begin_batch(self, fetched: Any) -> list[Any]:
        shards = super().begin_batch(fetched)
        self.logs.stand_for(self.batch.counts[0])
        return shards

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = state_watch.snapshot(self.module) if self._inspecting else None
        output = super().step(name, args, kwargs)
        if before is not None:
            self._note_differences([state_watch.written_since(before, self.module, 0, training=False)])
        return output

    def settle_batch(self) -> None:
        self._act_on_news(self._news())
