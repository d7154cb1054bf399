"""Noticing buffers and counters that replicas fill differently, so that only the first one's value is kept."""

import dis
from collections.abc import Sequence
from inspect import isfunction, unwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_dpx.compat.autograd import version
from lightning_dpx.compat.metrics import METRICS
from lightning_dpx.compat.modules import OWN_ATTRIBUTES, is_batch_norm, own_buffers, shared_state
from lightning_dpx.distributed.drift import checksums
from lightning_dpx.strategy.differences import Differences


class Value(NamedTuple):
    """What a step has left in a buffer or attribute."""

    shape: tuple[int, ...]
    #: Checksums, and how much rounding could change them.
    sums: list[float]
    tolerance: float
    #: Whether it is known to build on its earlier value, and whether it has grown by the shard's size.
    is_kept_up: bool
    counts_samples: bool
    is_edited_buffer: bool


Written = dict[str, Value]
Snapshot = dict[str, tuple[Any, int, bool]]


def snapshot(module: nn.Module) -> Snapshot:
    """By name: each buffer and each attribute that holds numbers, its version, and whether it is a buffer."""
    shared, found = set(shared_state(module, module.named_buffers())), {}
    for path, part in module.named_modules():
        if not (is_batch_norm(part) or isinstance(part, METRICS)):
            buffers = {name: buffer for name, buffer in own_buffers(part).items() if buffer in shared}
            for name, value in (*buffers.items(), *vars(part).items()):
                if name not in OWN_ATTRIBUTES and (isinstance(value, Tensor) or type(value) in (int, float)):
                    edits = version(value) if isinstance(value, Tensor) else 0
                    found[f"{path}.{name}".lstrip(".")] = value, edits, name in buffers
    return found


def written_since(before: Snapshot, module: nn.Module, samples: int, training: bool) -> Written:
    """In training every buffer counts, since an edit through `.data` leaves no sign. This waits for the device."""
    written = {}
    for name, (value, edits, is_buffer) in snapshot(module).items():
        old, old_edits, _ = before.get(name, (None, 0, False))
        edited = old is not value or edits != old_edits
        if old is None or not (edited or (is_buffer and training)):
            continue
        tensor = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.float64)
        if tensor.layout == torch.strided and not (tensor.requires_grad and not is_buffer) and not tensor.is_meta:
            ((*sums, tolerance),) = checksums(
                [tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()]
            )
            counts_samples = type(value) is type(old) is int and value - old == samples > 1
            written[name] = Value(
                tuple(tensor.shape), sums, tolerance, is_buffer or old is value, counts_samples, is_buffer and edited
            )
    return written


def compare(differences: Differences, module: nn.Module, replicas: Sequence[Written]) -> None:
    for name, first in replicas[0].items() if len(replicas) > 1 else ():
        values = [written[name] for written in replicas if name in written]
        if any(value.shape != first.shape for value in values):
            continue  # a cache, which each replica grows to fit its own shard
        differs = any(abs(a - b) > first.tolerance for value in values for a, b in zip(value.sums, first.sums))
        path, _, attribute = name.rpartition(".")
        if (differs or all(value.counts_samples for value in values)) and (
            first.is_kept_up or _builds_on_itself(type(module.get_submodule(path)), attribute)
        ):
            message = (
                f"Each replica fills `self.{name}` from its own shard, and only the first one's is kept. Update it"
                " from `lightning_dpx.gather(...)`, or count with `self.log` or a metric."
            )
            differences.note("state", message, about=name)


def note_repeated_edits(differences: Differences, written: Written) -> None:
    """After a step that has run as several micro-batches."""
    for name in (name for name, value in written.items() if value.is_edited_buffer):
        message = f"The step updates `self.{name}` once for each micro-batch. Update it in `on_before_optimizer_step`."
        differences.note("state", message, about=name)


def _builds_on_itself(cls: type, attribute: str) -> bool:
    """Whether some statement in the class's methods both reads and assigns the attribute, as `self.total += n` does.
    One that only keeps the latest step's value harms nothing."""
    methods = (unwrap(value) for base in cls.__mro__ for value in vars(base).values() if isfunction(value))
    for method in filter(isfunction, methods):
        was_read = False
        for instruction in dis.get_instructions(method) if attribute in method.__code__.co_names else ():
            if instruction.argval == attribute and instruction.opname == "STORE_ATTR" and was_read:
                return True
            ends_statement = instruction.opname.startswith(("STORE_", "POP_"))
            was_read = not ends_statement and (was_read or instruction.argval == attribute)
    return False
