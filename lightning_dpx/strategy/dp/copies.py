"""One of DP's replicas other than the user's own module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Replica
from lightning_dpx.distributed.flat import copy_across
from lightning_dpx.strategy.dp.state.module_replica import ModuleReplica


class ForeignTensorError(RuntimeError):
    """A replica has computed with a tensor that was not copied for it."""


class ReplicaCopy:
    """A copy of the module on its device, with an interceptor for its backward passes."""

    def __init__(
        self, module: pl.LightningModule, device: torch.device, loss_reduction: str, stand_in: Callable[[Any], Any]
    ) -> None:
        """`stand_in` gives what replaces an optimizer or a scheduler."""
        self.device, self.state = device, ModuleReplica(module, module.device, device, stand_in)
        self.module = self.state.root
        replica = Replica(device, module=self.module, loss_reduction=loss_reduction, hooks_run_everywhere=False)
        self.interceptor = BackwardInterceptor(replica, Reducer(), overhead_phase="gather")
        self._missed_gradients = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the user's code that runs for this replica. Errors that come from its being a copy say so."""
        try:
            with (
                self.interceptor.active(),
                torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            ):
                yield
        except RuntimeError as error:
            if "same device" not in str(error) or isinstance(error, ForeignTensorError):
                raise
            raise ForeignTensorError(
                f"DP's replica on {self.device} met a tensor that is on another device. A replica gets its own copy of"
                " what the LightningModule holds, but not of what a global, a closure, a callback or the DataModule"
                ' holds. Make that tensor a buffer, move it with `.to(self.device)` in the step, or use `mode="ddp"`.'
                f" torch said: {error}"
            ) from error
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise ValueError(
                "Your step writes to a large NumPy array, which DP's replicas share and may only read. Append the"
                ' values to a list and write them in a hook, or use `DPXStrategy(mode="ddp")`.'
            ) from error

    def sit_out_manual_step(self) -> None:
        self._missed_gradients = True

    def refresh_gradients(self, originals: list[Tensor], edited: bool = False) -> None:
        """Under manual optimization, follow the user's `.grad`: whether it is there, and if it has been `edited` or
        this replica has missed a step, its values."""
        values_too, self._missed_gradients = edited or self._missed_gradients, False
        targets, sources = [], []
        for source, twin in zip(originals, self.interceptor.parameters):
            if source.grad is None:
                twin.grad = None
            elif twin.grad is None or (values_too and source.grad.is_sparse):
                twin.grad = source.grad.detach().to(twin.device, copy=True)
            elif values_too:
                targets.append(twin.grad.detach())
                sources.append(source.grad.detach())
        copy_across(targets, sources)
