"""Taking over a replica's `backward` and `autograd.grad` calls, so that they give the global batch's derivatives.

Each replica starts a pass from its share of the loss, which may be zero, and the gradients are all-reduced. A plain
step knows its share and its buckets beforehand, and sends one header with the last bucket: see `_plain_backward`. Any
other pass begins with an exchange of metadata.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.autograd.accumulation import GradAccumulator, Gradients, WindowWeights, put_gradients, take_gradients
from lightning_dpx.autograd.all_reduce import all_reduce_copies, all_reduce_gradients
from lightning_dpx.autograd.backward_pass import BackwardPass
from lightning_dpx.autograd.graph import Graph, walk_graph
from lightning_dpx.autograd.loss.parts import SUMMED
from lightning_dpx.autograd.loss.usual import UsualLoss
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import AllReduceKey, LossReached, Replica, Step, current
from lightning_dpx.autograd.weights import LossWeight, Number, is_one, values_of
from lightning_dpx.compat.autograd import EngineCall, inside_torch_func
from lightning_dpx.compat.batched import is_batched, row_by_row
from lightning_dpx.compat.patches import assigned
from lightning_dpx.compat.taint import now_shared
from lightning_dpx.distributed.group import Group, checked
from lightning_dpx.profiler.timeline import count, innermost, phase


class BackwardInterceptor:
    """Decides which of one replica's backward passes are global, and runs those together with its peers."""

    def __init__(self, replica: Replica, reducer: Reducer, overhead_phase: str = "communication") -> None:
        """The work around a pass is charged to `overhead_phase`."""
        self.replica, self.reducer, self._overhead = replica, reducer, phase[overhead_phase]
        #: Whether any pass so far has needed an exchange of metadata. From then on, every pass has one.
        self.needs_metadata_exchange = False
        #: What the losses of plain steps are like, if they are read.
        self._usual_loss: UsualLoss | None = None
        self._via_lightning = self._all_derivatives_global = self._in_optimizer = False
        self._observer: Callable[[EngineCall], None] | None = None
        self.begin_step(Step())

    @property
    def group(self) -> Group:
        return self.replica.peers.gradient_group

    @property
    def parameters(self) -> list[Tensor]:
        return self.reducer.parameters

    @property
    def is_optimizing(self) -> bool:
        """Whether the optimizer's own code is running, and not a closure or a hook that it has called."""
        return self._in_optimizer and self.replica.stepping

    @property
    def is_alone(self) -> bool:
        return self.group.size == 1 and not self.replica.peers.run_on_all

    def can_vectorize(self) -> bool:
        """Whether no replica's graph holds an all-reduce, which could not send a vectorized pass's tensors."""
        if self.group.size == 1:
            return self.is_alone
        own = bool(self.replica.made_collective or self.replica.made_raw_collective or self.replica.all_reduces)
        return not any(self.group.all_gather_checked("`hvp` with `batched=True`", own))

    # What the mode says

    def begin_step(self, step: Step, samples: int | None = None) -> None:
        self.replica.begin_step(step, samples)
        #: Whether Lightning's own pass has run in this step, and whether one for the parameters has stayed local.
        self.made_loop_pass = self.made_local_pass = False
        self._graph_kept = self._global_graph_kept = False
        self._caught: str | None = None
        if step.opens_window:
            self._accumulator: GradAccumulator | None = None
            self._window_weights = WindowWeights()

    def require_metadata_exchange(self) -> None:
        self.needs_metadata_exchange = True

    def require_same_outcome(self) -> None:
        """After a step that has returned. If it caught an error from a pass, all replicas must have."""
        if caught := self._caught:
            self._caught = None
            self.group.barrier(f"the end of a step that caught `{caught}` from a backward pass")

    def release_graphs(self, of_gradients: bool) -> None:
        """Drop the graphs that this step has kept. Unless `of_gradients`, not while `.grad` still holds one."""
        if (self._graph_kept or self.replica.all_reduces) and not (self._accumulator and self._accumulator.has_graph):
            with_graph = {p: p.grad for p in self.parameters if p.grad is not None and p.grad.requires_grad}
            if of_gradients or not with_graph:
                for parameter, gradient in with_graph.items():
                    parameter.grad = gradient.detach()
                self.replica.all_reduces.clear()

    def via_lightning(self) -> AbstractContextManager[None]:
        """For a pass that Lightning's loop or `manual_backward` asks for."""
        return assigned(self, "_via_lightning", True)

    def all_derivatives_global(self) -> AbstractContextManager[None]:
        return assigned(self, "_all_derivatives_global", True)

    def in_optimizer(self) -> AbstractContextManager[None]:
        return assigned(self, "_in_optimizer", True)

    def in_closure(self) -> AbstractContextManager[None]:
        """The optimizer is running the user's code, whose derivatives are not its own."""
        self._global_graph_kept = False
        return assigned(self, "_in_optimizer", False)

    def observed_by(self, observer: Callable[[EngineCall], None] | None) -> AbstractContextManager[None]:
        """Call `observer` before each global pass, and before each that a hook makes outside `local()`."""
        return assigned(self, "_observer", observer)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have the calling thread work for this replica."""
        with assigned(_thread, "interceptor", self), assigned(current, "replica", self.replica):
            yield

    # Which passes are global

    def handle(self, call: EngineCall) -> Any:
        """Run a pass that the user's code has started: globally if it is about the parameters, otherwise as it is."""
        step = self.replica.step
        of_parameters = not call.inputs or any(self.reducer.position(x) is not None for x in call.inputs)
        is_loop_pass = self._via_lightning and step.automatic and call.accumulate_grad and not self.made_loop_pass
        if is_loop_pass and step.second_order:
            call = replace(call, retain_graph=True, create_graph=True)
        is_product = of_parameters and self._graph_kept and not call.create_graph and not self._via_lightning
        self._graph_kept |= of_parameters and call.create_graph
        count(products=is_product)
        with phase["hvp" if is_product else "backward"]:
            if current.local_depth or not (of_parameters and self.replica.stepping):
                if self._observer and not current.local_depth and (of_parameters or inside_torch_func()):
                    self._observer(call)
            elif not call.accumulate_grad:
                if self._is_global_grad():
                    return row_by_row(self.run, call) if is_batched(call) and not self.is_alone else self.run(call)
            elif step.training:
                graph = None if self._via_lightning or call.inputs or self.group.size == 1 else walk_graph(call.outputs)
                if graph is None or graph.all_reduces or self.may_reach_parameters(graph):
                    if current.rehearsing:
                        raise LossReached(call.outputs[0])
                    self._global_graph_kept |= call.create_graph
                    return self.run(call, is_loop_pass=is_loop_pass, graph=graph)
            self.made_local_pass |= of_parameters or inside_torch_func()
            with self._on_this_thread():
                return call.run()

    def _is_global_grad(self) -> bool:
        """Whether an `autograd.grad` for the parameters is. One in the module's `backward` stands for the loop's
        pass."""
        step = self.replica.step
        for_optimizer = self._in_optimizer or (self._via_lightning and step.second_order)
        by_option = step.global_derivatives == "all" or (step.global_derivatives == "optimizer" and for_optimizer)
        return (
            by_option or self._all_derivatives_global or self._global_graph_kept or bool(self.replica.peers.run_on_all)
        )

    def may_reach_parameters(self, graph: Graph) -> bool:
        return graph.has_hidden_part or any(self.reducer.position(leaf) is not None for leaf in graph.leaves)

    def join_loop_pass(self) -> None:
        """Take part in Lightning's backward pass without a loss of one's own."""
        keeps_graph = self.replica.step.second_order
        self._graph_kept |= keeps_graph
        with phase["backward"]:
            self.run(EngineCall((), (), keeps_graph, keeps_graph, (), True, True), LossWeight(0), is_loop_pass=True)

    def run(
        self,
        call: EngineCall,
        weight: LossWeight | None = None,
        *,
        is_loop_pass: bool = False,
        graph: Graph | None = None,
        **grad_options: Any,
    ) -> Any:
        """One global pass, by default with the weight of this replica's loss. `grad_options` are those of `_grad`."""
        if weight is None and (run_on_all := self.replica.peers.run_on_all):
            return run_on_all(call)
        if self._observer is not None:
            self._observer(call)
        self.made_loop_pass |= is_loop_pass
        loss = (
            None
            if weight or self.group.size == 1 or grad_options.get("replicated") is not None
            else self.replica.loss_behind(call)
        )
        weight = weight or self.replica.loss_weight
        if self.group.size == 1 and weight.items is None and not (self._accumulator or self._window_weights.by_items):
            return call.run() if call.outputs else None
        part = BackwardPass(self.replica, self.reducer, call, weight, innermost(), loss)
        charged_apart = self.group.size > 1 and part.phase is not phase["hvp"]
        with self._on_this_thread(), self._overhead if charged_apart else part.phase:
            try:
                if not call.accumulate_grad:
                    return self._grad(part, **grad_options)
                self._backward(part, is_loop_pass, graph)
                return now_shared(lambda: [parameter.grad for parameter in self.parameters])
            except Exception as error:
                self._caught = type(error).__name__
                raise

    def _on_this_thread(self) -> AbstractContextManager[Any]:
        """Autograd's one thread for each GPU knows no replica, and would deadlock two that share a GPU."""
        if self.replica.device.type == "cpu" or self.group.size == 1:
            return nullcontext()
        return torch.autograd.set_multithreading_enabled(False)

    def _exchange_metadata(
        self, part: BackwardPass, graph: Graph | None, needs_graph: bool, header: Any = None
    ) -> BackwardPass:
        part = part.exchange_metadata(graph, needs_graph, header)
        weights = [each.weight for each in part.metadata]
        self.reducer.vet(part.call, weights, self.replica.peers.counts, self._via_lightning)
        self._graph_kept |= part.call.create_graph
        weighted = any(weight.items is not None for weight in weights)
        self.needs_metadata_exchange |= (
            weighted or part.call.create_graph or any(m.made_collective for m in part.metadata)
        )
        return part

    # `backward`

    def _backward(self, part: BackwardPass, is_loop_pass: bool, graph: Graph | None) -> None:
        reducer, replica = self.reducer, self.replica
        unplanned = not is_loop_pass or not reducer.has_forecast or part.call.create_graph or replica.made_collective
        usual = replica.step.window_size == 1 and self.group.size > 1 and reducer.reduces_by_itself
        if usual and not (unplanned or self.needs_metadata_exchange) and (self._usual_loss or not replica.reads_losses):
            return self._plain_backward(part)
        part = self._exchange_metadata(part, graph, unplanned)
        if is_loop_pass and replica.reads_losses and not self.needs_metadata_exchange:
            outlines, samples = zip(*((each.outline, each.weight.samples) for each in part.metadata))
            self._usual_loss = UsualLoss.of(outlines, samples)
            self.needs_metadata_exchange = any(each.made_raw_collective for each in part.metadata)
        return self._agreed_backward(part, is_loop_pass)

    def _plain_backward(self, part: BackwardPass) -> None:
        """Lightning's one pass of an ordinary step, with no message before it."""
        replica, peers, weight = self.replica, self.replica.peers, part.weight
        if weight.is_unread and not self._usual_loss:  # this waits for the GPU, but later passes are agreed ones
            weight = weight._replace(items=float(replica.on_device(weight)))
        # The share is provisional: it assumes that every replica has a loss, and that the loss is the usual one.
        samples, summed = sum(peers.gradient_counts), replica.summed
        value: float | None = weight.value
        ratio: Number = 1.0
        if usual := self._usual_loss:
            summed, (value, ratio) = usual.name == SUMMED, self._weigh_usual_loss(part, usual)
            weight = weight if value else LossWeight(0)
        own = replace(part, scale=float(weight.samples > 0) if summed else weight.value / samples, ratios=[ratio])
        accumulator, factor = GradAccumulator(self.parameters), self._factor_afterwards(own)
        with self._undone_on_error(accumulator):
            header = weight, value, peers.headers and peers.headers.pack()
            backward = (lambda: None) if value is None else (lambda: own.run(factor))
            sums, said = self.reducer.reduce(
                peers, backward, factor, not own.is_weightless, header=header, batches=replica.step.has_random_shards
            )
            weights, values, headers = zip(*said)
            self.needs_metadata_exchange |= any(weight.items is not None for weight in weights) or None in values
            values = values if usual else tuple(values_of(weights, summed))
            if peers.headers and None not in values:
                peers.headers.unpack(headers, values)
        total = samples if usual and usual.per_sample is None else sum(filter(None, values))
        correction = 1.0 if summed or not total else samples / total
        if None in values:
            return self._catch_up(part, accumulator, sums, values, header[2], correction, summed)
        return accumulator.close(self.parameters, sums if any(values) else {}, correction)

    def _weigh_usual_loss(self, part: BackwardPass, usual: UsualLoss) -> tuple[float | None, Number]:
        """What the loss weighs, counted in samples, and that over its samples. None if it has to wait for
        `_catch_up`."""
        replica, samples, counts = self.replica, part.weight.samples, self.replica.peers.gradient_counts
        value = usual.weight_of(part.loss, samples, len(set(counts) - {0}) == 1) if samples else 0.0
        value = None if replica.made_raw_collective else value  # its backward pass may wait for the others'
        if usual.per_sample is None:
            loss = part.loss if value else None
            return value, usual.device_ratio(loss, self.group, replica.device, samples / sum(counts))
        return value, value / samples if value else 1.0

    def _catch_up(
        self,
        part: BackwardPass,
        accumulator: GradAccumulator,
        sums: Gradients,
        values: Sequence[float | None],
        header: Any,
        correction: float,
        summed: bool,
    ) -> None:
        """After a plain pass that some replicas have sat out, because their loss was not the usual one."""
        done = [rank for rank, value in enumerate(values) if value]
        if values[self.group.rank] is not None:
            part = replace(part, call=replace(part.call, outputs=(), grad_outputs=()))
        part = self._exchange_metadata(part, None, False, header)
        counts = [each.weight.samples for each in part.metadata]
        share = sum(counts[rank] / part.total if part.shares is None else part.shares[rank] for rank in done)
        accumulator.close(
            self.parameters, sums if done else {}, share * correction / (len(done) if summed and done else 1)
        )
        self._agreed_backward(part, is_loop_pass=True)

    def _agreed_backward(self, part: BackwardPass, is_loop_pass: bool) -> None:
        """Any other pass, for which the replicas know each other's weights."""
        step, reducer, window_weights, outer = self.replica.step, self.reducer, self._window_weights, self._accumulator
        in_window = is_loop_pass and step.window_size > 1
        accumulates = in_window and not step.reduces_every_batch
        accumulator = outer or GradAccumulator(self.parameters if reducer.reduces_by_itself else ())
        if part.call.create_graph:
            accumulator.note_graph()
        factor = 1.0 if accumulator.has_graph else self._factor_afterwards(part)
        accumulator.set_factor(self.parameters, factor)
        if is_loop_pass:
            part = replace(part, inputs=())
        if in_window:
            batch_weight = window_weights.add_batch(
                [each.weight for each in part.metadata], part.total, step.window_size
            )
            part = replace(part, scale=part.scale * batch_weight) if not part.is_weightless else part
        if (accumulates and not step.closes_window) if is_loop_pass else outer:
            self._accumulator = accumulator
            part.run(factor)
            # So that what a hook adds to `.grad` before the next batch counts once, on however many ranks it runs.
            accumulator.set_factor(self.parameters, 1 / self.group.size if self.replica.hooks_run_everywhere else 1.0)
            return
        self._accumulator = None
        with self._undone_on_error(accumulator):
            sums = self._reduce(part, factor, accumulator.has_graph, is_loop_pass)
        accumulator.close(self.parameters, sums, window_weights.factor if accumulates else 1.0)
        if in_window and step.closes_window and not accumulates and not is_one(window_weights.factor):
            put_gradients(self.parameters, take_gradients(self.parameters), window_weights.factor)

    def _factor_afterwards(self, part: BackwardPass) -> float:
        """How much of the replica's share is applied to its gradients after the pass, and not to its loss before.

        If that is all of it, backward hooks see the gradient of the replica's own loss, as under torch's DDP. Where
        gradients cross between replicas inside the pass it has to be the same for all, and is an equal share.
        """
        crossing = part.has_collectives or self.replica.made_raw_collective
        if not self.reducer.reduces_by_itself:
            return 1 / self.group.size
        if isinstance(part.scale, Tensor) or not part.scale or crossing or part.weight.items is not None:
            return 1.0 if self.replica.summed else 1 / self.group.size
        return part.scale

    @contextmanager
    def _undone_on_error(self, accumulator: GradAccumulator) -> Iterator[None]:
        """A step that catches the error must not be left with this replica's own part of the gradients."""
        try:
            yield
        except Exception:
            take_gradients(self.parameters)
            accumulator.close(self.parameters, {})
            raise

    def _reduce(self, part: BackwardPass, factor: float, differentiable: bool, is_loop_pass: bool) -> Gradients:
        """Run the last pass of a window, and return the window's summed gradients."""
        if differentiable:
            part.run(factor)
            own = take_gradients(self.parameters)
            used = sorted(set().union(*self.group.all_gather_checked("a backward pass", list(own))))
            sums = self._all_reduce([own.get(i) for i in used], [self.parameters[i] for i in used], True)
            return {i: total for i, total in zip(used, sums) if total is not None}
        # Buckets and all-reduces inside the pass share a channel, so they mix only if all replicas mix them alike.
        orders = [each.order for each in part.metadata]
        overlap = not part.is_weightless and not (part.has_collectives and (None in orders or len(set(orders)) > 1))
        known = [order for order in orders if order is not None]
        step, peers = self.replica.step, self.replica.peers
        tells_noise = is_loop_pass and step.has_random_shards and not part.has_collectives
        batches = (1 if step.reduces_every_batch else step.window_size) * tells_noise
        return self.reducer.reduce(
            peers, lambda: part.run(factor), factor, overlap, known, is_loop_pass, None, batches
        )[0]

    # `autograd.grad`

    def _grad(
        self,
        part: BackwardPass,
        reduce: bool = True,
        replicated: Collection[AllReduceKey] | None = None,
        vectors_fingerprint: list[float] | None = None,
        rows: int = 0,
    ) -> tuple[Tensor | None, ...]:
        """With `reduce=False`, this replica's weighted part alone.

        For a Hessian-vector product, `replicated` holds the all-reduces that the vectors come to first, and the
        replicas compare the fingerprint. With `rows`, it is for that many vectors, and meets no all-reduce on its way.
        """
        replica, call = self.replica, part.call
        if replicated is None or replica.made_collective or not replica.all_reduces.keys() <= set(replicated):
            part = self._exchange_metadata(part, None, needs_graph=False)
        if replicated is not None:
            part = replace(part, scale=1.0, weight=LossWeight(1))
        with replica.skipping(replicated or ()):
            results = part.run()
        if not reduce:
            return tuple(results)
        own = [k for k, x in enumerate(call.inputs) if self.reducer.position(x) is not None]
        terms = [None if part.drops_gradients else results[k] for k in own]
        like = [call.inputs[k].expand(rows, *call.inputs[k].shape) if rows else call.inputs[k] for k in own]
        sums = self._all_reduce(terms, like, part.call.create_graph, vectors_fingerprint)
        if not (part.is_weightless or is_one(part.scale)):
            results = [r if r is None or k in own else r / part.scale for k, r in enumerate(results)]
        for k, total in zip(own, sums):
            results[k] = total
        if call.allow_unreachable:
            return tuple(results)
        if part.metadata and part.total and any(total is None for total in sums):
            raise RuntimeError("A parameter was not used in the graph on any replica. Set `allow_unused=True`.")
        return tuple(torch.zeros_like(x) if r is None else r for x, r in zip(call.inputs, results))

    def _all_reduce(
        self, terms: Sequence[Tensor | None], like: Sequence[Tensor], differentiable: bool, fingerprint: Any = None
    ) -> list[Tensor | None]:
        """All-reduce gradients in one message. One that no replica has stays None."""
        if self.group.size == 1 or not terms:
            return list(terms)
        header = (("`hvp`" if fingerprint else "", fingerprint), [k for k, term in enumerate(terms) if term is None])
        dense = [torch.zeros_like(x) if term is None else term.to_dense() for term, x in zip(terms, like)]
        if differentiable:
            sums, headers = all_reduce_gradients(self.replica, dense, header)
        else:
            sums, headers = all_reduce_copies(self.group, dense, header)  # the engine's results can share memory
        fingerprints, missing = zip(*headers)
        if fingerprint and len(set(map(repr, checked(fingerprints)))) > 1:  # as text, so that NaN equals itself
            raise ValueError(
                "`hvp` got different vectors on different replicas. Random draws in a step differ by replica: draw the"
                " vectors from a `torch.Generator` that every replica seeds alike, or inside `optimizer.step`."
            )
        absent = set(missing[0]).intersection(*missing[1:])
        return [None if k in absent else total for k, total in enumerate(sums)]


class _Thread(threading.local):
    """The interceptor of the replica that the calling thread works for."""

    interceptor: BackwardInterceptor | None = None


_thread = _Thread()


def current_interceptor() -> BackwardInterceptor | None:
    return _thread.interceptor


def route(call: EngineCall) -> Any:
    """Hand a pass to the calling thread's replica, if it has one."""
    return _thread.interceptor.handle(call) if _thread.interceptor else call.run()
