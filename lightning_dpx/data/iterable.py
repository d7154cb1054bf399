"""Sharding data that has no indices, and keeping ranks in step on data that the user has sharded."""

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dpx.compat.distributed import called_by_dataloader
from lightning_dpx.compat.loaders import copy_with, has_plain_iter
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.pieces import Pieces, as_is
from lightning_dpx.data.plan import Sharing, cut
from lightning_dpx.data.planning import Planner
from lightning_dpx.data.shards import Shards, is_unequal, whole_batches
from lightning_dpx.data.source import Source
from lightning_dpx.distributed.group import Group, GroupOfOne
from lightning_dpx.distributed.torch_group import ReplicaProcessGroup
from lightning_dpx.nested import leaves

# Ranks whose first batches are all alike are reading the same stream.
_ALIKE_BATCHES = 3


def can_rebatch(loader: Any) -> bool:
    """Whether the loader collates a stream of samples, and nothing of the user's sees its batches afterwards."""
    return isinstance(loader, DataLoader) and loader.batch_size is not None and has_plain_iter(loader)


class _CollateShards:
    """A `collate_fn` that cuts a global batch of samples, and collates each shard."""

    def __init__(self, collate: Callable[[Any], Any], sharing: Sharing) -> None:
        self._collate, self._sharing = collate, sharing

    def __call__(self, samples: list[Any]) -> list[Any]:
        """The shards' sizes, the shards, and the samples too if they may have to be cut anew."""
        sizes = self._sharing.sizes(len(samples))
        return [sizes, [self._collate(shard) for shard in cut(samples, sizes) if shard], is_unequal(sizes) and samples]

    def equalized(self, samples: list[Any]) -> Shards:
        shards = self._sharing.equal_shards(samples)
        return Shards(list(map(len, shards)), [self._collate(shard) for shard in shards if shard]).without_empty()


class StreamSource(Source):
    """Yields `Shards` for all replicas from one stream."""

    def __init__(self, loader: Any, replicas: int, per_device: bool, keep_last: bool, singles: bool) -> None:
        self._rebatched = can_rebatch(loader)
        drop_last = getattr(loader, "drop_last", False) is True and not keep_last
        size = loader.batch_sampler.batch_size if self._rebatched else None
        self.sharing = Sharing(replicas, replicas if per_device else 1, size, drop_last, singles)
        self.view, self.loader = loader, copy_with(loader) if isinstance(loader, DataLoader) else loader
        if self._rebatched:
            full = self.sharing.full
            batches = copy.copy(loader.batch_sampler)
            batches.batch_size, batches.drop_last = full, drop_last
            self.view = copy_with(loader, batch_size=full, drop_last=drop_last, batch_sampler=batches)
            self.loader = copy_with(self.view, collate_fn=_CollateShards(loader.collate_fn, self.sharing))

    def __len__(self) -> int:
        return len(self.loader) if self._rebatched else self.sharing.steps(len(self.loader))

    def __iter__(self) -> Iterator[Shards]:
        if not self._rebatched:
            return whole_batches(iter(self.loader), self.sharing)
        equalized = self.loader.collate_fn.equalized
        return (
            Shards(sizes, batches, None, partial(equalized, samples) if samples else None).without_empty()
            for sizes, batches, samples in self.loader
        )


class PlannedStream(StreamSource):
    """The same under `micro_batch` or `balance`. A plan may change until its batch has run, so workers only read the
    samples, and the process that runs a shard collates it."""

    def __init__(self, loader: Any, *args: Any, planner: Planner, collates: bool) -> None:
        """Unless it `collates`, each shard is a list of runs of samples, for `collated`."""
        super().__init__(loader, *args)
        self._collate, self._planner, self._collates = loader.collate_fn, planner, collates
        self.loader = copy_with(self.view, collate_fn=as_is, pin_memory=False)

    def __iter__(self) -> Iterator[Shards]:
        return map(self._planned, self.loader)

    def _planned(self, samples: list[Any]) -> Shards:
        planned = self._planner.plan(cut(samples, self.sharing.sizes(len(samples))))
        shards = Shards([sum(map(len, runs)) for runs in planned], list(filter(None, planned)))
        return self.collated(shards).without_empty() if self._collates else shards

    def collated(self, shards: Shards) -> Shards:
        if not self._planner.planning.micro_batch:
            return Shards(shards.counts, [self._collate(list(chain(*runs))) for runs in shards.batches])
        pieces = [
            Pieces(runs, self._collate_each(runs), self._collate_each, self._planner.longest) for runs in shards.batches
        ]
        shards = Shards(shards.counts, [each.first for each in pieces])
        shards.pieces = pieces
        return shards

    def _collate_each(self, runs: list[list[Any]]) -> list[Any]:
        return list(map(self._collate, runs))


class _Across(Source):
    """A source of one process, spread across all of them."""

    def __init__(self, source: Source, context: ShardContext, needs_dummy: bool) -> None:
        assert context.group is not None
        self.source, self._context, self._group, self._needs_dummy = source, context, context.group, needs_dummy
        self.loader, self.view, self.sharing = source.loader, source.view, source.sharing


class Scattered(_Across):
    """Rank 0 reads the stream and sends each rank its shard, so the order is shared however the stream is shuffled."""

    def __init__(self, source: Source, context: ShardContext, needs_dummy: bool) -> None:
        super().__init__(source, context, needs_dummy)
        self._rank_watch = ReplicaProcessGroup(_refuse_to_tell_rank)
        held = leaves(getattr(getattr(source.view, "dataset", source.view), "__dict__", None))
        own = [k for k, leaf in enumerate(islice(held, 1024)) if type(leaf) is int and leaf == self._group.rank]
        first, *others = self._group.all_gather_checked("a new loader", own)
        if set(first).intersection(*others):  # an attribute that is each rank's number
            raise _sharded_twice()

    @property
    def reader(self) -> Source | None:
        return None if self._group.rank else self.source

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Shards]:
        if self._group.rank:
            return iter(self._scatter, None)
        with self._context.shared_rng(), self._rank_watch.as_default():
            return self._send(iter(self.source))

    def _send(self, source: Iterator[Shards]) -> Iterator[Shards]:
        while True:
            with self._rank_watch.as_default():
                shards = next(source, None)
            if (own := self._scatter(shards)) is None:
                return
            yield own

    def _scatter(self, shards: Shards | None = None) -> Any:
        """This rank's part of rank 0's `shards`, or None at the stream's end."""
        parts: list[Any] = [None] * self._group.size
        if shards is not None:
            dummy = shards.batches[:1] if self._needs_dummy else []
            parts = [
                (shards.counts, shards.batches[r : r + 1] or dummy, bool(shards.equalized)) for r in range(len(parts))
            ]
        if (own := self._group.scatter_object(parts)) is None:
            return None
        again = (lambda: self._scatter(shards and shards.equalized and shards.equalized())) if own[2] else None
        received = Shards(own[0], own[1], None, again)
        return self.source.collated(received) if isinstance(self.source, PlannedStream) else received


def _refuse_to_tell_rank() -> Group:
    if not called_by_dataloader():
        raise _sharded_twice()
    return GroupOfOne()


def _sharded_twice() -> RuntimeError:
    return RuntimeError(
        "You set `DPXStrategy(split_iterable=True)`, under which rank 0 reads the whole stream, but the stream uses"
        " its rank or the other ranks, as one does that shards itself. Drop `split_iterable`, or drop that sharding."
    )


class Aligned(_Across):
    """Each rank fetches for itself. The ranks tell each other their counts, and go on until all have run out."""

    def __init__(
        self,
        source: Source,
        context: ShardContext,
        needs_dummy: bool,
        *,
        length: int | None,
        own_data: bool = False,
        checks_duplicates: bool = False,
    ) -> None:
        """With `checks_duplicates`, it raises if the ranks turn out to read the same data."""
        super().__init__(source, context, needs_dummy)
        self._length, self.reads_own_data, self._checks_duplicates = length, own_data, checks_duplicates
        self._resumes_at_end = False

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length if self.reads_own_data else len(self.source)

    @property
    def reader(self) -> Source:
        return self.source

    @property
    def global_batch(self) -> int | None:
        return self.sharing.full and self.sharing.full * (self._context.replicas if self.reads_own_data else 1)

    @property
    def fetches_per_step(self) -> int | None:
        return self.source.fetches_per_step

    def resume(self, steps: int, ran_out: bool) -> None:
        self._resumes_at_end = ran_out
        self.source.resume(0 if ran_out else steps, ran_out)

    def __iter__(self) -> Iterator[Shards]:
        self.ran_out, self._resumes_at_end = self._resumes_at_end, False
        with self._context.own_rng() if isinstance(self.source, StreamSource) else self._context.shared_rng():
            return self._align(iter(() if self.ran_out else self.source))

    def _align(self, source: Iterator[Shards]) -> Iterator[Shards]:
        group, spare = self._group, None
        for step in count():
            with self._context.own_rng():
                own = next(source, None)
            self.ran_out = own is None
            batch = own.batches[0] if own is not None and own.batches else None
            samples = 0 if own is None or batch is None else own.counts[0 if self.reads_own_data else group.rank]
            spare = spare if batch is None else batch
            digest = _digest(batch) if self._checks_duplicates and samples else None
            counts, digests, ended, lacking = zip(
                *group.all_gather_checked("the next batch", (samples, digest, self.ran_out, spare is None))
            )
            if self._checks_duplicates and (any(counts) or all(ended)):
                self._compare(digests, step, all(ended))
            if all(ended):
                return
            if self._needs_dummy and any(counts) and any(lacking):
                spare = self._borrow(counts, lacking, spare)
            # Only as it was planned can a batch be cut anew. The counts are otherwise no longer those of its indices.
            again = own.equalized if own is not None and not self.reads_own_data and own.counts == counts else None
            if samples and own is not None:
                (aligned := own.with_counts(counts)).equalized = again
                yield aligned
            else:
                yield Shards(counts, [copy.deepcopy(spare)] if self._needs_dummy and any(counts) else [], None, again)

    def _borrow(self, counts: tuple[int, ...], lacking: tuple[bool, ...], spare: Any) -> Any:
        """A rank that has had no batch yet gets its dummy batch from one that has."""
        group, lender = self._group, next(rank for rank, samples in enumerate(counts) if samples)
        if group.rank == lender:
            for rank in compress(count(), lacking):
                group.send(spare, rank)
        return group.receive(lender) if lacking[group.rank] else spare

    def _compare(self, digests: tuple[Any, ...], step: int, ended: bool) -> None:
        if not ended and (digests[0] is None or len(set(digests)) > 1):
            self._checks_duplicates = False
        elif step if ended else step + 1 >= min(_ALIKE_BATCHES, self._length or _ALIKE_BATCHES):
            raise RuntimeError(
                "Every rank's loader began with the same batches, so each sample would be used once for each rank. Set"
                " `DPXStrategy(split_iterable=True)` to have the batches dealt out, or shard the data by"
                " `trainer.global_rank`. If the ranks are meant to read the same, set `split_iterable=False`."
            )


def _digest(batch: Any) -> int | None:
    digest = None
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor):
            data: Any = leaf.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        elif isinstance(leaf, np.ndarray | np.generic):
            data = leaf.tobytes()
        elif isinstance(leaf, str | bytes | int | float):
            data = repr(leaf).encode()
        else:
            continue
        digest = zlib.crc32(data, digest or 0)
    return digest
