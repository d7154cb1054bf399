"""Keeping a trial out of the user's logs and experiment trackers."""

import os
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from lightning.fabric.loggers import Logger
from lightning.pytorch import loggers as _  # noqa: F401  (so that Lightning's own are among the subclasses)

_WRITERS = ("save", "finalize", "after_save_checkpoint", "watch")
_FOLDERS = ("log_dir", "save_dir", "root_dir")


def silence_loggers(folder: str) -> None:
    """For the rest of the process. A logger keeps its class, writes nothing, and has an `experiment` that takes any
    call. Trackers that the script calls by itself are turned off or sent to the scratch `folder`."""
    experiment = MagicMock(dir=folder, log_dir=folder, id="dpx-scan")
    experiment.name = "dpx-scan"

    def silence(cls: Any) -> None:
        for name, value in list(vars(cls).items()):
            if isinstance(value, property):
                if name == "experiment" or name in _FOLDERS:
                    setattr(cls, name, _constant(experiment if name == "experiment" else folder))
            elif callable(value) and (name == "log" or name.startswith("log_") or name in _WRITERS):
                setattr(cls, name, _nothing)
        for subclass in cls.__subclasses__():
            silence(subclass)

    silence(Logger)
    Logger.__init_subclass__ = classmethod(silence)  # type: ignore[method-assign,assignment]
    os.environ.update(WANDB_MODE="disabled", WANDB_DIR=folder)
    os.environ.update(COMET_START_ONLINE="0", COMET_OFFLINE_DIRECTORY=folder)
    os.environ.update(MLFLOW_TRACKING_URI=Path(folder, "mlruns").as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    os.environ.pop("MLFLOW_RUN_ID", None)
    if find_spec("mlflow"):
        _confine_mlflow(import_module("mlflow"))


def _confine_mlflow(mlflow: Any) -> None:
    """An address that the script gives would win over the environment's."""
    connect = mlflow.tracking.MlflowClient.__init__
    mlflow.set_tracking_uri = _nothing
    mlflow.tracking.MlflowClient.__init__ = lambda client, *args, **kwargs: connect(client)


def _constant(value: Any) -> property:
    return property(lambda logger: value, lambda logger, ignored: None)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
