"""Choosing which gradients a pass sends, and in what buckets."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from lightning_dpx.autograd import norms
from lightning_dpx.autograd.accumulation import Gradients, take_gradients
from lightning_dpx.autograd.buckets import BucketedAllReduce, plan
from lightning_dpx.autograd.compression import Compressor
from lightning_dpx.autograd.hooks import GradientMask, GradientReadyHooks
from lightning_dpx.autograd.replica import Peers
from lightning_dpx.autograd.weights import LossWeight
from lightning_dpx.compat.autograd import EngineCall, scale_all, splitting_compiled_graphs
from lightning_dpx.distributed.group import Pending
from lightning_dpx.profiler.timeline import note_norms

# A parameter leaves the forecast after this many passes in which no replica has used it.
_FORGET_AFTER = 4


class Reducer:
    """All-reduces one replica's `.grad` with its peers'. Lightning's own pass is planned from the ones before it."""

    #: False if torch's own hooks do the all-reduce, straight into `.grad`.
    reduces_by_itself = True

    def __init__(self, cap_bytes: float | None = None, compressor: Compressor | None = None) -> None:
        """With no `cap_bytes`, everything goes in one bucket after the pass."""
        self._updates = 0
        self._cap_bytes, self._compressor = cap_bytes, compressor
        self._hooks, self.mask = GradientReadyHooks(), GradientMask()
        self._reset([])

    def track(self, parameters: Sequence[Tensor]) -> None:
        """From now on, keep these in step. With none, no hook of ours is left on any."""
        if len(parameters) != len(self.parameters) or not all(map(is_, parameters, self.parameters)):
            self._reset(list(parameters))

    def _reset(self, parameters: list[Tensor]) -> None:
        self._hooks.remove()
        self.mask.remove()
        self.parameters, self._positions = parameters, {parameter: i for i, parameter in enumerate(parameters)}
        #: The positions that the next pass of Lightning's loop is expected to reach, in order.
        self._forecast: tuple[int, ...] | None = None
        self._misses: dict[int, int] = {}
        self._sparse: set[int] = set()
        self._plan = lru_cache(maxsize=16)(partial(plan, parameters, cap_bytes=self._cap_bytes))

    def position(self, value: object) -> int | None:
        """None if the value is not among the parameters."""
        return self._positions.get(value) if isinstance(value, Tensor) else None

    @property
    def has_forecast(self) -> bool:
        return self._forecast is not None

    def splitting_compiled_graphs(self) -> AbstractContextManager[None]:
        """For a forward pass whose gradients will be sent during its backward pass."""
        return nullcontext() if self._cap_bytes is None else splitting_compiled_graphs(self._cap_bytes)

    def vet(self, call: EngineCall, weights: list[LossWeight], counts: Sequence[int], via_lightning: bool) -> None:
        """Raise if this reducer would get the pass wrong."""

    def reduce(
        self,
        peers: Peers,
        backward: Callable[[], object],
        factor: float,
        overlap: bool,
        orders: Sequence[tuple[int, ...]] = (),
        is_loop_pass: bool = True,
        header: Any = None,
        batches: int = 0,
    ) -> tuple[Gradients, list[Any]]:
        """Run `backward`, and return the sum of every replica's `factor` times its gradients, and their headers.

        `orders` holds the parameters that the replicas' graphs reach, if they have looked. `batches` says how many the
        gradients are the mean of, if they can tell the noise scale.
        """
        group = peers.gradient_group
        if group.size == 1:
            backward()
            return take_gradients(self.parameters), [header]
        order = self._forecast if is_loop_pass else None
        if order is None:
            order = tuple(i for i in dict.fromkeys(chain(*orders)) if i not in self._sparse)

        self._updates += bool(batches)
        own = (
            norms.SquaredNorm()
            if batches and not self._compressor and norms.is_due(self._updates, self.parameters)
            else None
        )

        def send(bucket: Sequence[int], gradients: list[Tensor], header: Any, overlaps: bool) -> Pending:
            if own:
                own.add(gradients)
            if self._compressor:
                scale_all(gradients, factor)
                return self._compressor(bucket, gradients, header, overlaps)
            receives = peers.receives_gradients
            return group.all_reduce_async(gradients, header=header, factor=factor, overlaps=overlaps, receives=receives)

        buckets = BucketedAllReduce(group, self.parameters, self._plan(order), send)
        with buckets.overlapping(self._hooks) if overlap else nullcontext():
            backward()
        sums, headers = buckets.finish(header, factor)
        if own and not buckets.had_late_gradients:
            total = norms.SquaredNorm()
            total.add([] if group.rank else list(sums.values()))
            note_norms(own.on_host(factor), total.on_host(), batches)
        self._learn(order, sums, buckets.sparse, is_loop_pass)
        return sums, headers

    def _learn(self, order: tuple[int, ...], sums: Gradients, sparse: set[int], is_loop_pass: bool) -> None:
        self._sparse |= sparse
        if not is_loop_pass:
            return
        used = sums.keys() - self._sparse
        self._forecast = order
        if len(used) == len(order) and used.issuperset(order):
            self._misses = {}
            return
        self._misses = {i: self._misses.get(i, 0) + 1 for i in order if i not in used}
        kept = [i for i in order if self._misses.get(i, 0) < _FORGET_AFTER and i not in self._sparse]
        self._forecast = (*kept, *sorted(used.difference(order), reverse=True))
