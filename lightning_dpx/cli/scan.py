"""`dpx scan`: a scaling study of an unchanged script."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning_dpx.report.model import FORMAT, ReportError, write_json
from lightning_dpx.report.scaling import SCANS, best_setting, render_scan, with_speedups
from lightning_dpx.report.text import number, printable

_GRACE_S = 3.0


def scan(script: str, args: list[str], timeout_s: float, logdir: str, as_json: bool) -> int:
    if not Path(script).is_file():
        raise ReportError(f"{script} does not exist. Give the path of a training script.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a trial's processes are ended too

    def run(devices: int, mode: str, scaling: str) -> dict[str, Any]:
        result = _trial(script, args, {"devices": devices, "mode": mode, "scaling": scaling}, timeout_s)
        if (devices, scaling) == (1, "strong") and "asked" not in result:
            why = f" It ended with: {result['error']}" if result["error"] else ""
            raise ReportError(f"{script} never called `fit` on a Trainer with `strategy=DPXStrategy()`.{why}")
        outcome = f"{number(result['samples_per_s'])} samples/s" if result["status"] == "ok" else result["status"]
        print(f"{devices} device{'s' * (devices > 1)}, {mode}, {scaling} scaling: {outcome}", file=sys.stderr)
        return result

    first = run(1, "single", "strong")  # which also finds out how many devices the script asks for
    asked = first["asked"]
    most = asked["devices"]
    runs = [first]
    for scaling in ("strong", "weak"):
        for devices in sorted({most, *(2**k for k in range(most.bit_length()))}):
            for mode in ("dp", "ddp") if devices > 1 else ("single",):
                same = [r for r in runs if (r["devices"], r["mode"]) == (devices, mode) and r["status"] != "skipped"]
                if scaling == "weak" and devices == most and same:  # at the script's own size the two studies meet
                    runs.append({**same[0], "scaling": scaling})
                elif (scaling, devices) != ("strong", 1):
                    runs.append(run(devices, mode, scaling))

    runs = with_speedups([{key: value for key, value in r.items() if key != "asked"} for r in runs])
    study = {"format": FORMAT, "script": script, "runs": runs, "best": best_setting(runs, asked)}
    print(json.dumps({"runs": runs}) if as_json else f"\n{render_scan(study)}")
    path = Path(logdir, SCANS, f"{Path(script).stem}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    write_json(study, str(path))
    print(f"\nSaved to {printable(str(path))}, for TensorBoard's DPX tab.", file=sys.stderr)
    return 0 if study["best"] else 1


def _trial(script: str, args: list[str], setting: dict[str, Any], timeout_s: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="dpx-scan-") as folder, ExitStack() as cleanup:
        processes = setting["devices"] if setting["mode"] == "ddp" else 1
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": processes}
        log = cleanup.enter_context(Path(folder, "output").open("w+", errors="replace"))
        children = []
        for rank in range(processes):
            ranks = {**meeting, "LOCAL_RANK": rank, "NODE_RANK": 0} if processes > 1 else {}
            command = [
                sys.executable,
                "-m",
                "lightning_dpx.cli.trial",
                json.dumps({**setting, "folder": folder}),
                script,
                *args,
            ]
            environment = {**os.environ, **{key: str(value) for key, value in ranks.items()}}
            child = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
            cleanup.callback(_end, child)
            children.append(child)
        in_time = _wait(children, timeout_s)
        result: dict[str, Any] = {**setting, "status": "failed", "error": None, "global_batch": None}
        result.update(samples_per_s=None, step_ms=None, verdict=None)
        for note in sorted(Path(folder).glob("note-*.json")):
            if not result["error"]:  # the first error is the cause, and any later ones follow from it
                result.update(json.loads(note.read_text()))
        if result["status"] == "failed" and not result["error"]:
            codes = [child.returncode for child in children]
            if not in_time:
                result.update(status="hung", error=f"no result after {timeout_s:g} s; `--timeout` allows more")
            elif any(code == -9 for code in codes):
                result.update(status="out of memory", error="killed by the system, most likely for lack of memory")
            elif any(codes):
                log.seek(0)
                result["error"] = (log.read().strip().splitlines() or [f"exit status {max(codes, key=abs)}"])[-1][:300]
        return result


def _wait(children: list[subprocess.Popen[bytes]], timeout_s: float) -> bool:
    """Says whether the processes ended, or one of them failed, in time."""
    deadline, failed = time.monotonic() + timeout_s, False
    while None in (codes := [child.poll() for child in children]):
        if any(codes) and not failed:
            deadline, failed = min(deadline, time.monotonic() + _GRACE_S), True
        if time.monotonic() > deadline:
            return failed
        time.sleep(0.05)
    return True


def _end(child: subprocess.Popen[bytes]) -> None:
    """End a trial's process along with its loader workers."""
    with suppress(ProcessLookupError):
        child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
    child.wait()
