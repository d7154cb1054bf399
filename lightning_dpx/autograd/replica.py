"""One replica's view of the step that is under way, and which replica the calling thread works for."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lightning_dpx.autograd.loss.parts import Loss, Part
from lightning_dpx.autograd.loss.reader import LossReader, Source
from lightning_dpx.autograd.weights import UNREAD, LossWeight, Number, checked_items, values_of
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.compat.modules import running_hook
from lightning_dpx.compat.patches import assigned
from lightning_dpx.distributed import drift
from lightning_dpx.distributed.group import Group, GroupOfOne

_STEPS = frozenset({"training_step", "validation_step", "test_step", "predict_step", "backward", "optimizer_step"})


class Step(NamedTuple):
    """What kind of step is running. The mode decides that, and hands it to each replica."""

    number: int = 0
    training: bool = True
    #: Whether Lightning's loop makes the backward pass and the update.
    automatic: bool = True
    #: Whether Lightning's pass keeps the gradients' graph.
    second_order: bool = False
    #: The batches in an accumulation window, and whether this is its first and its last.
    window_size: int = 1
    opens_window: bool = True
    closes_window: bool = True
    #: Whether to all-reduce after every batch of a window, because a hook may edit the gradients in between.
    reduces_every_batch: bool = False
    #: Whether this is one of the steps at which the replicas are compared.
    checks_drift: bool = False
    #: Whether the shards are random samples of the batch, as they are unless it is sorted by length.
    has_random_shards: bool = True
    #: Whose calls of `torch.autograd.grad` for the parameters are global.
    global_derivatives: Literal["all", "optimizer", "none"] = "optimizer"


class HeaderSource(Protocol):
    """Has something to tell the other ranks along with each backward pass, which saves it a message."""

    def pack(self) -> Any: ...

    def unpack(self, headers: Sequence[Any], loss_weights: Sequence[Number]) -> None: ...


class Peers(NamedTuple):
    """Whom a replica works with for now."""

    #: The replicas that run the step, and the real samples of each. One with none runs on a dummy batch.
    group: Group
    counts: tuple[int, ...]
    #: The same for those that all-reduce gradients, which in DP includes any that sit the step out.
    gradient_group: Group
    gradient_counts: tuple[int, ...]
    #: Whether this replica needs the summed gradients. DP's copies do not, if only the optimizer will read them.
    receives_gradients: bool = True
    headers: HeaderSource | None = None
    #: While DP's optimizer runs alone: runs a backward pass on all replicas, though only this one was asked for it.
    run_on_all: Callable[[EngineCall], Any] | None = None

    @classmethod
    def of(cls, group: Group, counts: tuple[int, ...] = (), **more: Any) -> "Peers":
        counts = counts or (1,) * group.size
        return cls(group, counts, group, counts, **more)


class AllReduceKey(NamedTuple):
    """Names one differentiable all-reduce, alike on every replica."""

    step: int
    of_gradients: bool
    number: int


class Replica:
    """One copy of the model, as the code that weighs and sums its derivatives knows it."""

    def __init__(
        self,
        device: torch.device,
        peers: Peers | None = None,
        module: nn.Module | None = None,
        *,
        loss_reduction: str = "mean",
        hooks_run_everywhere: bool = True,
    ) -> None:
        """`module` is its LightningModule, if any. Losses are read only under the `loss_reduction` "auto"."""
        self.device, self.module, self.hooks_run_everywhere = device, module, hooks_run_everywhere
        self.loss_reduction, self.summed = loss_reduction, loss_reduction == "sum"
        self.losses, self.reads_losses = LossReader(), loss_reduction == "auto"
        #: Times the step and its backward passes, if batches are planned by that.
        self.stopwatch: AbstractContextManager[Any] = nullcontext()
        self.peers = peers or Peers.of(GroupOfOne())
        #: An output of each differentiable all-reduce whose graph may still be used.
        self.all_reduces: dict[AllReduceKey, Tensor] = {}
        #: Those among them that the running backward pass can skip, because its gradients are alike on all replicas.
        self.replicated: Collection[AllReduceKey] = ()
        self._unread_items = self._unread_extremes = torch.zeros(0, device="cpu")
        self._unread_count = 0
        self.begin_step(Step())

    def begin_step(self, step: Step, samples: int | None = None) -> None:
        """`samples` are its own in the step, if its peers do not say that yet."""
        self.step = step
        self._items: float | None = None
        #: The parts of the closure's latest loss that had a graph, and its latest that had none, as if read.
        self._closure_parts: list[Part] = []
        self._trial: tuple[Tensor, Loss] | None = None
        self._all_reduces_made = [0, 0]
        #: Whether this step has made a collective call that a backward pass may have to repeat.
        self.made_collective = False
        #: Whether it has called `torch.distributed` on a process group that stands in for the real one.
        self.called_stand_in = self._gathered = False
        self._foreign_calls = self.group.foreign_calls
        self.losses.begin_step((self.samples if samples is None else samples) if step.training else 0)

    def among(self, peers: Peers) -> AbstractContextManager[None]:
        return assigned(self, "peers", peers)

    @property
    def group(self) -> Group:
        return self.peers.group

    @property
    def stepping(self) -> bool:
        """Whether the running code is a step or an optimizer, which all replicas run, and not a hook or callback."""
        return self.module is None or running_hook(self.module) in _STEPS

    @property
    def has_peers(self) -> bool:
        """Whether other replicas are running the same code as this one."""
        return self.peers.group.size > 1 and (self.hooks_run_everywhere or self.stepping)

    @property
    def samples(self) -> int:
        """0 on a dummy batch."""
        return self.peers.counts[self.peers.group.rank]

    @property
    def made_raw_collective(self) -> bool:
        """Whether this step has called `torch.distributed` itself, as far as that is known."""
        return self.called_stand_in or self.group.foreign_calls > self._foreign_calls

    # The loss's weight

    def read(self, source: Source | Loss, value: Tensor | None = None) -> Loss | None:
        """A single number as the parts that its graph shows, if it has one. `value` is a copy from before any edit."""
        if isinstance(source, Loss):
            return source
        losses, tensor = self.losses, source.tensor
        if (
            not (self.reads_losses and losses.samples)
            or (node := source.node or losses.undetached(source).node) is None
        ):
            return None
        if (loss := losses.known(node)) or tensor.numel() != 1 or tensor.is_complex():
            return loss
        return losses.read(node, tensor if value is None else value, self.communicated)

    def read_loss(self, loss: Any) -> Loss | None:
        """The same for a loss, unless `loss_weight` has said what it weighs."""
        if not isinstance(loss, Tensor) or self._items is not None:
            return None
        return self._trial[1] if self._trial and self._trial[0] is loss else self.read(Source.of(loss))

    def note_closure_loss(self, loss: Any) -> None:
        """A line search evaluates the closure with no graph to read. The batch is the same, and so is the divisor."""
        if read := self.read_loss(loss):
            self._closure_parts = read.parts if len(read.parts) == 1 else []
        elif self._closure_parts and isinstance(loss, Tensor) and loss.numel() == 1:
            self._trial = loss, Loss(self._closure_parts, loss.reshape(()))

    def loss_behind(self, call: EngineCall) -> Loss | None:
        """The same for the loss that a backward pass starts from."""
        if len(call.outputs) != 1 or not isinstance(output := call.outputs[0], Tensor) or self._items is not None:
            return None
        loss = self.read(self.losses.behind(output)) if self.reads_losses else None
        if loss and loss.may_be_flawed:
            self.losses.audit(loss, self.communicated, may_wait=self.step.checks_drift)
        return loss

    @property
    def communicated(self) -> bool:
        """Whether this step has asked for other replicas' values."""
        return self._gathered or self.made_raw_collective

    @property
    def loss_weight(self) -> LossWeight:
        return LossWeight(self.samples, self._items)

    def set_items(self, items: Number | None) -> None:
        if not (isinstance(items, Tensor) and items.is_cuda):
            self._items = None if items is None else checked_items(float(items))
            return
        self._items, self._unread_items = UNREAD, items.detach().reshape(()).to(self.device, torch.float64, copy=True)
        # Checking the number would wait for the device, so the extremes are kept, and checked now and then.
        earlier = self._unread_extremes.unbind() if self._unread_count else ()
        self._unread_extremes = torch.stack(torch.stack([self._unread_items, *earlier]).aminmax())
        self._unread_count += 1
        for extreme in self._unread_extremes.tolist() if drift.is_due(self._unread_count) else ():
            checked_items(extreme)

    def take_items(self) -> Number | None:
        """The latest `loss_weight`, which then no longer holds."""
        items, self._items = self._items, None
        return self._unread_items if items == UNREAD else items

    def on_device(self, weight: LossWeight) -> Tensor:
        """The value of this replica's weight."""
        if weight.is_unread:
            return self._unread_items
        return torch.full((), weight.value, dtype=torch.float64, device=self.device)

    def resolve(self, weights: Sequence[LossWeight]) -> Sequence[Number]:
        """The values of all replicas' weights. If any is unread they are all-reduced, so all replicas call this."""
        values, group = values_of(weights, self.summed), self.peers.gradient_group
        if not any(weight.is_unread for weight in weights):
            return values
        on_device = torch.zeros(group.size, dtype=torch.float64, device=self.device)
        on_device[group.rank] = self.on_device(weights[group.rank])
        group.all_reduce([on_device])
        return on_device.unbind()

    # Differentiable all-reduces

    def note_collective(self) -> None:
        self.made_collective = True

    def note_raw_collective(self) -> None:
        self.called_stand_in = True

    def note_gather(self) -> None:
        self._gathered = True

    def record_all_reduce(self, output: Tensor, of_gradients: bool) -> AllReduceKey:
        self._all_reduces_made[of_gradients] += 1
        key = AllReduceKey(self.step.number, of_gradients, self._all_reduces_made[of_gradients])
        self.all_reduces[key] = output.view_as(output)  # a handle that outlives the user's in-place edits
        return key

    def skipping(self, keys: Collection[AllReduceKey]) -> AbstractContextManager[None]:
        return assigned(self, "replicated", keys)


class PartOfBatch(Protocol):
    """Knows the rest of the batch while a hook has only its first part."""

    def whole(self, part: Any) -> Any:
        """A tensor or list of the hook's arguments, for all parts that this process has."""


class LossReached(BaseException):
    """Ends the rehearsal of a manual step, before it changes anything. No `except Exception` in the step stops it."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _Current(threading.local):
    """What the calling thread is doing."""

    replica: Replica | None = None
    #: How many `local()` blocks it is in.
    local_depth = 0
    #: The latest `loss_weight` given outside a Trainer.
    items: float | None = None
    part_of_batch: PartOfBatch | None = None
    #: Whether it runs a manual step only to get its first loss.
    rehearsing = False


current = _Current()


@torch.compiler.disable
def loss_weight(n: float | Tensor) -> None:
    """Say, in `training_step`, that this shard's loss is a mean over `n` items, such as tokens or boxes.

    The gradient is then that of (Σ nᵢ lossᵢ) / (Σ nᵢ) over all shards of the accumulation window, on one device too.
    A shard with `n = 0` is left out, even if its loss is NaN. The weight holds until the step ends.

    >>> loss = F.cross_entropy(logits, labels, ignore_index=-100)  # doctest: +SKIP
    >>> loss_weight((labels != -100).sum())  # doctest: +SKIP
    """
    if isinstance(n, Tensor) and n.numel() != 1:
        raise ValueError(f"`loss_weight` takes one number, not a tensor of shape {tuple(n.shape)}. Pass its `.sum()`.")
    if current.replica is None:
        current.items = checked_items(float(n))
    else:
        current.replica.set_items(n)


@contextmanager
def local() -> Iterator[None]:
    """Keep the derivatives taken in this block the replica's own: nothing is weighted and nothing is sent.

    >>> with local():  # doctest: +SKIP
    ...     inner = torch.autograd.grad(task_loss, weights, create_graph=True)
    """
    with assigned(current, "local_depth", current.local_depth + 1):
        yield
