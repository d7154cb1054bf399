"""The insides of `torch.distributed`."""

import sys
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.distributed import distributed_c10d

from lightning_dpx.compat.patches import Patch

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


def default_store() -> Any:
    """The key-value store through which the processes found each other."""
    return distributed_c10d._get_default_store()


def destroy_groups(groups: list[Any]) -> None:
    """Empties the list, which must hold the caller's only references.

    gloo waits for its threads, and one may need the GIL to free a tensor. In torch 2.6 only a backend's own destructor
    releases the GIL, so the backend has to outlive its group.
    """
    while groups:
        group = groups.pop(0)
        backends = list(map(group._get_backend, group._device_types))
        dist.destroy_process_group(group)
        del group
        backends.clear()


@contextmanager
def default_group(group: Any) -> Iterator[None]:
    """Make a process group that is written in Python the default one. Its `sibling` makes those that the user asks
    for."""
    world: Any = distributed_c10d._world
    if not hasattr(dist.Backend, "DPX"):  # torch 2.6 takes each name once
        dist.Backend.register_backend("dpx", lambda *_: world.default_pg.sibling(), devices=["cpu", "cuda"])
    entries: list[Any] = [
        (world.pg_map, ("dpx", dist.HashStore())),
        (world.pg_names, "dpx"),
        (world.pg_backend_config, "cpu:dpx"),
    ]
    entries.append((world.pg_group_ranks, _SameRanks(group)))
    for table, entry in entries:
        table[group] = entry
    try:
        with Patch.DEFAULT_GROUP.set(world, "_default_pg", group):
            yield
    finally:
        for table, _ in entries:
            table.pop(group, None)


class _SameRanks(UserDict[int, int]):
    """The global ranks of a group whose size changes."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def data(self) -> dict[int, int]:  # type: ignore[override]
        return {rank: rank for rank in range(self._group.size())}


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def called_by_dataloader() -> bool:
    """Whether torch itself is asking for the rank, as it does whenever a pass over a `DataLoader` begins."""
    return any(frame.f_code.co_name == "_get_distributed_settings" for frame, _ in walk_stack(None))


def calls_made(group: Any) -> int:
    """How many calls this rank has made on the process group, or 0 if its backend keeps no count."""
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return 0


def collective_in_progress(thread: int) -> tuple[str, Any] | None:
    """The name and the process group of the collective that a thread is inside, unless this package called it."""
    frame, found = sys._current_frames().get(thread), None
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed."):
        if frame.f_globals is vars(distributed_c10d) and frame.f_code.co_name.startswith(_COLLECTIVES):
            found = frame.f_code.co_name, frame.f_locals.get("group") or dist.group.WORLD
        frame = frame.f_back
    return None if frame is None or frame.f_globals.get("__name__", "").startswith("lightning_dpx.") else found
