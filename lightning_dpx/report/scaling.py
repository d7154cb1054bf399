"""The result of `dpx scan`."""

from collections.abc import Mapping
from statistics import median_high
from typing import Any

from lightning_dpx.report.phases import KIND_OF_PHASE
from lightning_dpx.report.text import number, printable, table, wrapped

#: The folder of a log directory that holds scans.
SCANS = "dpx_scans"
DOUBT = (
    "These results cannot be trusted: repeated trials disagreed, or each device came out faster than one alone. The"
    " machine was probably busy. Scan again when it is idle."
)
_TITLES = {
    "strong": "Strong scaling (the global batch stays fixed)",
    "weak": "Weak scaling (the per-device batch stays fixed)",
}

# Trials agree if the faster is within this factor of the slower. A result is in doubt if they still do not after all
# repeats, or if it makes each device this much faster than one alone.
_AGREE, _SUPERLINEAR = 1.15, 1.2


def trials_agree(speeds: list[float]) -> bool:
    """Whether most of the trials are close to the median.

    >>> [trials_agree(speeds) for speeds in ([100, 104], [100, 60], [100, 60, 104])]
    [True, False, True]
    """
    close = [speed for speed in speeds if 1 / _AGREE <= speed / median_high(speeds) <= _AGREE]
    return len(close) > len(speeds) / 2


def of_trials(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """The median trial of one setting, with the spread of all."""
    if not (speeds := sorted(trial["samples_per_s"] for trial in trials if trial["status"] == "ok")):
        return trials[0]
    typical = next(trial for trial in trials if trial["samples_per_s"] == median_high(speeds))
    return {**typical, "trials": speeds, "trusted": len(speeds) > 1 and trials_agree(speeds)}


def with_speedups(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run's speed-up and efficiency, against one device in the same study."""
    alone = {run["scaling"]: run for run in runs if run["devices"] == 1}
    for run in runs:
        base, speed = (one := alone.get(run["scaling"], {})).get("samples_per_s"), run["samples_per_s"]
        run["speedup"] = speed / base if speed and base else None
        run["efficiency"] = run["speedup"] and run["speedup"] / run["devices"]
        if run["speedup"] and (run["efficiency"] > _SUPERLINEAR or one.get("trusted") is False):
            run["trusted"] = False
        if run["speedup"] and run["speedup"] < 1 and run.get("verdict") == "compute":
            run["verdict"] = _cause_of_loss(run)
    return runs


def _cause_of_loss(run: Mapping[str, Any]) -> str:
    """For devices that lose to one, though the model takes their time: they share cores or a memory bus, or shards
    are too small to fill them."""
    others = {name: time for name, time in run.get("phases_ms", {}).items() if KIND_OF_PHASE[name] != "compute"}
    largest = max(others, key=others.__getitem__, default="other")
    return KIND_OF_PHASE[largest] if others.get(largest, 0) > 0.15 * run.get("step_ms", 0) else "overhead"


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
        rows = [["devices", "mode", "global batch", "samples/s", "range", "speed-up", "efficiency", "verdict"]]
        for run in (run for run in study["runs"] if run["scaling"] == scaling):
            speed = number(run["samples_per_s"]) if run["samples_per_s"] else "-"
            spread = f"{number(run['trials'][0])} to {number(run['trials'][-1])}" if run.get("trials") else "-"
            mark = "?" * (run.get("trusted") is False)
            gains = [f"{run['speedup']:.2f}x{mark}", f"{run['efficiency']:.0%}{mark}"] if run["speedup"] else ["-", "-"]
            outcome = run["verdict"] or "-" if run["status"] == "ok" else f"{run['status']}: {run['error']}"
            rows.append(
                [
                    str(run["devices"]),
                    run["mode"],
                    str(run["global_batch"] or "-"),
                    speed,
                    spread,
                    *gains,
                    printable(outcome),
                ]
            )
        lines += [title, table(rows, left=(1, 7)), ""]
    if any(run.get("trusted") is False for run in study["runs"]):
        lines += [wrapped(f"? {DOUBT}", "  "), ""]
    if best := study["best"]:
        return "\n".join(
            [
                *lines,
                f"Fastest, at {number(best['samples_per_s'])} samples/s, with all other options as you have them:",
                f"  {best['line']}",
            ]
        )
    return "\n".join([*lines, "No trial finished."])
