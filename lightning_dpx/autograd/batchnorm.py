"""BatchNorm over the global batch, on any device, with shards of any size, differentiable any number of times."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dpx.autograd.collectives import concatenate
from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.autograd import inside_backward
from lightning_dpx.compat.modules import batch_norm_forward
from lightning_dpx.compat.patches import Patch

_local_batch_norm = F.batch_norm


def _other_dimensions(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


# Both functions take the input twice. `wide` is in at least float32 and gets the gradient, so that its two parts, which
# nearly cancel, are added before they are rounded. `x` is the input as it came, and is all that is saved of its size.


class _Moments(torch.autograd.Function):
    """Each channel's variance and mean."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        others = _other_dimensions(x)
        variance, mean = (
            torch.var_mean(wide, others, correction=0) if x.numel() else (wide.sum(others), wide.sum(others))
        )
        ctx.save_for_backward(x, mean)
        return variance, mean

    @staticmethod
    def backward(ctx: Any, of_variance: Tensor, of_mean: Tensor) -> tuple[Tensor, None]:
        x, mean = ctx.saved_tensors
        count = max(1, x.numel() // len(mean))
        slope, offset = _per_channel(2 * of_variance / count, x), _per_channel(of_mean / count, x)
        return torch.addcmul(offset, x - _per_channel(mean, x), slope), None


class _Normalize(torch.autograd.Function):
    """(x - mean) * scale + bias, with one value of each for a channel."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, mean, scale)
        y = (wide - _per_channel(mean, x)).mul_(_per_channel(scale, x))
        return y if bias is None else y.add_(_per_channel(bias, x))

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale = ctx.saved_tensors
        others = _other_dimensions(x)
        of_bias, of_scale = of_y.sum(others), (of_y * (x - _per_channel(mean, x))).sum(others)
        return (
            of_y * _per_channel(scale, x),
            None,
            -of_bias * scale,
            of_scale,
            of_bias if ctx.needs_input_grad[4] else None,
        )


@torch.compiler.disable
def _global_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    replica = current.replica
    if replica is None or not training or replica.group.size == 1 or not (replica.stepping or inside_backward()):
        return _local_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)

    channels = input.shape[1]
    sizes = replica.group.all_gather_checked(
        f"a BatchNorm of {channels} channels", input.numel() // channels if replica.samples else 0
    )
    total = sum(sizes)
    if total == 1:
        raise ValueError("BatchNorm needs more than 1 value per channel in the global batch. Set `drop_last=True`.")
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    moments = _Moments.apply(wide, input)
    # Means and variances are merged, not sums of squares, which would cancel.
    own = torch.stack([*moments, torch.full_like(moments[0], sizes[replica.group.rank] / max(total, 1))])
    variances, means, shares = concatenate(replica, own[None], [1] * len(sizes)).unbind(1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None and total:
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.data.lerp_(variance.detach().to(running_var.dtype) * (total / (total - 1)), momentum)
    scale = (variance + eps).rsqrt()
    return _Normalize.apply(wide, input, mean, scale if weight is None else scale * weight, bias).to(input.dtype)


def _sync_forward(module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    return batch_norm_forward(module, input, _global_batch_norm)


def in_sync_batchnorm() -> AbstractContextManager[None]:
    """Normalize over the global batch in `nn.SyncBatchNorm`."""
    return Patch.BATCH_NORM.set(nn.SyncBatchNorm, "forward", _sync_forward)


def in_every_batchnorm() -> AbstractContextManager[None]:
    """Unlike a conversion of the layers, this keeps their classes, and covers those that call `F.batch_norm`
    themselves."""
    return Patch.BATCH_NORM.set(F, "batch_norm", _global_batch_norm)
