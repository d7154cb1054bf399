"""Random modules, data and settings give what plain Lightning gives on one device.

`pytest tests/differential --seeds 40:1000` runs further seeds. A failure is shrunk to the features that it needs.
"""

from dataclasses import fields
from functools import partial
from tempfile import mkdtemp

import pytest
import torch
from differential.data import Data
from differential.features import Features, consistent, drawn
from differential.module import Module
from harness import Raised, run
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision


def stop_at_step_3(trainer, *args):
    trainer.should_stop |= trainer.global_step == 3


CALLBACKS = {
    "early_stopping": partial(callbacks.EarlyStopping, "watched", min_delta=0.02, patience=1, strict=False),
    "averaging": partial(callbacks.EMAWeightAveraging, decay=0.7),
    "pruning": partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2, parameter_names=["bias"]),
    "stop": partial(callbacks.LambdaCallback, on_train_batch_end=stop_at_step_3),
}


class Recording(TensorBoardLogger):
    rows = []

    def log_metrics(self, metrics, step=None):
        self.rows += [(step, {key: float(value)}) for key, value in sorted(metrics.items()) if "dpx/" not in key]
        super().log_metrics(metrics, step)


def trainer_for(f, on, *more_callbacks, **changes):
    dpx = {
        "batch": "global" if f.global_batch else "per_device",
        "loss_reduction": "sum" if f.loss == "sum" else "auto",
        "split_iterable": True,
        "bucket_cap_mb": f.bucket_cap_mb,
        "micro_batch": f.micro_batch,
        "lengths": (lambda dataset: [1 + k * k % 300 for k in range(len(dataset))]) if f.lengths else None,
        "balance": f.balance,
    }
    options = {
        "max_epochs": f.epochs,
        "max_steps": f.max_steps,
        "accumulate_grad_batches": f.accumulate,
        "gradient_clip_val": f.clip,
        "limit_train_batches": f.limit_train,
        "limit_val_batches": None if f.validation_loaders else 0,
        "val_check_interval": f.validate_every,
        "reload_dataloaders_every_n_epochs": f.reload_every,
        "sync_batchnorm": f.norm == "batch" and not on.plain,
        "callbacks": [*more_callbacks, *([CALLBACKS[f.callback]()] if f.callback else [])],
        "logger": Recording("logs"),
        "log_every_n_steps": 1,
    }
    if f.loss_scaling:
        options.update(precision=None, plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4)))
    return on.trainer(dpx, **options | changes)


def outcome(f, folder, on):
    """All that a user can see of the run."""
    torch.set_default_dtype(torch.float64)
    module, trainer, seen = Module(f), trainer_for(f, on), {}
    if f.flow == "resume":
        saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        trainer_for(f, on, saver, max_epochs=f.epochs + 1).fit(module, Data(f, on))
        if not on.plain:
            module = Module(f)
            trainer_for(f, on, max_epochs=f.epochs + 1).fit(module, Data(f, on), ckpt_path=f"{folder}/epoch=0.ckpt")
        return {"weights": module.state_dict()}
    if f.flow == "validate_first":
        seen["validated"] = trainer.validate(module, Data(f, on))
    trainer.fit(module, Data(f, on))
    if f.flow == "fit_twice":
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, Data(f, on))
    seen.update(weights=module.state_dict(), step=trainer.global_step, metrics=dict(trainer.callback_metrics))
    if f.flow == "test_and_predict":
        seen["tested"] = trainer.test(module, Data(f, on))
        rows = trainer.predict(module, Data(f, on))
        seen["predicted"] = trainer.strategy.broadcast(rows and torch.cat(rows))
    return {**seen, "logged": trainer.strategy.broadcast(Recording.rows)}


def outcomes(features, mode):
    return run(partial(outcome, features, mkdtemp(dir=".")), mode, features.devices, may_raise=True)


def fault(features, mode, expected):
    """What is wrong in this mode, or None."""
    for result in outcomes(features, mode):
        if isinstance(result, Raised):
            return result.text
        try:
            torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-9)
            torch.testing.assert_close(result, expected, rtol=1e-6, atol=1e-6, equal_nan=True)  # metrics are float32
        except AssertionError as error:
            return str(error)
    return None


def shrunk(features, mode):
    for name in (field.name for field in fields(Features)):
        if (smaller := consistent(features.without(name))) != features:
            (expected,) = outcomes(smaller, "plain")
            if not isinstance(expected, Raised) and fault(smaller, mode, expected):
                features = smaller
    return features


def test_a_random_run(differential_seed):
    for attempt in range(20):  # until plain Lightning accepts what was drawn
        (expected,) = outcomes(features := drawn(differential_seed, attempt), "plain")
        if not isinstance(expected, Raised):
            break
    assert not isinstance(expected, Raised), expected.text
    for mode in ("single", "dp", "ddp"):
        if text := fault(features, mode, expected):
            pytest.fail(f"{mode} differs with {shrunk(features, mode)}:\n{text[-1500:]}")
