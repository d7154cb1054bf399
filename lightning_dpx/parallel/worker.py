"""One worker's device, and what stays on it between calls."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx.compat.autograd import version
from lightning_dpx.distributed.drift import checksums
from lightning_dpx.nested import leaves, mapped, tensors_in
from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica

Stamp = Callable[..., bytes]
_PLACED = (Tensor, nn.Module, partial, MethodType)


def on(device: torch.device, value: Any) -> Any:
    return mapped(value, Tensor, lambda tensor: tensor.to(device))


def stamp_of(*tensors: Tensor) -> bytes:
    """Changes when the tensors do. Fused optimizers and edits through `.data` leave a tensor's version as it was, so
    its values are summed too: all of them, or a million spread over a larger tensor."""
    return repr(([(id(t), version(t)) for t in tensors], checksums(tensors, most_values=1 << 20))).encode()


def held_by(value: Any) -> list[Tensor | nn.Module]:
    """The tensors and modules in a function or an argument."""
    found: list[Any] = []
    for leaf in leaves(value):
        if isinstance(leaf, partial | MethodType):
            found += held_by([leaf.func, leaf.args, leaf.keywords] if isinstance(leaf, partial) else leaf.__self__)
        elif isinstance(leaf, Tensor | nn.Module):
            found.append(leaf)
    return found


class _Call(nn.Module):
    """A function with the modules that it uses as submodules, so that `functional_call` can replace their weights."""

    def __init__(self, function: Callable[..., Any], modules: list[nn.Module]) -> None:
        super().__init__()
        self.used, self._function = nn.ModuleList(modules), [function]

    def forward(self, *args: Any) -> Any:
        return self._function[0](*args)


class DeviceWorker:
    """Keeps the copies that one device needs of the function's tensors and modules."""

    def __init__(self, fn: Callable[..., Any], resident: Mapping[str, Any], device: torch.device) -> None:
        self._fn, self._resident, self.device = fn, resident, device
        #: By the original's `id`: the original, its stamp when it was copied, and its copy or replica.
        self._copies: dict[int, tuple[Any, bytes, Any]] = {}
        self._copy_streams: dict[torch.device, torch.Stream] = {}

    def prepare(self, kwargs: Mapping[str, Any], stamp: Stamp = stamp_of) -> Callable[..., Any]:
        """The function on this device, with its keywords. Only what `stamp` shows to have changed is copied again."""
        earlier, self._copies = self._copies, {}
        place = partial(self._place, earlier, stamp)
        function = mapped(partial(self._fn, **self._resident), _PLACED, place)
        function = partial(function, **mapped(on(self.device, dict(kwargs)), nn.Module, place))
        modules = [(module, kept.root) for module, _, kept in self._copies.values() if isinstance(kept, ModuleReplica)]
        trained = {
            f"used.{k}.{name}": parameter.to(self.device)  # a copy through which gradients find their way back
            for k, (module, _) in enumerate(modules if torch.is_grad_enabled() else ())
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        if not trained:
            return function
        call = _Call(function, [twin for _, twin in modules])
        return lambda *args: torch.func.functional_call(call, trained, args)

    def _place(self, earlier: dict[int, Any], stamp: Stamp, value: Any) -> Any:
        place = partial(self._place, earlier, stamp)
        if isinstance(value, partial):
            function, args, keywords = mapped((value.func, value.args, value.keywords), _PLACED, place)
            return partial(function, *args, **keywords)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, mapped(value.__self__, _PLACED, place))
        kept = self._copies.get(id(value)) or earlier.get(id(value))
        if isinstance(value, nn.Module):
            return self._place_module(value, kept, stamp)
        if value.device == self.device or (value.requires_grad and torch.is_grad_enabled()):
            return value.to(self.device)
        if kept is None or kept[1] != stamp(value):
            with torch.inference_mode(False):
                kept = (value, stamp(value), value.detach().to(self.device))
        self._copies[id(value)] = kept
        return kept[2]

    def _place_module(self, module: nn.Module, kept: Any, stamp: Stamp) -> nn.Module:
        weights = [*module.parameters(), *module.buffers()]
        first = next(chain(weights, tensors_in([vars(part) for part in module.modules()])), None)
        if first is None or first.device == self.device:
            return module
        now = stamp(*weights)
        _, before, replica = kept or (module, now, ModuleReplica(module, first.device, self.device))
        replica.refresh_state()
        if before != now:
            replica.refresh_weights()
        self._copies[id(module)] = (module, now, replica)
        return replica.root

    def copy_stream(self, home: torch.device) -> torch.Stream | None:
        """A stream on the caller's GPU for this worker's copies, which would else queue behind that GPU's work."""
        if not home.type == self.device.type == "cuda" or home == self.device:
            return None
        if home not in self._copy_streams:
            self._copy_streams[home] = torch.Stream(home)
        return self._copy_streams[home]
