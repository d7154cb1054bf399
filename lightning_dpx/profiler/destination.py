"""Where a run's report goes."""

import os
import time
from itertools import count

import lightning.pytorch as pl
from fsspec.core import url_to_fs
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_dpx.report.model import EARLIER, FILE_NAME, TRACE_NAME


def default_folder(trainer: pl.Trainer) -> str | None:
    """Beside TensorBoard's files, or else under the Trainer's root folder. None if the run has no logger."""
    loggers, root = (
        [logger for logger in trainer.loggers if not isinstance(logger, DummyLogger)],
        trainer.default_root_dir,
    )
    inside_root = os.path.join(os.path.abspath(root), "")
    folders = [logger.log_dir for logger in loggers if isinstance(logger, TensorBoardLogger)]
    folders += [
        each.log_dir
        for each in loggers
        if isinstance(each, CSVLogger) and os.path.abspath(each.log_dir).startswith(inside_root)
    ]
    folders.append(os.path.join(root, "lightning_logs", time.strftime("run_%Y%m%d-%H%M%S")))
    return os.path.join(folders[0], "dpx") if loggers else None


def keep_earlier(folder: str) -> None:
    """Move the files of an earlier run in this folder, such as the one that is being resumed, to a folder inside."""
    files, path = url_to_fs(folder)
    if files.exists(f"{path}/{FILE_NAME}"):
        aside = next(name for k in count(1) if not files.exists(name := f"{path}/{EARLIER}{k}"))
        files.makedirs(aside, exist_ok=True)
        for name in (FILE_NAME, TRACE_NAME):
            if files.exists(f"{path}/{name}"):
                with files.open(f"{path}/{name}", "rb") as source, files.open(f"{aside}/{name}", "wb") as target:
                    target.write(source.read())
                files.rm_file(f"{path}/{name}")
