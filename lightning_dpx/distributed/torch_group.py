"""`torch.distributed`'s calls on top of a `Group`, so that the user's own collectives span the replicas that have
samples.

Each rank gets every rank's input and computes its own output. That is slower than a ring, and serves where there is
none: among threads, on one device, and in a short batch.
"""

# mypy: disable-error-code="override, assignment"

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.compat.distributed import default_group, finished_work
from lightning_dpx.compat.taint import now_shared
from lightning_dpx.distributed.cuda_streams import current_stream, wait_stream
from lightning_dpx.distributed.group import Group
from lightning_dpx.distributed.threads import ThreadGroup

_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class ReplicaProcessGroup(dist.ProcessGroup):
    """Its rank and size are those of whichever group `find_group` gives at the time."""

    def __init__(self, find_group: Callable[[], Group], on_call: Callable[[], None] = lambda: None) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._find_group, self._on_call = find_group, on_call

    def as_default(self) -> AbstractContextManager[None]:
        return default_group(self)

    def sibling(self) -> "ReplicaProcessGroup":
        return ReplicaProcessGroup(self._find_group, self._on_call)

    def rank(self) -> int:
        return self._find_group().rank

    def size(self) -> int:
        return self._find_group().size

    def getBackendName(self) -> str:
        return "dpx"

    def _run(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], compute: Callable[[Any], Any]
    ) -> Any:
        """`compute` makes this rank's outputs from a list of every rank's inputs."""
        self._on_call()
        now_shared(lambda: [inputs, outputs])
        group = self._find_group()
        among_threads = group.size == 1 or isinstance(group, ThreadGroup)
        with torch.no_grad():
            own = [x.detach().to(x.device if among_threads else "cpu", copy=True) for x in inputs]
            streams = [current_stream(x.device) for x in own]
            ranks, streams_of = zip(*group.all_gather_checked(f"`torch.distributed.{name}`", (own, streams)))
            for stream in (stream for streams in streams_of for stream in streams if stream):
                wait_stream(current_stream(stream.device), stream)
            if len({tuple(x.numel() for x in rank) for rank in ranks}) > 1 and name in (
                "all_reduce",
                "all_gather",
                "reduce",
            ):
                raise ValueError(
                    f"`torch.distributed.{name}` got the shapes {[tuple(rank[0].shape) for rank in ranks]}. The shards"
                    " of this batch differ in size, because no earlier step had shown that they must not, or because"
                    " the loader composes or shards them. Set `drop_last=True`, or call `lightning_dpx.gather`."
                )
            for output, value in zip(outputs, compute(ranks) if outputs else ()):
                output.copy_(value.reshape(output.shape))
            for stream in (stream for streams in streams_of for stream in streams if stream):
                wait_stream(stream, current_stream(stream.device))  # which will reuse the memory
        return finished_work(list(outputs))

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        return self._run("all_reduce", tensors, tensors, lambda ranks: [_reduced(each, opts) for each in zip(*ranks)])

    def reduce(self, tensors: Any, opts: Any) -> Any:
        outputs = tensors if opts.rootRank == self.rank() else []
        return self._run("reduce", tensors, outputs, lambda ranks: [_reduced(each, opts) for each in zip(*ranks)])

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        return self._run("broadcast", tensors, tensors, lambda ranks: ranks[opts.rootRank])

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        return self._run("all_gather", tensors, outputs[0], lambda ranks: [rank[0] for rank in ranks])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.allgather([output.view(self.size(), -1).unbind()], [tensor])

    def gather(self, outputs: Any, tensors: Any, opts: Any) -> Any:
        return self._run("gather", tensors, outputs[0] if outputs else [], lambda ranks: [rank[0] for rank in ranks])

    def scatter(self, outputs: Any, lists: Any, opts: Any) -> Any:
        return self._run(
            "scatter", lists[0] if lists else [], outputs, lambda ranks: [ranks[opts.rootRank][self.rank()]]
        )

    def reduce_scatter(self, outputs: Any, lists: Any, opts: Any = None) -> Any:
        return self._run(
            "reduce_scatter", lists[0], outputs, lambda ranks: [_reduced([r[self.rank()] for r in ranks], opts)]
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter([output], [tensor.reshape(self.size(), -1).unbind()], opts)

    def alltoall(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        return self._run("all_to_all", tensors, outputs, lambda ranks: [rank[self.rank()] for rank in ranks])

    def all_to_all_single(self, output: Tensor, tensor: Tensor, output_sizes: Any, sizes: Any, opts: Any = None) -> Any:
        outputs = output.split(output_sizes or len(output) // self.size())
        return self.alltoall(outputs, tensor.split(sizes or len(tensor) // self.size()))

    def barrier(self, opts: Any = None) -> Any:
        self._find_group().barrier("`torch.distributed.barrier`")
        return finished_work([])

    def send(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            '`torch.distributed.send` and `recv` need `DPXStrategy(mode="ddp")`, and batches that divide among the'
            " ranks, as with `drop_last=True`."
        )

    recv = recv_anysource = send
    # The names in earlier versions of torch.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


def _reduced(tensors: Sequence[Tensor], opts: Any) -> Tensor:
    name = next(name for name in _OPERATIONS if opts is None or opts.reduceOp == getattr(dist.ReduceOp, name))
    total = reduce(_OPERATIONS[name], [tensor.to(tensors[0].device) for tensor in tensors])
    return total / len(tensors) if name == "AVG" else total
