"""What DDP's ranks tell each other once in a step, along with the gradients."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import lightning.pytorch as pl

from lightning_dpx.autograd.replica import Replica
from lightning_dpx.autograd.weights import LossWeight, Number
from lightning_dpx.compat import trainer as inside
from lightning_dpx.data.rng import RNGStates
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.strategy.ddp.buffers import Buffers
from lightning_dpx.strategy.ddp.logs import ProcessLogReducer
from lightning_dpx.strategy.ddp.stopping import Stopping


class StepHeader(NamedTuple):
    """What one rank sends. Each flag holds for all ranks once any has set it."""

    #: The loss and the values that it has logged for the step.
    logs: list[Any]
    #: The buffers that have changed for the first time, and a hash of all their shapes.
    buffers: tuple[list[int], int] | None
    #: Of the random state that all ranks should share.
    rng_checksum: int
    #: Its measured times and any shortage of memory, if batches are planned.
    news: list[Any]
    sigterm: bool = False
    requeue: bool = False
    should_stop: bool = False
    validation_is_due: bool = False
    #: It logs step values after the step's last header.
    logs_late: bool = False
    #: Its evaluation steps make collective calls.
    evaluation_communicates: bool = False


class Headers:
    """Writes this rank's headers, and acts on everyone's."""

    def __init__(
        self,
        trainer: pl.Trainer,
        world: ProcessGroup,
        logs: ProcessLogReducer,
        buffers: Buffers,
        rng: RNGStates,
        stopping: Stopping,
        news: Callable[[], list[Any]],
        act_on_news: Callable[[list[Any]], None],
    ) -> None:
        self._trainer, self._world, self._logs = trainer, world, logs
        self._buffers, self._rng, self._stopping = buffers, rng, stopping
        self._news, self._act_on_news = news, act_on_news
        self._flags: dict[str, bool] = {}
        #: The latest headers' flags, each true if any rank's was.
        self.agreed = StepHeader([], None, 0, [])
        #: Whether the latest headers held logged values.
        self.had_logs = False

    def set(self, **flags: bool) -> None:
        """For this rank's headers from now on. A signal handler may call this at any point."""
        self._flags.update(flags)

    def clear(self, flag: str) -> None:
        """Once all ranks have acted on it."""
        self._flags.pop(flag, None)
        self.agreed = self.agreed._replace(**{flag: False})  # type: ignore[arg-type]

    def pack(self) -> StepHeader:
        training = self._trainer.training
        return StepHeader(
            logs=self._logs.pack(),
            buffers=self._buffers.changes() if training else None,
            rng_checksum=self._rng.shared_checksum(),
            news=self._news(),
            should_stop=self._stopping.wanted,
            validation_is_due=training and inside.validation_time_has_come(self._trainer),
            **self._flags,
        )

    def unpack(self, headers: Sequence[StepHeader], loss_weights: Sequence[Number]) -> None:
        logs, buffers, checksums, news, *flags = zip(*headers)
        self.agreed = StepHeader([], None, 0, [], *map(any, flags))
        self._act_on_news(list(chain(*news)))
        self.had_logs = self._logs.unpack(inside.active_results(self._trainer), logs, loss_weights)
        if self._trainer.training:
            self._buffers.note_changes(buffers)
        if len(set(checksums)) > 1:
            self._rng.realign(lambda states: self._world.broadcast_tensors(0, states))
        if self.agreed.should_stop:
            self._stopping.agree()
        if self.agreed.sigterm:
            inside.agree_on_sigterm(self._trainer)

    def exchange(self, purpose: str, replica: Replica) -> None:
        """Headers with no gradients."""
        weights, headers = zip(*self._world.all_gather_checked(purpose, (replica.loss_weight, self.pack())))
        if len({weight.items is None for weight in weights}) > 1:
            weights = tuple(LossWeight(weight.samples) for weight in weights)
        self.unpack(headers, replica.resolve(weights))
