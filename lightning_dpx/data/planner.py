"""Cutting one global batch into each replica's micro-batches. Pure arithmetic, on positions in the batch.

A micro-batch is padded to its longest sample, so its *padded size* is its samples times that length. Without lengths,
every sample has the length 1.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from lightning_dpx.data.plan import cut

# A time that is exactly enough must stay so after floating-point arithmetic.
_ROUNDING = 1 + 1e-9


class Tuning(NamedTuple):
    """What has been measured of the devices. All processes plan with the same."""

    #: Each replica's speed, or None if they are alike.
    speeds: tuple[float, ...] | None = None
    #: What one more call of the step costs, as a padded size. None if a shard is cut only where it has to be.
    call_cost: float | None = None


def plan_batch(
    even: Sequence[int],
    lengths: np.ndarray | None = None,
    most: int | None = None,
    tuning: Tuning = Tuning(),  # noqa: B008
    least: int = 1,
) -> list[list[list[int]]]:
    """For each replica, its micro-batches of positions, so that the slowest replica is done as soon as can be.

    `even` holds the shard sizes of an even split, whose empty replicas stay empty. A micro-batch has at `most` so many
    samples, and a shard at `least` so many, if the batch allows.

    >>> plan_batch([3, 3], most=2)
    [[[0, 1], [2]], [[3, 4], [5]]]
    >>> plan_batch([3, 3], np.array([1, 9, 2, 1, 2, 2]))
    [[[1]], [[2, 4, 5, 0, 3]]]
    >>> plan_batch([4, 4], tuning=Tuning(speeds=(3, 1)))
    [[[0, 1, 2, 3, 4, 5]], [[6, 7]]]
    """
    samples, used = sum(even), sum(map(bool, even))
    if lengths is None or not samples or lengths.min() == lengths.max():
        sizes = list(even)
        if tuning.speeds and used > 1:
            ends = _shard_ends([1] * samples, [0, samples], tuning.speeds[:used], 0, min(least, samples // used))
            sizes[:used] = np.diff([0, *ends]).tolist()
        return [cut_evenly(shard, most) for shard in cut(list(range(samples)), sizes)]

    order = np.argsort(-lengths, kind="stable")
    descending, positions = np.maximum(lengths[order], 1), order.tolist()
    longest, call_cost = descending.tolist(), tuning.call_cost or 0
    if most:
        edges = [*range(0, samples, most), samples]
    else:
        edges = [0, samples] if tuning.call_cost is None or least > 1 else _worthwhile_edges(descending, call_cost)
    speeds = (tuning.speeds or (1,) * used)[:used]
    # An even split can give a replica the longest sample, and pad all its others to that.
    bound = max(even) * longest[0]
    ends = _shard_ends(longest, edges, speeds, call_cost, min(least, samples // used), None if tuning.speeds else bound)
    shards = []
    for start, end in pairwise([0, *ends]):
        inner = edges[bisect_right(edges, start) : bisect_right(edges, end - 1)]
        if most and least > 1:  # an edge next to the shard's own would leave a sample alone
            shards.append(cut_evenly(positions[start:end], most))
        elif most or tuning.call_cost is None:
            shards.append([positions[a:b] for a, b in pairwise([start, *inner, end])])
        else:
            pieces = pairwise([start, *inner, end])
            shards.append([part for a, b in pieces for part in cut_to_fit(positions[a:b], longest[a], bound)])
    return shards + [[] for _ in even[used:]]


def cut_evenly(items: list[int], most: int | None) -> list[list[int]]:
    """Into as few runs as have at `most` so many items."""
    if not most or len(items) <= most:
        return [items] if len(items) else []
    runs = math.ceil(len(items) / most)
    size, extra = divmod(len(items), runs)
    return cut(items, [size + (k < extra) for k in range(runs)])


def cut_to_fit(items: list[int], longest: float, padded_limit: float | None) -> list[list[int]]:
    """A sample that is over the limit by itself goes alone."""
    return cut_evenly(items, None if padded_limit is None else max(1, int(padded_limit * _ROUNDING // longest)))


def _worthwhile_edges(descending: np.ndarray, call_cost: float) -> list[int]:
    """Cut where that saves the most padding, for as long as it saves more than a call costs."""
    edges, runs, after = [0, len(descending)], [(0, len(descending))], np.arange(len(descending), 0, -1)
    while runs:
        start, end = runs.pop()
        if (descending[start] - descending[end - 1]) * (end - start - 1) > call_cost:
            savings = (descending[start] - descending[start:end]) * after[start - end :]
            if savings[best := int(savings.argmax())] > call_cost:
                edges.append(start + best)
                runs += [(start, start + best), (start + best, end)]
    return sorted(edges)


def _shard_ends(
    longest: Sequence[float],
    edges: Sequence[int],
    speeds: Sequence[float],
    call_cost: float,
    least: int,
    enough: float | None = None,
) -> list[int]:
    """Share a descending run of lengths out in stretches. Inside one, a new micro-batch begins at each of the `edges`.

    It searches for the shortest time in which every replica in turn, taking all that it can, leaves nothing over.
    `enough` is a padded size with which that is known to work, if nothing else is cut.
    """
    samples = len(longest)
    totals = [0, *accumulate(call_cost + (b - a) * longest[a] for a, b in pairwise(edges))]

    def ends_within(time: float) -> list[int]:
        ends, start = [], 0
        for later, speed in zip(range(len(speeds) - 1, -1, -1), speeds):
            budget, edge = time * speed - call_cost, bisect_right(edges, start)
            if (rest := budget - (edges[edge] - start) * longest[start]) < 0:
                end = start + int(budget // longest[start])
            else:
                whole = bisect_right(totals, totals[edge] + rest) - 1
                end, rest = edges[whole], rest - totals[whole] + totals[edge] - call_cost
                end += int(rest // longest[end]) if rest > 0 and end < samples else 0
            start = min(max(end, start + least), samples - least * later)
            ends.append(start)
        return ends

    low = 0.0
    high = enough + call_cost if enough and len(edges) == 2 else (totals[-1] + call_cost) / min(speeds) + 1
    best = ends_within(high * _ROUNDING)
    assert best[-1] == samples, "A plan has to hold every sample."
    while high - low > high / 400:
        middle = (low + high) / 2 if low else high / 4
        if (ends := ends_within(middle))[-1] == samples:
            best, high = ends, middle
            if middle * max(speeds) < longest[-1]:  # every replica has no more than it must
                break
        else:
            low = middle
    return best
