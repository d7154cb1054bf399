"""Bringing every rank's predictions to rank 0, in order."""

from collections import deque
from typing import Any

from torch import Tensor

from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.nested import leaves

_MESSAGE_BYTES = 8 << 20
_BYTES_PER_OBJECT = 64


def collect(group: ProcessGroup, own: list[Any], holders: list[int | None]) -> list[Any]:
    """`holders` gives the rank of each shard in turn, or None for one of this rank's that came out as None.

    Ranks send a bounded number of bytes at a time, and end with nothing.
    """
    empty = set().union(
        *group.all_gather_checked("the end of prediction", [k for k, r in enumerate(holders) if r is None])
    )
    if group.rank:
        message, size = [], 0
        for prediction in own:
            message.append(prediction)
            size += sum(
                x.nbytes if isinstance(x, Tensor) and not x.is_sparse else _BYTES_PER_OBJECT for x in leaves(prediction)
            )
            if size >= _MESSAGE_BYTES:
                group.send(message, 0)
                message, size = [], 0
        if message:
            group.send(message, 0)
        return []
    waiting = [deque(own), *(deque() for _ in range(1, group.size))]
    ordered = []
    for rank in (rank or 0 for k, rank in enumerate(holders) if k not in empty):
        if not waiting[rank]:
            waiting[rank].extend(group.receive(rank))
        ordered.append(waiting[rank].popleft())
    return ordered
