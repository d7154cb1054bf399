"""Where one process stands among the replicas."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from lightning_dpx.data.rng import RNGStates
from lightning_dpx.distributed.processes import ProcessGroup


@dataclass(frozen=True)
class ShardContext:
    """All that sharding needs to know of the run."""

    replicas: int
    #: The replicas that this process loads data for.
    local: range
    #: The processes, and their random streams, if there are several.
    group: ProcessGroup | None = None
    rng: RNGStates | None = None

    def alone(self) -> "ShardContext":
        """The context in which a rank reads data that the user has already sharded."""
        return replace(self, replicas=1, local=range(1), group=None)

    def own_rng(self) -> AbstractContextManager[None]:
        return self.rng.using(own=True) if self.rng else nullcontext()

    def shared_rng(self) -> AbstractContextManager[None]:
        return self.rng.using(own=False) if self.rng else nullcontext()
