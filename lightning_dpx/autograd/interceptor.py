"""Turning one replica's backward passes into its part of the global batch's.

Each replica starts a pass from its share of the loss, which may be zero, and the gradients are summed. A plain step
knows its share and its buckets beforehand, and sends one header with the last bucket. Any other pass begins with a
roll call, in which the replicas tell each other their weights and what their graphs reach.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import (
    GradAccumulator,
    Number,
    WindowWeights,
    is_one,
    put_gradients,
    scaled,
    take_gradients,
)
from lightning_dpx.autograd.all_reduce import ANCHOR, Graph, all_reduce_gradients, root_at, walk_graph, zero_gradients
from lightning_dpx.autograd.hooks import GradientMask
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import (
    LossWeight,
    Replica,
    all_gather_weights,
    any_unread,
    checked_items,
    current,
    weights_of,
)
from lightning_dpx.compat.autograd import EngineCall, inside_torch_func
from lightning_dpx.compat.patches import replaced
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import Group, agreed
from lightning_dpx.profiler.timeline import count, innermost, phase


class Courier(Protocol):
    """Sends the mode's own news along with a pass, which saves it a message."""

    def pack(self) -> Any: ...

    def unpack(self, parcels: list[Any], weights: Sequence[Number]) -> None: ...


class Answer(NamedTuple):
    """What a replica says at a roll call."""

    claim: tuple[int, float | None]
    #: Positions of the parameters that its graph reaches, or None if it has not looked.
    order: tuple[int, ...] | None
    joints: list[tuple[int, bool, int]]
    entangled: bool
    retain_graph: bool
    create_graph: bool
    parcel: Any


@dataclass
class _Terms:
    """How this replica takes part in one pass."""

    call: EngineCall
    claim: LossWeight
    scale: float
    answers: list[Answer] = field(default_factory=list)
    #: What this replica has weighed its loss by is a guess until the header says that all went as planned.
    weight_is_provisional: bool = False
    #: The leaves of its graph that are not parameters, if it has looked.
    inputs: list[Tensor] = field(default_factory=list)
    #: What all replicas' losses weigh together.
    total: Number = 0.0
    #: If the weights are on the device: what `scale` still has to be multiplied by, which may be 0.
    unread_scale: Tensor | None = None

    def multiply(self, factor: Number) -> None:
        if isinstance(factor, Tensor):
            self.unread_scale = factor if self.unread_scale is None else self.unread_scale * factor
        else:
            self.scale *= factor


class BackwardInterceptor:
    """Takes over the `backward` and `autograd.grad` calls of one replica."""

    def __init__(self, replica: Replica, reducer: Reducer, *, summed: bool = False) -> None:
        self.replica, self.reducer, self.summed = replica, reducer, summed
        replica.passes = self
        self.courier: Courier | None = None
        #: Set in DP while the other replicas are idle: has them join a pass that only this one was asked for.
        self.driver: Callable[[EngineCall], Any] | None = None
        #: The samples of every replica in the group, including any that sit the step out.
        self.all_counts: tuple[int, ...] = (1,)
        #: The phase that the work around a pass is charged to, and the phase of the pass itself.
        self.bookkeeping, self._computing = "communication", phase["backward"]
        self.second_order = False
        self.training = self.automatic = True
        #: Under automatic optimization: the batches in an accumulation window, and whether this one ends it.
        self.window_size, self.closes_window = 1, True
        #: Whether to reduce after every batch of a window, because a hook may edit the gradients in between.
        self.reduces_every_batch = False
        #: The kind of error that has come out of a global pass in this step.
        self.failure: str | None = None
        #: Whether the pass was asked for through Lightning, by its loop or by `manual_backward`.
        self.via_lightning = False
        #: Set while the seeds are the same on every replica: the joints that they meet first, which need no sum.
        self.replicated: set[tuple[int, bool, int]] | None = None
        #: What has happened in this step: Lightning's pass; a graph kept for derivatives; a local derivative.
        self.loop_pass_made = self.graph_kept = self.went_local = self._global_graph = False
        self._window: GradAccumulator | None = None
        self._weights = WindowWeights()
        #: Whether passes have been seen that need a roll call. From then on, every pass has one.
        self.needs_metadata_exchange = False
        #: Called with each pass's graph, when it is time to look at one.
        self.inspect: Callable[[Graph], None] | None = None
        #: Called before each pass that a hook makes, unless that is under `local`.
        self.inspect_hook: Callable[[EngineCall], None] | None = None
        self._positions: dict[Tensor, int] = {}
        self._mask = GradientMask()
        #: The least and the greatest of the weights that have stayed on the device, and how many passes had them.
        self._extreme_weights: tuple[Tensor, Tensor] | None = None
        self._unread_passes = 0

    @property
    def group(self) -> Group:
        return self.reducer.group

    @property
    def parameters(self) -> list[Tensor]:
        return self.reducer.parameters

    def track(self, parameters: Sequence[Tensor]) -> None:
        if len(parameters) != len(self.parameters) or any(a is not b for a, b in zip(parameters, self.parameters)):
            self.reducer.track(list(parameters))
            self._mask.remove()
            self._positions = {parameter: i for i, parameter in enumerate(parameters)}

    def begin_step(self, opens_window: bool) -> None:
        self.loop_pass_made = self.graph_kept = self.went_local = self._global_graph = False
        self.failure = None
        if opens_window:
            self._window, self._weights = None, WindowWeights()

    def require_same_outcome(self) -> None:
        """After a step that has gone on. If it caught an error from a pass, all replicas must have."""
        if failure := self.failure:
            self.failure = None
            self.group.all_gather_checked(f"the end of a step that caught `{failure}` from a backward pass")

    def release(self, gradients: bool) -> None:
        """Drop the graphs that this step kept; with `gradients`, also those that `.grad` holds."""
        if self._window is not None and self._window.has_graph:
            return
        if self.graph_kept or self.replica.joints:
            with_graph = [p for p in self.parameters if p.grad is not None and p.grad.requires_grad]
            if with_graph and not gradients:
                return
            for parameter in with_graph:
                parameter.grad = parameter.grad.detach()  # type: ignore[union-attr]
            self.replica.joints.clear()

    def position(self, tensor: Any) -> int | None:
        return self._positions.get(tensor) if isinstance(tensor, Tensor) else None

    def handle(self, call: EngineCall) -> Any:
        """Run a pass that the user's code has started: globally if it is about the parameters, otherwise as it is."""
        of_parameters = not call.inputs or any(self.position(x) is not None for x in call.inputs)
        loop = self.via_lightning and self.automatic and call.accumulate_grad and not self.loop_pass_made
        if loop and self.second_order:
            call = replace(call, retain_graph=True, create_graph=True)
        product = of_parameters and self.graph_kept and not call.create_graph and not self.via_lightning
        self.graph_kept |= of_parameters and call.create_graph
        if product:
            count(products=1)
        with phase["hvp" if product else "backward"]:
            if of_parameters and not self.replica.local_depth and self.replica.stepping:
                if call.accumulate_grad and self.training:
                    seen = (
                        None if self.via_lightning or call.inputs or self.group.size == 1 else walk_graph(call.outputs)
                    )
                    if (
                        seen is None
                        or seen.hidden
                        or seen.joints
                        or any(leaf in self._positions for leaf in seen.leaves)
                    ):
                        self._global_graph |= call.create_graph
                        return self.run(call, loop=loop, seen=seen)
                elif not call.accumulate_grad and (self.second_order or self._global_graph or self.driver):
                    return self.run(call)
            elif self.inspect_hook and (of_parameters or inside_torch_func()) and not self.replica.local_depth:
                self.inspect_hook(call)
            self.went_local |= of_parameters or inside_torch_func()
            with self._own_thread():
                return call.run()

    def join_loop_pass(self) -> None:
        """Take part in Lightning's backward pass without a loss of one's own."""
        with phase["backward"]:
            call = EngineCall((), (), self.second_order, self.second_order, (), True, True)
            self.graph_kept |= self.second_order
            self.run(call, claim=LossWeight(0), loop=True)

    def run(
        self,
        call: EngineCall,
        *,
        claim: LossWeight | None = None,
        loop: bool = False,
        seen: Graph | None = None,
        reduce: bool = True,
        check: Any = None,
    ) -> Any:
        """One global pass. With `reduce=False`, `autograd.grad` gives this replica's weighted part alone.

        `check` is a `(doing, value)` pair that the replicas compare in the payload.
        """
        if self.driver is not None and claim is None:
            return self.driver(call)
        if self.inspect is not None:
            self.inspect(seen or walk_graph(call.outputs))
        self.loop_pass_made |= loop
        claim = self.replica.claim if claim is None else claim
        if self.group.size == 1 and claim.items is None and self._window is None and not self._weights.by_items:
            return call.run() if call.outputs else None
        self._computing = innermost()
        apart = self.group.size > 1 and self._computing is not phase["hvp"]
        with self._own_thread(), phase[self.bookkeeping] if apart else self._computing:
            try:
                if not call.accumulate_grad:
                    return self._grad(call, claim, reduce, check)
                return self._backward(call, claim, loop, seen)
            except Exception as error:
                self.failure = type(error).__name__
                raise

    def _own_thread(self) -> AbstractContextManager[Any]:
        """CUDA's one engine thread for each device knows no replica, and would deadlock two that share a GPU."""
        if self.replica.device.type == "cpu" or self.group.size == 1:
            return nullcontext()
        return torch.autograd.set_multithreading_enabled(False)

    def _exchange_metadata(self, call: EngineCall, claim: LossWeight, seen: Graph | None, look: bool) -> _Terms:
        replica = self.replica
        if seen is None and self.group.size > 1 and (look or replica.entangled or replica.joints):
            seen = walk_graph(call.outputs)
        wanted = [self.position(x) for x in call.inputs]
        order = None
        if seen is not None and claim.weight:
            allowed = set(wanted) if wanted else range(len(self.parameters))
            order = tuple(i for leaf in seen.leaves if (i := self._positions.get(leaf, -1)) in allowed)
        doing = "a backward pass"
        if not call.accumulate_grad:
            doing = f"`autograd.grad` for {len(wanted)} inputs (set {zlib.crc32(repr(wanted).encode()):x})"
        joints = seen.joints if seen is not None and claim.samples else []
        parcel = self.courier.pack() if self.courier else None
        own = (tuple(claim), order, joints, replica.entangled, call.retain_graph, call.create_graph, parcel)
        answers = [Answer(*answer) for answer in self.group.all_gather_checked(doing, own)]

        claims = [LossWeight(*answer.claim) for answer in answers]
        weights: Sequence[Any] = weights_of(claims, self.summed)
        self.reducer.vet(claims, call)
        call = replace(
            call,
            retain_graph=any(answer.retain_graph for answer in answers),
            create_graph=any(answer.create_graph for answer in answers),
        )
        self.graph_kept |= call.create_graph
        self.needs_metadata_exchange |= call.create_graph or any(a.entangled or a.claim[1] is not None for a in answers)
        inputs = [leaf for leaf in seen.leaves if leaf not in self._positions and leaf is not ANCHOR] if seen else []
        terms = _Terms(call, claim, 0.0, answers, inputs=inputs)
        unread = all_gather_weights(replica, self.group, claim) if any_unread(claims) else None
        # A NaN from a shard without weight can be masked only where it reaches a parameter's `.grad`.
        simple = call.accumulate_grad and not (
            call.create_graph or inputs or any(a.entangled or a.joints for a in answers)
        )
        if unread is not None and simple:
            self._check_unread(unread)
            terms.scale, terms.total, weights = float(claim.weight > 0), unread.sum(), unread.unbind()
            terms.multiply(torch.where(terms.total > 0, weights[self.group.rank] / terms.total, 0))
        else:
            if unread is not None:
                weights = list(map(checked_items, unread.tolist()))
                terms.answers = [a._replace(claim=(a.claim[0], weight)) for a, weight in zip(answers, weights)]
            terms.total = 1.0 if self.summed else sum(weights)
            terms.scale = weights[self.group.rank] / terms.total if terms.total else 0.0
        if self.courier:
            self.courier.unpack([answer.parcel for answer in answers], weights)
        return terms

    def _check_unread(self, weights: Tensor) -> None:
        """Raise for a negative or infinite weight. Looking waits for the device, so it is done rarely."""
        extremes = self._extreme_weights or ()
        self._extreme_weights = torch.cat([weights, *(x[None] for x in extremes)]).aminmax()
        self._unread_passes += 1
        if drift.is_due(self._unread_passes):
            for extreme in self._extreme_weights:
                checked_items(float(extreme))

    @property
    def _discards(self) -> bool:
        """Filler's gradients are zeros, and are dropped so that a parameter that only filler uses counts as unused.
        A pass through earlier gradients, though, can reach real samples of the same accumulation window."""
        replica = self.replica
        return (
            replica.filler
            and self.reducer.reduces_by_itself
            and not any(gradients for _, gradients, _ in replica.joints)
        )

    def _differentiate(self, terms: _Terms) -> list[Tensor | None]:
        """Run this replica's part of the pass."""
        call, replica = terms.call, self.replica
        filler = not terms.claim.samples and bool(call.outputs)
        outputs, seeds = list(call.outputs), list(call.seeds)
        zeros: dict[Tensor, Tensor] = {}
        if not terms.scale and not filler:
            outputs, seeds = [], []  # its loss may be 0/0, which even a zero seed would pass on
            zeros = self._zero_gradients(terms)
        elif terms.unread_scale is not None or terms.scale != 1:
            scale = terms.scale if terms.unread_scale is None else terms.scale * terms.unread_scale
            seeds = [None if seed is None else (seed * scale).to(seed.dtype) for seed in seeds]
        # Start at every sum that a peer will come to, so that nobody waits there alone.
        for key in sorted({key for answer in terms.answers for key in answer.joints} & replica.joints.keys()):
            edge, seed = root_at(replica.joints[key])
            outputs.append(edge)
            seeds.append(seed)
        inputs = [*call.inputs, ANCHOR] if call.inputs and replica.joints else call.inputs
        if not outputs:
            return [zeros.get(x) for x in call.inputs]
        before = take_gradients(self.parameters) if self._discards and call.accumulate_grad else None
        with self._computing, ExitStack() as hooks:
            if terms.unread_scale is not None:
                self._mask.ensure(self.parameters)
                hooks.enter_context(replaced(self._mask, "keep", terms.unread_scale > 0))
            # An input's gradient stays the replica's own, since it may well seed a further pass.
            for leaf in terms.inputs if call.accumulate_grad and terms.scale not in (0, 1) else ():
                hooks.callback(leaf.register_hook(lambda gradient: gradient / terms.scale).remove)
            results = replace(call, outputs=outputs, seeds=seeds, inputs=inputs, allow_unreachable=True).run()
        if before is not None:
            take_gradients(self.parameters)
            put_gradients(self.parameters, before)
        return [] if call.accumulate_grad else [zeros.get(x) if r is None else r for x, r in zip(call.inputs, results)]

    def _zero_gradients(self, terms: _Terms) -> dict[Tensor, Tensor]:
        """A shard without weight still uses the parameters that it reaches, as its samples do on one device."""
        call = terms.call
        if not call.outputs or (
            terms.answers and not any(LossWeight(*answer.claim).weight for answer in terms.answers)
        ):
            return {}
        seen = walk_graph(call.outputs)
        wanted = {x for x in call.inputs if isinstance(x, Tensor)} if call.inputs else self._positions
        zeros = zero_gradients(seen, (leaf for leaf in seen.leaves if leaf in wanted and leaf in self._positions))
        for parameter, gradient in zeros.items() if call.accumulate_grad else ():
            if parameter.grad is None:
                parameter.grad = gradient
        return zeros

    def _grad(self, call: EngineCall, claim: LossWeight, reduce: bool, check: Any) -> tuple[Tensor | None, ...]:
        if self.replicated is not None and not self.replica.entangled and self.replica.joints.keys() <= self.replicated:
            terms = _Terms(call, claim, 1.0)
        else:
            terms = self._exchange_metadata(call, claim, None, look=False)
        if self.replicated is not None:
            terms.scale, terms.claim = 1.0, LossWeight(1)
        results = self._differentiate(terms)
        if not reduce:
            return tuple(results)
        own = [k for k, x in enumerate(call.inputs) if self.position(x) is not None]
        parts = [None if self._discards else results[k] for k in own]
        sums = self._sum(parts, [call.inputs[k] for k in own], terms.call.create_graph, check)
        if terms.scale not in (0, 1):
            results = [r if r is None or k in own else r / terms.scale for k, r in enumerate(results)]
        for k, total in zip(own, sums):
            results[k] = total
        if not call.allow_unreachable and any(result is None for result in results):
            if any(total is None for total in sums) and any(
                LossWeight(*answer.claim).weight for answer in terms.answers
            ):
                raise RuntimeError("A parameter was not used in the graph on any replica. Set `allow_unused=True`.")
            return tuple(torch.zeros_like(x) if r is None else r for x, r in zip(call.inputs, results))
        return tuple(results)

    def _sum(
        self, parts: Sequence[Tensor | None], like: Sequence[Tensor], differentiable: bool, check: Any = None
    ) -> list[Tensor | None]:
        """Sum gradients in one message. One that no replica has stays None."""
        if self.group.size == 1 or not parts:
            return list(parts)
        note = (check or ("", None), [k for k, part in enumerate(parts) if part is None])
        dense = [torch.zeros_like(x) if part is None else part.to_dense() for part, x in zip(parts, like)]
        if differentiable:
            sums, notes = all_reduce_gradients(self.replica, self.group, dense, note)
        else:
            sums = [part.detach().clone() for part in dense]  # the engine's results can share memory
            notes = self.group.all_reduce(sums, note)
        checks, missing = zip(*notes)
        if check is not None and any(value != check[1] and value == value for value in agreed(list(checks))):
            raise ValueError(
                "`hvp` got different vectors on different replicas. Random draws in a step differ by replica: draw the"
                " vectors from a `torch.Generator` that every replica seeds alike, or inside `optimizer.step`."
            )
        absent = set(missing[0]).intersection(*missing[1:])
        return [None if k in absent else total for k, total in enumerate(sums)]

    def _backward(self, call: EngineCall, claim: LossWeight, loop: bool, seen: Graph | None) -> None:
        reducer, counts = self.reducer, self.all_counts
        unusual = call.create_graph or self.replica.entangled or not loop or not reducer.has_forecast
        if (
            unusual
            or self.needs_metadata_exchange
            or self.window_size > 1
            or self.group.size == 1
            or not reducer.reduces_by_itself
        ):
            terms = self._exchange_metadata(call, claim, seen, look=unusual)
        else:
            if any_unread([claim]):  # only once, since every pass will be needs_metadata_exchange from now on
                claim = claim._replace(items=checked_items(float(self.replica.unread_items)))
            scale = float(claim.samples > 0) if self.summed else claim.weight / sum(counts)
            terms = _Terms(call, claim, scale, weight_is_provisional=True)

        outer = self._window
        window = outer or GradAccumulator(self.parameters, hold=reducer.reduces_by_itself)
        accumulates = loop and self.window_size > 1 and not self.reduces_every_batch
        if outer is None and accumulates and self.replica.hooks_run_everywhere and reducer.reduces_by_itself:
            window.spread = self.group.size
        terms.scale *= window.spread
        if loop:
            terms.inputs = []
        closes = (self.closes_window or not accumulates) if loop else outer is None
        if loop and self.window_size > 1:
            claims = [LossWeight(*answer.claim) for answer in terms.answers]
            terms.multiply(self._weights.admit(claims, terms.total, self.window_size))
        if accumulates:
            window.factor = self._weights.factor
        window.has_graph |= terms.call.create_graph
        self._window = None if closes else window
        if not closes:
            self._differentiate(replace(terms, scale=terms.scale * reducer.seed_factor))
            return
        try:
            sums = self._reduce(terms, window, loop)
        except Exception:
            take_gradients(self.parameters)  # a step that goes on must not be left with this replica's own part
            window.close(self.parameters, {})
            raise
        window.close(self.parameters, sums)
        if loop and self.closes_window and not accumulates and not is_one(self._weights.factor):
            put_gradients(self.parameters, scaled(take_gradients(self.parameters), self._weights.factor))

    def _reduce(self, terms: _Terms, window: GradAccumulator, loop: bool) -> dict[int, Tensor]:
        """Run the last pass of a window, and return the window's summed gradients by position."""
        reducer, claim = self.reducer, terms.claim
        orders = [answer.order for answer in terms.answers]
        if window.has_graph:
            self._differentiate(terms)
            parts = take_gradients(self.parameters)
            used = sorted(set().union(*self.group.all_gather_checked("a backward pass", list(parts))))
            sums = self._sum([parts.get(i) for i in used], [self.parameters[i] for i in used], True)
            return {i: total for i, total in zip(used, sums) if total is not None}

        # Sums inside the pass and early buckets share a channel, so they mix only if all replicas mix them alike.
        entangled = any(answer.joints or answer.entangled for answer in terms.answers)
        overlap = bool(terms.scale) and not (entangled and (None in orders or len(set(orders)) > 1))
        note = None
        if terms.weight_is_provisional:
            note = (tuple(claim), self.courier.pack() if self.courier else None)
        sums_by_position, notes = reducer.reduce(
            lambda: self._differentiate(replace(terms, scale=terms.scale * reducer.seed_factor)),
            [order for order in orders if order is not None],
            recurring=loop,
            overlap=overlap,
            note=note,
        )
        if terms.weight_is_provisional:
            claims = [LossWeight(*claim) for claim, _ in notes]
            weights = weights_of(claims, self.summed)
            self.needs_metadata_exchange |= any(claim.items is not None for claim in claims)
            if self.courier:
                self.courier.unpack([parcel for _, parcel in notes], weights)
            if not any(weights):
                return {}
            if not self.summed:
                window.factor = sum(self.all_counts) / sum(weights)
        return sums_by_position


def route(call: EngineCall) -> Any:
    """Hand a pass to the calling thread's replica, if it has one."""
    replica = current.replica
    if replica is None or replica.passes is None:
        return call.run()
    return replica.passes.handle(call)
