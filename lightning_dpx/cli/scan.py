"""`dpx scan`: a scaling study of an unchanged script."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning_dpx.cli.launch import launch, never_fitted, require_script
from lightning_dpx.report.model import FORMAT, write_json
from lightning_dpx.report.scaling import SCANS, best_setting, render_scan, with_speedups
from lightning_dpx.report.text import number, printable


def scan(script: str, args: list[str], timeout_s: float, logdir: str, as_json: bool) -> int:
    require_script(script)

    def run(devices: int, mode: str, scaling: str) -> dict[str, Any]:
        setting = {"devices": devices, "mode": mode, "scaling": scaling}
        with tempfile.TemporaryDirectory(prefix="dpx-scan-") as folder:
            result: dict[str, Any] = {
                **setting,
                **dict.fromkeys(("global_batch", "samples_per_s", "step_ms", "verdict")),
            }
            result.update(launch("scan", setting, [script, *args], Path(folder, "trial"), timeout_s))
        if (devices, scaling) == (1, "strong") and "asked" not in result:
            raise never_fitted(script, result)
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
