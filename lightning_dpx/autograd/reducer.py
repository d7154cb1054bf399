"""Choosing which gradients a pass sends, and in what buckets."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import chain
from typing import Any

from torch import Tensor

from lightning_dpx.autograd.accumulation import take_gradients
from lightning_dpx.autograd.buckets import BucketedAllReduce, Sender, plan
from lightning_dpx.autograd.hooks import GradientReadyHooks
from lightning_dpx.autograd.replica import LossWeight
from lightning_dpx.compat.autograd import EngineCall, splitting_compiled_graphs
from lightning_dpx.distributed.group import Group, Pending

# A parameter leaves the forecast after this many passes in which no replica has used it.
_FORGET_AFTER = 4


class Reducer:
    """Sums one replica's `.grad` with its peers'. Lightning's own pass is planned from the ones before it."""

    #: False if torch's own hooks do the summing, straight into `.grad`.
    reduces_by_itself = True
    #: What each loss is multiplied by, on top of its share.
    seed_factor = 1.0

    def __init__(self, group: Group, cap_bytes: float | None = None, send: Sender | None = None) -> None:
        """With no `cap_bytes`, everything goes in one bucket after the pass."""
        self.group = group
        #: Whether this replica needs the sums. DP's followers do not, if only the optimizer will read them.
        self.receives = True
        self._cap_bytes = cap_bytes
        self._send = send or self._send_exact
        self._hooks = GradientReadyHooks()
        self.track([])

    def track(self, parameters: list[Tensor]) -> None:
        self._hooks.remove()
        self.parameters = parameters
        self._forecast: tuple[int, ...] | None = None
        self._misses: dict[int, int] = {}
        self._sparse: set[int] = set()
        self._plan = lru_cache(maxsize=16)(self._make_plan)

    @property
    def has_forecast(self) -> bool:
        return self._forecast is not None

    def splitting_compiled_graphs(self) -> AbstractContextManager[None]:
        """For a forward pass whose gradients will be sent during its backward pass."""
        return nullcontext() if self._cap_bytes is None else splitting_compiled_graphs(self._cap_bytes)

    def vet(self, claims: list[LossWeight], call: EngineCall) -> None:
        """Raise if this reducer would get the pass wrong."""

    def _make_plan(self, order: tuple[int, ...]) -> list[list[int]]:
        if self._cap_bytes is None:
            return [list(order)]
        return plan(self.parameters, order, self._cap_bytes)

    def _send_exact(self, bucket: Sequence[int], gradients: list[Tensor], note: Any, early: bool) -> Pending:
        return self.group.all_reduce_async(gradients, note=note, early=early, wanted=self.receives)

    def reduce(
        self, backward: Callable[[], Any], orders: list[tuple[int, ...]], *, recurring: bool, overlap: bool, note: Any
    ) -> tuple[dict[int, Tensor], list[Any]]:
        """Run `backward`, and return the summed gradients by position, and every replica's note.

        `orders` holds the parameters that the replicas' graphs reach, if they have looked.
        """
        if self.group.size == 1:
            backward()
            return take_gradients(self.parameters), [note]
        if recurring and self._forecast is not None:
            order = self._forecast
        else:
            order = tuple(dict.fromkeys(chain(*orders)))
            order = tuple(i for i in order if i not in self._sparse)
        flight = BucketedAllReduce(self.group, self.parameters, self._plan(order), self._send)
        try:
            if overlap:
                flight.overlap(self._hooks)
            backward()
        finally:
            self._hooks.listener = None
        sums, notes = flight.land(note)
        self._learn(order, sums, flight.sparse, recurring)
        return sums, notes

    def _learn(self, order: tuple[int, ...], sums: dict[int, Tensor], sparse: set[int], recurring: bool) -> None:
        self._sparse |= sparse
        if not recurring:
            return
        used = sums.keys() - self._sparse
        self._forecast = order
        if len(used) == len(order) and used.issuperset(order):
            self._misses = {}
            return
        self._misses = {i: self._misses.get(i, 0) + 1 for i in order if i not in used}
        kept = [i for i in order if self._misses.get(i, 0) < _FORGET_AFTER and i not in self._sparse]
        self._forecast = (*kept, *sorted(used.difference(order), reverse=True))
