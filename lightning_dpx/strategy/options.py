"""`DPXStrategy`'s own options, and what they refuse."""

from dataclasses import dataclass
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
            (("second_order", True), ("compression", self.compression or ""), "compression has no derivative"),
        ):
            if all(getattr(self, name) == value for name, value in (first, second)):
                raise ValueError(f"You set `DPXStrategy({shown(*first)}, {shown(*second)})`, but {why}. Drop one.")

    @staticmethod
    def names() -> list[str]:
        return list(_CHOICES)

    @property
    def bucket_cap_bytes(self) -> float:
        return self.ddp.get("bucket_cap_mb", 25) * 2**20
