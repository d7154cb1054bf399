"""Every aten operator runs its CPU kernel on the same bytes, under CUDA's rules for devices, streams and syncs."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_leaves

from simulator import log
from simulator.runtime import index_of, is_cuda, library, on_host

# The host needs their results, or the size of their results, so it waits for them.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "_index_put_impl_", "index_put_"}
# These pick a backend by device, so they are replaced whole.
_DISPATCHING = {"convolution", "convolution_backward"}

_registrations = torch.library.Library("aten", "IMPL")
_drawing = threading.Lock()


def register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = full_name.partition("::")
        name, _, overload = short_name.partition(".")
        if (
            namespace != "aten"
            or name == "set_"
            or has(full_name, "CUDA")
            or has(full_name, "CompositeImplicitAutograd")
        ):
            continue
        if has(full_name, "CPU") or name in _DISPATCHING or (name.startswith("_foreach_") and "out" not in overload):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _registrations.impl(short_name, Kernel(operator).__call__, "CUDA")
    _registrations.impl("copy_", copy_, "CUDA")


def _sync(device):
    torch.accelerator.current_stream(device).synchronize()


def copy_(target, source, non_blocking=False):
    """As in ATen's Copy.cu: a copy between GPUs runs on the source's stream, with a barrier on both sides."""
    devices = [tensor.device.index for tensor in (source, target) if tensor.is_cuda]
    first, last = devices[0], devices[-1]
    if first != last:
        library.wait_for_device(first, last)
        log.counts[f"bytes from {first} to {last}"] += source.nbytes
    for tensor, writes in ((source, False), (target, True)):
        if tensor.is_cuda:
            log.access(tensor, first, writes)
    (on_host(target) if target.is_cuda else target).copy_(on_host(source) if source.is_cuda else source)
    if first != last:
        library.wait_for_device(last, first)
    if len(devices) == 1 and not non_blocking:
        _sync(first)
    return target


class Kernel:
    def __init__(self, operator):
        self._operator, self._name = operator, operator._schema.name.partition("::")[2]
        self._writes = {a.name: bool(a.alias_info and a.alias_info.is_write) for a in operator._schema.arguments}
        self._tensor_positions = [k for k, a in enumerate(operator._schema.arguments) if str(a.type) == "Tensor"]
        self._draws = torch.Tag.nondeterministic_seeded in operator.tags

    def __call__(self, *args, **kwargs):
        tensors = [
            (name, leaf)
            for name, value in (*zip(self._writes, args), *kwargs.items())
            for leaf in (value if isinstance(value, list | tuple) else [value])
            if isinstance(leaf, torch.Tensor)
        ]
        if self._name.startswith("_foreach_") and len({tensor.device for _, tensor in tensors if tensor.dim()}) > 1:
            return self._operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        device = next((tensor.device for _, tensor in tensors if tensor.is_cuda), None)
        device = device or torch.device("cuda", index_of(kwargs.get("device")))
        aliases = {}
        for name, tensor in tensors:
            self._check_device(name, tensor, device)
            if tensor.is_cuda:
                log.access(tensor, device.index, self._writes[name])
                resizable = self._writes[name] and not tensor.numel()
                aliases[id(tensor)] = tensor, torch.empty_like(tensor, device="cpu") if resizable else on_host(tensor)

        result = self._run_on_host(args, kwargs, aliases, device)
        if self._name in _SYNCING:
            _sync(device)
        return result

    def _check_device(self, name, tensor, device):
        if self._name in _INDEXING and name == "indices" and (tensor.is_cpu or tensor.dtype == torch.bool):
            _sync(device)
        elif tensor.device != device and not (tensor.is_cpu and not tensor.dim() and not self._writes[name]):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {device} and {tensor.device} in {self._name}"
            )

    def _run_on_host(self, args, kwargs, aliases, device):
        def to_host(value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return aliases[id(value)][1] if is_cuda(value) else value

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)]
            tensor = torch.empty_like(value, device=device)
            on_host(tensor).copy_(value)
            log.access(tensor, device.index, True)
            return tensor

        # A number that stands for a tensor reaches Python as a number, which only another overload takes.
        has_number = any(isinstance(args[k], int | float | complex) for k in self._tensor_positions if k < len(args))
        operator = self._operator.overloadpacket if has_number else self._operator
        with _drawing_from(device) if self._draws else nullcontext():
            named = {name: _each(to_host, value) for name, value in kwargs.items()}
            result = operator(*(_each(to_host, value) for value in args), **named)
        for tensor, alias in aliases.values():
            if tensor.shape != alias.shape:
                on_host(tensor.resize_(alias.shape)).copy_(alias)
        originals = {id(alias): tensor for tensor, alias in aliases.values()}
        return (
            tuple(_each(to_device, part) for part in result) if isinstance(result, tuple) else _each(to_device, result)
        )


def _each(function, value):
    """An operator's argument is one value or a flat list."""
    return list(map(function, value)) if isinstance(value, list | tuple) else function(value)


@contextmanager
def _drawing_from(device):
    """Lend the CPU's generator a state that follows from the seed and offset of the GPU's."""
    with _drawing:
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(torch.cuda.default_generators[device.index].next_seed())
        try:
            yield
        finally:
            torch.default_generator.set_state(before)


def cuda_tensors(values):
    return list(filter(is_cuda, tree_leaves(values)))
