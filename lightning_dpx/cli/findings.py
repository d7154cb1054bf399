"""Comparing what two runs of `dpx check` have recorded, and saying what a difference most likely comes from."""

import json
import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

# A value is compared with its own size, or with this share of the largest of its kind if that is more. The gradient of
# a bias before BatchNorm, for one, is rounding and nothing else.
_FLOOR = 1e-3
_NAMES = {
    "loss": "The loss",
    "gradient": "The gradient of `{}`",
    "weight": "The update of `{}`",
    "buffer": "The buffer `{}`",
    "log": "The logged value `{}`",
}
#: For each kind of value: those of the run's own differences that would explain it, and otherwise a cause and a fix.
_EXPLAINED_BY = {
    "loss": ("batchnorm", "loss", "padding", "state"),
    "gradient": ("batchnorm", "loss", "padding"),
    "weight": (),
    "buffer": ("state", "batchnorm"),
    "log": ("batchnorm", "logging", "padding", "state"),
}
_MIXING = (
    "The step, or `collate_fn`, probably makes one sample's loss depend on the others, as in-batch negatives, mixup"
    " and a statistic of the batch do. Compute that from `lightning_dpx.gather(...)`. If the loss is a mean whose"
    " count its graph does not show, as under `torch.compile`, call `lightning_dpx.loss_weight(count)`."
)
_MASKING = (
    "Each shard is padded only to its own longest sample, and the model or the loss probably sees that padding, as a"
    " mean over all positions or an RNN's last step does. Mask it, or pad every batch to one length. Otherwise:"
    f" {_MIXING}"
)
_GUESSES = {
    "loss": ("mixing", _MIXING),
    "gradient": (
        "gradient",
        "A hook or a custom function probably edits each replica's own gradient, as clamping does: do that in"
        f" `on_before_optimizer_step`. Otherwise: {_MIXING}",
    ),
    "weight": (
        "optimizer",
        "The gradients agree, so the optimizer or a hook probably reads something else of one shard, such as the loss"
        " or activations. Give it values from `lightning_dpx.gather(...)`.",
    ),
    "buffer": (
        "state",
        "Each replica probably fills it from its own shard. Update it from `lightning_dpx.gather(...)`.",
    ),
    "log": (
        "logging",
        "It is probably not a mean over samples. For a mean over tokens or weights, pass their number as `batch_size=`;"
        ' for a sum, `reduce_fx="sum"`. Otherwise use a torchmetrics object, or compute it from'
        " `lightning_dpx.gather(...)`, which also takes a list of outputs.",
    ),
}


class Finding(NamedTuple):
    """A value that two runs do not agree on."""

    #: The number of its record.
    position: int
    kind: str
    name: str
    where: str
    #: The distance between the two, over the size of the first run's.
    relative: float
    #: The two, if they are single numbers.
    values: tuple[float, float] | None

    def __str__(self) -> str:
        shown = f": {self.values[0]:.6g} on one device, {self.values[1]:.6g} on two" if self.values else ""
        amount = f"by {100 * self.relative:.2g}%" if self.relative < 1 else f"{self.relative:,.1f}-fold"
        amount = amount if math.isfinite(self.relative) else "altogether"
        return f"{self.subject} differs {amount} in {self.where}{shown}.".replace("in the end", "at the end")

    @property
    def subject(self) -> str:
        return _NAMES[self.kind].format(self.name)


def records_in(folder: Path) -> list[dict[str, Any]]:
    path = folder / "records"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def findings(
    first: list[dict[str, Any]], second: list[dict[str, Any]], tolerance: float, precise: bool
) -> Iterator[Finding]:
    """In order, as far as both runs have come. Unless they are `precise`, rounding decides what Adam makes of a
    gradient near zero, so updates count only where there are no gradients to compare."""
    skips_weights = not precise and any(record["kind"] == "gradient" for record in first)
    for position, (a, b) in enumerate(zip(first, second)):
        kind, sizes = a["kind"], {name: math.hypot(*values) for name, values in a["values"].items()}
        if (kind, a["where"]) != (b["kind"], b["where"]):
            yield Finding(position, kind, next(iter(sizes)), a["where"], math.inf, None)
            return
        largest = max(filter(math.isfinite, sizes.values()), default=0.0)
        floor = _FLOOR * (largest if kind in ("gradient", "weight") else _FLOOR)
        for name in {**a["values"], **b["values"]} if kind != "weight" or not skips_weights else ():
            x, y = a["values"].get(name, []), b["values"].get(name, [])
            if kind == "buffer" and len(x) != len(y):
                continue  # a cache
            gaps = [0.0 if repr(p) == repr(q) else p - q for p, q in zip_longest(x, y, fillvalue=0.0)]
            relative = math.hypot(*gaps) / max(sizes.get(name, 0.0), floor, 1e-300) if any(gaps) else 0.0
            if not relative <= tolerance:
                yield Finding(
                    position, kind, name, a["where"], relative, (x[0], y[0]) if len(x) == len(y) == 1 else None
                )


def explanation(finding: Finding, differences: list[dict[str, str]], pads: bool) -> tuple[str, str]:
    """The likely cause, and what to do. `differences` are those that the run on replicas has noticed by itself, and
    `pads` says that the samples' shape varies by batch."""
    known = {each["cause"]: each["message"] for each in differences}
    for cause in _EXPLAINED_BY[finding.kind]:
        if cause in known and (cause != "logging" or repr(finding.name) in known[cause]):
            return cause, known[cause]
    return ("masking", _MASKING) if pads and finding.kind == "loss" else _GUESSES[finding.kind]
