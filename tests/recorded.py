"""Reports made from written-down times, so that rules can be tested on any machine."""

import numpy as np

from lightning_dpx.profiler import rows as r
from lightning_dpx.profiler.summary import Summary
from lightning_dpx.profiler.timeline import NAMES
from lightning_dpx.report.diagnosis import diagnose
from lightning_dpx.report.model import Report

SETTINGS = {
    "device": "cpu",
    "cores": 16,
    "local_processes": 2,
    "batch_size": 32,
    "num_workers": 0,
    "can_compress": True,
}


def recorded(*ranks, mode="ddp", steps=105, sent=0, products=0, settings=(), **more):
    """Each rank is its milliseconds by phase, as its own timeline saw them."""
    rows = np.zeros((len(ranks), steps, r.WIDTH))
    for row, phases in zip(rows, ranks):
        for name, ms in phases.items():
            row[:, NAMES.index(name)] = np.resize(ms, steps) / 1000
        row[:, [r.SAMPLES, r.BYTES, r.PRODUCTS]] = 32, sent, products
        row[:, r.STEP] = range(steps)
    summary = Summary(list(range(len(ranks))), mode == "dp", True)
    for start in range(0, steps, 50):
        summary.add(rows[:, start : start + 50])
    report = {
        "format": 1,
        "mode": mode,
        "devices": len(ranks),
        "status": "finished",
        **summary.figures(device_clock=False),
    }
    report.update(settings=SETTINGS | dict(settings), **more)
    return Report(report, **diagnose(report))
