"""A DDP rank's run."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_dpx.autograd.compression import COMPRESSORS
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers, Replica
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.distributed import default_store
from lightning_dpx.compat.metrics import forget_computed, metrics_in
from lightning_dpx.compat.modules import shared_state
from lightning_dpx.compat.patches import assigned
from lightning_dpx.compat.strategy import ReplicaView
from lightning_dpx.data.context import ShardContext
from lightning_dpx.data.rng import RNGStates
from lightning_dpx.data.shards import Shards
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import GroupOfOne
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.distributed.torch_group import ReplicaProcessGroup
from lightning_dpx.strategy import metric_sync, state_watch
from lightning_dpx.strategy.closures import Closure
from lightning_dpx.strategy.ddp import exits, predictions
from lightning_dpx.strategy.ddp.buffers import Buffers
from lightning_dpx.strategy.ddp.dummy_batch import leaving_no_trace
from lightning_dpx.strategy.ddp.header import Headers
from lightning_dpx.strategy.ddp.logs import ProcessLogReducer
from lightning_dpx.strategy.ddp.stopping import Stopping
from lightning_dpx.strategy.ddp.watchdog import Watchdog
from lightning_dpx.strategy.micro_batcher import loss_of
from lightning_dpx.strategy.replicated import Replicated, with_value

T = TypeVar("T")

# Evaluation has no gradients for headers to ride with, so the ranks exchange them this often to learn of SIGTERM.
_HEADERS_EVERY = 16
# And this often if they have to learn each other's speeds.
_MEASURED_EVERY = 4


class DDP(Replicated):
    """Every rank goes through every batch's collective calls, whether or not it has samples."""

    name = "ddp"
    logs: ProcessLogReducer
    _broken = False

    # Life cycle

    def open(self) -> None:
        with isolate_rng():  # Lightning reseeds here, which would change the shuffle from one device's
            self.strategy.setup_distributed()
        world = ProcessGroup.of(range(dist.get_world_size()), self.strategy.process_timeout)
        assert world is not None
        self.world, self.rng = world, RNGStates(self.device, world.rank)
        self._store = store = dist.PrefixStore(world.broadcast_object(f"dpx/{uuid.uuid4().hex}", 0), default_store())
        replica = self._new_replica()
        self.logs = ProcessLogReducer(world, replica, self.differences)
        self._compressor = COMPRESSORS[self.options.compression](world) if self.options.compression else None
        self._buffers = Buffers(self.module, world, on_host=self.device.type == "cpu" and self.fitting)
        self._stopping = Stopping(self.trainer, world, store)
        self._headers = Headers(
            self.trainer, world, self.logs, self._buffers, self.rng, self._stopping, self._news, self._act_on_news
        )
        self._watchdog = Watchdog(world, store, self._stopping.post_progress)
        self.cleanup.callback(self._leave_group)
        #: Undoes what holds for one batch only.
        self._batch_cleanup = ExitStack()
        #: The default process group of a short batch's step, and what undoes that.
        self._step_group: ReplicaProcessGroup | None = None
        self._in_step = ExitStack()
        self._foreign_calls = 0
        self._take_back: Callable[[], None] | None = None
        #: How many batches this evaluation has had, and whether this rank has sat one out without telling the others.
        self._evaluated, self._sat_out = 0, False
        #: Whether some rank logs step values in evaluation.
        self._evaluation_logs = False
        #: Whether some rank has logged step values after the backward pass.
        self._logs_late = False
        #: What the step has written on this rank, if it was inspected.
        self._written: state_watch.Written | None = None
        replica.peers = Peers.of(world, headers=self._headers)
        context = ShardContext(world.size, range(world.rank, world.rank + 1), world, self.rng)
        self._open(BackwardInterceptor(replica, self._new_reducer()), context)
        self.cleanup.callback(self.rng.switch, own=False)
        self.cleanup.enter_context(inside.sigterm_only_noted(self.trainer, lambda: self._headers.set(sigterm=True)))
        if self.strategy.local_rank and isinstance(self.strategy.cluster_environment, LightningEnvironment):
            self.cleanup.enter_context(exits.tied_to_parent(world.rank))

    def _new_reducer(self) -> Reducer:
        if self.options.compression == "powersgd" and getattr(self.strategy.precision_plugin, "scaler", None):
            raise ValueError(
                'You set `DPXStrategy(compression="powersgd")` and `precision="16-mixed"`, but an overflow would stay'
                ' in the error that PowerSGD carries over. Use `precision="bf16-mixed"`, or `compression="bf16"`.'
            )
        overlaps = self._compressor is None or self._compressor.overlaps
        return Reducer(self.options.bucket_cap_bytes if overlaps else None, self._compressor)

    def place_module(self) -> None:
        super().place_module()
        state = [*self._shared_parameters(), *shared_state(self.module, self.module.named_buffers())]
        self._copy_rank_zeros(
            state, "the start", "built modules of different shapes. Build the same module on every rank"
        )

    def _copy_rank_zeros(self, tensors: list[Tensor], purpose: str, mismatch: str) -> None:
        if len(set(self.world.all_gather_checked(purpose, hash(tuple(tensor.shape for tensor in tensors))))) > 1:
            raise RuntimeError(f"The ranks have {mismatch}.")
        self.world.broadcast_tensors(0, tensors)

    def start(self) -> None:
        super().start()
        self._hook_reads_loss = self.fitting and inside.hook_reads(self.trainer, "on_before_backward", 0)
        self._buffers.after_hooks()
        if self._compressor and self.fitting:
            self._compressor.load_state_dict(self.resume.loaded.get(self.options.compression or "", []), self.device)

    def fail(self, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException):
            self._broken = True
            exits.explain(exception, self.strategy.global_rank, self._watchdog.verdict())
            exits.end_children_at_exit(self.strategy.child_processes)

    def _leave_group(self) -> None:
        try:
            if self.replica_with_peers():
                self.world.locate()
                self.world.barrier("the end of the run")  # so that no rank hangs up while another still reads from it
        except RuntimeError as error:
            self.fail(error)
            raise
        finally:
            self._watchdog.close()
            for group in self.world.with_subgroups() if self._broken else ():
                group.disconnect(shared_too=False)  # or destroying it would wait for its unfinished calls
            self.world.close()

    def store(self) -> Any:
        return dist.PrefixStore("profiler", self._store)

    def settings(self) -> dict[str, Any]:
        can_compress = self.sees_communication and not (self._compressor or self._second_order)
        return {**super().settings(), "can_compress": can_compress}

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        with self.rng.using(own=False):
            state = super().state_dict()
        if self._compressor and self.replica_with_peers():
            state[self.options.compression or ""] = self._compressor.state_dict()
        return state

    def gather_on_rank_zero(self, value: Any) -> list[Any]:
        """A rank that has lost its peers has only its own."""
        if self.replica_with_peers() is None:
            return [value]
        self.world.barrier("`save_checkpoint`")
        if self.world.rank:
            self.world.send(value, 0)
        return [value, *(self.world.receive(rank) for rank in range(1, self.world.size) if not self.world.rank)]

    def own_random_state(self) -> Any:
        return self.rng.own_state()

    def load_own_random_state(self, saved: Any) -> None:
        if isinstance(saved, dict):
            self.rng.load_own_state(saved)

    def _note_requeue_signal(self) -> None:
        self._headers.set(requeue=True)

    def between_steps(self) -> None:
        if self._headers.agreed.requeue:
            inside.requeue(self.trainer)
            self._headers.clear("requeue")  # SLURM signals every rank, and they have now answered for all

    # Parameters

    def _shared_parameters(self) -> list[Tensor]:
        return shared_state(self.module, self.module.named_parameters())

    def _parameters(self) -> list[Tensor]:
        own = set(self.module.parameters()) - set(self._shared_parameters())
        return [parameter for parameter in super()._parameters() if parameter not in own]

    def _track(self, parameters: list[Tensor]) -> None:
        known = set(self.interceptor.parameters)
        if known and self.fitting and (new := [parameter for parameter in parameters if parameter not in known]):
            mismatch = "made new parameters of different shapes. Base that on a value from `lightning_dpx.gather`"
            self._copy_rank_zeros(new, "new parameters", mismatch)
        super()._track(parameters)

    def _check_weights(self) -> None:
        if not self.strategy.averages_models:
            drift.check(self.world, self.interceptor.parameters, "weights", self.strategy.all_optimizers)

    # Batches

    def _agree_on_counts(self, shards: Shards) -> Shards:
        """A rank skips an evaluation batch if its shard is None. The others need to know of that only if their
        steps make collective calls, and telling them would have every batch wait for the slowest rank."""
        self.world.locate(" in {} batch {}".format(*inside.batch_in_progress(self.trainer)))
        if not shards.counts_are_planned:
            return shards
        empty, counts = bool(shards.batches) and shards.batches[0] is None, list(shards.counts)
        if self._headers.agreed.evaluation_communicates or not self._evaluated:
            counts = self.world.all_gather_checked("the next batch", 0 if empty else counts[self.world.rank])
        else:
            self._sat_out |= empty
        return Shards(counts, [], shards.indices) if empty else shards.with_counts(counts)

    def _anyone(self, flag: bool) -> bool:
        return any(self.world.all_gather_checked("a batch of unequal shards", flag))

    def begin_batch(self, fetched: Any) -> list[Any]:
        shards, training = super().begin_batch(fetched), self.trainer.training
        counts = self.batch.counts
        self.logs.begin_batch(training, counts[self.world.rank])
        self.rng.switch(own=self._hooks_transfer or not training)
        self._follow_parameters()
        if not any(counts):
            return shards
        if len(set(counts)) > 1:
            self._span_ranks_with_samples()
        if not training and not all(counts):
            self._leave_out_empty_ranks()
            return shards
        self._batch_cleanup.enter_context(self.replica.among(Peers.of(self.world, counts, headers=self._headers)))
        if not self.replica.samples:
            muted, self._take_back = leaving_no_trace(self.trainer, self.strategy.syncs_batchnorm)
            self._batch_cleanup.enter_context(muted)
        if training and self.options.ddp.get("broadcast_buffers", True):
            self._buffers.before_step(counts)
        return shards

    def _span_ranks_with_samples(self) -> None:
        """In a short batch, the step's own `torch.distributed` calls get a group that leaves dummy batches out, and
        that raises on unequal shapes where gloo would abort."""
        world = self.world
        group = world.subgroup(tuple(rank for rank, samples in enumerate(self.batch.counts) if samples))
        self._step_group = ReplicaProcessGroup(
            lambda: group or GroupOfOne(world.rank, world.size), self.replica.note_raw_collective
        )

    def _leave_out_empty_ranks(self) -> None:
        """A rank with no samples sits an evaluation batch out, and the others' collective calls go on without it."""
        metrics, counts = self._metrics(), self.batch.counts
        self._batch_cleanup.callback(forget_computed, metrics)
        self._batch_cleanup.callback(metric_sync.align_windows, self.world, metrics)
        if group := self.world.subgroup(tuple(rank for rank, samples in enumerate(counts) if samples)):
            self._batch_cleanup.enter_context(self.replica.among(Peers.of(group, tuple(filter(None, counts)))))

    def _metrics(self) -> list[Any]:
        return metrics_in([self.module, *self.trainer.callbacks])  # type: ignore[attr-defined]

    def sit_out(self, name: str) -> None:
        self._begin_step(name, [self.interceptor])

    def transferred(self, batch: Any) -> None:
        if self.trainer.training and not self.replica.stepping:
            super().transferred(batch)
            self.rng.switch(own=False)

    def settle_batch(self) -> None:
        headers = self._headers
        if self._inspecting:
            ranks, self._written = self.world.all_gather_checked("the end of a batch", self._written), None
            self._note_differences([written for written in ranks if written is not None])
        if not self.trainer.training:
            if (
                self._evaluation_logs
                or self._evaluated % (_MEASURED_EVERY if self.options.balance else _HEADERS_EVERY) == 0
            ):
                headers.exchange("the end of a batch", self.replica)
                self._evaluation_logs |= headers.had_logs
            self.logs.drop_unsent()
            self._evaluated += 1
            return
        if self._logs_late or headers.agreed.logs_late or self._training_batches == 1:
            headers.exchange("the end of a batch", self.replica)
            self._logs_late |= headers.had_logs
        if self.logs.drop_unsent():
            headers.set(logs_late=True)
        if drift.is_due(self._training_batches):
            self._check_weights()

    def end_batch(self) -> None:
        self._in_step.close()
        self._batch_cleanup.close()
        self._take_back = self._step_group = None
        self.replica.set_items(None)
        if self.trainer.training:
            self.rng.switch(own=False)
        super().end_batch()

    # Steps

    def _enter_step(self) -> None:
        """For a step or its backward pass, as opposed to the optimizer. They draw from the rank's own random state."""
        self.rng.switch(own=True)
        self._foreign_calls = self.world.foreign_calls
        if self._step_group is not None and dist.group.WORLD is not self._step_group:
            self._in_step.enter_context(self._step_group.as_default())

    def _pause_step(self) -> None:
        self.rng.switch(own=False)
        self._in_step.close()

    def _note_raw_collectives(self) -> None:
        """Those of the step's own code, since `_enter_step`."""
        if self.replica.called_stand_in or self.world.foreign_calls != self._foreign_calls:
            self._communicating.add(self._stage)

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._enter_step()
        if name == "training_step":
            # A graph that has been split cannot be differentiated twice.
            with nullcontext() if self._second_order else self.interceptor.reducer.splitting_compiled_graphs():
                output = super().step(name, args, kwargs)
            return output if self._step.automatic else self.with_global_loss(output)
        group = self.replica.group
        assert isinstance(group, ProcessGroup)
        before = group.log.count
        output = super().step(name, args, kwargs)
        self._in_step.close()
        if before != group.log.count or self._stage in self._communicating:
            self._headers.set(evaluation_communicates=True)
        return output

    def _call_step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = state_watch.snapshot(self.module) if self._inspecting and self.replica.samples else None
        output = super()._call_step(name, args, kwargs)
        if before is not None:
            self._written = state_watch.written_since(before, self.module, self.replica.samples, self._step.training)
        return output

    def _end_step(self, output: Any) -> None:
        self._note_raw_collectives()
        self._announce(self.replica, loss := loss_of(output), scalings=1)
        if self._step.automatic:
            self.logs.offer_loss(loss, self._step.window_size)
            if self._hook_reads_loss:
                self._headers.exchange("the end of its step", self.replica)
        elif self._step.training:
            self.interceptor.require_same_outcome()
            self.logs.offer_loss(loss if loss is not None and loss.numel() == 1 else None)
            self._headers.exchange("the end of its step", self.replica)
            self._leave_step()
        super()._end_step(output)

    def _leave_step(self) -> None:
        self._pause_step()
        if self._take_back:
            self._take_back()

    def with_global_loss(self, output: Any) -> Any:
        own, loss = loss_of(output), self.logs.loss
        if loss is None or (own is not None and own.numel() != 1):
            return output
        loss = loss if own is None else loss.to(own).reshape(own.shape)
        return loss if isinstance(output, Tensor) else {**(output if isinstance(output, Mapping) else {}), "loss": loss}

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self._follow_parameters()
        if self._step.automatic and self._hook_reads_loss and loss.numel() == 1:
            loss = with_value(loss, self.logs.loss)
        return super().backward(loss, optimizer, args, kwargs)

    def end_closure(self, loss: Any) -> Any:
        super().end_closure(loss)
        if self._step.automatic:
            self._leave_step()
            return self.logs.loss
        self._announce(self.replica, loss_of(loss), scalings=0)
        self.replica.note_closure_loss(loss)
        self.logs.offer_loss(None if loss is None else torch.as_tensor(loss, device=self.device))
        self._headers.exchange("the end of the optimizer's closure", self.replica)
        self._note_raw_collectives()
        self._pause_step()
        return with_value(loss, self.logs.loss)

    def _update(self, optimizer: Any, step: Callable[[Any], Any], closure: Closure | None) -> Any:
        manual = not self.module.automatic_optimization
        if manual:
            self._note_raw_collectives()
        self._pause_step()
        result = super()._update(optimizer, step, closure)
        self._enter_step() if manual else self._pause_step()
        return result

    def _run_closure(self, closure: Closure, /, *args: Any, **kwargs: Any) -> Any:
        self._enter_step()
        return super()._run_closure(closure, *args, **kwargs)

    @contextmanager
    def _trial(self, closure: Closure | None) -> Iterator[None]:
        with super()._trial(closure), assigned(self.logs, "loss", self.logs.loss):
            yield

    # Epochs

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.logs.begin_epoch(training=True)
        self.rng.reseed(self.trainer.current_epoch)
        self._buffers.after_hooks()

    def validation_is_due(self) -> bool:
        return self._headers.agreed.validation_is_due

    def settle_stopping(self) -> None:
        self._stopping.settle()

    def skip_rest_of_epoch(self) -> None:
        self.world.barrier("the end of the epoch, since `on_train_batch_start` returned -1")

    def end_epoch(self) -> None:
        self.world.locate()
        self._headers.exchange("the end of an epoch's training", self.replica)
        self._check_weights()

    def end_training(self) -> None:
        self._buffers.after_training(share=self.options.ddp.get("broadcast_buffers", True))

    def begin_evaluation(self) -> None:
        super().begin_evaluation()
        self._evaluated = 0
        self.logs.begin_epoch(training=False)
        self._buffers.before_evaluation()

    def end_evaluation(self) -> None:
        super().end_evaluation()
        self.rng.switch(own=False)
        self.world.locate()
        if self.loaders.planning:
            self._headers.exchange("the end of an evaluation", self.replica)
        self._headers.clear("validation_is_due")
        if any(self.world.all_gather_checked("the end of an evaluation", self._sat_out)):
            forget_computed(self._metrics())
        self._sat_out = False

    def collect(self, own: list[Any], holders: list[int | None]) -> list[Any]:
        return predictions.collect(self.world, own, holders)

    # What the strategy shows

    def replica_with_peers(self) -> Replica | None:
        """None after a failure, since a callback that saves a checkpoint then would wait for the others forever."""
        failed = self._broken or (self.trainer.interrupted and not self.trainer.received_sigterm)
        return None if failed or self.replica.group.size == 1 else self.replica

    def replica_view(self) -> ReplicaView | None:
        """The Trainer's rank and world size are always those of `torch.distributed`."""
        if not isinstance(group := dist.group.WORLD, ReplicaProcessGroup):
            return None
        return ReplicaView(group.rank(), group.size(), lambda value: value)

    def broadcast(self, value: T, source: int) -> T:
        group = self.replica_with_peers() and self.replica.group
        return group.broadcast_object(value, source) if isinstance(group, ProcessGroup) else value
