"""One worker's device, and what stays on it between calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx._private.autograd import version
from lightning_dpx.mirror import Mirror
from lightning_dpx.nested import mapped


def on(device: torch.device, value: Any) -> Any:
    return mapped(value, Tensor, lambda tensor: tensor.to(device))


def stamp_of(*tensors: Tensor) -> bytes:
    """Changes when the tensors do. Fused optimizers and edits through `.data` leave a tensor's version as it was, so
    its values are summed too: all of them, or a million spread over a larger tensor."""
    dense = [t.detach() for t in tensors if t.layout == torch.strided and t.is_floating_point()]
    sums = [t.reshape(-1)[:: 1 + t.numel() // 2**20].sum(dtype=torch.float64).to(dense[0].device) for t in dense]
    return repr(([(id(t), version(t)) for t in tensors], torch.stack(sums).tolist() if sums else [])).encode()


class Station:
    def __init__(self, fn: Callable[..., Any], resident: Mapping[str, Any], device: torch.device) -> None:
        self._fn, self._resident, self.device = fn, resident, device
        self._copies: dict[int, tuple[Tensor, bytes, Tensor]] = {}
        self._mirror: Mirror | None = None
        self._stamp = b""
        self._streams: list[Any] = []

    def prepare(self, kwargs: Mapping[str, Any], stamp: Callable[..., bytes] = stamp_of) -> Callable[..., Any]:
        """The function on this device, with its keywords. Only what `stamp` shows to have changed is copied again."""
        copies, self._copies = self._copies, {}

        def stay(tensor: Tensor) -> Tensor:
            if tensor.device == self.device or (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor.to(self.device)
            kept, now = copies.get(id(tensor)), stamp(tensor)
            if kept is None or kept[1] != now:
                with torch.inference_mode(False):
                    kept = (tensor, now, tensor.detach().to(self.device))
            self._copies[id(tensor)] = kept
            return kept[2]

        resident = mapped(dict(self._resident), Tensor, stay)
        return partial(self._function(stamp), **resident, **on(self.device, dict(kwargs)))

    def _function(self, stamp: Callable[..., bytes]) -> Callable[..., Any]:
        module = getattr(self._fn, "__self__", self._fn)
        if not isinstance(module, nn.Module):
            return self._fn
        state = [*module.parameters(), *module.buffers()]
        home = state[0].device if state else self.device
        if home == self.device:
            return self._fn
        now = stamp(*state)
        if self._mirror is None:
            self._mirror, self._stamp = Mirror(module, home, self.device), now
        self._mirror.refresh_state()
        if self._stamp != now:
            self._mirror.refresh_weights()
            self._stamp = now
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
        if self.device.type == "cuda":
            for stream in (*self._streams, torch.cuda.current_stream(self.device)):
                stream.synchronize()
