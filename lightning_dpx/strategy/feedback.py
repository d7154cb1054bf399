"""Measuring the replicas' work for the planner, and telling the user of a shortage of memory."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_dpx.data.planning import Planning
from lightning_dpx.data.tuner import Call, Reading
from lightning_dpx.profiler.clocks import Stopwatch


def measure(
    stopwatch: Stopwatch, rank: int, planning: dict[bool, Planning], training: bool, sizes: list[float]
) -> None:
    """After a batch, given the padded size of each of the replica's calls. None count if it had no samples or
    was run again."""
    for (stage, sizes_then), seconds in stopwatch.end_step((training, sizes)):
        # A whole shard has its backward pass apart.
        times = [sum(seconds)] if len(sizes_then) == 1 else seconds[: len(sizes_then)]
        if sizes_then and len(times) == len(sizes_then):
            planning[stage].meters[rank].add_step(list(map(Call, sizes_then, times)))


def act_on(planning: Planning, news: Sequence[Any]) -> None:
    """`news` holds, for each replica, its meter's reading and the samples that did not fit its memory, or None."""
    readings, shortages = zip(*news)
    if planning.measures:
        planning.tuner.update([Reading(*reading) for reading in readings])
    if short := {rank: samples for rank, samples in enumerate(shortages) if samples}:
        who = f"rank {min(short)}" if len(short) == 1 else f"{len(short)} devices"
        rank_zero_info(
            f"DPX: {who} ran out of memory with {min(short.values())} samples, so the batch was redone in smaller"
            " micro-batches, which are kept from here on."
        )
