"""A record of one rank's collective calls, from which ranks that wait for each other in vain can be told."""

from collections.abc import Mapping
from typing import NamedTuple


class Call(NamedTuple):
    """One collective call."""

    #: The collective. Two calls of different kinds never complete each other.
    kind: str
    purpose: str
    #: Whether the rank has made no `torch.distributed` call of the user's since its previous call.
    follows_directly: bool = False


#: The kind of a call that the user's code has made on `torch.distributed` itself.
FOREIGN = "foreign"


class CallLog(NamedTuple):
    """The calls since the last message in which all ranks were found to agree."""

    #: How many calls came before these.
    start: int
    calls: list[Call]

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.start + len(self.calls)

    def at(self, number: int) -> Call | None:
        return self.calls[number - self.start] if self.start <= number < self.count else None


def first_conflict(a: CallLog, b: CallLog) -> int | None:
    """The number of the first call that two ranks have made differently. It does not matter when each log was read.

    >>> gather, reduce = Call("all-gather", "`gather`"), Call("all-reduce", "a backward pass")
    >>> first_conflict(CallLog(7, [reduce, gather]), CallLog(7, [reduce, reduce, reduce]))
    8
    """
    for number in range(max(a.start, b.start), min(a.count, b.count)):
        calls = a.calls[number - a.start], b.calls[number - b.start]
        kinds = {call.kind for call in calls}
        # Foreign calls are logged only while a rank is blocked in one, so the other may have made it and gone on.
        if len(kinds) > 1 and (FOREIGN not in kinds or any(call.follows_directly for call in calls)):
            return number
    return None


def purposes_at(logs: Mapping[int, CallLog], number: int) -> list[tuple[int, str]]:
    """What each rank that has come to the call of this number is doing there."""
    return [(rank, call.purpose) for rank, log in logs.items() if (call := log.at(number))]
