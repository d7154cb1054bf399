"""The hooks around a training batch see only its first part: in DP a shard, and under `micro_batch` a micro-batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dpx.autograd.replica import current
from lightning_dpx.compat.autograd import version
from lightning_dpx.compat.patches import assigned
from lightning_dpx.compat.results import Entry
from lightning_dpx.nested import counterparts, leaves, tensors_in

#: Those hooks, and in how many of their first arguments they get the batch or the step's outputs.
BATCH_HOOKS = {"on_train_batch_start": 1, "on_train_batch_end": 2}

_READING = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__int__"})


class BatchWatch:
    """Notices an edit of a batch."""

    def __init__(self, batch: Any) -> None:
        self._parts = list(leaves(batch))  # kept alive, so that their ids stay theirs
        self._state = [(id(part), version(part) if isinstance(part, Tensor) else 0) for part in self._parts]

    def require_unchanged(self, batch: Any) -> None:
        if self._state != BatchWatch(batch)._state:  # noqa: SLF001
            raise RuntimeError(
                "`on_train_batch_start` edited the batch, but it sees only the first replica's shard in DP, and the"
                " first micro-batch under `micro_batch`. Make the edit in `on_after_batch_transfer`, which runs for"
                " each."
            )


class ShardTracker(TorchFunctionMode):
    """Follows what a batch hook computes from the shard and the outputs that it was given, so that `vet` can keep it
    from being logged. Once it has read a Python number off them, anything that it logs may hold that."""

    def __init__(self, hook: str, arguments: tuple[Any, ...], others: Sequence[Any]) -> None:
        """`others` are this process's other parts of the batch."""
        super().__init__()
        *outputs, batch, _ = arguments
        own = [
            value for output in outputs if isinstance(output, Mapping) for key, value in output.items() if key != "loss"
        ]
        self._hook, self._was_read, self._batch, self._others = hook, False, batch, others
        self._joining = False
        self._derived = {id(tensor): tensor for tensor in tensors_in([batch, own])}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._joining and any(id(tensor) in self._derived for tensor in tensors_in([args, kwargs])):
            self._was_read |= getattr(func, "__name__", "") in _READING
            self._derived.update({id(tensor): tensor for tensor in tensors_in(result)})
        return result

    def whole(self, part: Any) -> Any:
        """For `gather`. What has nothing to do with the batch stays as it is."""
        rest = [found for other in self._others for found in counterparts(part, self._batch, other)]
        if len(rest) == len(self._others) and isinstance(part, list):
            return [item for items in (part, *rest) for item in items]
        with assigned(self, "_joining", True):
            if len(rest) == len(self._others) and isinstance(part, Tensor):
                parts = [torch.atleast_1d(each).to(part.device) for each in (part, *rest)]
                if len({each.shape[1:] for each in parts}) > 1:
                    shapes = [tuple(each.shape) for each in parts]
                    raise ValueError(
                        f"`gather` got shapes {shapes}, which differ past the first dimension. Pad them to one size."
                    )
                return torch.cat(parts)
        if any(id(tensor) in self._derived for tensor in tensors_in(part)) or (
            isinstance(part, list) and self._was_read
        ):
            raise RuntimeError(
                f"`{self._hook}` gathers something that it has computed from the batch or the step's outputs, but it"
                " has only the first replica's shard in DP, and the first micro-batch under `micro_batch`. Gather the"
                " batch's own tensors and compute from those, or gather in `training_step`."
            )
        return part

    def vet(self, entry: Entry) -> None:
        if entry.rank_zero_only or current.local_depth or not isinstance(entry.value, Tensor):
            return
        if self._was_read or id(entry.value) in self._derived:
            raise RuntimeError(
                f"`{self._hook}` logs {entry.name!r} after computing on the batch or the step's outputs, but it sees"
                " only the first replica's in DP, and the first micro-batch's under `micro_batch`. Log that in"
                " `training_step`, or pass `rank_zero_only=True` if one shard's value will do."
            )
