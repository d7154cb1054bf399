"""The last steps of every rank, for Perfetto and for the dashboard."""

from bisect import bisect_left
from collections.abc import Iterable
from statistics import median
from typing import Any, NamedTuple

from lightning_dpx.profiler.timeline import COMMUNICATION, IDLE, NAMES, VALIDATION, WAIT

TRACED_STEPS = 20
_MOST_SPANS = 200


class Traced(NamedTuple):
    """One step. Times are seconds on a clock that the ranks share."""

    number: int
    spans: list[tuple[int, float, float]]
    hidden: list[tuple[float, float]]
    #: Its number as the loggers count.
    label: int


def settled(ranks: dict[int, list[Traced]], threads: bool) -> dict[int, list[Traced]]:
    """Put the processes on one clock, and mark as `wait` the part of each message before the last rank came to it."""
    if threads or len(ranks) < 2:
        return ranks
    ranks = {rank: shifted(steps, _skew(steps, next(iter(ranks.values())))) for rank, steps in ranks.items()}
    blocked = sorted((a, b) for steps in ranks.values() for s in steps for p, a, b in s.spans if p == COMMUNICATION)
    starts = [start for start, _ in blocked]

    def split(phase: int, start: float, end: float) -> list[tuple[int, float, float]]:
        arrival = starts[bisect_left(starts, end) - 1] if phase == COMMUNICATION else start
        return [(WAIT, start, arrival), (phase, arrival, end)] if start < arrival < end else [(phase, start, end)]

    return {
        rank: [step._replace(spans=[part for span in step.spans for part in split(*span)]) for step in steps]
        for rank, steps in ranks.items()
    }


def _skew(steps: list[Traced], reference: list[Traced]) -> float:
    """Nodes' clocks differ, but all ranks leave a step's last message together."""
    own, theirs = (
        {s.number: b for s in each for p, _, b in s.spans if p == COMMUNICATION} for each in (steps, reference)
    )
    return median([own[number] - theirs[number] for number in own.keys() & theirs.keys()] or [0.0])


def shifted(steps: list[Traced], by: float) -> list[Traced]:
    return [
        Traced(number, [(p, a - by, b - by) for p, a, b in spans], [(a - by, b - by) for a, b in hidden], label)
        for number, spans, hidden, label in steps
    ]


def chrome_trace(ranks: dict[int, list[Traced]]) -> dict[str, Any]:
    origin = min((step.spans[0][1] for steps in ranks.values() for step in steps if step.spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, steps in ranks.items():
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        phases, hidden = 2 * rank + 1, 2 * rank + 2  # Perfetto takes every thread 0 for the kernel's one idle thread
        for track, title in ((phases, "phases"), (hidden, "hidden communication")):
            events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": title}})
        for step in steps:
            slices = [(phases, NAMES[phase], start, end) for phase, start, end in step.spans if phase != IDLE]
            slices += [(hidden, "communication", start, end) for start, end in step.hidden]
            for track, name, start, end in slices:
                begin, finish = (round((moment - origin) * 1e6) for moment in (start, end))
                place = {"pid": rank, "tid": track, "ts": begin, "dur": finish - begin}
                if finish > begin:  # one of no length would be drawn inside its neighbour
                    events.append({"ph": "X", "name": name, **place, "args": {"step": step.label}})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def typical_step(ranks: dict[int, list[Traced]]) -> dict[str, Any] | None:
    """What every rank did during rank 0's step of median length, in milliseconds from its start."""
    common = set.intersection(*({step.number for step in steps} for steps in ranks.values()))
    steps = [step for step in ranks[0] if step.number in common]
    if not (steps := [s for s in steps if not any(VALIDATION <= phase < IDLE for phase, _, _ in s.spans)] or steps):
        return None
    typical = sorted(steps, key=lambda step: step.spans[-1][2] - step.spans[0][1])[len(steps) // 2]
    origin, end = typical.spans[0][1], typical.spans[-1][2]

    def within(spans: Iterable[tuple[Any, ...]]) -> list[list[Any]]:
        clipped = [(*rest, max(a, origin), min(b, end)) for *rest, a, b in spans if a < end and b > origin]
        longest = sorted(clipped, key=lambda span: span[-2] - span[-1])[:_MOST_SPANS]
        in_order = sorted(longest, key=lambda span: span[-2])
        return [[*rest, round((a - origin) * 1000, 3), round((b - origin) * 1000, 3)] for *rest, a, b in in_order]

    return {
        "step": typical.label,
        "ranks": [
            {
                "rank": rank,
                "spans": within((NAMES[p], a, b) for step in steps for p, a, b in step.spans if p < VALIDATION),
                "hidden": within(collective for step in steps for collective in step.hidden),
            }
            for rank, steps in ranks.items()
        ],
    }
