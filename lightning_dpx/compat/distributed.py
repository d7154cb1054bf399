"""The insides of `torch.distributed`."""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_dpx.compat.patches import Patch

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


def default_store() -> Any:
    """The key-value store through which the processes found each other."""
    return distributed_c10d._get_default_store()


def default_group(group: Any) -> AbstractContextManager[None]:
    return Patch.DEFAULT_GROUP.set(distributed_c10d._world, "_default_pg", group)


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
