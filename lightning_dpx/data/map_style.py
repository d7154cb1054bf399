"""Sharding a map-style loader by its indices, before anything is fetched or collated."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, default_collate

from lightning_dpx.compat.loaders import (
    copy_with,
    fetching_only,
    has_plain_iter,
    has_state,
    is_plain_batch_sampler,
    is_torchdata_loader,
)
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.pieces import InPieces, Pieces, as_is
from lightning_dpx.data.plan import Sharing, groups
from lightning_dpx.data.planning import Planner
from lightning_dpx.data.sampler import SamplerPass, SamplerWrapper
from lightning_dpx.data.shards import Shards, whole_batches
from lightning_dpx.data.source import Source
from lightning_dpx.data.tensor_dataset import with_fast_indexing
from lightning_dpx.nested import guess_size

Plan = tuple[list[int], list[Any]]


class IndexedSource(Source):
    """Yields `Shards`. The user's loader, whatever its class, fetches and collates each shard as a batch of its own."""

    def __init__(
        self,
        loader: DataLoader,
        context: ShardContext,
        per_device: bool,
        *,
        needs_dummy: bool,
        keep_last: bool,
        singles: bool,
        presharded: bool,
        planner: Planner | None = None,
    ) -> None:
        self._context, self._needs_dummy, self._presharded = context, needs_dummy, presharded
        self._planner, self._in_pieces = planner, bool(planner and planner.planning.micro_batch)
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = getattr(loader, attribute)
        #: Whether each item of the dataset is a whole batch, whose size shows only once it is fetched.
        self.ready_made = attribute == "sampler" and not isinstance(sampler, BatchSampler)
        #: Whether the user's code may turn a shard into None, as a `collate_fn` that drops damaged samples does.
        self.may_yield_none = loader.collate_fn is not default_collate or not has_plain_iter(loader)
        plain = is_plain_batch_sampler(sampler)
        if plain and keep_last:
            sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
        self._sampler = sampler
        self.sharing = Sharing(
            context.replicas,
            context.replicas if per_device else 1,
            sampler.batch_size if plain else None,
            getattr(sampler, "drop_last", False) is True and not keep_last and not self.ready_made,
            singles,
        )
        #: Set when several loaders have to be cut alike: the shard sizes at each step of the epoch.
        self.sizes_at: Callable[[int], Sequence[int]] | None = None
        self.steps_in_epoch = 0
        self._plans: deque[Plan] = deque()
        self._sampler_ended = False
        self._sampler_has_state = has_state(sampler) or has_state(getattr(sampler, "sampler", None))
        #: While resuming: the steps of this pass that are done, and the samples that it has in all.
        self._done = 0
        self._samples: int | None = None
        self._generator_state: torch.Tensor | None = None
        feed = SamplerWrapper(sampler, self._feed, lambda: len(self) * len(context.local))
        changes: dict[str, Any] = {attribute: feed, "in_order": True}
        if loader.prefetch_factor:
            changes["prefetch_factor"] = loader.prefetch_factor * len(context.local)
        if is_torchdata_loader(loader):
            changes["snapshot_every_n_steps"] = 1  # any other could fall between two shards of a step
        elif has_state(loader) and self.sharing.full and not per_device:
            changes["batch_size"] = self.sharing.full // len(context.local)  # in case it counts its samples by this
        self.loader = with_fast_indexing(copy_with(loader, **changes))
        if self._in_pieces:
            self.loader = copy_with(
                self.loader, dataset=InPieces(self.loader.dataset, self.loader.collate_fn), collate_fn=as_is
            )
        whole: Any = SamplerWrapper(sampler, self._global_batches, self.__len__)
        if self.sharing.full:
            whole = BatchSampler(sampler.sampler, self.sharing.full, self.sharing.drop_last)
        self.view = loader if self.ready_made or context.replicas == 1 else copy_with(loader, **{attribute: whole})

    def __len__(self) -> int:
        return self.sharing.steps(len(self._sampler))

    def _global_batches(self, batches: SamplerPass) -> Iterator[list[Any]]:
        return (list(chain(*shards)) for shards in self.sharing.shard(batches.source))

    def batch_at(self, step: int) -> tuple[int, int]:
        """For a plain batch sampler: the size of the global batch at a step of the epoch, and its full size."""
        full = self.sharing.full
        assert full is not None
        return min(full, len(self._sampler.sampler) - step * full), full

    @property
    def fetches_per_step(self) -> int | None:
        return None if self._sampler_has_state else len(self._context.local)

    def resume(self, steps: int, ran_out: bool) -> None:
        self._done = steps
        if generator := getattr(getattr(self._sampler, "sampler", None), "generator", None):
            self._generator_state = generator.get_state()
        if self.sharing.full and isinstance(self._sampler.sampler, Sized):
            self._samples = len(self._sampler.sampler)

    def __iter__(self) -> Iterator[Shards]:
        self._plans, self._sampler_ended = deque(), False
        with self._context.shared_rng():
            return self._assemble(iter(self.loader), self._plans)

    def _assemble(self, batches: Iterator[Any], plans: deque[Plan]) -> Iterator[Shards]:
        # A subclass whose `__iter__` is a generator draws the epoch's seeds only with its first batch.
        lazy = isinstance(batches, Generator)
        doubtful = self._context.group is not None and self.may_yield_none
        while True:
            if plans and not plans[0][1]:
                yield self._without_own(plans.popleft()[0])
                continue
            with self._context.shared_rng() if lazy else self._context.own_rng():
                first, lazy = next(batches, _END), False
            if self._done:
                self._forget_skipped(plans)
            while plans and not plans[0][1]:
                yield self._without_own(plans.popleft()[0])
            if first is _END:
                return
            if not plans and self._presharded:
                yield from whole_batches(chain([first], batches), self.sharing)
                return
            if not plans:
                raise RuntimeError(
                    f"`{type(self.loader).__name__}` yielded a batch that its batch sampler did not ask for, so it"
                    " cannot be sharded. Shard it yourself and set `Trainer(use_distributed_sampler=False)`."
                )
            counts, indices = plans.popleft()
            local = [first, *(next(batches) for _ in indices[1:])]
            if self.ready_made:
                for rank, batch in zip(self._context.local, local):
                    counts[rank] = counts[rank] and guess_size(batch)
            self.steps_in_epoch += 1
            wanted = self._needs_dummy or counts[self._context.local[0]]
            equalized = partial(self._equalized, counts, indices) if self.sharing.full and not self.ready_made else None
            shards = Shards(counts, local, indices, equalized) if wanted else self._without_own(counts)
            if self._planner and wanted:
                shards = self._as_planned(shards, self._planner)
            shards.counts_are_planned = doubtful
            yield shards.without_empty() if self._context.group is None else shards

    def _as_planned(self, shards: Shards, planner: Planner) -> Shards:
        assert shards.indices is not None
        if not self._in_pieces:
            shards.padded_sizes = [len(indices) * planner.longest(indices) for indices in shards.indices]
            return shards
        pieces = [Pieces(*each, self._fetch_here, planner.longest) for each in zip(shards.indices, shards.batches)]
        shards = Shards(shards.counts, [each.first for each in pieces], [list(chain(*runs)) for runs in shards.indices])
        shards.pieces = pieces
        return shards

    def _fetch_here(self, runs: list[list[Any]]) -> list[Any]:
        with self._context.own_rng():
            return self.loader.dataset.__getitems__(runs)

    def _without_own(self, counts: list[int]) -> Shards:
        can_equalize = self.sharing.full and not self._in_pieces
        return Shards(counts, [], [], partial(self._equalized, counts, []) if can_equalize else None)

    def _equalized(self, counts: list[int], indices: list[Any]) -> Shards:
        if group := self._context.group:
            indices = group.all_gather_checked("a short batch", indices[0] if counts[group.rank] else [])
        shards = self.sharing.equal_shards(list(chain(*indices)))
        counts, indices = _plan(shards, self._context.local, self._needs_dummy)
        with self._context.own_rng():
            return Shards(counts, list(fetching_only(self.loader, indices)), indices)

    def _forget_skipped(self, plans: deque[Plan]) -> None:
        """A loader may resume by reading and dropping the batches that it had yielded. Drop their plans too."""
        if self._sampler_ended and isinstance(self._sampler, Sized):
            skipped = len(plans) - (len(self) - self._done)
        else:
            prefetched = self.loader.num_workers * (self.loader.prefetch_factor or 0)
            skipped = len(plans) - 1 - prefetched // len(self._context.local)
        for _ in range(skipped):
            plans.popleft()
        self._done = 0

    def _feed(self, feed: SamplerPass) -> Iterator[Any]:
        plans, group = self._plans, self._context.group
        self._sampler_has_state |= has_state(feed)
        with self._context.shared_rng():
            replayed = None if group is None else self._replayable()
            batches = self._remaining(feed, feed.source if replayed is None else iter(replayed))
        planned = self._planned(([index] for index in batches) if self.ready_made else batches, replayed is not None)
        while True:
            with self._context.shared_rng() if replayed is None else nullcontext():
                plan = next(planned, None)
            if plan is None:
                self._sampler_ended = True
                return
            plans.append(plan)
            for indices in plan[1]:
                yield indices[0] if self.ready_made else indices

    def _remaining(self, feed: SamplerPass, batches: Iterator[Any]) -> Iterator[Any]:
        """When resuming, make up for a loader that has not put its sampler all the way back to where it was."""
        if self._done and is_torchdata_loader(self.loader) and has_state(feed) and not feed.state_loaded:
            # lightning-dpx 0.1.0 saved no state of the sampler. Draw its first order again, and skip what is done.
            if self._generator_state is not None:
                self._sampler.sampler.generator.set_state(self._generator_state)
            return islice(self._sampler, self._done * self.sharing.factor, None)
        if not self._done or self._samples is None or self._sampler_has_state:
            return batches
        # A loader that counts only this process's samples resumes too early, so skip the rest.
        assert self.sharing.full and self.sharing.batch_size
        indices = list(chain.from_iterable(batches))
        dropped = self._samples % self.sharing.batch_size if self.sharing.drop_last else 0
        if len(indices) < self._samples - dropped:
            del indices[: max(0, len(indices) - (self._samples - dropped - self._done * self.sharing.full))]
        return groups(indices, self.sharing.batch_size)

    def _planned(self, batches: Iterator[Any], replayed: bool) -> Iterator[Plan]:
        """For each step, all shard sizes and this process's indices. All processes follow the first one's sampler."""
        group, first_step, sizes_at = self._context.group, self.steps_in_epoch, self.sizes_at
        planned = self.sharing.shard(batches, sizes_at and (lambda step: sizes_at(first_step + step)))
        if self._planner:
            composed = self.sharing.batch_size is None and self.sharing.factor > 1
            planned = map(self._planner.plan_each if composed else self._planner.plan, planned)
            planned = planned if self._in_pieces else ([runs[0] if runs else [] for runs in each] for each in planned)
        plan = partial(_plan, in_pieces=self._in_pieces)
        if group is None or replayed:
            # A rank that fetched nothing would plan its next step before the others have measured this one.
            always_fetches = self._needs_dummy or bool(group and self._planner and self._planner.planning.measures)
            yield from (plan(shards, self._context.local, always_fetches) for shards in planned)
        elif group.rank == 0:
            # A rank with nothing to fetch would ask for the next step's indices while this one waits for it.
            for shards in planned:
                yield group.scatter_object([plan(shards, [rank], True) for rank in range(group.size)])
            group.scatter_object([None] * group.size)
        else:
            yield from iter(lambda: group.scatter_object(None), None)

    def _replayable(self) -> Any:
        """A sampler that gives rank 0's order here too, if torch's own samplers make that order."""
        batches, group = self._sampler, self._context.group
        assert group is not None
        sampler = batches if self.ready_made else batches.sampler if type(batches) is BatchSampler else None
        if type(sampler) is SequentialSampler:
            return batches
        if type(sampler) is not RandomSampler:
            return None
        twin = copy.copy(sampler)
        twin.generator = torch.Generator()
        if sampler.generator is None:
            seed = int(torch.empty((), dtype=torch.int64).random_())  # the one draw that `RandomSampler` makes
            twin.generator.manual_seed(group.all_gather_checked("a new shuffle", seed)[0])
        elif sampler.replacement or sampler.num_samples > len(sampler.data_source):
            return None
        else:
            state = sampler.generator.get_state()
            group.broadcast_tensors(0, [state])
            twin.generator = sampler.generator.set_state(state)
        return twin if self.ready_made else BatchSampler(twin, batches.batch_size, batches.drop_last)


def _plan(shards: list[Any], ranks: Iterable[int], needs_dummy: bool, in_pieces: bool = False) -> Plan:
    """A shard is a list of indices, or `in_pieces` a list of such lists."""
    own = [shards[rank] for rank in ranks if len(shards[rank])]
    counts = [sum(map(len, shard)) if in_pieces else len(shard) for shard in shards]
    return counts, own or ([shards[0][-1:] if in_pieces else shards[0]] if needs_dummy else [])


_END = object()
