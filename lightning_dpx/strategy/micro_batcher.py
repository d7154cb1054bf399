"""Running one replica's shard as micro-batches, and again in smaller ones if it runs out of memory."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.memory import garbage_collection_cuda, is_oom_error
from torch import Tensor

from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.micro_batches import ShardGradient
from lightning_dpx.compat import trainer as inside
from lightning_dpx.compat.patches import assigned
from lightning_dpx.compat.results import diversion
from lightning_dpx.data.pieces import Piece, Pieces
from lightning_dpx.data.planning import Planning
from lightning_dpx.profiler.timeline import phase
from lightning_dpx.strategy.piece_logs import PieceLogs
from lightning_dpx.strategy.rollback import Rollback


def refusal(what: str, fix: str) -> RuntimeError:
    return RuntimeError(f"You set `DPXStrategy(micro_batch=...)`, but {what}. {fix}, or drop `micro_batch`.")


def loss_of(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) else None


class Job(NamedTuple):
    """One step of one replica."""

    pieces: Pieces
    planning: Planning
    #: The replica's real samples, which are 0 on a dummy batch, and all replicas'.
    samples: int
    global_samples: int
    #: Calls the step, given a batch and the shard's samples before it.
    call: Callable[[Any, int], Any]
    dataloader_idx: int = 0


class MicroBatcher:
    """Belongs to one replica."""

    def __init__(
        self,
        trainer: Any,
        module: pl.LightningModule,
        interceptor: BackwardInterceptor,
        rank: int,
        on_redo: Callable[[], None] = lambda: None,
    ) -> None:
        self._trainer, self._module, self._interceptor, self._rank = trainer, module, interceptor, rank
        self._replica, self._on_redo = interceptor.replica, on_redo
        self._rollback: Rollback | None = None
        self._running: Piece | None = None
        # A closure may run the step again, and a transfer hook must not edit one batch twice.
        self._keeps_transferred = inside.overrides_transfer(trainer)
        self._shortage: int | None = None

    def take_shortage(self) -> int | None:
        """The samples of the latest micro-batch that has run out of memory, once."""
        shortage, self._shortage = self._shortage, None
        return shortage

    def look_again(self) -> None:
        """The module may have new parts."""
        self._rollback = None

    def run(self, job: Job) -> list[Any]:
        """Each micro-batch's output. In training, one output for the shard, whose loss stands for all of theirs."""
        while job.planning.is_auto:
            if self._rollback is None:
                self._rollback = Rollback(
                    self._module, self._trainer.callbacks if self._module is self._trainer.lightning_module else ()
                )
            restore = self._rollback.mark()
            try:
                return self._attempt(job)
            except Exception as error:
                if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or is_oom_error(error)):
                    raise
                assert self._running is not None
                samples, padded_size = len(self._running.items), self._running.padded_size
                if samples == 1 and job.samples:
                    raise torch.OutOfMemoryError(
                        f'Even one sample does not fit in the memory of {self._replica.device}, so `micro_batch="auto"`'
                        " can cut no further. Shorten the samples, or use activation checkpointing or a lower"
                        " precision."
                    ) from error
            # Only now is the error gone, whose traceback has held the step's tensors.
            restore()
            self._on_redo()
            self._running = None
            if not job.samples:
                return [None]
            job.planning.limits[self._rank], self._shortage = padded_size / 2, samples
            job.pieces.fit(padded_size / 2, anew=True)
            garbage_collection_cuda()
        return self._attempt(job)

    def _attempt(self, job: Job) -> list[Any]:
        replica, outputs, done = self._replica, [], 0
        logs, calls = PieceLogs(replica, job.samples, job.global_samples), replica.group.calls
        gradient = self._gradient(job) if replica.step.training else None
        replica.take_items()
        with gradient or nullcontext(), assigned(diversion, "sink", logs.take):
            for piece in job.pieces.pieces:
                self._running, samples = piece, len(piece.items)
                replica.losses.begin_step(samples if gradient and job.samples else 0)
                with replica.stopwatch:
                    output = job.call(self._transferred(piece, job.dataloader_idx), done)
                    if replica.communicated or replica.made_collective or replica.group.calls != calls:
                        raise refusal(
                            "the step makes a collective call, such as `gather`, `torch.distributed` or a metric's"
                            " `compute`, which would see one micro-batch and not the whole batch",
                            "Move that call to a hook",
                        )
                    if gradient and (loss := loss_of(output)) is not None:
                        replica.losses.announce(loss, scalings=0)
                    logs.end_piece(samples)
                    if gradient and loss is not None:
                        gradient.add(loss, samples)
                        output = {**output, "loss": None} if isinstance(output, Mapping) else None
                outputs.append(output)
                done += samples
        logs.log()
        self._running = None
        if gradient is None:
            return outputs
        first, loss = next(filter(lambda output: output is not None, outputs), None), gradient.loss()
        return [
            {**first, "loss": loss}
            if isinstance(first, Mapping) and loss is not None
            else first
            if loss is None
            else loss
        ]

    def _gradient(self, job: Job) -> ShardGradient:
        scaler, unit = getattr(self._trainer.precision_plugin, "scaler", None), 1 / self._replica.step.window_size
        scaled = (
            scaler.scale(torch.full((), unit, dtype=torch.float64, device=self._replica.device)) if scaler else unit
        )
        return ShardGradient(self._interceptor, job.samples, job.global_samples, scaled)

    def _transferred(self, piece: Piece, dataloader_idx: int) -> Any:
        if piece.transferred:
            return piece.batch
        with phase["transfer"]:
            batch = inside.transfer(self._trainer, self._module, piece.batch, dataloader_idx)
        if self._keeps_transferred:
            piece.batch, piece.transferred = batch, True
        return batch
