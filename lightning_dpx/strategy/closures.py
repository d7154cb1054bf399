"""The many ways in which optimizers get their loss."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_dpx.autograd.replica import LossReached, current

#: It may take arguments, and may return a tuple or list that begins with the loss.
Closure = Callable[..., Any]


def split_step(
    step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Closure | None]:
    """A call of an optimizer's `step`, as a function that makes it with another closure, and its own closure.

    An argument named `loss` counts as a closure that has been called already. A rehearsal ends here.
    """
    call, closure = _split(step, args, kwargs)
    if current.rehearsing:
        raise LossReached(closure and loss_in(closure()))
    return call, closure


def _split(
    step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Closure | None]:
    names: list[str] = []
    with suppress(ValueError, TypeError):
        names = list(inspect.signature(step).parameters) if args else []
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}

    def call_with(key: Any, value: Any) -> Any:
        edited = {**given, key: value}
        return step(*(edited[k] for k in range(len(args))), **{name: edited[name] for name in kwargs})

    if key := next(([key] for key in ("closure", 0) if callable(given.get(key))), None):
        return lambda closure: call_with(key[0], closure), given[key[0]]
    if given.get(place := "loss" if "loss" not in names[: len(args)] else names.index("loss")) is not None:
        return lambda closure: call_with(place, closure()), lambda: given[place]
    return lambda _: step(*args, **kwargs), None


def loss_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def with_loss(result: Any, loss: Any) -> Any:
    """What a closure has returned, with another loss."""
    if not isinstance(result, tuple | list) or not result:
        return loss
    items = [loss, *result[1:]]
    return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
