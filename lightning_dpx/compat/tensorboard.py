"""The insides of TensorBoard."""

from typing import Any

from tensorboard.backend.event_processing.data_ingester import _parse_event_files_spec


def log_directories(context: Any) -> dict[str, str]:
    """By its path, the prefix that TensorBoard gives the runs in each."""
    if spec := getattr(context.flags, "logdir_spec", ""):
        return {path: name or "" for path, name in _parse_event_files_spec(spec).items()}
    return {context.logdir: ""} if context.logdir else {}
