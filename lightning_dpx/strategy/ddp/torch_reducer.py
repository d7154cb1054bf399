"""DDP through torch's `DistributedDataParallel`, with an error for what that would get wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor

from lightning_dpx.autograd.reducer import Reducer
from lightning_dpx.autograd.replica import Peers
from lightning_dpx.autograd.weights import LossWeight
from lightning_dpx.compat.autograd import EngineCall
from lightning_dpx.profiler.timeline import count
from lightning_dpx.strategy.ddp.mode import DDP


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(f'You set `DPXStrategy(reducer="torch")`, which cannot handle {what}. Use `reducer="dpx"`.')


class _TorchReducer(Reducer):
    """Leaves the sum to torch's hooks. They average, so each loss is scaled to make that the global gradient."""

    reduces_by_itself = False

    @property
    def has_forecast(self) -> bool:
        return True

    def vet(self, call: EngineCall, weights: list[LossWeight], counts: Sequence[int], via_lightning: bool) -> None:
        if not call.accumulate_grad:
            return
        if any(samples and not weight.samples for weight, samples in zip(weights, counts)):
            raise _refusal("a `training_step` that returns None")
        if any(weight.items is not None for weight in weights):
            raise _refusal("`loss_weight`")
        if call.create_graph or call.inputs:
            raise _refusal("`backward` with `create_graph` or `inputs`")
        if not via_lightning:
            raise _refusal("a plain `loss.backward()` in place of `self.manual_backward(loss)`")

    def reduce(self, peers: Peers, backward: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
        backward()
        count(sent_bytes=sum(p.nbytes for p in self.parameters if p.requires_grad))
        return {}, []


class TorchDDP(DDP):
    """DDP with `reducer="torch"`."""

    sees_communication = False

    def _new_reducer(self) -> Reducer:
        return _TorchReducer()

    def place_module(self) -> None:
        super().place_module()
        self._frozen = [p for p in self._shared_parameters() if not p.requires_grad]
        if self.fitting:
            # Lightning builds the wrapper on a side stream, which neither waits for the current one nor is waited for.
            self._wait_for_device()
            self.strategy.configure_ddp()
            self._wait_for_device()

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def start(self) -> None:
        super().start()
        if self.fitting:
            self.strategy.start_model_averaging()

    def _call_module(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name != "training_step":
            return super()._call_module(name, args, kwargs)
        self._refuse_unfreezing()
        return Strategy.training_step(self.strategy, *args, **kwargs)

    def _note_raw_collectives(self) -> None:
        """The wrapper's own calls cannot be told from the step's."""

    def backward(self, loss: Tensor, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        self._refuse_unfreezing()
        return super().backward(loss, optimizer, args, kwargs)

    def _refuse_unfreezing(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            raise _refusal("parameters that are unfrozen during the run")
