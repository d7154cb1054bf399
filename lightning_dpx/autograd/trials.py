"""Evaluations of an optimizer's closure that only try a point out."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class _Trials(threading.local):
    """While a strategy runs an optimizer on the calling thread: makes a context in which nothing is logged."""

    context: Callable[[], AbstractContextManager[Any]] = nullcontext


trials = _Trials()
