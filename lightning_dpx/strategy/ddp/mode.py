"""DDP: a process for each device."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_dpx.autograd.accumulation import Number
from lightning_dpx.autograd.compression import COMPRESSORS
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import LossWeight, Replica, all_gather_weights, any_unread, weights_of
from lightning_dpx.compat import loops
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.distributed import calls_made, default_store
from lightning_dpx.compat.metrics import forget_computed, metrics_in
from lightning_dpx.compat.modules import shared_state
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.rng import RNGStates
from lightning_dpx.data.shards import Shards
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.strategy import metric_sync
from lightning_dpx.strategy.ddp import exits as lifeline
from lightning_dpx.strategy.ddp.buffers import Buffers
from lightning_dpx.strategy.ddp.dummy_batch import leaving_no_trace
from lightning_dpx.strategy.ddp.predictions import collect
from lightning_dpx.strategy.ddp.stopping import Stopping
from lightning_dpx.strategy.ddp.watchdog import Watchdog
from lightning_dpx.strategy.logs import ProcessLogReducer
from lightning_dpx.strategy.mode import Closure
from lightning_dpx.strategy.replicated import Replicated, loss_of, with_value

T = TypeVar("T")

# Evaluation sends no headers, so the ranks confer this often to learn of SIGTERM.
_CONFER_EVERY = 16


class Flags(NamedTuple):
    """What a header says of its rank. Each holds for all ranks once any has said it."""

    sigterm: bool
    requeue: bool
    should_stop: bool
    validation_is_due: bool
    #: It logs step values after the step's last header.
    logs_late: bool
    #: Its evaluation steps make collective calls.
    evaluation_communicates: bool


class DDP(Replicated):
    name = "ddp"
    multiprocess = True
    logs: ProcessLogReducer

    _compressor: Any = None
    _broken = False

    def open(self) -> None:
        with isolate_rng():  # Lightning reseeds here, which would change the shuffle from one device's
            self.strategy.setup_distributed()
        world = ProcessGroup.of(range(dist.get_world_size()), inside.process_timeout(self.strategy))
        assert world is not None
        self.world, rank = world, world.rank
        store = dist.PrefixStore(world.broadcast_object(f"dpx/{uuid.uuid4().hex}", 0), default_store())
        self.rng = RNGStates(self.device, rank)
        self.context = ShardContext(self.world.size, range(rank, rank + 1), self.world, self.rng)
        self.logs = ProcessLogReducer(self.world, self.module, self.device)
        self._compressor = self.options.compression and COMPRESSORS[self.options.compression](self.world)
        self._buffers: Buffers | None = None
        self._stopping = Stopping(self.trainer, world, store)
        self._watchdog = Watchdog(world, store, self._stopping.post_progress)
        self.cleanup.callback(self._leave_group)
        self._batch = ExitStack()
        self._take_back: Callable[[], None] | None = None
        self._sigterm = self._requeue_signal = self.validation_is_due = False
        #: Whether evaluation steps make collective calls: this rank's; any rank's.
        self._communicates = self._anyone_communicates = False
        #: Whether this rank has sat out an evaluation batch without telling the others.
        self._sat_out = False
        #: Whether some rank logs synchronized step values after the step's last header: this one; any.
        self._logs_late = self._anyone_logs_late = False
        self._evaluated, self._evaluation_logs, self._had_logs = 0, False, False
        super().open()
        self.passes.courier = self
        self.cleanup.callback(self.rng.switch, own=False)
        self.cleanup.enter_context(inside.sigterm_only_noted(self.trainer, lambda: setattr(self, "_sigterm", True)))
        if self.strategy.local_rank and isinstance(self.strategy.cluster_environment, LightningEnvironment):
            self.cleanup.enter_context(lifeline.tied_to_parent(rank))

    def _leave_group(self) -> None:
        try:
            if self.peers:
                self.world.where = ""
                self.world.all_gather_checked(
                    "the end of the run"
                )  # so that no rank hangs up while another still reads from it
        except RuntimeError as error:
            self.fail(error)
            raise
        finally:
            self._watchdog.close()
            for group in self.world.with_subgroups() if self._broken else ():
                group.disconnect(shared_too=False)  # or destroying it would wait for its unfinished calls
            self.world.close()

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
        if len(set(self.world.all_gather_checked("the start", hash(tuple(tensor.shape for tensor in state))))) > 1:
            raise RuntimeError("The ranks have built modules of different shapes. Build the same module on every rank.")
        self.world.broadcast_tensors(0, state)

    def start(self) -> None:
        super().start()
        self._hooks_transfer = inside.overrides_transfer(self.trainer)
        self._buffers = Buffers(self.module, self.world, on_host=self.device.type == "cpu" and self.fitting)
        if self._compressor and self.fitting:
            self._compressor.load_state_dict(self.resume.loaded.get(self.options.compression or "", []), self.device)

    def fail(self, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException):
            self._broken = True
            lifeline.explain(exception, self.strategy.global_rank, self._watchdog.verdict())
            lifeline.end_children_at_exit(inside.child_processes(self.strategy))

    def state_dict(self) -> dict[str, Any]:
        with self.rng.using(own=False):
            state = super().state_dict()
        if self._compressor and self.peers:
            state[self.options.compression or ""] = self._compressor.state_dict()
        return state

    def from_all_ranks(self, value: Any) -> list[Any]:
        """On rank 0, which writes the checkpoint. A rank that has lost its peers has only its own."""
        if self.peers is None:
            return [value]
        self.world.all_gather_checked("`save_checkpoint`")
        if self.world.rank:
            self.world.send(value, 0)
        return [value, *(self.world.receive(rank) for rank in range(1, self.world.size) if not self.world.rank)]

    def own_random_state(self) -> Any:
        return self.rng.own_state()

    def load_own_random_state(self, saved: Any) -> None:
        if isinstance(saved, dict):
            self.rng.load_own_state(saved)

    def _note_requeue_signal(self) -> None:
        self._requeue_signal = True

    def requeue_if_asked(self) -> None:
        if self.requeue_asked:
            super().requeue_if_asked()
            self._requeue_signal = False  # SLURM signals every rank, and they have now answered for all

    # What rides in a header

    def pack(self) -> Any:
        assert self._buffers is not None
        changed = self._buffers.news() if self.trainer.training else None
        flags = Flags(
            self._sigterm,
            self._requeue_signal,
            self._stopping.wanted,
            self.trainer.training and inside.validation_time_has_come(self.trainer),
            self._logs_late,
            self._communicates,
        )
        return self.logs.pack(), changed, self.rng.shared_checksum(), tuple(flags)

    def unpack(self, parcels: list[Any], weights: Sequence[Number]) -> None:
        assert self._buffers is not None
        logs, changed, checksums, flags = zip(*parcels)
        anyone = Flags(*map(any, zip(*flags)))
        self._had_logs = self.logs.unpack(loops.active_results(self.trainer), list(logs), weights, self.passes.summed)
        if self.trainer.training:
            self._buffers.hear(changed)
        self._anyone_logs_late |= anyone.logs_late
        self._anyone_communicates |= anyone.evaluation_communicates
        self.requeue_asked |= anyone.requeue
        self.validation_is_due = anyone.validation_is_due
        if len(set(checksums)) > 1:
            self.rng.realign(lambda states: self.world.broadcast_tensors(0, states))
        if anyone.should_stop:
            self._stopping.agree()
        if anyone.sigterm:
            inside.agree_on_sigterm(self.trainer)

    def _confer(self, doing: str) -> None:
        """A header with no gradients."""
        said, parcels = zip(*self.world.all_gather_checked(doing, (tuple(self.replica.claim), self.pack())))
        uniform = len({items is None for _, items in said}) == 1
        claims = [LossWeight(samples, items if uniform else None) for samples, items in said]
        weights: Sequence[Number] = weights_of(claims, self.passes.summed)
        if any_unread(claims):
            weights = all_gather_weights(self.replica, self.world, claims[self.world.rank]).unbind()
        self.unpack(list(parcels), weights)

    # Batches

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.rng.reseed(self.trainer.current_epoch)
        assert self._buffers is not None
        self._buffers.after_hooks()

    def _take(self, shards: Shards) -> None:
        """A shard of evaluation that has come out as None is sat out. The others need to know of that only if their
        steps make collective calls, and telling them would have every batch wait for the slowest rank."""
        super()._take(shards)
        stage, number = inside.batch_in_progress(self.trainer)
        self.world.where = f" in {stage} batch {number}"
        if not shards.counts_are_planned:
            return
        empty = bool(self.batches) and self.batches[0] is None
        self.batches = [] if empty else self.batches
        if self._anyone_communicates or not self._evaluated:
            self.counts = tuple(
                self.world.all_gather_checked("the next batch", 0 if empty else self.counts[self.world.rank])
            )
        else:
            self._sat_out |= empty

    def begin_batch(self, tree: Any) -> list[Any]:
        assert self._buffers is not None
        batches = super().begin_batch(tree)
        self.logs.samples = self.counts[self.world.rank]
        self.rng.switch(own=self._hooks_transfer or not self.trainer.training)
        self._follow_parameters()
        if all(self.counts) or not any(self.counts):
            self.replica.counts = self.counts if any(self.counts) else self.replica.counts
        elif self.trainer.training:
            self.replica.counts = self.counts
            if self.replica.filler:
                muted, self._take_back = leaving_no_trace(self.trainer, inside.wants_sync_batchnorm(self.strategy))
                self._batch.enter_context(muted)
        else:
            self._leave_out_empty_ranks()
        if self.trainer.training and any(self.counts):
            self.passes.all_counts = self.counts
            if self.options.ddp.get("broadcast_buffers", True):
                self._buffers.before_step(self.counts)
        return batches

    def _leave_out_empty_ranks(self) -> None:
        """A rank with no samples sits an evaluation batch out, and the others' collective calls go on without it."""
        metrics = self._metrics()
        self._batch.callback(forget_computed, metrics)
        self._batch.callback(metric_sync.align_windows, self.world, metrics)
        if group := self.world.subgroup(tuple(rank for rank, samples in enumerate(self.counts) if samples)):
            self.replica.group = self.passes.reducer.group = group
            self.replica.counts = tuple(filter(None, self.counts))
            self.passes.courier = None
            self._batch.enter_context(group.as_default())

    def _metrics(self) -> list[Any]:
        return metrics_in([self.module, *self.trainer.callbacks])  # type: ignore[attr-defined]

    def sit_out(self, name: str) -> None:
        self._begin_step(name, [self.passes])

    def transferred(self, batch: Any) -> None:
        if self.trainer.training and not self.replica.stepping:
            self.rng.switch(own=False)

    def _track(self, parameters: list[Tensor]) -> None:
        """Parameters that are new get rank 0's values."""
        known = set(self.passes.parameters)
        if known and self.fitting and (new := [parameter for parameter in parameters if parameter not in known]):
            if (
                len(
                    set(
                        self.world.all_gather_checked(
                            "new parameters", hash(tuple(parameter.shape for parameter in new))
                        )
                    )
                )
                > 1
            ):
                raise RuntimeError(
                    "The ranks have made new parameters of different shapes. Base such a change on a value from"
                    " `lightning_dpx.gather`, so that it is the same on every rank."
                )
            self.world.broadcast_tensors(0, new)
        super()._track(parameters)

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.rng.switch(own=True)
        if name == "training_step":
            # A graph that has been split cannot be differentiated twice.
            with nullcontext() if self.second_order else self.passes.reducer.splitting_compiled_graphs():
                output = super().step(name, args, kwargs)
            return output if self.passes.automatic else self.with_global_loss(output)
        group = self.replica.group
        assert isinstance(group, ProcessGroup)
        before = group.log.count, calls_made(group.tensors)
        output = super().step(name, args, kwargs)
        self._communicates |= before != (group.log.count, calls_made(group.tensors))
        return output

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self._follow_parameters()
        return super().backward(loss, optimizer, args, kwargs)

    def with_global_loss(self, output: Any) -> Any:
        own, loss = loss_of(output), self.logs.loss
        if loss is None or (own is not None and own.numel() != 1):
            return output
        loss = loss if own is None else loss.to(own).reshape(own.shape)
        return loss if isinstance(output, Tensor) else {**(output if isinstance(output, Mapping) else {}), "loss": loss}

    def end_batch(self) -> None:
        self._batch.close()
        self._take_back = None
        self.replica.group = self.passes.reducer.group = self.world
        self.replica.counts, self.replica.items = (1,) * self.world.size, None
        self.passes.courier = self
        if self.trainer.training:
            self.rng.switch(own=False)
        super().end_batch()

    def _end_step(self, name: str, output: Any) -> None:
        if name != "training_step":
            self.outputs = [output]
        elif self.passes.automatic:
            loss = loss_of(output)
            self.logs.offer_loss(None if loss is None else loss.detach() / self.passes.window_size)
        else:
            self.passes.require_same_outcome()
            loss = loss_of(output)
            self.logs.offer_loss(loss if loss is not None and loss.numel() == 1 else None)
            self._confer("the end of its step")
            self._leave_step()
        super()._end_step(name, output)

    def _leave_step(self) -> None:
        self.rng.switch(own=False)
        if self._take_back:
            self._take_back()

    def end_closure(self, loss: Any) -> Any:
        super().end_closure(loss)
        if self.passes.automatic:
            self._leave_step()
            return self.logs.loss
        self.logs.offer_loss(None if loss is None else torch.as_tensor(loss, device=self.device))
        self._confer("the end of the optimizer's closure")
        self.rng.switch(own=False)
        return with_value(loss, self.logs.loss)

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        self.rng.switch(own=False)
        result = super()._update(optimizer, step, closure)
        self.rng.switch(own=not self.module.automatic_optimization)
        return result

    def _run_closure(self, closure: Closure) -> Any:
        self.rng.switch(own=True)
        return super()._run_closure(closure)

    def settle_batch(self, results: Any) -> None:
        if not self.trainer.training:
            if self._evaluation_logs or self._evaluated % _CONFER_EVERY == 0:
                self._confer("the end of a batch")
                self._evaluation_logs |= self._had_logs
            self.logs.drop_unsent()
            self._evaluated += 1
            return
        if self._anyone_logs_late or self._training_batches == 1:
            self._confer("the end of a batch")
            self._anyone_logs_late |= self._had_logs
        self._logs_late |= self.logs.drop_unsent()
        if drift.is_due(self._training_batches):
            self._check_weights()

    def _check_weights(self) -> None:
        if not inside.averages_models(self.strategy):
            drift.check(self.world, self.passes.parameters, "weights", self.strategy.all_optimizers)

    def settle_stopping(self) -> None:
        self._stopping.settle()

    def skip_rest_of_epoch(self) -> None:
        self.world.all_gather_checked("the end of the epoch, since `on_train_batch_start` returned -1")

    def end_epoch(self) -> None:
        self.world.where = ""
        self._confer("the end of an epoch's training")
        self._check_weights()

    def end_training(self) -> None:
        assert self._buffers is not None
        self._buffers.after_training(share=self.options.ddp.get("broadcast_buffers", True))

    def begin_evaluation(self) -> None:
        assert self._buffers is not None
        self._evaluated = 0
        self._buffers.before_evaluation()

    def end_evaluation(self) -> None:
        self.rng.switch(own=False)
        self.world.where, self.validation_is_due = "", False
        if any(self.world.all_gather_checked("the end of an evaluation", self._sat_out)):
            forget_computed(self._metrics())
        self._sat_out = False

    def collect(self, predictions: list[Any], holders: list[int | None]) -> list[Any]:
        own = [number for number, rank in enumerate(holders) if rank is None]
        empty = set().union(*self.world.all_gather_checked("the end of prediction", own))
        return collect(self.world, predictions, [rank or 0 for k, rank in enumerate(holders) if k not in empty])

    # The strategy's view of other replicas

    @property
    def peers(self) -> Replica | None:
        """None after a failure, since a callback that saves a checkpoint then would wait for the others forever."""
        failed = self._broken or (self.trainer.interrupted and not self.trainer.received_sigterm)
        return None if failed or self.replica.group.size == 1 else self.replica

    def broadcast(self, value: T, source: int) -> T:
        group = self.peers and self.replica.group
        return group.broadcast_object(value, source) if isinstance(group, ProcessGroup) else value
