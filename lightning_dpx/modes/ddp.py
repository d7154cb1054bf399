"""DDP: a process for each device."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_dpx._private import loops
from lightning_dpx._private import trainer as inside
from lightning_dpx._private.metrics import forget_computed, metrics_in, synced_in_one_message
from lightning_dpx._private.modules import shared_state
from lightning_dpx.batching.randomness import Streams
from lightning_dpx.batching.seat import Seat
from lightning_dpx.gradients import drift
from lightning_dpx.gradients.compression import COMPRESSORS
from lightning_dpx.gradients.processes import world
from lightning_dpx.gradients.reducer import Reducer
from lightning_dpx.gradients.replica import Claim, Replica, weights_of
from lightning_dpx.modes import lifeline
from lightning_dpx.modes.base import Closure
from lightning_dpx.modes.buffers import Buffers
from lightning_dpx.modes.filler import leaving_no_trace
from lightning_dpx.modes.journal import ProcessJournal
from lightning_dpx.modes.predictions import collect
from lightning_dpx.modes.replicated import Replicated, loss_of, with_value
from lightning_dpx.modes.stopping import Stopping

T = TypeVar("T")

# Evaluation sends no headers, so the ranks confer this often to learn of SIGTERM.
_CONFER_EVERY = 16


class DDP(Replicated):
    name = "ddp"
    multiprocess = True
    journal: ProcessJournal

    _compressor: Any = None
    _broken = False

    def open(self) -> None:
        with isolate_rng():  # Lightning reseeds here, which would change the shuffle from one device's
            self.strategy.setup_distributed()
        self.world = world(inside.process_timeout(self.strategy))
        rank = self.world.rank
        self.streams = Streams(self.device, rank)
        self.seat = Seat(self.world.size, range(rank, rank + 1), self.world, self.streams)
        self.journal = ProcessJournal(self.world, self.module, self.device)
        self._compressor = self.options.compression and COMPRESSORS[self.options.compression](self.world)
        self._buffers: Buffers | None = None
        self._stopping = Stopping(self.trainer, rank, self.world.size)
        self._batch = ExitStack()
        self._take_back: Callable[[], None] | None = None
        self._sigterm = False
        #: Whether some rank logs synchronized step values after the step's last header: this one; any.
        self._logs_late = self._anyone_logs_late = False
        self._evaluated, self._evaluation_logs, self._had_logs = 0, False, False
        super().open()
        self.passes.courier = self
        self.cleanup.callback(self.streams.switch, own=False)
        self.cleanup.enter_context(synced_in_one_message())
        self.cleanup.enter_context(inside.sigterm_only_noted(self.trainer, lambda: setattr(self, "_sigterm", True)))
        if self.strategy.local_rank and isinstance(self.strategy.cluster_environment, LightningEnvironment):
            self.cleanup.enter_context(lifeline.tied_to_parent(rank))

    def _make_replica(self) -> Replica:
        replica = Replica(self.device, self.world)
        replica.module = self.module
        return replica

    def _make_reducer(self) -> Reducer:
        if not self._compressor:
            return Reducer(self.world, self.options.bucket_cap_bytes)
        if self.options.compression == "powersgd" and getattr(self.strategy.precision_plugin, "scaler", None):
            raise ValueError(
                'You set `DPXStrategy(compression="powersgd")` and `precision="16-mixed"`, but an overflow would stay'
                ' in the error that PowerSGD carries over. Use `precision="bf16-mixed"`, or `compression="bf16"`.'
            )
        cap = self.options.bucket_cap_bytes if self._compressor.overlaps else None
        return Reducer(self.world, cap, self._compressor)

    def _shared_parameters(self) -> list[Tensor]:
        return shared_state(self.module, self.module.named_parameters())

    def _parameters(self) -> list[Tensor]:
        own = set(self.module.parameters()) - set(self._shared_parameters())
        return [parameter for parameter in super()._parameters() if parameter not in own]

    def place_module(self) -> None:
        super().place_module()
        state = [*self._shared_parameters(), *shared_state(self.module, self.module.named_buffers())]
        if len(set(self.world.meet("the start", hash(tuple(tensor.shape for tensor in state))))) > 1:
            raise RuntimeError("The ranks have built modules of different shapes. Build the same module on every rank.")
        self.world.copy_from(0, state)

    def start(self) -> None:
        super().start()
        self._hooks_transfer = inside.overrides_transfer(self.trainer)
        self._buffers = Buffers(self.module, self.world, on_host=self.device.type == "cpu" and self.fitting)
        if self._compressor and self.fitting:
            self._compressor.load_state_dict(self.bookmark.loaded.get(self.options.compression or "", []), self.device)

    def fail(self, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException):
            self._broken = True
            lifeline.explain(exception, self.strategy.global_rank)
            lifeline.end_children_at_exit(inside.child_processes(self.strategy))

    def state_dict(self) -> dict[str, Any]:
        with self.streams.using(own=False):
            state = super().state_dict()
        if self._compressor and self.peers:
            state[self.options.compression or ""] = self._compressor.state_dict()
        return state

    # What rides in a header

    def pack(self) -> Any:
        assert self._buffers is not None
        changed = self._buffers.news() if self.trainer.training else None
        flags = self._sigterm, self._stopping.wanted, self._logs_late
        return self.journal.pack(), changed, self.streams.shared_checksum(), *flags

    def unpack(self, parcels: list[Any], weights: list[float]) -> None:
        assert self._buffers is not None
        logs, changed, checksums, sigterms, stops, late = zip(*parcels)
        self._had_logs = self.journal.unpack(
            loops.active_results(self.trainer), list(logs), weights, self.passes.summed
        )
        if self.trainer.training:
            self._buffers.hear(changed)
        self._anyone_logs_late |= any(late)
        if len(set(checksums)) > 1:
            self.streams.realign(lambda states: self.world.copy_from(0, states))
        if any(stops):
            self._stopping.agree()
        if any(sigterms):
            inside.agree_on_sigterm(self.trainer)

    def _confer(self, doing: str) -> None:
        """A header with no gradients."""
        claims, parcels = zip(*self.world.meet(doing, (tuple(self.replica.claim), self.pack())))
        uniform = len({items is None for _, items in claims}) == 1
        weights = weights_of(
            [Claim(samples, items if uniform else None) for samples, items in claims], self.passes.summed
        )
        self.unpack(list(parcels), weights)

    # Batches

    def begin_epoch(self) -> bool:
        restored = super().begin_epoch()
        self.streams.reseed(self.trainer.current_epoch)
        return restored

    def begin_batch(self, tree: Any) -> list[Any]:
        assert self._buffers is not None
        batches = super().begin_batch(tree)
        self.journal.samples = self.counts[self.world.rank]
        self.streams.switch(own=self._hooks_transfer or not self.trainer.training)
        if self.trainer.training:
            self.replica.counts = self.passes.all_counts = self.counts
            if self.options.ddp.get("broadcast_buffers", True):
                self._buffers.before_step(self.counts)
            if self.replica.filler:
                muted, self._take_back = leaving_no_trace(self.trainer, inside.wants_sync_batchnorm(self.strategy))
                self._batch.enter_context(muted)
        elif not all(self.counts):
            self._batch.callback(forget_computed, metrics_in([self.module]))
            # A rank with no samples sits this batch out, and the others' collective calls go on without it.
            if group := self.world.subgroup(tuple(rank for rank, samples in enumerate(self.counts) if samples)):
                self.replica.group = self.passes.reducer.group = group
                self.replica.counts = tuple(filter(None, self.counts))
                self.passes.courier = None
                self._batch.enter_context(group.as_default())
        else:
            self.replica.counts = self.counts
        return batches

    def transferred(self, batch: Any) -> None:
        if self.trainer.training and not self.replica.stepping:
            self.streams.switch(own=False)

    def _track(self, parameters: list[Tensor]) -> None:
        if self.trainer.training and (known := set(self.passes.parameters)):
            self.world.copy_from(0, [parameter for parameter in parameters if parameter not in known])
        super()._track(parameters)

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.streams.switch(own=True)
        return super().step(name, args, kwargs)

    def end_batch(self) -> None:
        self._batch.close()
        self._take_back = None
        self.replica.group = self.passes.reducer.group = self.world
        self.replica.counts, self.replica.items = (1,) * self.world.size, None
        self.passes.courier = self
        if self.trainer.training:
            self.streams.switch(own=False)
        super().end_batch()

    def _end_step(self, name: str, output: Any) -> None:
        if name != "training_step":
            self.outputs = [output]
        elif self.passes.automatic:
            loss = loss_of(output)
            self.journal.offer_loss(None if loss is None else loss.detach() / self.passes.window_size)
        else:
            self._confer("the end of its step")
            self._leave_step()
        super()._end_step(name, output)

    def _leave_step(self) -> None:
        self.streams.switch(own=False)
        if self._take_back:
            self._take_back()

    def end_closure(self, loss: Any) -> Any:
        super().end_closure(loss)
        if self.passes.automatic:
            self._leave_step()
            return self.journal.loss
        self.journal.offer_loss(None if loss is None else torch.as_tensor(loss, device=self.device))
        self._confer("the end of the optimizer's closure")
        self.streams.switch(own=False)
        return with_value(loss, self.journal.loss)

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        self.streams.switch(own=False)
        result = super()._update(optimizer, step, closure)
        self.streams.switch(own=not self.module.automatic_optimization)
        return result

    def _run_closure(self, closure: Closure) -> Any:
        self.streams.switch(own=True)
        return super()._run_closure(closure)

    def settle_batch(self, results: Any) -> None:
        if not self.trainer.training:
            if self._evaluation_logs or self._evaluated % _CONFER_EVERY == 0:
                self._confer("the end of a batch")
                self._evaluation_logs |= self._had_logs
            self.journal.drop_unsent()
            self._evaluated += 1
            return
        if self._anyone_logs_late or self._training_batches == 1:
            self._confer("the end of a batch")
            self._anyone_logs_late |= self._had_logs
        self._logs_late |= self.journal.drop_unsent()
        if drift.is_due(self._training_batches):
            self._check_weights()

    def _check_weights(self) -> None:
        if not inside.averages_models(self.strategy):
            drift.check(self.world, self.passes.parameters, "weights")

    def settle_stopping(self) -> None:
        self._stopping.settle()

    def skip_rest_of_epoch(self) -> None:
        self._stopping.require_all("`on_train_batch_start` returned -1")

    def end_epoch(self) -> None:
        self._confer("the end of an epoch's training")
        self._check_weights()

    def begin_evaluation(self) -> None:
        assert self._buffers is not None
        self._evaluated = 0
        self._buffers.before_evaluation()

    def end_evaluation(self) -> None:
        self.streams.switch(own=False)

    def collect(self, predictions: list[Any], holders: list[int]) -> list[Any]:
        return collect(self.world, predictions, holders)

    # The strategy's view of other replicas

    @property
    def peers(self) -> Replica | None:
        """None after a failure, since a callback that saves a checkpoint then would wait for the others forever."""
        failed = self._broken or (self.trainer.interrupted and not self.trainer.received_sigterm)
        return None if failed or self.replica.group.size == 1 else self.replica

    def broadcast(self, value: T, source: int) -> T:
        if self.peers is None:
            return value
        box = [value]
        dist.broadcast_object_list(box, source)
        return box[0]
