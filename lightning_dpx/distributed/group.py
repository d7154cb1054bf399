"""The collective calls that replicas make, whether they are threads or processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

#: Waits for an all-reduce, and returns every rank's header if headers were sent.
Pending = Callable[[], list[Any]]


class DivergedError(RuntimeError):
    """The replicas took different branches where they have to act together."""

    @classmethod
    def at(cls, purposes: Iterable[tuple[int, str]]) -> "DivergedError":
        """The error for ranks whose calls have these purposes."""
        ranks: dict[str, list[str]] = {}
        for rank, purpose in purposes:
            ranks.setdefault(purpose, []).append(str(rank))
        return cls(
            "The replicas have taken different branches: "
            + "; ".join(
                f"rank {who[0]} is at {purpose}" if len(who) == 1 else f"ranks {', '.join(who)} are at {purpose}"
                for purpose, who in ranks.items()
            )
            + ". All of them must make the same backward passes, optimizer steps and collective calls, in the same"
            " order. A metric's `compute` is such a call, unless the metric has `sync_on_compute=False`. Base branches"
            " on `batch_idx` or on a gathered value, skip a shard with `loss_weight(0)`, and put derivatives that are"
            " one replica's own under `with lightning_dpx.local():`."
        )


class Group(ABC):
    """One rank's handle on a group. All ranks make the same calls in the same order."""

    rank: int
    size: int

    @property
    def calls(self) -> int:
        """A number that grows with each of this group's own calls."""
        return 0

    @property
    def foreign_calls(self) -> int:
        """A number that grows with each call that the user's code makes on the group's channel itself."""
        return 0

    @abstractmethod
    def all_gather_checked(self, purpose: str, value: T) -> list[T]:
        """Every rank's value, in rank order. Raises on all ranks unless all give the same `purpose`, which is worded to
        follow "rank 0 is at". Values travel between hosts, so this never waits for a device."""

    def barrier(self, purpose: str) -> None:
        self.all_gather_checked(purpose, None)

    @abstractmethod
    def all_reduce_async(
        self,
        tensors: Sequence[Tensor],
        *,
        header: Any = None,
        factor: float = 1,
        overlaps: bool = False,
        receives: bool = True,
    ) -> Pending:
        """Begin to replace each tensor by the sum of every rank's `factor` times its own. All pass a header, or none.

        `overlaps` says that the rank goes on computing before it waits. Unless it `receives` the sums, its tensors may
        stay as they were.
        """

    def all_reduce(self, tensors: Sequence[Tensor], header: Any = None) -> list[Any]:
        return self.all_reduce_async(tensors, header=header)()


def checked(messages: Sequence[tuple[str, T]], ranks: Iterable[int] | None = None) -> list[T]:
    """The value of each (purpose, value) pair, provided that all have one purpose."""
    purposes = [purpose for purpose, _ in messages]
    if len(set(purposes)) > 1:
        raise DivergedError.at(zip(ranks or range(len(messages)), purposes))
    return [value for _, value in messages]


class GroupOfOne(Group):
    """The group of a replica that has no peers. If it is given another size, it hears itself from every rank."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def all_gather_checked(self, purpose: str, value: T) -> list[T]:
        return [value] * self.size

    def all_reduce_async(self, tensors: Sequence[Tensor], *, header: Any = None, **_: Any) -> Pending:
        return lambda: [header]
