"""`DPXStrategy`'s own options, and what they refuse."""

from collections.abc import Sized
from dataclasses import dataclass, fields
from typing import Any

_CHOICES: dict[str, tuple[Any, ...]] = {
    "mode": ("auto", "dp", "ddp"),
    "batch": ("per_device", "global"),
    "loss_reduction": ("auto", "mean", "sum"),
    "second_order": (None, True, False),
    "compression": (None, "bf16", "powersgd"),
    "split_iterable": (None, True, False),
    "reducer": ("dpx", "torch"),
    "profile": (True, False),
    "balance": (True, False),
}

#: Options of `DistributedDataParallel` that our reducer honours, or has no need of.
_ACCEPTED = ("bucket_cap_mb", "broadcast_buffers", "find_unused_parameters", "static_graph", "gradient_as_bucket_view")


def shown(name: str, value: Any) -> str:
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value!r}"


@dataclass(frozen=True)
class Options:
    """The arguments of `DPXStrategy`, checked."""

    mode: str
    batch: str
    loss_reduction: str
    second_order: bool | None
    compression: str | None
    split_iterable: bool | None
    reducer: str
    profile: bool
    micro_batch: int | str | None
    lengths: Any
    balance: bool
    #: What the user passed on to `DistributedDataParallel`, its communication hooks included.
    ddp: dict[str, Any]

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                fixes = [f"`{shown(name, choice)}`" for choice in choices]
                raise ValueError(
                    f"You set `DPXStrategy({shown(name, value)})`. Use {', '.join(fixes[:-1])} or {fixes[-1]}."
                )
        if not (self.micro_batch in (None, "auto") or (type(self.micro_batch) is int and self.micro_batch > 0)):
            raise ValueError(
                f"You set `DPXStrategy({shown('micro_batch', self.micro_batch)})`. Use the most samples that one call"
                f" of the"
                ' step may get, or `micro_batch="auto"`.'
            )
        if not (self.lengths is None or callable(self.lengths) or isinstance(self.lengths, Sized)) or isinstance(
            self.lengths, str
        ):
            raise ValueError(
                f"You set `DPXStrategy(lengths=...)` to a {type(self.lengths).__name__}. Give a sequence with each"
                " training sample's length, or a function from a dataset to such a sequence."
            )
        cap = self.ddp.get("bucket_cap_mb", 1)
        if isinstance(cap, bool) or not isinstance(cap, int | float) or not cap > 0:
            raise ValueError(f"You set `DPXStrategy({shown('bucket_cap_mb', cap)})`. Use a positive number.")
        if self.reducer == "dpx":
            for name in self.ddp.keys() - set(_ACCEPTED):
                raise ValueError(
                    f"You set `DPXStrategy({name}=...)`, which only torch's `DistributedDataParallel` takes. Add"
                    ' `reducer="torch"`, or drop it.'
                )
        for first, second, why in (
            (("mode", "dp"), ("reducer", "torch"), "`DistributedDataParallel` needs a process for each device"),
            (("mode", "dp"), ("compression", self.compression or ""), "DP sends nothing over a network"),
            (("reducer", "torch"), ("second_order", True), "torch's reducer sums first derivatives only"),
            (("reducer", "torch"), ("compression", self.compression or ""), "that reducer takes `ddp_comm_hook`"),
            (("reducer", "torch"), ("micro_batch", self.micro_batch or ""), "that reducer takes one pass for a batch"),
            (("second_order", True), ("compression", self.compression or ""), "compression has no derivative"),
        ):
            if all(getattr(self, name) == value for name, value in (first, second)):
                raise ValueError(f"You set `DPXStrategy({shown(*first)}, {shown(*second)})`, but {why}. Drop one.")

    @staticmethod
    def names() -> list[str]:
        return [field.name for field in fields(Options) if field.name != "ddp"]

    @property
    def bucket_cap_bytes(self) -> float:
        return self.ddp.get("bucket_cap_mb", 25) * 2**20
