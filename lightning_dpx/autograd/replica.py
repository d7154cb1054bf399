"""The replica that the calling thread works for."""

import math
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.compat.modules import running_hook
from lightning_dpx.distributed.group import Group, GroupOfOne

if TYPE_CHECKING:
    from lightning_dpx.autograd.interceptor import BackwardInterceptor

_STEPS = frozenset({"training_step", "validation_step", "test_step", "predict_step", "backward", "optimizer_step"})


#: Stands for a number of items that is on a GPU, where reading it would make the host wait.
UNREAD = -1.0


class LossWeight(NamedTuple):
    """What a replica's loss stands for."""

    #: Its real samples; zero if it has none, or has no loss.
    samples: int
    #: The items that its loss is a mean over, if `loss_weight` was called.
    items: float | None = None

    @property
    def weight(self) -> float:
        """An unread number counts as 1, since it may be positive."""
        return self.samples if self.items is None or not self.samples else abs(self.items)


class Replica:
    """One replica's view of the step that is under way."""

    def __init__(self, device: torch.device, group: Group | None = None) -> None:
        self.device = device
        #: The replicas that run this step, and the real samples of each. One with none runs on filler.
        self.group = group or GroupOfOne()
        self.counts: tuple[int, ...] = (1,) * self.group.size
        self.passes: BackwardInterceptor | None = None
        #: The LightningModule whose hooks are running, if any.
        self.module: Any = None
        self.hooks_run_everywhere = True
        #: What `loss_weight` has said in this step, and if that is `UNREAD`, the tensor.
        self.items: float | None = None
        self.unread_items = torch.zeros((), device="cpu")
        self.local_depth = 0
        self.steps = 0
        #: Whether this step has made a collective call that a backward pass may have to repeat.
        self.entangled = False
        #: An output of each differentiable sum, under a key that is the same on every replica.
        self.joints: dict[tuple[int, bool, int], Tensor] = {}
        self.joints_made = [0, 0]

    def begin_step(self, number: int) -> None:
        self.steps = number
        self.items = None
        self.joints_made = [0, 0]
        self.entangled = False

    @property
    def stepping(self) -> bool:
        """Whether the running code is a step or an optimizer, which all replicas run, and not a hook or callback."""
        return self.module is None or running_hook(self.module) in _STEPS

    @property
    def has_peers(self) -> bool:
        """Whether other replicas are running the same code as this one."""
        return self.group.size > 1 and (self.hooks_run_everywhere or self.stepping)

    @property
    def filler(self) -> bool:
        return self.counts[self.group.rank] == 0

    @property
    def claim(self) -> LossWeight:
        return LossWeight(self.counts[self.group.rank], self.items)


class _Current(threading.local):
    replica: Replica | None = None
    #: The device of the DP replica whose code is running, unless that is replica 0.
    device: torch.device | None = None
    #: The latest `loss_weight` given outside a Trainer.
    items: float | None = None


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
    if isinstance(n, Tensor) and n.is_cuda and (replica := current.replica):
        replica.items, replica.unread_items = UNREAD, n.detach().reshape(()).to(torch.float64, copy=True)
    else:
        (current.replica or current).items = checked_items(float(n))


def checked_items(items: float) -> float:
    if not 0 <= items < math.inf:
        raise ValueError(f"You called `loss_weight({items})`. Pass how many items the loss averages over: 0 or more.")
    return items


def weights_of(claims: list[LossWeight], summed: bool) -> list[float]:
    """What each replica's loss counts for, before any normalizing."""
    kinds = {claim.items is None for claim in claims if claim.samples}
    if len(kinds) > 1:
        raise RuntimeError("Only some replicas called `loss_weight` in this step. Call it in every `training_step`.")
    if summed and False in kinds:
        raise RuntimeError(
            'You set `DPXStrategy(loss_reduction="sum")`, but `loss_weight` says that the loss is a mean. Drop one.'
        )
    return [float(claim.samples > 0) if summed else claim.weight for claim in claims]


def any_unread(claims: list[LossWeight]) -> bool:
    return any(claim.samples and claim.items == UNREAD for claim in claims)


def weight_on_device(replica: Replica, claim: LossWeight) -> Tensor:
    if any_unread([claim]):
        return replica.unread_items.to(replica.device)
    return torch.full((), claim.weight, dtype=torch.float64, device=replica.device)


def all_gather_weights(replica: Replica, group: Group, claim: LossWeight) -> Tensor:
    """Every replica's weight, on the device. All replicas make this call if `any_unread`."""
    weights = torch.zeros(group.size, dtype=torch.float64, device=replica.device)
    weights[group.rank] = weight_on_device(replica, claim)
    group.all_reduce([weights])
    return weights
