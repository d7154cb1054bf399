"""Sharding data that has no indices, and keeping ranks in step on data that the user has sharded."""

import copy
import zlib
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_dpx._private.loaders import altered
from lightning_dpx.batching.seat import Seat
from lightning_dpx.batching.shards import Shards, guess_size, leaves
from lightning_dpx.batching.split import Sharing, cut, groups, shard_sizes

# Ranks whose first batches are all alike are reading the same stream.
_ALIKE_BATCHES = 3


def can_rebatch(loader: Any) -> bool:
    """Whether the loader collates a stream of samples, and nothing of the user's sees its batches afterwards."""
    return (
        isinstance(loader, DataLoader)
        and loader.batch_size is not None
        and type(loader).__iter__ is DataLoader.__iter__
    )


class _CollateShards:
    def __init__(self, collate: Callable[[Any], Any], sharing: Sharing) -> None:
        self._collate, self._sharing = collate, sharing

    def __call__(self, samples: list[Any]) -> list[Any]:
        sizes = shard_sizes(len(samples), self._sharing.replicas, self._sharing.full)
        return [sizes, [self._collate(shard) for shard in cut(samples, sizes) if shard]]


class StreamSource:
    """Yields `Shards` for all replicas from one stream."""

    def __init__(self, loader: Any, replicas: int, per_device: bool, keep_last: bool) -> None:
        self._rebatched = can_rebatch(loader)
        drop_last = getattr(loader, "drop_last", False) is True and not keep_last
        size = loader.batch_size if self._rebatched else None
        self.sharing = Sharing(replicas, replicas if per_device else 1, size, drop_last)
        self.loader = self.view = loader
        if self._rebatched:
            full = self.sharing.full
            batches = copy.copy(loader.batch_sampler)
            batches.batch_size, batches.drop_last = full, drop_last
            self.view = altered(loader, batch_size=full, drop_last=drop_last, batch_sampler=batches)
            self.loader = altered(self.view, collate_fn=_CollateShards(loader.collate_fn, self.sharing))

    def __len__(self) -> int:
        return len(self.loader) if self._rebatched else self.sharing.steps(len(self.loader))

    def __iter__(self) -> Iterator[Shards]:
        if self._rebatched:
            return (Shards(sizes, batches) for sizes, batches in self.loader)
        replicas = self.sharing.replicas
        return (
            Shards([*map(guess_size, batches), *[0] * (replicas - len(batches))], batches)
            for batches in groups(iter(self.loader), replicas, self.sharing.drop_last)
        )


class _Across:
    """A source of one process, spread across all of them."""

    def __init__(self, source: Any, seat: Seat, filler: bool) -> None:
        assert seat.group is not None
        self._source, self._seat, self._group, self._filler = source, seat, seat.group, filler
        self.loader, self.view, self.sharing = source.loader, source.view, source.sharing


class Dealt(_Across):
    """Rank 0 reads the stream and sends each rank its shard, so the order is shared however the stream is shuffled."""

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Shards]:
        with self._seat.shared_randomness():
            return self._receive() if self._group.rank else self._send(iter(self._source))

    def _send(self, source: Iterator[Shards]) -> Iterator[Shards]:
        for shards in source:
            spare = shards.batches[:1] if self._filler else []
            ranks = range(self._group.size)
            yield Shards(*self._group.deal([(shards.counts, shards.batches[r : r + 1] or spare) for r in ranks]))
        self._group.deal([None] * self._group.size)

    def _receive(self) -> Iterator[Shards]:
        while (parcel := self._group.deal(None)) is not None:
            yield Shards(*parcel)


class Aligned(_Across):
    """Each rank reads its own data. The ranks tell each other their counts, and go on until all have run out."""

    def __init__(self, source: Any, seat: Seat, filler: bool, *, length: int | None, suspicious: bool) -> None:
        super().__init__(source, seat, filler)
        self._length, self._suspicious = length, suspicious

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length

    def __iter__(self) -> Iterator[Shards]:
        with self._seat.own_randomness() if isinstance(self._source, StreamSource) else self._seat.shared_randomness():
            return self._align(iter(self._source))

    def _align(self, source: Iterator[Shards]) -> Iterator[Shards]:
        group, spare = self._group, None
        for step in count():
            with self._seat.own_randomness():
                own = next(source, None)
            samples = 0 if own is None else own.counts[group.rank if len(own.counts) > 1 else 0]
            digest = _digest(own.batches[0]) if self._suspicious and own is not None and samples else None
            counts, digests = zip(*group.meet("the next batch", (samples, digest)))
            if self._suspicious:
                self._compare(digests, step, ended=not any(counts))
            if not any(counts):
                return
            if samples and own is not None:
                spare = own.batches
            if self._filler and step == 0 and not all(counts):
                spare = self._borrow(counts, spare)
            if samples and own is not None:
                yield Shards(counts, own.batches, own.indices)
            else:
                yield Shards(counts, copy.deepcopy(spare) if self._filler and spare else [])

    def _borrow(self, counts: tuple[int, ...], spare: Any) -> Any:
        """A rank with no data at all gets its filler from one that has some."""
        group, lender = self._group, next(rank for rank, samples in enumerate(counts) if samples)
        if group.rank == lender:
            for rank in (rank for rank, samples in enumerate(counts) if not samples):
                group.send(spare, rank)
        return spare if counts[group.rank] else group.receive(lender)

    def _compare(self, digests: tuple[Any, ...], step: int, ended: bool) -> None:
        if not ended and (digests[0] is None or len(set(digests)) > 1):
            self._suspicious = False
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
