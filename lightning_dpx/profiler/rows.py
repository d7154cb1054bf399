"""Steps as rows of numbers, and who was really waiting for whom."""

from collections.abc import Sequence

import numpy as np

from lightning_dpx.profiler.timeline import (
    BACKWARD,
    CHECKPOINT,
    COMMUNICATION,
    FORWARD,
    HVP,
    NAMES,
    OTHER,
    VALIDATION,
    WAIT,
    Timing,
)
from lightning_dpx.report.phases import PHASES

#: A row holds the seconds of each of `NAMES`, the same on the host's clock, and then these.
HOST = len(NAMES)
SAMPLES, BYTES, HIDDEN, PRODUCTS, STARVED, SOLO, HANDOVER = range(2 * HOST, 2 * HOST + 7)
STEP, ELEMENTS, OWN_NORM, TOTAL_NORM, BATCHES = range(HANDOVER + 1, HANDOVER + 6)
WIDTH = BATCHES + 1
IN_STEP = len(PHASES)
COMPUTE = [FORWARD, BACKWARD, HVP]


def to_rows(timings: Sequence[Timing]) -> np.ndarray:
    rows = []
    for step, spans, host_spans, hidden, starved in timings:
        row = host = _totals(spans)
        if host_spans is not spans:
            host = _totals(host_spans)
        under_way = sum(end - start for start, end in hidden) if hidden else 0
        counts = step.samples, step.sent_bytes, under_way, step.products, starved, step.solo, 0
        rows.append([*row, *host, *counts, step.number, step.elements, *map(float, step.norms)])
    return np.array(rows, dtype=np.float64).reshape(-1, WIDTH)


def _totals(spans: list[tuple[int, float, float]]) -> list[float]:
    totals = [0.0] * HOST
    for phase, start, end in spans:
        totals[phase] += end - start
    return totals


def attribute(rows: np.ndarray, threads: bool, sees_communication: bool) -> np.ndarray:
    """Settle `wait` and `communication` for rows indexed by rank, step and column."""
    rows = rows.copy()
    for offset in (0, HOST):
        phases = rows[:, :, offset : offset + IN_STEP]
        if threads:
            handover = _among_threads(phases)
            rows[:, :, HANDOVER] = rows[:, :, HANDOVER] if offset else handover
            continue
        _excuse(phases, rows[:, :, offset + VALIDATION] + rows[:, :, offset + CHECKPOINT])
        if sees_communication:
            # The last rank to arrive waits for nobody, so its time in messages is what they cost.
            blocked = phases[:, :, COMMUNICATION] + phases[:, :, WAIT]
            phases[:, :, COMMUNICATION] = blocked.min(0)
            phases[:, :, WAIT] = blocked - blocked.min(0)
    rows[:, :, HIDDEN] = rows[:, :, HIDDEN].min(0)
    return rows


def _excuse(phases: np.ndarray, aside: np.ndarray) -> None:
    """Waiting for a rank that is still validating or saving is not part of the step."""
    excused = aside.max(0) - aside
    for blocked in (WAIT, COMMUNICATION):
        taken = np.minimum(phases[:, :, blocked], excused)
        phases[:, :, blocked] -= taken
        excused -= taken


def _among_threads(phases: np.ndarray) -> np.ndarray:
    """While the main thread loads data or runs the optimizer, the followers' time goes to that as well."""
    step = phases[0].sum(-1)
    summing = phases[:, :, COMMUNICATION].sum(0)
    compute = phases[:, :, COMPUTE]
    phases[:] = phases[0]
    phases[:, :, [*COMPUTE, COMMUNICATION, WAIT]] = 0
    room = np.maximum(step - phases[0].sum(-1), 0)
    phases[:, :, COMPUTE] = compute * np.minimum(1, room / np.maximum(compute.sum(-1), 1e-12))[..., None]
    idle = np.maximum(room - phases[:, :, COMPUTE].sum(-1), 0)
    phases[:, :, COMMUNICATION] = np.minimum(idle.min(0), summing)
    idle -= phases[:, :, COMMUNICATION]
    # Time in which even the slowest replica was idle went into passing work between threads.
    handover = idle.min(0)
    phases[:, :, WAIT] = idle - handover
    phases[:, :, OTHER] += handover
    return handover
