"""Making sure that no rank outlives a failed job. A rank that waits in NCCL does not notice that its peer is gone."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_dpx.compat.transport import is_lost_peer

_GRACE_S = 3.0


def explain(exception: BaseException, rank: int, verdict: str | None) -> None:
    """A rank whose peer has gone, or whose call the watchdog has ended with this `verdict`, gets an error from the
    transport, which names neither rank nor cause."""
    if not isinstance(exception, RuntimeError) or not is_lost_peer(str(exception)):
        return
    if verdict:
        exception.args = (verdict,)
    else:
        print(
            f"DPX: rank {rank} lost another rank. If that shows no error, it was killed, perhaps for lack of memory.",
            file=sys.stderr,
            flush=True,
        )


def end_children_at_exit(children: list[Any]) -> None:
    """They get a moment to print an error of their own, which may be the cause of ours."""

    def end() -> None:
        deadline = time.monotonic() + _GRACE_S
        for rank, child in enumerate(children, 1):
            try:
                child.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
            else:
                if child.returncode < 0:
                    name = signal.Signals(-child.returncode).name
                    print(f"DPX: local rank {rank} was ended by {name}.", file=sys.stderr, flush=True)

    atexit.register(end)


@contextmanager
def tied_to_parent(rank: int) -> Iterator[None]:
    """Exit if the process that started this one dies."""
    parent, over = os.getppid(), threading.Event()

    def watch() -> None:
        while not over.wait(1.0):
            if os.getppid() != parent and not over.wait(_GRACE_S):
                print(
                    f"DPX: the process that started rank {rank} has died, so it stops too.", file=sys.stderr, flush=True
                )
                os._exit(1)

    thread = threading.Thread(target=watch, name="dpx-parent-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
