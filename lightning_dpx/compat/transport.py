"""Telling from gloo's and NCCL's errors, which have no classes of their own, that a peer is missing."""

import re


def is_lost_peer(error: str) -> bool:
    return bool(re.search("by peer|Broken pipe|remote process exited|pair closure|Socket closed", error))


def is_missing_peer(error: BaseException) -> bool:
    """Whether a peer is lost, or has not come in time."""
    timed_out = re.search("[Tt]imed out|timeout", str(error))
    return isinstance(error, RuntimeError) and bool(timed_out or is_lost_peer(str(error)))
