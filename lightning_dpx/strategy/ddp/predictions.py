"""Bringing every rank's predictions to rank 0, in order."""

from collections import deque
from typing import Any

from torch import Tensor

from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.nested import leaves

_PARCEL_BYTES = 8 << 20
_BYTES_PER_OBJECT = 64


def collect(group: ProcessGroup, own: list[Any], holders: list[int]) -> list[Any]:
    """`holders` gives the rank of each shard in turn. Ranks send a bounded parcel at a time, and end with nothing."""
    if group.rank:
        parcel, size = [], 0
        for prediction in own:
            parcel.append(prediction)
            size += sum(
                x.nbytes if isinstance(x, Tensor) and not x.is_sparse else _BYTES_PER_OBJECT for x in leaves(prediction)
            )
            if size >= _PARCEL_BYTES:
                group.send(parcel, 0)
                parcel, size = [], 0
        if parcel:
            group.send(parcel, 0)
        return []
    waiting = [deque(own), *(deque() for _ in range(1, group.size))]
    ordered = []
    for rank in holders:
        if not waiting[rank]:
            waiting[rank].extend(group.receive(rank))
        ordered.append(waiting[rank].popleft())
    return ordered
