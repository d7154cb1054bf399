"""Running a training step once more, only for its loss, so that the real one goes as if that had not happened."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.autograd.accumulation import put_gradients, take_gradients
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.replica import LossReached, current
from lightning_dpx.compat.autograd import copy_all
from lightning_dpx.compat.metrics import metrics_in, state_kept
from lightning_dpx.compat.patches import Patch, assigned
from lightning_dpx.data.rng import generator_of, load_state, save_state
from lightning_dpx.nested import mapped
from lightning_dpx.strategy.micro_batcher import loss_of
from lightning_dpx.strategy.rollback import Rollback

#: Every replica calls it, with its loss if it has one, and the parameters that are not frozen.
Probe = Callable[[BackwardInterceptor, Tensor | None, list[Tensor]], None]


@contextmanager
def unlogged(trainer: Any) -> Iterator[None]:
    """`self.log` does nothing, and metrics are put back afterwards."""
    module = trainer.lightning_module
    with ExitStack() as stack:
        stack.enter_context(Patch.SILENCE.set(type(module), "log", lambda *_, **__: None))
        for metric in metrics_in([module, *trainer.callbacks]):
            stack.enter_context(state_kept(metric))
        yield


@contextmanager
def for_rehearsal(trainer: pl.Trainer, devices: Sequence[torch.device]) -> Iterator[None]:
    """Once for the replicas of a process: keep what they share, and use kernels that have second derivatives."""
    generators = list({torch.default_generator, *map(generator_of, devices)})
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    restore = Rollback(nn.Module(), (), [*map(vars, (*trainer.optimizers, *schedulers)), *groups]).mark()
    random_state = save_state(generators)
    recurrent = any(isinstance(part, nn.RNNBase) for part in trainer.lightning_module.modules())
    with (
        unlogged(trainer),
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
        torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext(),
    ):
        yield
    load_state(generators, random_state)
    restore()


def rehearse(
    module: pl.LightningModule, interceptor: BackwardInterceptor, step: Callable[[Any], Any], batch: Any, probe: Probe
) -> None:
    """On one replica. A manual step runs up to its first backward pass or update."""
    replica, parameters = interceptor.replica, interceptor.parameters
    restore, gradients = Rollback(module, ()).mark(), take_gradients(parameters)
    # A step may edit weights, as one that keeps a moving average of them does.
    weights, trained = [p.detach().clone() for p in parameters], [p.requires_grad for p in parameters]
    with (
        replica.among(replica.peers._replace(headers=None)),
        assigned(interceptor, "needs_metadata_exchange", True),
        assigned(replica, "stopwatch", nullcontext()),
    ):
        try:
            with assigned(current, "rehearsing", not replica.step.automatic):
                loss = loss_of(step(mapped(batch, Tensor, Tensor.clone)))
        except LossReached as reached:
            loss = reached.loss
        has_graph = isinstance(loss, Tensor) and loss.requires_grad
        probe(interceptor, loss if has_graph else None, [p for p in parameters if p.requires_grad])
    replica.all_reduces.clear()
    take_gradients(parameters)
    put_gradients(parameters, gradients)
    copy_all([p.data for p in parameters], weights)
    for parameter, flag in zip(parameters, trained):
        parameter.requires_grad = flag
    restore()
