"""DP's one optimizer must not update the weights from what only the first replica has seen.

DDP's ranks would drift apart then, which is noticed. Here nothing would show, so at some steps each operation is
followed from the first shard to the weights. Collective calls and the all-reduce of gradients end the trail.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_dpx.autograd.interceptor import BackwardInterceptor
from lightning_dpx.compat.taint import Taint
from lightning_dpx.nested import tensors_in

_READ_ONLY_GRADIENTS = ("torch.optim.", "lightning_dpx.optim.")


def is_needed(optimizers: Iterable[Any], has_hooks: bool) -> bool:
    """`has_hooks` says whether the user has a hook between the backward pass and the update."""
    return has_hooks or not all(type(each).__module__.startswith(_READ_ONLY_GRADIENTS) for each in optimizers)


class UpdateGuard:
    """Follows one batch at a time."""

    def __init__(self, interceptor: BackwardInterceptor) -> None:
        self._interceptor, self._following = interceptor, ExitStack()
        self._taint: Taint | None = None

    def begin_batch(self) -> None:
        interceptor = self._interceptor
        self._taint = Taint(lambda: interceptor.is_optimizing and interceptor.replica.peers.run_on_all is not None)
        self._following.enter_context(self._taint.following())

    def mark(self, shard: Any) -> None:
        if self._taint:
            self._taint.mark(tensors_in(shard))

    def end_batch(self) -> None:
        self._taint = None
        self._following.close()

    @contextmanager
    def update(self, optimizer: Any) -> Iterator[None]:
        yield
        if self._taint and (self._taint.was_read or self._taint.has_any(self._interceptor.parameters)):
            raise RuntimeError(
                f"The update by `{type(optimizer).__name__}` depends on values from the first replica's shard alone,"
                " such as statistics from a forward hook or a loss that the step has kept. Sum those over the"
                " replicas where they arise, with `lightning_dpx.gather`. Give the optimizer its loss as"
                " `step(loss=...)` or through a closure."
            )
