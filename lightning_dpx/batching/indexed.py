"""Sharding a map-style loader by its indices, before anything is fetched or collated."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from lightning_dpx._private.loaders import altered
from lightning_dpx.batching.fetch import quickened
from lightning_dpx.batching.seat import Seat
from lightning_dpx.batching.shards import Shards, guess_size
from lightning_dpx.batching.split import Sharing

Plan = tuple[list[int], list[Any]]


class Feed:
    """A sampler for a copy of the user's loader. Like torch's own, it draws nothing until its first item is taken."""

    def __init__(self, items: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._items, self._length = items, length

    def __iter__(self) -> Iterator[Any]:
        return self._items()

    def __len__(self) -> int:
        return self._length()


class _Singly:
    """The sampler of a loader whose items are ready-made batches, seen as a batch sampler."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[list[Any]]:
        return ([index] for index in self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]


class IndexedSource:
    """Yields `Shards`. The user's loader, whatever its class, fetches and collates each shard as a batch of its own."""

    def __init__(self, loader: DataLoader, seat: Seat, per_device: bool, *, filler: bool, keep_last: bool) -> None:
        self._seat, self._filler = seat, filler
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = getattr(loader, attribute)
        #: Whether each item of the dataset is a whole batch, whose size shows only once it is fetched.
        self.ready_made = attribute == "sampler" and not isinstance(sampler, BatchSampler)
        plain = type(sampler) is BatchSampler
        if plain and keep_last:
            sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
        self._batches: Any = _Singly(sampler) if self.ready_made else sampler
        self.sharing = Sharing(
            seat.replicas,
            seat.replicas if per_device else 1,
            sampler.batch_size if plain else None,
            getattr(self._batches, "drop_last", False) is True and not keep_last,
        )
        #: Set when several loaders have to be cut alike: the shard sizes at each step of the epoch.
        self.sizes_at: Callable[[int], Sequence[int]] | None = None
        self.first_step = 0
        self._plans: deque[Plan] = deque()
        changes: dict[str, Any] = {attribute: Feed(self._feed, lambda: len(self) * len(seat.local)), "in_order": True}
        if loader.prefetch_factor:
            changes["prefetch_factor"] = loader.prefetch_factor * len(seat.local)
        self.loader = quickened(altered(loader, **changes))
        #: The loader that one device would use for the same global batches.
        whole: Any = Feed(lambda: (list(chain(*shards)) for shards in self.sharing.deal(self._batches)), self.__len__)
        if self.sharing.full:
            whole = BatchSampler(sampler.sampler, self.sharing.full, self.sharing.drop_last)
        self.view = loader if self.ready_made or seat.replicas == 1 else altered(loader, **{attribute: whole})

    def __len__(self) -> int:
        return self.sharing.steps(len(self._batches))

    def batch_at(self, step: int) -> tuple[int, int]:
        """For a plain batch sampler: the size of the global batch at a step of the epoch, and its full size."""
        full = self.sharing.full
        assert full is not None
        return min(full, len(self._batches.sampler) - step * full), full

    def __iter__(self) -> Iterator[Shards]:
        self._plans = deque()
        with self._seat.shared_randomness():
            return self._assemble(iter(self.loader), self._plans)

    def _assemble(self, batches: Iterator[Any], plans: deque[Plan]) -> Iterator[Shards]:
        # A subclass whose `__iter__` is a generator draws the epoch's seeds only with its first batch.
        lazy = isinstance(batches, Generator)
        while True:
            if plans and not plans[0][1]:
                yield Shards(plans.popleft()[0], [], [])
                continue
            with self._seat.shared_randomness() if lazy else self._seat.own_randomness():
                first, lazy = next(batches, _END), False
            while plans and not plans[0][1]:
                yield Shards(plans.popleft()[0], [], [])
            if first is _END:
                return
            if not plans:
                raise RuntimeError(
                    f"`{type(self.loader).__name__}` yielded a batch that its batch sampler did not ask for, so it"
                    " cannot be sharded. Shard it yourself and set `Trainer(use_distributed_sampler=False)`."
                )
            counts, indices = plans.popleft()
            local = [first, *(next(batches) for _ in indices[1:])]
            if self.ready_made:
                for rank, batch in zip(self._seat.local, local):
                    counts[rank] = counts[rank] and guess_size(batch)
            yield Shards(counts, local, indices)

    def _feed(self) -> Iterator[Any]:
        plans = self._plans
        with self._seat.shared_randomness():
            replayed = self._batches if self._seat.group is None else self._replayable()
        planned = self._planned(replayed)
        draws = replayed is None or self._seat.group is None
        while True:
            with self._seat.shared_randomness() if draws else nullcontext():
                plan = next(planned, None)
            if plan is None:
                return
            plans.append(plan)
            for indices in plan[1]:
                yield indices[0] if self.ready_made else indices

    def _planned(self, batches: Any) -> Iterator[Plan]:
        """For each step, all shard sizes and this process's indices. All processes follow the first one's sampler."""
        group, first_step, sizes_at = self._seat.group, self.first_step, self.sizes_at
        sizes = sizes_at and (lambda step: sizes_at(first_step + step))
        dealt = self.sharing.deal(self._batches if batches is None else batches, sizes)
        if group is None or batches is not None:
            yield from (self._plan(shards, self._seat.local) for shards in dealt)
        elif group.rank == 0:
            for shards in dealt:
                yield group.deal([self._plan(shards, [rank]) for rank in range(group.size)])
            group.deal([None] * group.size)
        else:
            yield from iter(lambda: group.deal(None), None)

    def _plan(self, shards: list[Any], ranks: Iterable[int]) -> Plan:
        own = [shards[rank] for rank in ranks if len(shards[rank])]
        return [len(shard) for shard in shards], own or ([shards[0]] if self._filler else [])

    def _replayable(self) -> Any:
        """A batch sampler that gives rank 0's order here too, if torch's own samplers make that order."""
        batches, group = self._batches, self._seat.group
        assert group is not None
        sampler = batches.sampler if type(batches) in (BatchSampler, _Singly) else None
        if type(sampler) is SequentialSampler:
            return batches
        if type(sampler) is not RandomSampler:
            return None
        twin = copy.copy(sampler)
        twin.generator = torch.Generator()
        if sampler.generator is None:
            # The one draw that `RandomSampler` makes from the global generator.
            twin.generator.manual_seed(group.exchange(int(torch.empty((), dtype=torch.int64).random_()))[0])
        elif sampler.replacement or sampler.num_samples > len(sampler.data_source):
            return None
        else:
            state = sampler.generator.get_state()
            group.copy_from(0, [state])
            twin.generator = sampler.generator.set_state(state)
        batches = copy.copy(batches)
        batches.sampler = twin
        return batches


_END = object()
