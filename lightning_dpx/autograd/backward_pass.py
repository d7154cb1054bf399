"""One replica's part of a backward pass of the global batch: what it weighs, and running it."""

import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import put_gradients, take_gradients
from lightning_dpx.autograd.all_reduce import ANCHOR, root_at
from lightning_dpx.autograd.graph import Graph, walk_graph, zero_gradients
from lightning_dpx.autograd.loss.parts import SUMMED, Loss, Outline
from lightning_dpx.autograd.loss.shares import ROW, common_names, device_shares, fill_rows, host_shares
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import AllReduceKey, Replica
from lightning_dpx.autograd.weights import LossWeight, Number, is_one, ratio
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.profiler.timeline import Phase


class PassMetadata(NamedTuple):
    """What a replica tells the others before a pass that is not a plain one."""

    weight: LossWeight
    outline: Outline | None
    #: Positions of the parameters that its graph reaches, or None if it has not looked.
    order: tuple[int, ...] | None
    all_reduces: list[AllReduceKey]
    made_collective: bool
    made_raw_collective: bool
    retain_graph: bool
    create_graph: bool
    header: Any


@dataclass(frozen=True)
class BackwardPass:
    """A call of the engine, with all that is needed to run it as a part of the global batch's."""

    replica: Replica
    reducer: Reducer
    call: EngineCall
    weight: LossWeight
    #: The phase that running it is charged to.
    phase: Phase
    #: The loss that it starts from, if that has been read, and what each of its parts is multiplied by beside `scale`.
    loss: Loss | None = None
    ratios: Sequence[Number] = ()
    #: Every replica's share of the loss's first part, if the losses have the same parts.
    shares: Any = None
    #: What its `grad_outputs` are multiplied by: its share of the global loss, and the sum of all replicas' weights.
    scale: Number = 1.0
    total: Number = 1.0
    #: Every replica's, if they have been exchanged.
    metadata: Sequence[PassMetadata] = ()
    #: The leaves of its graph that are not parameters, if it has looked.
    inputs: Sequence[Tensor] = ()

    @property
    def is_weightless(self) -> bool:
        """Whether the host knows that the share is 0."""
        return not isinstance(self.scale, Tensor) and not self.scale

    @property
    def has_collectives(self) -> bool:
        return any(each.all_reduces or each.made_collective for each in self.metadata)

    @property
    def drops_gradients(self) -> bool:
        """A dummy batch's gradients are zeros, and are dropped so that a parameter that only it uses counts as unused.
        A pass through earlier gradients, though, can reach real samples of the same accumulation window."""
        earlier_gradients = any(key.of_gradients for key in self.replica.all_reduces)
        return not self.replica.samples and self.reducer.reduces_by_itself and not earlier_gradients

    def exchange_metadata(self, graph: Graph | None, needs_graph: bool, header: Any = None) -> "BackwardPass":
        """Tell the other replicas this one's weight and what its graph reaches, and return the pass as agreed.

        `header` is one that has been packed already."""
        replica, call, position = self.replica, self.call, self.reducer.position
        group, headers = replica.peers.gradient_group, replica.peers.headers
        if graph is None and group.size > 1 and (needs_graph or replica.made_collective or replica.all_reduces):
            graph = walk_graph(call.outputs)
        wanted = list(map(position, call.inputs))
        order = None
        if graph is not None and self.weight.value:
            allowed = set(wanted) or range(len(self.reducer.parameters))
            order = tuple(i for i in map(position, graph.leaves) if i is not None and i in allowed)
        purpose = "a backward pass"
        if not call.accumulate_grad:
            purpose = f"`autograd.grad` for {len(wanted)} inputs (set {zlib.crc32(repr(wanted).encode()):x})"
        all_reduces = graph.all_reduces if graph is not None and self.weight.samples else []
        flags = replica.made_collective, replica.made_raw_collective, call.retain_graph, call.create_graph
        own = PassMetadata(
            self.weight,
            self.loss.outline if self.loss else None,
            order,
            all_reduces,
            *flags,
            header or (headers and headers.pack()),
        )
        metadata = group.all_gather_checked(purpose, own)

        call = replace(
            call,
            retain_graph=any(each.retain_graph for each in metadata),
            create_graph=any(each.create_graph for each in metadata),
        )
        inputs = [leaf for leaf in graph.leaves if position(leaf) is None and leaf is not ANCHOR] if graph else []
        agreed = replace(self, call=call, metadata=metadata, inputs=inputs)
        weights = replica.resolve([each.weight for each in metadata])
        # A weightless shard's NaN can be masked only on its way into `.grad`. Otherwise read the weights, to skip it.
        if not call.accumulate_grad or call.create_graph or inputs or agreed.has_collectives:
            weights = list(map(float, weights))
        if headers:
            headers.unpack([each.header for each in metadata], weights)
        total = 1.0 if replica.summed else sum(weights)
        scale = ratio(weights[group.rank], total, 0.0) if self.weight.value else 0.0
        return replace(agreed, scale=scale, total=total).weighed_by_divisors()

    def weighed_by_divisors(self) -> "BackwardPass":
        """Once it is weighed by samples: the pass with each part of the loss at its own share."""
        replica, group = self.replica, self.replica.peers.gradient_group
        outlines, samples = zip(*((each.outline, each.weight.samples) for each in self.metadata))
        if (names := common_names(outlines, samples)) is None:
            replica.losses.note_unmatched(outlines, samples)
            return replace(self, ratios=[1.0] * len(self.loss.parts)) if self.loss else self
        shares: Any = host_shares(outlines, samples)
        if shares is None:
            table = torch.zeros(group.size, len(names), ROW, dtype=torch.float64, device=replica.device)
            if self.loss:
                fill_rows(table[group.rank], self.loss, self.weight.samples, with_values=False)
            group.all_reduce([table])
            shares = device_shares(names, table, samples)
        if self.loss is None or names == [SUMMED]:
            return replace(self, scale=float(self.loss is not None), shares=shares[0])
        return replace(self, ratios=[part[group.rank] / self.scale for part in shares], shares=shares[0])

    def run(self, factor: float = 1.0) -> list[Tensor | None]:
        """Run the engine, from this replica's share over `factor`. Returns the results of an `autograd.grad`."""
        call, replica, parameters, scale = self.call, self.replica, self.reducer.parameters, self.scale / factor
        outputs, grad_outputs = list(call.outputs), list(call.grad_outputs)
        zeros: dict[Tensor, Tensor] = {}
        if self.is_weightless and self.weight.samples:
            outputs, grad_outputs = [], []  # its loss may be 0/0, which even a gradient of zero would pass on
            zeros = self._zero_gradients()
        elif not is_one(start := scale * self.ratios[0] if len(self.ratios) == 1 else scale):
            grad_outputs = [None if each is None else (each * start).to(each.dtype) for each in grad_outputs]
        # Start at every all-reduce that a peer will come to, so that nobody waits there alone.
        for key in sorted({key for each in self.metadata for key in each.all_reduces} & replica.all_reduces.keys()):
            edge, gradient = root_at(replica.all_reduces[key])
            outputs.append(edge)
            grad_outputs.append(gradient)
        if not outputs:
            return [zeros.get(x) for x in call.inputs]
        inputs = [*call.inputs, ANCHOR] if call.inputs and replica.all_reduces else call.inputs
        before = take_gradients(parameters) if call.accumulate_grad and self.drops_gradients else None
        with self.phase, replica.stopwatch, ExitStack() as hooks:
            if self.loss and self.ratios and call.outputs:
                self.loss.reweigh(self.ratios, hooks)
            if isinstance(scale, Tensor):
                hooks.enter_context(self.reducer.mask.unless(scale > 0, parameters))
            # An input's gradient stays the replica's own, since a further pass may well start from it.
            for leaf in self.inputs if call.accumulate_grad and not (self.is_weightless or is_one(scale)) else ():
                hooks.callback(leaf.register_hook(lambda gradient: gradient / scale).remove)
            results = replace(
                call, outputs=outputs, grad_outputs=grad_outputs, inputs=inputs, allow_unreachable=True
            ).run()
        if before is not None:
            take_gradients(parameters)
            put_gradients(parameters, before)
        return [] if call.accumulate_grad else [zeros.get(x) if r is None else r for x, r in zip(call.inputs, results)]

    def _zero_gradients(self) -> dict[Tensor, Tensor]:
        """A shard without weight still uses the parameters that it reaches, as its samples do on one device."""
        call = self.call
        if not call.outputs or not self.total:
            return {}
        graph, wanted = walk_graph(call.outputs), {x for x in call.inputs if isinstance(x, Tensor)}
        leaves = (x for x in graph.leaves if self.reducer.position(x) is not None and (not call.inputs or x in wanted))
        zeros = zero_gradients(graph, leaves)
        for parameter, gradient in zeros.items() if call.accumulate_grad else ():
            if parameter.grad is None:
                parameter.grad = gradient
        return zeros
