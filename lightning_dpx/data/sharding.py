"""Choosing how each of the user's loaders is shared among the replicas."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from lightning_dpx.compat.loaders import copy_with, has_plain_iter, is_made_of_loaders, is_plain_batch_sampler
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.iterable import Aligned, PlannedStream, Scattered, StreamSource, can_rebatch
from lightning_dpx.data.map_style import IndexedSource
from lightning_dpx.data.plan import joint_sizes
from lightning_dpx.data.planning import Planner, Planning, lengths_of
from lightning_dpx.data.rng import RankSeeder
from lightning_dpx.data.source import Source


@dataclass(frozen=True)
class Rules:
    """The options and the stage that decide how a loader is sharded."""

    per_device: bool
    split_iterable: bool | None
    #: Whether the user has told the Trainer to leave samplers alone.
    presharded: bool
    training: bool
    predicting: bool
    #: Whether a short batch may leave a replica a single sample.
    singles: bool
    #: If the user has set `micro_batch`, `lengths` or `balance`.
    planning: Planning | None = None


def shard(loader: Any, context: ShardContext, rules: Rules) -> Source:
    """With several processes, all of them make this call together."""
    source = _source_for(loader, context, rules)
    if context.group is not None and isinstance(source.loader, DataLoader):
        source.loader.worker_init_fn = RankSeeder(context.group.rank, source.loader.worker_init_fn)
    return source


def require_lengths_fit(loader: Any, lengths: Any) -> None:
    """Raise what a run on several devices would, if this training loader cannot have these `lengths`."""
    planning = Planning(None, lengths, False, 1, range(1), True)
    shard(loader, ShardContext(1, range(1)), Rules(True, None, False, True, False, True, planning))


def _source_for(loader: Any, context: ShardContext, rules: Rules) -> Source:
    indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    indexed, group = indexed and not is_made_of_loaders(loader), context.group
    own_data = group is not None and (
        (rules.presharded or _has_distributed_sampler(loader)) if indexed else not rules.split_iterable
    )
    needs_dummy = rules.training and group is not None
    planner = _planner_for(loader, context, rules, indexed, own_data)
    map_style = partial(
        IndexedSource, keep_last=rules.predicting, singles=rules.singles, presharded=rules.presharded, planner=planner
    )
    stream = partial(PlannedStream, planner=planner, collates=own_data or group is None) if planner else StreamSource
    source: Source
    if own_data:
        assert group is not None
        loader = loader if rules.per_device else _with_share_of_batch(loader, context.replicas)
        if indexed:
            source = map_style(loader, context.alone(), True, needs_dummy=False)
        else:
            source = stream(loader, 1, True, rules.predicting, rules.singles)
        lengths: list[Any] = group.all_gather_checked("a new loader", _length(source))
        length = None if None in lengths else max(lengths)
        checks_duplicates = not indexed and rules.split_iterable is None
        return Aligned(source, context, needs_dummy, length=length, own_data=True, checks_duplicates=checks_duplicates)

    if indexed:
        loader = _agreed(loader, context)
        source = map_style(loader, context, rules.per_device, needs_dummy=needs_dummy)
        ready_made = source.ready_made
        # A shard's size is in doubt if it comes ready-made, or if the user's code may turn it into None.
        if group is not None and (ready_made or (rules.training and source.may_yield_none)):
            source = Aligned(source, context, needs_dummy, length=_length(source))
    else:
        source = stream(loader, context.replicas, rules.per_device, rules.predicting, rules.singles)
        ready_made = not can_rebatch(loader)
        source = source if group is None else Scattered(source, context, needs_dummy)
    if ready_made and not rules.per_device:
        raise _uncuttable()
    full = source.sharing.full
    if rules.training and full is not None and full < context.replicas:
        raise ValueError(
            f'You set `DPXStrategy(batch="global")` with `batch_size={full}`, which cannot be shared among'
            f' {context.replicas} devices. Raise `batch_size`, use fewer devices, or set `batch="per_device"`.'
        )
    return source


def _planner_for(loader: Any, context: ShardContext, rules: Rules, indexed: bool, own_data: bool) -> Planner | None:
    """None if no option applies to this loader. `balance`, which changes no result, is refused only for training."""
    if (planning := rules.planning) is None:
        return None

    def refuse(option: str, why: str) -> ValueError:
        return ValueError(f"You set `DPXStrategy({option}=...)`, but {why}, or drop `{option}`.")

    # Predictions keep the dataset's order, and what a step returns cannot be taken apart to restore it.
    by_length = planning.lengths is not None and (
        rules.training or (callable(planning.lengths) and not rules.predicting)
    )
    has_samples = loader.batch_sampler is not None if indexed else can_rebatch(loader)
    if by_length and not (indexed and has_samples) and rules.training:
        raise refuse(
            "lengths", "the loader has no indices to look them up by. Use a map-style dataset and a `batch_size`"
        )
    if planning.micro_batch and not (has_samples and has_plain_iter(loader)):
        why = "the loader makes its batches in its own way, and those are never cut"
        raise refuse("micro_batch", f"{why}. Use a `DataLoader` with a `batch_size` and no `__iter__` of its own")
    composed = has_samples and rules.per_device and not is_plain_batch_sampler(loader.batch_sampler)
    can_move = has_samples and not (own_data or composed)
    if planning.balances and not can_move and rules.training:
        fix = 'Use a `batch_size` or `batch="global"`, no `DistributedSampler`, and for a stream `split_iterable=True`'
        raise refuse("balance", f"each replica's batch comes whole, so no sample can move to another. {fix}")
    by_length &= indexed and has_samples
    if not (planning.micro_batch or by_length or (planning.balances and can_move)):
        return None
    lengths = lengths_of(planning.lengths, loader.dataset) if by_length else None
    return Planner(planning, lengths, context.local if own_data else range(context.replicas), 1 if rules.singles else 2)


def shard_in_proportion(sources: Sequence[Any], cycling: bool, steps_done: int) -> None:
    """Before an epoch of several loaders side by side: have each step's batches cut in the same proportions."""
    sources = [s.source if isinstance(s, Aligned) and not s.reads_own_data else s for s in sources]
    if len(sources) < 2 or not all(isinstance(s, IndexedSource) and s.sharing.full and _length(s) for s in sources):
        return

    def sizes(which: int, step: int) -> list[int]:
        batches = [s.batch_at(step % len(s)) if cycling or step < len(s) else (0, 0) for s in sources]
        return joint_sizes(batches, sources[0].sharing.replicas, sources[0].sharing.singles)[which]

    for which, source in enumerate(sources):
        source.sizes_at, source.steps_in_epoch = partial(sizes, which), steps_done


def _uncuttable() -> ValueError:
    return ValueError(
        'You set `DPXStrategy(batch="global")`, but the loader yields ready-made batches, which are never cut. Use'
        ' `batch="per_device"`, or give the DataLoader a `batch_size`.'
    )


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _has_distributed_sampler(loader: DataLoader) -> bool:
    samplers = [loader.sampler, loader.batch_sampler]
    return any(isinstance(s, DistributedSampler) for s in samplers + [getattr(s, "sampler", None) for s in samplers])


def _with_share_of_batch(loader: Any, replicas: int) -> DataLoader:
    """For data that the user has sharded: a loader whose batches make the user's batch size together."""
    batches: Any = getattr(loader, "batch_sampler", None)
    if not is_plain_batch_sampler(batches):
        raise _uncuttable()
    size, left_over = divmod(batches.batch_size, replicas)
    if left_over:
        raise ValueError(
            f'You set `DPXStrategy(batch="global")` on data that each rank reads for itself, but `batch_size='
            f"{batches.batch_size}` does not divide among {replicas} devices. Make it a multiple of {replicas}."
        )
    return rebatched(loader, size)


def rebatched(loader: Any, size: int) -> DataLoader:
    """A copy of a loader that has a plain batch sampler, with another batch size."""
    batches = loader.batch_sampler
    return copy_with(loader, batch_size=size, batch_sampler=type(batches)(batches.sampler, size, batches.drop_last))


def _agreed(loader: DataLoader, context: ShardContext) -> DataLoader:
    """Check that an index means the same sample on every rank, and have all ranks read equally far ahead."""
    if context.group is None:
        return loader
    dataset, split = loader.dataset, 0
    while isinstance(dataset, Subset):
        if not isinstance(dataset.indices, range):
            split = zlib.crc32(np.ascontiguousarray(dataset.indices).data, split)
        else:
            split = zlib.crc32(repr(dataset.indices).encode(), split)
        dataset = dataset.dataset
    own = ((_length(loader.dataset), split, loader.batch_size), (loader.num_workers, loader.prefetch_factor or 0))
    contents, workers = zip(*context.group.all_gather_checked("a new loader", own))
    if len(set(contents)) > 1:
        raise ValueError(
            "The ranks' loaders differ in their length, their batch size or the indices of their `Subset`. If a random"
            " split made them, call `seed_everything` first. If you have sharded the data yourself, set"
            " `Trainer(use_distributed_sampler=False)`."
        )
    num_workers, prefetch_factor = min(workers)
    if num_workers:
        return copy_with(loader, num_workers=num_workers, prefetch_factor=prefetch_factor)
    return copy_with(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)
