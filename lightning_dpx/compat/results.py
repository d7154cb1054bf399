"""The insides of `self.log`."""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torch import Tensor

from lightning_dpx.compat.patches import Patch, assigned

# What each replica decides for itself, or we decide for it.
_NOT_SHARED = ("batch_size", "sync_dist", "sync_dist_fn", "sync_dist_group", "rank_zero_only")


def noting_sources(source_of: Callable[[Tensor], Any]) -> AbstractContextManager[None]:
    """Give each entry the `source_of` the very tensor that was logged."""
    name = "_LightningModule__to_tensor"
    stock = getattr(pl.LightningModule, name)

    def to_tensor(module: pl.LightningModule, value: Any, key: str) -> Tensor:
        tensor = stock(module, value, key)
        if not torch.compiler.is_compiling() and isinstance(value, Tensor):
            tensor.dpx_source = source_of(value)
        return tensor

    return Patch.LOGGED_TENSOR.set(pl.LightningModule, name, to_tensor)


class Entry(NamedTuple):
    """One call of `self.log`, after Lightning has checked it and filled in its defaults."""

    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    batch_size: int | None
    synced: bool
    rank_zero_only: bool = False
    source: Any = None

    @property
    def reduction(self) -> str:
        how = self.options["reduce_fx"]
        return str(getattr(how, "__name__", how)).lower().replace("avg", "mean")

    def weighed(self, samples: int | None) -> "Entry":
        """With a batch size, which is `samples` unless the user has given one."""
        return self if self.batch_size is not None else self._replace(batch_size=1 if samples is None else samples)

    @property
    def label(self) -> tuple[str, str, dict[str, Any]]:
        """All that another rank needs to know to hold the same entry."""
        return self.hook, self.name, {**self.options, "reduce_fx": self.reduction}


class _Diversion(threading.local):
    """What gets the calling thread's entries in place of the `LogReducer`, if anything does."""

    sink: Callable[["Results", Entry], None] | None = None


diversion = _Diversion()


class LogReducer:
    """Makes what replicas log add up to what one device would log."""

    spans_processes = False
    #: The samples that a value logged now stands for, or None outside a batch.
    samples: int | None = None
    _vet: Callable[[Entry], None] | None = None

    def vetted_by(self, vet: Callable[[Entry], None]) -> AbstractContextManager[None]:
        """`vet` raises if a hook must not log the entry."""
        return assigned(self, "_vet", vet)

    def stand_for(self, samples: int | None) -> None:
        self.samples = samples

    def log(self, results: "Results", entry: Entry) -> None:
        results.store(entry.weighed(self.samples))

    def settle_epoch(self, results: Any) -> None:
        """Make the epoch-level values the same everywhere."""


class Results(_ResultCollection):
    """Passes each `self.log` to a `LogReducer`, which stores it here once it knows what the replicas' values make."""

    logs: LogReducer

    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        shared = {key: option for key, option in options.items() if key not in _NOT_SHARED}
        synced = options["sync_dist"] and not options["rank_zero_only"]
        source = vars(value).pop("dpx_source", None)
        entry = Entry(fx, name, value, shared, options["batch_size"], synced, options["rank_zero_only"], source)
        if synced and self.logs.spans_processes and options["sync_dist_group"] not in (None, dist.group.WORLD):
            super().log(fx, name, value, **options)
        else:
            if self.logs._vet:
                self.logs._vet(entry)
            (diversion.sink or self.logs.log)(self, entry)

    def key_of(self, entry: Entry) -> str:
        numbered = entry.options["add_dataloader_idx"] and self.dataloader_idx is not None
        return f"{entry.hook}.{entry.name}" + (f".{self.dataloader_idx}" if numbered else "")

    def store(self, entry: Entry) -> str:
        super().log(entry.hook, entry.name, entry.value, batch_size=entry.batch_size, **entry.options)
        return self.key_of(entry)

    def ensure(self, entry: Entry) -> str:
        """Make room for a value that only other ranks have logged."""
        key = self.key_of(entry)
        if key not in self:
            self.store(entry._replace(batch_size=1))
            if self[key].is_tensor:
                self[key].reset()
                self[key].value = self[key].value.to(entry.value.dtype)
        self[key].has_reset = False
        return key

    def set_step_value(self, key: str, value: Tensor) -> None:
        self[key]._forward_cache = value

    def running_total(self, entry: Entry) -> Any:
        """Of a mean over the epoch."""
        return self[key].value if (key := self.key_of(entry)) in self else 0.0

    def set_running_total(self, key: str, total: Tensor) -> None:
        self[key].value = total

    def add_to_running_total(self, key: str, amount: float) -> None:
        self[key].value = self[key].value + amount

    def epoch_totals(self) -> dict[str, tuple[float, float] | None]:
        """This rank's running total and weight for each live epoch-level key; None for a torchmetrics object."""
        return {
            key: (float(item.value), float(getattr(item, "cumulated_batch_size", 1))) if item.is_tensor else None
            for key, item in self.valid_items()
            if item.meta.on_epoch and item.meta.sync.group is None
        }

    def set_epoch_value(self, key: str, value: float | None) -> None:
        """With None, compute the key's torchmetrics object, which all ranks must do in one order."""
        item = self[key]
        if value is not None:
            item._computed = torch.tensor(value, dtype=item.value.dtype, device=item.value.device)
            return
        item._computed = item.value._computed = None  # a rank that kept a cached value would not join the others
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The ``compute`` method")  # a rank may have had no samples
            item.compute()
