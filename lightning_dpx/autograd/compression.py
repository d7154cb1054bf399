"""Lossy gradient exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_dpx.compat.autograd import add_all, copy_all, flatten, unflatten
from lightning_dpx.compat.patches import Patch
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import Pending
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.profiler.timeline import count, phase

POWERSGD_START, POWERSGD_RANK = 10, 4
# Each set of parameters that is sent together keeps an error buffer of its size.
_MOST_STATES = 8


@dataclass
class _Bucket:
    """What torch's PowerSGD hook asks of a bucket."""

    #: Once PowerSGD compresses, and with no error feedback of its own, it reads only this tensor's type and device.
    flat: Tensor
    views: list[Tensor]

    def buffer(self) -> Tensor:
        return self.flat

    def gradients(self) -> list[Tensor]:
        return [torch.atleast_1d(view) for view in self.views]

    def index(self) -> int:
        return 0

    def is_last(self) -> bool:
        return True


class Compressor:
    """Launches buckets in place of the exact all-reduce. A new kind overrides `_launch`, and is listed in
    `COMPRESSORS`."""

    #: Whether buckets may leave while the backward pass runs.
    overlaps = True

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group

    def __call__(self, positions: Sequence[int], gradients: list[Tensor], header: Any, overlaps: bool) -> Pending:
        real = [k for k, gradient in enumerate(gradients) if gradient.is_floating_point() and gradient.numel()]
        exact = self.group.all_reduce_async([g for g in gradients if g.is_complex()], header=header, overlaps=overlaps)
        with torch.no_grad():
            runs = [[real[k] for k in run] for run in pieces([gradients[k] for k in real], float("inf"))]
            waits = [
                self._launch(tuple(positions[k] for k in run), [gradients[k] for k in run], overlaps) for run in runs
            ]

        def finish() -> list[Any]:
            with phase["communication"], torch.no_grad():
                for wait in waits:
                    wait()
                return exact()

        return finish

    def _launch(self, positions: tuple[int, ...], gradients: list[Tensor], overlaps: bool) -> Callable[[], object]:
        """Begin to replace gradients of one type by their sum over the ranks, and return what waits for that."""
        raise NotImplementedError

    def state_dict(self) -> list[dict[str, Any]]:
        return []

    def load_state_dict(self, saved: list[dict[str, Any]], device: torch.device) -> None:
        pass


class BF16(Compressor):
    """Sends each bucket as bfloat16."""

    def _launch(self, positions: tuple[int, ...], gradients: list[Tensor], overlaps: bool) -> Callable[[], object]:
        flat = flatten(gradients).to(torch.bfloat16)
        pending = self.group.all_reduce_async([flat], overlaps=overlaps)

        def wait() -> None:
            pending()
            copy_all(gradients, unflatten(flat, gradients))

        return wait


class PowerSGD(Compressor):
    """Sends a low-rank sketch of each matrix, and adds what the sketch missed to the next step's gradient."""

    # The hook sends from its futures' callbacks, whose order the ranks would not share if buckets overlapped.
    overlaps = False

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(group)
        self._states: dict[tuple[int, ...], PowerSGDState] = {}

    def _state(self, positions: tuple[int, ...]) -> PowerSGDState:
        state = self._states.pop(positions, None)
        self._states[positions] = state or PowerSGDState(
            self.group.tensors, POWERSGD_RANK, POWERSGD_START, use_error_feedback=False
        )
        if len(self._states) > _MOST_STATES:
            del self._states[next(iter(self._states))]
        return self._states[positions]

    def _launch(self, positions: tuple[int, ...], gradients: list[Tensor], overlaps: bool) -> Callable[[], object]:
        state = self._state(positions)
        if state.iter < POWERSGD_START:
            state.iter += 1
            return self.group.all_reduce_async(gradients)
        memories = (state.error_dict, state.p_memory_dict, state.q_memory_dict)
        if state.error_dict and len(state.error_dict[0]) != sum(gradient.numel() for gradient in gradients):
            for memory in memories:  # a layer has been replaced
                memory.clear()
        for memory in filter(None, memories):
            memory[0] = memory[0].to(gradients[0])  # a checkpoint may be of another precision
        if not state.error_dict:
            state.error_dict[0] = gradients[0].new_zeros(sum(gradient.numel() for gradient in gradients))
        errors, dense = unflatten(state.error_dict[0], gradients), [gradient.contiguous() for gradient in gradients]
        # The error is carried over here, in place. The hook would make three copies of the gradients for it.
        add_all(errors, dense, self.group.size)
        copy_all(dense, errors)
        self._sketch(state, _Bucket(state.error_dict[0], dense))
        add_all(errors, dense, -1)
        if not torch.stack([result.sum() for result in dense]).isfinite().all():  # or it would spoil every later step
            for memory in memories:
                memory.clear()
        return partial(copy_all, gradients, dense)

    def _sketch(self, state: PowerSGDState, bucket: Any) -> None:
        """Replace the bucket's gradients with the sketch of their mean."""
        before = state.total_numel_after_compression
        # The hook seeds every device and puts back only the CPU's generator, and it waits for CUDA even on a CPU run.
        synchronize = torch.cuda.synchronize if bucket.flat.is_cuda else lambda device: None
        seed = torch.default_generator.manual_seed
        with (
            Patch.POWERSGD.set(torch, "manual_seed", seed),
            Patch.POWERSGD.set(torch.cuda, "synchronize", synchronize),
            self.group.as_own_calls(),
        ):
            powerSGD_hook(state, bucket).wait()
        count(sent_bytes=(state.total_numel_after_compression - before) * bucket.flat.element_size())

    def state_dict(self) -> list[dict[str, Any]]:
        """Called on every rank. The method is linear in the errors, so their mean stands in for each rank's own."""
        saved = []
        for positions, state in self._states.items():
            entry: dict[str, Any] = {"positions": list(positions), "iter": state.iter}
            if state.error_dict:
                error = state.error_dict[0] / self.group.size
                self.group.all_reduce([error])
                entry.update(error=error.cpu(), p=state.p_memory_dict[0].cpu(), q=state.q_memory_dict[0].cpu())
            saved.append(entry)
        return saved

    def load_state_dict(self, saved: list[dict[str, Any]], device: torch.device) -> None:
        for entry in saved:
            state = self._state(tuple(entry["positions"]))
            state.iter = entry["iter"]
            if "error" in entry:
                for memory, key in (
                    (state.error_dict, "error"),
                    (state.p_memory_dict, "p"),
                    (state.q_memory_dict, "q"),
                ):
                    memory[0] = entry[key].to(device, copy=True)


COMPRESSORS = {"bf16": BF16, "powersgd": PowerSGD}
