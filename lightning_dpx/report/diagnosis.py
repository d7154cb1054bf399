"""The verdict: why more devices did or did not help."""

from collections.abc import Mapping
from typing import Any

from lightning_dpx.report.advice import remedies
from lightning_dpx.report.costs import Costs, steady
from lightning_dpx.report.phases import KIND_OF_PHASE
from lightning_dpx.report.text import is_latency, number, size

FEWEST_STEPS = 5
# Under this many steps, a verdict needs a mean step time whose standard error is within this share.
_FEW_STEPS, _SURE = 20, 0.1
# A cause is named when it takes this share of the step, or more than the model does.
_NOTABLE = 0.3
# What several devices add to a step counts double, because it is the reason that they help less than they might.
_PARALLEL_KINDS = ("communication", "straggler")
_NO_FASTER = 1.1
# Waiting with a known cause, one slow rank or batches of uneven shapes, is named from this share of the step.
_ONE_SLOW_RANK = 0.15
_ASIDES = {"startup": "Start-up", "warmup": "Warm-up", "validation": "Validation", "checkpoint": "Checkpoint writing"}


def diagnose(report: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a report gets from its own figures: `verdict` and the estimates."""
    steps = report["steps"]
    if (
        steps < FEWEST_STEPS
        or not report["step_ms"]
        or (steps < _FEW_STEPS and report.get("step_spread", 0) > _SURE * steps**0.5)
    ):
        return {"estimated_speedup": None, "break_even_batch": None, "verdict": None}
    costs = Costs(steady(report))
    kind = _cause(costs)
    advice = remedies(kind, costs)
    straggler = kind == "straggler"
    return {
        "estimated_speedup": costs.speedup,
        "break_even_batch": costs.break_even_batch,
        "verdict": {
            "kind": kind,
            "rank": costs.slow_rank if straggler else None,
            "phase": costs.slow_phase if straggler else _main_phase(kind, costs),
            "since_step": report["since"]["step"] if report.get("since") else None,
            "message": _message(report, kind, costs),
            "advice": [str(remedy) for remedy in advice],
            "remedies": [{"gain": r.gain, "bound": r.bound, "change": r.change} for r in advice],
        },
    }


def _cause(costs: Costs) -> str:
    by_kind = costs.by_kind()
    scores = {kind: cost * (2 if kind in _PARALLEL_KINDS else 1) for kind, cost in by_kind.items() if kind != "compute"}
    if costs.in_threads:
        scores["overhead"] += costs.contention / (1 + costs.products)
    worst = max(scores, key=scores.__getitem__)
    no_faster = costs.speedup_bounds is not None and (costs.speedup or costs.speedup_bounds[1]) < _NO_FASTER
    notable = by_kind[worst] > by_kind["compute"] or by_kind[worst] > _NOTABLE * costs.step
    if no_faster or notable or (worst in _PARALLEL_KINDS and scores[worst] > 1.5 * _NOTABLE * costs.step):
        return worst
    explained = costs.lag + costs.jitter * costs.shapes_vary
    return "straggler" if min(explained, by_kind["straggler"]) > _ONE_SLOW_RANK * costs.step else "compute"


def _main_phase(kind: str, costs: Costs) -> str:
    return max((name for name, of in KIND_OF_PHASE.items() if of == kind), key=costs.phases.__getitem__)


def _message(report: Mapping[str, Any], kind: str, costs: Costs) -> str:
    clauses = []
    if (status := report.get("status")) in ("failed", "stuck"):
        clauses.append("the run has failed" if status == "failed" else "the run is stuck")
    if since := report.get("since"):
        change = f"from {number(since['earlier_step_ms'])} to {number(costs.step)} ms"
        clauses.append(f"at step {since['step']:,} the steps went {change}")
    training_s = report["steps"] * report["step_ms"] / 1000
    asides = report.get("aside_s", {})
    if asides and asides[longest := max(asides, key=asides.__getitem__)] > training_s:
        clauses.append(
            f"{_ASIDES[longest]} took {number(asides[longest])} s, more than the {number(training_s)} s of training"
        )
    got_worse = status in ("failed", "stuck") or (since and costs.step > since["earlier_step_ms"])
    # The share is a mean over all ranks, as in the table, unless the sentence is about those that wait for one.
    one_is_slow = kind == "straggler" and costs.jitter <= costs.lag
    cost = costs.by_kind(None if one_is_slow else costs.phases)[kind]
    share = f"{min(1, cost / costs.step):.0%} of each {number(costs.step)} ms step"
    cause = _cause_in_words(kind, costs, share)
    if kind == "compute" and not (costs.blind or got_worse or (costs.speedup_bounds and not costs.speedup)):
        cause = f"the run is healthy, with {share} spent in the model"
    if (speedup := costs.speedup) is not None:
        cause = f"{costs.devices} devices run at an estimated {speedup:.1f}× the speed of one, and {cause}"
    if costs.report.get("stall_left_out"):
        stall = costs.report["stall"]
        cause = (
            f"step {stall['step']:,} stalled for {number(stall['seconds'])} s in {stall['phase']}; otherwise {cause}"
        )
    clauses.append(f"since then {cause}" if since else f"until then {cause}" if got_worse else cause)
    if costs.speedup_bounds and speedup is None:
        cores = costs.settings["cores"]
        if costs.speedup_bounds[1] > 1:
            clauses.append(
                f"whether {costs.devices} CPU devices beat one that has all {cores} cores, only `dpx scan` can tell"
            )
    if speedup is not None and speedup < 1 and costs.break_even_batch and kind in ("communication", "overhead"):
        clauses.append(f"they would start to pay at about {costs.break_even_batch:,} samples per device")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _cause_in_words(kind: str, costs: Costs, share: str) -> str:
    traffic = costs.report.get("communication", {})
    if kind == "compute" and costs.blind:
        return f"{share} is forward and backward, which under this strategy includes communication that cannot be seen"
    if kind == "communication" and traffic.get("bytes") and is_latency(traffic):
        return f"{share} is the latency of messages, which hold only {size(traffic['bytes'])} in all"
    if kind == "communication" and traffic.get("bytes"):
        return f"{share} is spent exchanging {size(traffic['bytes'])} of gradients ({size(traffic['bytes_per_s'])}/s)"
    if kind == "straggler" and costs.jitter > costs.lag and costs.shapes_vary:
        return f"{share} is spent waiting for whichever rank has the most padded work in that step"
    if kind == "straggler" and costs.jitter > costs.lag:
        return f"{share} is spent waiting for whichever rank is slowest in that step, most often rank {costs.slow_rank}"
    if kind == "overhead" and costs.report.get("starved_share", 0) > 0.5:
        return f"{share} is overhead, with the device waiting for the host to launch its work"
    if kind == "overhead" and costs.in_threads:
        return f"{share} is overhead from Lightning's loop, refreshing replicas, and threads waiting for the GIL"
    loading = "waiting for the loader" if _main_phase("input", costs) == "data" else "moving batches to the device"
    lag = f"rank {costs.slow_rank}, which is {number(costs.lag)} ms slower, mostly in {costs.slow_phase}"
    return {
        "compute": f"{share} is spent in the model",
        "input": f"{share} is spent {loading}",
        "communication": f"{share} is spent in messages between the replicas",
        "straggler": f"the other ranks spend {share} waiting for {lag}",
        "curvature": f"{share} is spent on {number(costs.products)} Hessian-vector products",
        "optimizer": f"{share} is spent in the optimizer",
        "hooks": f"{share} is spent in callbacks, hooks and logging",
        "overhead": f"{share} is overhead, mostly Lightning's loop, around a model this small",
    }[kind]
