"""The last steps of every rank, for Perfetto and for the dashboard."""

from typing import Any, NamedTuple

from lightning_dpx.timing.timeline import IDLE, NAMES, VALIDATION

TRACED_STEPS = 20
_MOST_SPANS = 200


class Traced(NamedTuple):
    """One step. Times are seconds on a clock that the ranks share."""

    number: int
    spans: list[tuple[int, float, float]]
    hidden: list[tuple[float, float]]


def chrome_trace(ranks: dict[int, list[Traced]]) -> dict[str, Any]:
    origin = min((step.spans[0][1] for steps in ranks.values() for step in steps if step.spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, steps in ranks.items():
        events.append({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}})
        for track, title in enumerate(("phases", "hidden communication")):
            events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": title}})
        for step in steps:
            slices = [(0, NAMES[phase], start, end) for phase, start, end in step.spans if phase != IDLE]
            for track, name, start, end in slices + [(1, "communication", start, end) for start, end in step.hidden]:
                begin, finish = (round((moment - origin) * 1e6) for moment in (start, end))
                place = {"pid": rank, "tid": track, "ts": begin, "dur": finish - begin}
                events.append({"ph": "X", "name": name, **place, "args": {"step": step.number}})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def typical_step(ranks: dict[int, list[Traced]]) -> dict[str, Any] | None:
    """The step of median length among those that all ranks have traced, in milliseconds from its start."""
    by_number = {rank: {step.number: step for step in steps} for rank, steps in ranks.items() if steps}
    if not by_number or not (common := set.intersection(*map(set, by_number.values()))):
        return None
    first = next(iter(by_number.values()))
    plain = [n for n in common if not any(VALIDATION <= phase < IDLE for phase, _, _ in first[n].spans)] or list(common)
    number = sorted(plain, key=lambda n: first[n].spans[-1][2] - first[n].spans[0][1])[len(plain) // 2]
    origin = min(steps[number].spans[0][1] for steps in by_number.values())

    def ms(moment: float) -> float:
        return round((moment - origin) * 1000, 3)

    def longest(spans: list[Any]) -> list[Any]:
        return sorted(sorted(spans, key=lambda span: span[-2] - span[-1])[:_MOST_SPANS], key=lambda span: span[-2])

    return {
        "step": number,
        "ranks": [
            {
                "rank": rank,
                "spans": [[NAMES[p], ms(a), ms(b)] for p, a, b in longest(steps[number].spans) if p < VALIDATION],
                "hidden": [[ms(a), ms(b)] for a, b in longest(steps[number].hidden)],
            }
            for rank, steps in by_number.items()
        ],
    }
