"""Keeping the files that a script's hooks write, such as its best model, in a trial's scratch folder."""

import builtins
import hashlib
import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch

_WRITING = os.O_WRONLY | os.O_RDWR


def confine_writes(folder: str) -> None:
    """For the rest of the process, a file outside `folder` that is written gets a stand-in there, which later reads
    find. Nothing outside is made, moved or removed. This covers Python's own calls, `torch.save` and safetensors."""
    scratch = Path(folder).resolve()

    def stand_in(path: Any) -> Any:
        """None for a path that may be used as it is."""
        if not isinstance(path, str | os.PathLike) or (real := Path(path).resolve()).is_relative_to(scratch):
            return None
        if real.is_char_device():
            return None
        return str(scratch / (hashlib.sha256(os.fsencode(real)).hexdigest() + real.suffix))

    def place(path: Any, writing: bool) -> Any:
        other = stand_in(path)
        return other if other and (writing or os.path.exists(other)) else path

    def redirect(owner: Any, name: str, position: int, keyword: str, writes: Callable[..., bool] | None = None) -> None:
        stock = getattr(owner, name)

        @wraps(stock)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            writing = writes is None or writes(*args, **kwargs)
            if len(args) > position:
                args = (*args[:position], place(args[position], writing), *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = place(kwargs[keyword], writing)
            return stock(*args, **kwargs)

        setattr(owner, name, redirected)

    def only_inside(name: str) -> None:
        stock = getattr(os, name)

        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            if not (stand_in(path) or kwargs.get("dir_fd") is not None):
                stock(path, *args, **kwargs)

        setattr(os, name, guarded)

    def move(source: Any, target: Any, replace: Callable[..., None] = os.replace, **_: Any) -> None:
        if os.path.exists(source := place(source, writing=True)):
            replace(source, place(target, writing=True))

    redirect(builtins, "open", 0, "file", lambda file=None, mode="r", *_, **__: not set(mode).isdisjoint("wax+"))
    redirect(os, "open", 0, "path", lambda path=None, flags=0, *_, **__: bool(flags & _WRITING))
    redirect(torch, "save", 1, "f")
    for name in ("symlink", "link"):
        redirect(os, name, 1, "dst")
    for name in ("chmod", "utime", "truncate"):
        redirect(os, name, 0, "path")
    for name in ("mkdir", "rmdir", "remove", "unlink"):
        only_inside(name)
    if safetensors := sys.modules.get("safetensors.torch"):
        redirect(safetensors, "serialize_file", 1, "filename")
    os.rename = os.replace = move  # type: ignore[assignment]
    io.open = builtins.open
    if accessor := getattr(Path, "_accessor", None):  # Python 3.10 has bound the originals there
        for name in ("mkdir", "rmdir", "unlink", "rename", "replace"):
            setattr(accessor, name, getattr(os, name))
        accessor.open = builtins.open
