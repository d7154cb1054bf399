"""The result of `dpx scan`."""

from collections.abc import Mapping
from typing import Any

from lightning_dpx.report.text import number, printable, table

#: The folder of a log directory that holds scans.
SCANS = "dpx_scans"
_TITLES = {
    "strong": "Strong scaling (the global batch stays fixed)",
    "weak": "Weak scaling (the per-device batch stays fixed)",
}


def with_speedups(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run's speed-up and efficiency, against one device in the same study."""
    alone = {run["scaling"]: run["samples_per_s"] for run in runs if run["devices"] == 1}
    for run in runs:
        base, speed = alone.get(run["scaling"]), run["samples_per_s"]
        run["speedup"] = speed / base if speed and base else None
        run["efficiency"] = run["speedup"] and run["speedup"] / run["devices"]
    return runs


def best_setting(runs: list[dict[str, Any]], asked: Mapping[str, Any]) -> dict[str, Any] | None:
    best = max((run for run in runs if run["status"] == "ok"), key=lambda run: run["samples_per_s"], default=None)
    if best is None:
        return None
    devices, total = best["devices"], best["global_batch"]
    options = [] if devices == 1 else [f'mode="{best["mode"]}"']
    per_device = asked["batch"] == "per_device" and total % devices == 0
    if not per_device and devices > 1:
        options.append('batch="global"')
    size = total // devices if per_device else total
    line = f"Trainer(devices={devices}, strategy=DPXStrategy({', '.join(options)}))"
    if size != asked.get("batch_size", size):
        line += f"  # with batch_size={size}"
    return {**{key: best[key] for key in ("devices", "mode", "global_batch", "samples_per_s")}, "line": line}


def render_scan(study: Mapping[str, Any]) -> str:
    lines = []
    for scaling, title in _TITLES.items():
        rows = [["devices", "mode", "global batch", "samples/s", "speed-up", "efficiency", "verdict"]]
        for run in (run for run in study["runs"] if run["scaling"] == scaling):
            speed = number(run["samples_per_s"]) if run["samples_per_s"] else "-"
            gains = [f"{run['speedup']:.2f}x", f"{run['efficiency']:.0%}"] if run["speedup"] else ["-", "-"]
            outcome = run["verdict"] or "-" if run["status"] == "ok" else f"{run['status']}: {run['error']}"
            rows.append(
                [str(run["devices"]), run["mode"], str(run["global_batch"] or "-"), speed, *gains, printable(outcome)]
            )
        lines += [title, table(rows, left=(1, 6)), ""]
    if best := study["best"]:
        return "\n".join([*lines, f"Fastest, at {number(best['samples_per_s'])} samples/s:", f"  {best['line']}"])
    return "\n".join([*lines, "No trial finished."])
