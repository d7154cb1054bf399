"""The gradient of a shard that runs as several micro-batches.

Each micro-batch's backward pass stays on its replica, and adds to a sum. Lightning then gets one loss for the shard,
whose own backward pass puts that sum into `.grad`. So hooks, accumulation and the all-reduce happen once, as for any
batch.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import Gradients, put_gradients, take_gradients
from lightning_dpx.autograd.all_reduce import ANCHOR
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.loss.piecewise import PiecewiseLoss
from lightning_dpx.autograd.replica import local
from lightning_dpx.autograd.weights import Number


class ShardGradient:
    """For one step of one replica. While it is entered, `.grad` holds only the sum."""

    def __init__(self, interceptor: BackwardInterceptor, samples: int, global_samples: int, unit: Number) -> None:
        """`unit` is what Lightning will multiply the loss by, for accumulation and loss scaling."""
        self._interceptor, self._replica, self._unit = interceptor, interceptor.replica, unit
        self._parameters, self._samples = interceptor.parameters, samples
        self._loss = PiecewiseLoss(max(1, samples), global_samples, self._replica.summed)
        self._sums: Gradients = {}
        #: Second derivatives need every micro-batch's graph, so there the losses wait for Lightning's own pass.
        self._kept: list[tuple[Tensor, Any, Sequence[Number]]] = []

    def __enter__(self) -> "ShardGradient":
        self._held = take_gradients(self._parameters)
        return self

    def __exit__(self, *exception: object) -> None:
        self._sums = take_gradients(self._parameters)
        put_gradients(self._parameters, self._held)

    def add(self, value: Tensor, samples: int) -> None:
        """Run the backward pass of a micro-batch that has just returned this loss."""
        replica = self._replica
        items, read = replica.take_items(), None
        if items is None and (read := replica.read_loss(value)):
            replica.losses.audit(read, False, may_wait=replica.step.checks_drift)
        ratios = self._loss.add(value, read, samples, items)
        weightless = not self._samples or (read is None and not isinstance(ratios[0], Tensor) and not ratios[0])
        if weightless or not value.requires_grad:
            return
        if replica.step.second_order:
            self._kept.append((value, read, ratios))
            return
        with ExitStack() as hooks, local(), torch.autocast(replica.device.type, enabled=False):
            if isinstance(items, Tensor):
                hooks.enter_context(self._interceptor.reducer.mask.unless(items > 0, self._parameters))
            start = torch.ones_like(value) * (self._weigh(read, ratios, hooks) * self._unit)
            value.backward(start.to(value.dtype))

    @staticmethod
    def _weigh(read: Any, ratios: Sequence[Number], hooks: ExitStack) -> Number:
        if read:
            read.reweigh(ratios, hooks)
        return ratios[0] if len(ratios) == 1 else 1.0

    def loss(self) -> Tensor | None:
        """The shard's, once this has been left."""
        replica, loss = self._replica, self._loss.result()
        replica.losses.begin_step(self._samples)
        if loss is None:
            return None
        replica.set_items(self._loss.items)
        replica.losses.compare_proportions(self._loss.proportions, may_wait=replica.step.checks_drift)
        if self._kept:
            # The hooks stay on their nodes, and go with the graph.
            starts = [self._weigh(read, ratios, ExitStack()) * self._loss.correction for _, read, ratios in self._kept]
            value = _WeightedSum.apply(loss.value, starts, *(value for value, _, _ in self._kept))
        else:
            value = _Deposit.apply(ANCHOR, loss.value, self._deposit)
        replica.losses.assume(value, loss)
        return value

    def _deposit(self, gradient: Tensor) -> None:
        factor = gradient / self._unit * self._loss.correction
        sums, self._sums, earlier = self._sums, {}, take_gradients(self._parameters)
        put_gradients(self._parameters, sums, float(factor) if factor.is_cpu else factor)
        for i, held in earlier.items():
            own = self._parameters[i].grad
            self._parameters[i].grad = held if own is None else own + held if held.is_sparse else held.add_(own)


class _Deposit(torch.autograd.Function):
    """Has a value, and calls a function with its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, value: Tensor, deposit: Any) -> Tensor:
        ctx.deposit = deposit
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.deposit(gradient)
        return None, None, None


class _WeightedSum(torch.autograd.Function):
    """Has a value, in which terms without weight are left out even if they are NaN, and the weighted terms'
    gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weights: list[Number], *terms: Tensor) -> Tensor:
        ctx.weights, ctx.shapes = weights, [term.shape for term in terms]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *((gradient * weight).reshape(shape) for weight, shape in zip(ctx.weights, ctx.shapes))
