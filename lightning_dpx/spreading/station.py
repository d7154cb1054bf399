"""One worker's device, and what stays on it between calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_dpx._private.autograd import version
from lightning_dpx.mirror import Mirror


def on(device: torch.device, value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.to(device), allow_frozen=True)


class Station:
    def __init__(self, fn: Callable[..., Any], resident: Mapping[str, Any], device: torch.device) -> None:
        self._fn, self._resident, self.device = fn, resident, device
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._mirror: Mirror | None = None
        self._versions: list[int] = []
        self._streams: list[Any] = []

    def prepare(self, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        """The function on this device, with its keywords. Only what has changed is copied again."""
        copies, self._copies = self._copies, {}

        def stay(tensor: Tensor) -> Tensor:
            if tensor.device == self.device or (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor.to(self.device)
            kept = copies.get(id(tensor))
            if kept is None or kept[1] != version(tensor):
                with torch.inference_mode(False):
                    kept = (tensor, version(tensor), tensor.detach().to(self.device))
            self._copies[id(tensor)] = kept
            return kept[2]

        resident = apply_to_collection(dict(self._resident), Tensor, stay, allow_frozen=True)
        return partial(self._function(), **resident, **on(self.device, dict(kwargs)))

    def _function(self) -> Callable[..., Any]:
        module = getattr(self._fn, "__self__", self._fn)
        if not isinstance(module, nn.Module):
            return self._fn
        home = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), self.device)
        if home == self.device:
            return self._fn
        if self._mirror is None:
            self._mirror = Mirror(module, home, self.device)
            self._versions = self._mirror.weight_versions()
        self._mirror.refresh_state()
        if self._versions != (versions := self._mirror.weight_versions()):
            self._mirror.refresh_weights()
            self._versions = versions
        twin = self._mirror.root
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad and torch.is_grad_enabled()}
        if module is not self._fn:
            if trained:
                raise RuntimeError(
                    "`parallelize` cannot pass gradients to a module's weights through one of its methods. Pass the"
                    " module itself, or call under `torch.no_grad()`."
                )
            return getattr(twin, self._fn.__name__)
        if not trained:
            return twin
        weights = on(self.device, trained)  # copies through which gradients find their way back
        return lambda *args, **kwargs: torch.func.functional_call(twin, weights, args, kwargs)

    def lanes(self, overlap: bool) -> Iterator[Callable[[], AbstractContextManager[Any]]]:
        """A context for each chunk in turn. On CUDA they alternate between two streams, so that one chunk's copies
        run beside the other's compute."""
        if self.device.type != "cuda" or not overlap:
            while True:
                yield nullcontext
        self._streams = self._streams or [torch.cuda.Stream(self.device) for _ in range(2)]
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(self.device))
        while True:
            for stream in self._streams:
                yield partial(torch.cuda.stream, stream)

    def settle(self) -> None:
        for stream in self._streams:
            stream.synchronize()
