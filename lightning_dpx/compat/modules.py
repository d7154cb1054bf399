"""The insides of `nn.Module`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

#: The attributes that `nn.Module` keeps for itself.
OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
BUFFERS = "_buffers"
HOOKS = frozenset(name for name in OWN_ATTRIBUTES if name.endswith("_hooks"))
#: Lightning's cache of metric names by `id`, and the name of the running hook: each holds for one copy only.
NOT_COPIED = frozenset({"_metric_attributes", "_current_fx_name"})


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or any(hasattr(value, "_torchdynamo_orig_callable") for value in vars(module).values() if callable(value))
    )


def is_norm(module: nn.Module) -> bool:
    """Whether the module's buffers are running statistics, which a training step writes and never reads."""
    return isinstance(module, _NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def local_batch_norms(module: nn.Module, all_synchronized: bool) -> list[_BatchNorm]:
    """The BatchNorm layers that are not synchronized."""
    layers = (part for part in module.modules() if isinstance(part, _BatchNorm) and not all_synchronized)
    return [layer for layer in layers if not isinstance(layer, nn.SyncBatchNorm)]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def shared_state(module: nn.Module, named: Iterator[tuple[str, Any]]) -> list[Tensor]:
    """The tensors among `named` that the module has not asked DDP to leave alone."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [tensor for name, tensor in named if name not in ignored]


def parameter_like(parameter: nn.Parameter, data: Tensor) -> Tensor:
    """A parameter of the same class and with the same attributes, which holds `data`."""
    if type(data) is Tensor:
        twin = Tensor._make_subclass(type(parameter), data, parameter.requires_grad)  # whatever its constructor takes
    else:
        twin = nn.Parameter(data, parameter.requires_grad)
    vars(twin).update({**vars(parameter), **vars(twin)})
    return twin


def running_hook(module: Any) -> str | None:
    """The name of the Lightning hook that is running on this module."""
    return module._current_fx_name


def batch_norm_forward(module: nn.SyncBatchNorm, x: Tensor, batch_norm: Callable[..., Tensor]) -> Tensor:
    """A BatchNorm layer's bookkeeping around `batch_norm`."""
    module._check_input_dim(x)
    momentum = module.momentum or 0.0
    tracking = module.track_running_stats and module.num_batches_tracked is not None
    if module.training and tracking:
        assert module.num_batches_tracked is not None
        module.num_batches_tracked.add_(1)
        momentum = 1 / float(module.num_batches_tracked) if module.momentum is None else momentum
    running = (module.running_mean, module.running_var) if tracking or not module.training else (None, None)
    training = module.training or module.running_mean is None
    return batch_norm(x, *running, module.weight, module.bias, training, momentum, module.eps)


tree_map = torch.utils._pytree.tree_map
tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten
