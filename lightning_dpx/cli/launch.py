"""Running the user's script as a trial, in processes of its own and with a scratch folder."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from lightning_dpx.report.model import ReportError

_GRACE_S = 3.0


def require_script(script: str) -> None:
    if not Path(script).is_file():
        raise ReportError(f"{script} does not exist. Give the path of a training script.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a trial's processes are ended too


def never_fitted(script: str, result: dict[str, Any]) -> ReportError:
    why = f" It ended with: {result['error']}" if result["error"] else ""
    return ReportError(f"{script} never called `fit` on a Trainer with `strategy=DPXStrategy()`.{why}")


def launch(kind: str, setting: dict[str, Any], command: list[str], folder: Path, timeout_s: float) -> dict[str, Any]:
    """Run the trial that `cli/<kind>_trial.py` defines, in a new `folder`, and return all that it has noted.

    `command` is the script and its arguments. The result has a `status` and an `error`.
    """
    folder.mkdir()
    processes = setting["devices"] if setting["mode"] == "ddp" else 1
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": processes}
    # A server imports torch and Lightning once, and each process is forked from that.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["torch._dynamo", "lightning_dpx.cli.trial"])
    with ExitStack() as cleanup:
        children = []
        for rank in range(processes):
            ranks = {**meeting, "LOCAL_RANK": rank, "NODE_RANK": 0} if processes > 1 else {}
            environment = {**os.environ, **{key: str(value) for key, value in ranks.items()}}
            child = context.Process(
                target=_begin, args=(kind, {**setting, "folder": str(folder)}, command, environment)
            )
            child.start()
            cleanup.callback(_end, child)
            children.append(child)
        in_time = _wait(children, timeout_s)
        # Before any is killed, which the others would note as an error.
        codes, notes = [child.exitcode for child in children], sorted(folder.glob("note-*.json"))
    result: dict[str, Any] = {"status": "failed", "error": None}
    for note in notes:
        if not result["error"]:  # the first error is the cause, and any later ones follow from it
            result.update(json.loads(note.read_text()))
    if result["status"] == "failed" and not result["error"]:
        if not in_time:
            result.update(status="hung", error=f"no result after {timeout_s:g} s; `--timeout` allows more")
        elif -9 in codes:
            result.update(status="out of memory", error="killed by the system, most likely for lack of memory")
        elif any(codes):
            lines = (folder / "output").read_text(errors="replace").strip().splitlines()
            result["error"] = (lines or [f"exit status {max(filter(None, codes), key=abs)}"])[-1][:300]
    return result


def _begin(kind: str, setting: dict[str, Any], command: list[str], environment: dict[str, str]) -> None:
    """In the new process."""
    if sys.platform != "win32":
        os.setsid()
    multiprocessing.set_start_method(None, force=True)  # the script's loaders start their workers as they would alone
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(Path(setting["folder"], "output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    import_module("lightning_dpx.cli.trial").run_script(kind, setting, command)


def _wait(children: list[Any], timeout_s: float) -> bool:
    """Says whether the processes ended, or one of them failed, in time."""
    deadline, failed = time.monotonic() + timeout_s, False
    while running := [child.sentinel for child in children if child.exitcode is None]:
        if not failed and any(child.exitcode for child in children):
            deadline, failed = min(deadline, time.monotonic() + _GRACE_S), True
        if not wait(running, deadline - time.monotonic()):
            return failed
    return True


def _end(child: Any) -> None:
    """End a trial's process along with its loader workers."""
    with suppress(ProcessLookupError):
        child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()
