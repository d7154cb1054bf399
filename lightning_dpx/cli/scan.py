"""`dpx scan`: a scaling study of an unchanged script."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lightning_dpx.cli.launch import launch, never_fitted, require_script
from lightning_dpx.report.model import FORMAT, write_json
from lightning_dpx.report.scaling import SCANS, best_setting, of_trials, render_scan, trials_agree, with_speedups
from lightning_dpx.report.text import number, printable

_FEWEST_TRIALS, _MOST_TRIALS = 2, 4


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
    counts = sorted({most, *(2**k for k in range(most.bit_length()))})
    settings = [
        (n, mode, scaling)
        for scaling in ("strong", "weak")
        for n in counts
        for mode in (("dp", "ddp") if n > 1 else ("single",))
    ]
    trials: dict[tuple[int, str, str], list[dict[str, Any]]] = {settings[0]: [first]}
    # Each round goes through all settings, so that a busy spell does not hit every trial of one.
    for turn in range(_MOST_TRIALS):
        for devices, mode, scaling in settings:
            twin = trials.get((devices, mode, "strong"))
            if scaling == "weak" and devices == most and twin and twin[0]["status"] != "skipped":
                trials[devices, mode, scaling] = twin  # at the script's own size the two studies meet
            elif len(own := trials.setdefault((devices, mode, scaling), [])) == turn and _needs_another(own):
                own.append(run(devices, mode, scaling))

    runs = [{**of_trials(trials[setting]), "scaling": setting[2]} for setting in settings]
    runs = with_speedups([{key: value for key, value in r.items() if key != "asked"} for r in runs])
    study = {"format": FORMAT, "script": script, "runs": runs, "best": best_setting(runs, asked)}
    print(json.dumps({"runs": runs}) if as_json else f"\n{render_scan(study)}")
    path = Path(logdir, SCANS, f"{Path(script).stem}-{time.strftime('%Y%m%d-%H%M%S')}.json")
    write_json(study, str(path))
    print(f"\nSaved to {printable(str(path))}, for TensorBoard's DPX tab.", file=sys.stderr)
    return 0 if study["best"] else 1


def _needs_another(trials: list[dict[str, Any]]) -> bool:
    if any(trial["status"] != "ok" for trial in trials):
        return False
    return len(trials) < _FEWEST_TRIALS or not trials_agree([trial["samples_per_s"] for trial in trials])
