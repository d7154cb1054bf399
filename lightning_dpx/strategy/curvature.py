"""`CurvatureMonitor`."""

from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor
from typing_extensions import override

from lightning_dpx.autograd import spectrum
from lightning_dpx.autograd.derivatives import OwnGradient
from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.autograd.vectors import as_vector, shaped_like
from lightning_dpx.compat import trainer as inside
from lightning_dpx.strategy.mode import Mode


class CurvatureMonitor(pl.Callback):
    """Logs the top eigenvalue and the trace of the Hessian of the global batch's loss, as `dpx/sharpness` and
    `dpx/hessian_trace`, and draws them in the DPX tab.

    It runs `training_step` once more for that, before the real one, and puts back all that this has changed.

    >>> trainer = pl.Trainer(strategy=DPXStrategy(), callbacks=[CurvatureMonitor()])  # doctest: +SKIP

    Args:
        every_n_steps: How often to measure, in the loggers' steps and beginning with step 0.
        max_probes: The most random vectors for the trace. Fewer are used once its standard error is under 4%.
    """

    def __init__(self, every_n_steps: int = 100, max_probes: int = 100) -> None:
        for name, value in {"every_n_steps": every_n_steps, "max_probes": max_probes}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"You set `CurvatureMonitor({name}={value!r})`. Use a whole number of 1 or more.")
        self.every_n_steps, self.max_probes = every_n_steps, max_probes
        self._measured: tuple[int, dict[str, float]] | None = None

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not isinstance(trainer, pl.Trainer):
            raise TypeError(
                f"This `CurvatureMonitor` is for `{pl.__name__}`; {inside.import_advice('CurvatureMonitor')}."
            )
        if stage == "fit" and not hasattr(trainer.strategy, "runner"):
            raise ValueError("`CurvatureMonitor` needs `Trainer(strategy=DPXStrategy())`, on one device too.")
        if stage == "fit" and _runner(trainer).options.reducer == "torch" and trainer.world_size > 1:
            raise ValueError('`CurvatureMonitor` needs global second derivatives. Use `DPXStrategy(reducer="dpx")`.')

    @override
    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        if not (step := inside.step_in_progress(trainer)) % self.every_n_steps:
            _runner(trainer).probe_next_step(partial(self._measure, int(step)))

    def _measure(self, step: int, interceptor: BackwardInterceptor, loss: Tensor | None, params: list[Tensor]) -> None:
        if not any(interceptor.group.all_gather_checked("`CurvatureMonitor`", loss is not None and bool(params))):
            return
        gradient, like = OwnGradient(interceptor, loss, params), as_vector(params)
        generator = torch.Generator().manual_seed(step)  # on the host, so that all devices draw alike

        def times(vector: Tensor) -> Tensor:
            return as_vector(gradient.times(interceptor, shaped_like(vector, params), create_graph=False))

        start = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like)
        with torch.autocast(like.device.type, enabled=False):
            sharpness = spectrum.top_eigenvalue(times, start)
            trace = spectrum.trace(times, like, generator, self.max_probes)
        self._measured = step, {"sharpness": sharpness, "hessian_trace": trace}

    @override
    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any) -> None:
        if self._measured:
            (step, values), self._measured = self._measured, None
            _runner(trainer).note_curvature(step, values)
            scalars = {f"dpx/{name}": value for name, value in values.items()}
            for shown in (trainer.callback_metrics, trainer.logged_metrics):
                shown.update({name: torch.tensor(value, dtype=torch.float64) for name, value in scalars.items()})
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(dict(scalars), step=step)


def _runner(trainer: Any) -> Mode:
    return trainer.strategy.runner
