"""What a report's times say about causes, and about other settings. Times are in milliseconds."""

import math
from collections.abc import Mapping
from statistics import mean
from typing import Any

from lightning_dpx.report.phases import KIND_OF_PHASE, PHASES

COMPUTE = ("forward", "backward", "hvp")
_SHAPES_VARY, _CLOSE = 0.03, 1.25


def steady(report: Mapping[str, Any]) -> Mapping[str, Any]:
    """The report with the figures that the verdict goes by: those since any lasting change, less their stall. A stall
    stays in if it may well recur: a loader starts anew with every epoch, and an accumulating run may have stepped only
    once so far."""
    report = {**report, **report["since"]} if report.get("since") else report
    stall, window = report.get("stall"), report.get("settings", {}).get("accumulate_grad_batches", 1)
    if not stall or stall["phase"] == "data" or report["steps"] < 2 * window:
        return report
    return {**report, **stall["without"], "stall_left_out": True}


class Costs:
    """A report's phases, regrouped by cause."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        self.report, self.settings = report, report.get("settings", {})
        self.devices, self.step = report["devices"], report["step_ms"]
        self.phases: dict[str, float] = report["phases_ms"]
        self.in_threads = report["mode"] == "dp"
        self.blind = "communication" in report.get("unseen", ())
        self.products = report.get("products_per_step", 0)
        self.compute = sum(self.phases[name] for name in COMPUTE)
        alone = report.get("uncontended_compute_ms")
        #: What DP's threads lose to each other, mostly over the GIL.
        self.contention = 0.0 if alone is None else max(0.0, self.compute - alone)
        #: Whether the ranks' batches differ in shape within a step, as padded ones do.
        self.shapes_vary = report.get("shape_spread", 0) > _SHAPES_VARY
        self._find_straggler()

    def _find_straggler(self) -> None:
        ranks = self.report["ranks"]
        # Where waiting is hidden inside backward, only the other phases can tell ranks apart.
        own = [
            name for name in PHASES if name not in ("wait", "communication") and not (self.blind and name == "backward")
        ]
        slowest = max(ranks, key=lambda rank: sum(rank["phases_ms"][name] for name in own))
        others = [rank["phases_ms"] for rank in ranks if rank is not slowest] or [slowest["phases_ms"]]
        self.typical = {name: mean(phases[name] for phases in others) for name in PHASES}
        excess = {name: slowest["phases_ms"][name] - self.typical[name] for name in own}
        self.slow_rank: int = slowest["rank"]
        self.slow_phase = max(excess, key=excess.__getitem__)
        #: How much longer the slowest rank works than the others, on average.
        self.lag = max(0.0, sum(excess.values()))
        #: Waiting that no one rank accounts for, because ranks are slow in turn.
        self.jitter = max(0.0, self.typical["wait"] - self.lag)

    def by_kind(self, phases: Mapping[str, float] | None = None) -> dict[str, float]:
        """A typical rank's step, or these phases, by the verdict that each part would lead to."""
        costs = dict.fromkeys(KIND_OF_PHASE.values(), 0.0)
        for name, kind in KIND_OF_PHASE.items():
            costs[kind] += (phases or self.typical)[name]

        def move(amount: float, source: str, target: str) -> None:
            amount = min(amount, costs[source])
            costs[source] -= amount
            costs[target] += amount

        if self.blind:
            move(self.lag - self.typical["wait"] if self.lag > self.typical["wait"] else 0, "compute", "straggler")
        # Each product sends a message like the gradient's, and fewer products would send fewer.
        share = self.products / (self.products + 1)
        move(costs["communication"] * share, "communication", "curvature")
        move(self.jitter * share, "straggler", "curvature")
        if self.in_threads:
            move(self.report.get("handover_ms", 0) * share, "overhead", "curvature")
            move(0 if self.shapes_vary else self.jitter * (1 - share), "straggler", "overhead")
            move(
                self.contention * (1 - self.phases["hvp"] / self.compute) if self.compute else 0, "compute", "overhead"
            )
        move(costs["compute"] * self.report.get("starved_share", 0), "compute", "overhead")
        return costs

    @property
    def scalable(self) -> float:
        """One device's time for one shard that grows with the shard. That device would do what rank 0 does."""
        first = self.report["ranks"][0]["phases_ms"]
        loading = first["data"] / (self.devices if self.in_threads else 1)
        compute = sum(first[name] for name in COMPUTE)
        return (
            loading + first["transfer"] + min(compute, self.compute - self.contention if self.in_threads else compute)
        )

    @property
    def fixed(self) -> float:
        """One device's time for a step that does not depend on the batch."""
        first = self.report["ranks"][0]["phases_ms"]
        return first["optimizer"] + first["hooks"] + max(0.0, first["other"] - self.report.get("handover_ms", 0))

    @property
    def speedup_bounds(self) -> tuple[float, float] | None:
        """Samples per second over those of one device that runs the same script: at least, and at most.

        They differ on the CPU, where that device would have more threads, or would not have to share a core.
        """
        if self.devices == 1 or self.blind or not self.step:
            return None
        steps_of_one = 1 if self.settings.get("batch") == "global" else self.devices
        most = self.devices * self.scalable + steps_of_one * self.fixed
        busy = self.report.get("cpu_ms", self.step) / (self.devices if self.in_threads else 1)
        computing = (
            min(self.compute - self.contention, busy) * self.devices
            + min(self.phases["optimizer"], busy) * steps_of_one
        )
        return max(0.0, most - computing * (1 - 1 / self._more_cores_alone)) / self.step, most / self.step

    @property
    def replicas_on_node(self) -> int:
        return self.devices if self.in_threads else self.settings.get("local_processes", 1)

    @property
    def _more_cores_alone(self) -> float:
        """How many times a replica's cores one device would have."""
        if self.settings.get("device") != "cpu" or "threads" not in self.settings:
            return 1.0
        cores = self.settings["cores"]
        return max(
            1.0,
            min(self.settings["threads_alone"], cores) / min(self.settings["threads"], cores / self.replicas_on_node),
        )

    @property
    def speedup(self) -> float | None:
        """None unless its bounds are close."""
        least, most = self.speedup_bounds or (0.0, math.inf)
        return (most if least == most else math.sqrt(least * most)) if most <= _CLOSE * least else None

    @property
    def break_even_batch(self) -> int | None:
        """The per-device batch from which these devices beat one, if the cost of having several stays as it is."""
        if self.speedup is None or not self.scalable:
            return None
        loading = self.phases["data"] * (1 - 1 / self.devices) if self.in_threads else 0.0
        price = self.step - self.scalable - self.fixed - loading
        earned_per_step = 0.0 if self.settings.get("batch") == "global" else (self.devices - 1) * self.fixed
        earned_per_shard = (self.devices - 1) * self.scalable - loading
        if earned_per_shard <= 0:
            return None
        return max(
            1, math.ceil((price - earned_per_step) / earned_per_shard * self.report["global_batch"] / self.devices)
        )
