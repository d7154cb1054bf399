"""All-reducing `.grad`, bucket by bucket, while backward still runs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.hooks import GradientReadyHooks
from lightning_dpx.distributed.cuda_streams import current_stream, using_stream, wait_stream
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import Group, Pending

#: Launches one bucket, given the parameters' positions, their gradients, a header or None, and whether it overlaps.
Sender = Callable[[Sequence[int], list[Tensor], Any, bool], Pending]

_SMALL_BYTES = 1 << 20


def plan(parameters: Sequence[Tensor], order: Sequence[int], cap_bytes: float | None) -> list[list[int]]:
    """Group the positions in `order` into buckets, listed in the order in which they fill."""
    if cap_bytes is None:
        return [list(order)]
    on_gpu = any(parameters[i].is_cuda for i in order)
    buckets = (_plan_for_nccl if on_gpu else _plan_for_gloo)(parameters, order, cap_bytes)
    place = {i: position for position, i in enumerate(order)}
    return sorted(buckets, key=lambda bucket: place[bucket[-1]])


def _plan_for_nccl(parameters: Sequence[Tensor], order: Sequence[int], cap_bytes: float) -> list[list[int]]:
    """A copy on a GPU costs little beside a call. As in torch's DDP, a bucket closes once it has reached the cap."""
    buckets: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for i in order:
        bucket, size = filling.pop(parameters[i].dtype, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(i)
        if (size := size + parameters[i].nbytes) < cap_bytes:
            filling[parameters[i].dtype] = bucket, size
    return buckets


def _plan_for_gloo(parameters: Sequence[Tensor], order: Sequence[int], cap_bytes: float) -> list[list[int]]:
    """On the CPU a copy costs more than a call, so a large tensor travels alone and in place. The first bucket is
    small, so that the link gets busy soon."""
    small = [i for i in order if parameters[i].nbytes < _SMALL_BYTES]
    first = next(iter(pieces([parameters[i] for i in small], min(cap_bytes, _SMALL_BYTES))), [])
    rest = [small[position] for position in sorted(set(range(len(small))) - set(first))]
    buckets = [[small[i] for i in first]] if first else []
    buckets += [[rest[i] for i in run] for run in pieces([parameters[i] for i in rest], cap_bytes)]
    return buckets + [[i] for i in order if parameters[i].nbytes >= _SMALL_BYTES]


class BucketedAllReduce:
    """The all-reduce of one pass's gradients. Buckets leave in the planned order, whatever order they fill in.

    A gradient is taken off its parameter when its bucket leaves. So whatever is found on a parameter at the end, be it
    unplanned or a second contribution from a reentrant checkpoint, has not been sent yet, and follows the header.
    """

    def __init__(self, group: Group, parameters: Sequence[Tensor], buckets: list[list[int]], send: Sender) -> None:
        self._group, self._parameters, self._buckets, self._send = group, parameters, buckets, send
        self._sums: dict[int, Tensor] = {}
        self._unused: list[int] = []
        self._pending: list[Pending] = []
        #: For each early bucket, the positions whose gradients are still to come.
        self._awaited: list[set[int]] = []
        self._awaited_by: dict[int, set[int]] = {}
        #: The stream of the caller of the pass, and those that have written gradients since the last launch.
        self._stream: torch.Stream | None = None
        self._writers: set[torch.Stream | None] = set()
        #: Positions of the parameters that turned out to have sparse gradients.
        self.sparse: set[int] = set()
        #: Whether any gradient has had to follow the buckets.
        self.had_late_gradients = False

    def overlapping(self, hooks: GradientReadyHooks) -> AbstractContextManager[None]:
        """Launch each bucket but the last from inside the backward pass that runs in this context."""
        for bucket in self._buckets[:-1]:
            awaited = {i for i in bucket if self._parameters[i].requires_grad}
            self._awaited.append(awaited)
            for i in awaited:
                self._awaited_by[i] = awaited
                hooks.ensure(i, self._parameters[i])
        if self._awaited:
            self._stream = current_stream(self._parameters[self._buckets[0][0]].device)
        return hooks.telling(self._arrived)

    def _arrived(self, position: int) -> None:
        if (awaited := self._awaited_by.get(position)) is None:
            return
        awaited.discard(position)
        if self._stream is not None:  # autograd runs each node on the stream of its forward operation
            self._writers.add(current_stream(self._stream.device))
        while len(self._pending) < len(self._awaited) and not self._awaited[len(self._pending)]:
            bucket = self._buckets[len(self._pending)]
            while self._writers:
                wait_stream(self._stream, self._writers.pop())
            with using_stream(self._stream):
                self._pending.append(self._send(bucket, self._take(bucket), None, True))

    def _take(self, bucket: Sequence[int]) -> list[Tensor]:
        for i in bucket:
            parameter = self._parameters[i]
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                self._unused.append(i)
                gradient = torch.zeros_like(parameter)
            else:
                parameter.grad = None
            self._sums[i] = gradient.resolve_conj()
        return [self._sums[i] for i in bucket]

    def finish(self, header: Any, factor: float = 1) -> tuple[dict[int, Tensor], list[Any]]:
        """The summed gradient of each parameter that any rank used, by position, and every rank's header.

        `factor` is the one that `send` applies, for the gradients that do not go through that.
        """
        for bucket in self._buckets[len(self._pending) : -1]:
            self._pending.append(self._send(bucket, self._take(bucket), None, False))
        last = self._buckets[-1] if self._buckets else []
        tensors = self._take(last)
        left = [(i, p.grad.is_sparse) for i, p in enumerate(self._parameters) if p.grad is not None]
        final = self._send(last, tensors, (self._unused, left, header), False)
        for pending in self._pending:
            pending()
        unused, lefts, headers = zip(*final())

        sums = self._sums
        for i in set(unused[0]).intersection(*unused[1:]):
            del sums[i]
        self.had_late_gradients = any(lefts)
        if self.had_late_gradients:
            for i, late in self._follow_up({entry for entries in lefts for entry in entries}, factor).items():
                sums[i] = sums[i] + late if i in sums else late
        return sums, list(headers)

    def _follow_up(self, left: set[tuple[int, bool]], factor: float) -> dict[int, Tensor]:
        dense = sorted(i for i, sparse in left if not sparse)
        sums = {}
        for i in sorted({i for i, _ in left}):
            parameter = self._parameters[i]
            gradient, parameter.grad = parameter.grad, None
            gradient = gradient if gradient is None or factor == 1 else gradient.mul_(factor)
            if (i, False) in left:
                sums[i] = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            else:
                self.sparse.add(i)
                sums[i] = _sum_sparse(self._group, parameter, gradient)
        for run in pieces([sums[i] for i in dense]):
            self._group.all_reduce([sums[dense[i]] for i in run])
        return sums


def _sum_sparse(group: Group, parameter: Tensor, gradient: Tensor | None) -> Tensor:
    """NCCL cannot sum sparse tensors, so each rank's entries get their own stretch of two dense ones."""
    own = None if gradient is None else gradient.coalesce()
    sizes = group.all_gather_checked("a sparse gradient", (0, 0) if own is None else tuple(own.indices().shape))
    dimensions, lengths = max(size[0] for size in sizes), [size[1] for size in sizes]
    indices = torch.zeros(dimensions, sum(lengths), dtype=torch.int64, device=parameter.device)
    values = parameter.new_zeros(sum(lengths), *parameter.shape[dimensions:])
    if own is not None:
        stretch = slice(sum(lengths[: group.rank]), sum(lengths[: group.rank + 1]))
        indices[:, stretch], values[stretch] = own.indices(), own.values()
    group.all_reduce([indices, values])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False).coalesce()
