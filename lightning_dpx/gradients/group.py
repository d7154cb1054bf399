"""What replicas can do together, whether they are threads or processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

#: Waits for a sum, and returns every member's note if notes were sent.
Pending = Callable[[], list[Any]]


class DivergedError(RuntimeError):
    """The replicas took different branches where they have to act together."""

    def __init__(self, doings: Sequence[str]) -> None:
        super().__init__(
            "The replicas have taken different branches: "
            + "; ".join(f"replica {rank} is at {doing}" for rank, doing in enumerate(doings))
            + ". All of them must make the same backward passes, optimizer steps and collective calls, in the same"
            " order. Base such branches on `batch_idx` or on a gathered value, skip a shard with `loss_weight(0)`, and"
            " put derivatives that are one replica's own under `with lightning_dpx.local():`."
        )


class Group(ABC):
    """One member's handle on a group. Members make the same calls in the same order."""

    rank: int
    size: int

    @abstractmethod
    def exchange(self, note: Any) -> list[Any]:
        """Every member's note, in rank order. Notes are small, and never wait for a device."""

    @abstractmethod
    def start_sum(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        """Begin to replace each tensor by its sum over the members. Either all members pass a note, or none does.

        `early` says that the member goes on computing before it waits. Unless the sums are `wanted`, its
        tensors may stay as they were.
        """

    def sum(self, tensors: Sequence[Tensor], note: Any = None) -> list[Any]:
        return self.start_sum(tensors, note=note)()

    def meet(self, doing: str, note: Any = None) -> list[Any]:
        """`exchange`, which raises on every member unless all are `doing` the same."""
        return agreed(self.exchange((doing, note)))


def agreed(notes: list[tuple[str, Any]]) -> list[Any]:
    doings = [doing for doing, _ in notes]
    if len(set(doings)) > 1:
        raise DivergedError(doings)
    return [note for _, note in notes]


class Alone(Group):
    """The group of a replica that has no peers."""

    rank, size = 0, 1

    def exchange(self, note: Any) -> list[Any]:
        return [note]

    def start_sum(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        return lambda: [note]
