"""What replicas can do together, whether they are threads or processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

#: Waits for a sum, and returns every member's note if notes were sent.
Pending = Callable[[], list[Any]]


class DivergedError(RuntimeError):
    """The replicas took different branches where they have to act together."""

    @classmethod
    def at(cls, doings: Iterable[tuple[int, str]]) -> "DivergedError":
        """The error for ranks that are doing these things."""
        ranks: dict[str, list[str]] = {}
        for rank, doing in doings:
            ranks.setdefault(doing, []).append(str(rank))
        return cls(
            "The replicas have taken different branches: "
            + "; ".join(
                f"rank {who[0]} is at {doing}" if len(who) == 1 else f"ranks {', '.join(who)} are at {doing}"
                for doing, who in ranks.items()
            )
            + ". All of them must make the same backward passes, optimizer steps and collective calls, in the same"
            " order. A metric's `compute` is such a call, unless the metric has `sync_on_compute=False`. Base branches"
            " on `batch_idx` or on a gathered value, skip a shard with `loss_weight(0)`, and put derivatives that are"
            " one replica's own under `with lightning_dpx.local():`."
        )


class Group(ABC):
    """One member's handle on a group. Members make the same calls in the same order."""

    rank: int
    size: int

    @abstractmethod
    def all_gather_checked(self, doing: str, note: Any = None) -> list[Any]:
        """Every member's note, in rank order. Raises on every member unless all are `doing` the same.

        Notes travel between hosts, so this never waits for a device.
        """

    @abstractmethod
    def all_reduce_async(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        """Begin to replace each tensor by its sum over the members. Either all members pass a note, or none does.

        `early` says that the member goes on computing before it waits. Unless the sums are `wanted`, its
        tensors may stay as they were.
        """

    def all_reduce(self, tensors: Sequence[Tensor], note: Any = None) -> list[Any]:
        return self.all_reduce_async(tensors, note=note)()


def agreed(notes: Sequence[tuple[str, Any]], ranks: Iterable[int] | None = None) -> list[Any]:
    """The second of each pair, provided that the first is the same in all."""
    doings = [doing for doing, _ in notes]
    if len(set(doings)) > 1:
        raise DivergedError.at(zip(ranks or range(len(notes)), doings))
    return [note for _, note in notes]


class GroupOfOne(Group):
    """The group of a replica that has no peers."""

    rank, size = 0, 1

    def all_gather_checked(self, doing: str, note: Any = None) -> list[Any]:
        return [note]

    def all_reduce_async(
        self, tensors: Sequence[Tensor], *, note: Any = None, early: bool = False, wanted: bool = True
    ) -> Pending:
        return lambda: [note]
