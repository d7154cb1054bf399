"""Where one process stands among the replicas."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from lightning_dpx.data.rng import Streams
from lightning_dpx.distributed.processes import ProcessGroup


@dataclass(frozen=True)
class Seat:
    replicas: int
    #: The replicas that this process loads data for.
    local: range
    #: The processes, and their random streams, if there are several.
    group: ProcessGroup | None = None
    streams: Streams | None = None

    def alone(self) -> "Seat":
        """The seat from which a rank reads data that the user has already sharded."""
        return replace(self, replicas=1, local=range(1), group=None)

    def own_randomness(self) -> AbstractContextManager[None]:
        return self.streams.using(own=True) if self.streams else nullcontext()

    def shared_randomness(self) -> AbstractContextManager[None]:
        return self.streams.using(own=False) if self.streams else nullcontext()
