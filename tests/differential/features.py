"""The features that a random run is made of. To add one, give it a field here and read it in another file."""

import random
from dataclasses import dataclass, field, fields, replace


def feature(plain, chance, *others):
    """A field that is `plain`, or with this chance one of the `others`."""
    return field(default=plain, metadata={"chance": chance, "others": others})


@dataclass(frozen=True, repr=False)
class Features:
    # Data
    devices: int = feature(2, 0.5, 3, 3, 4)
    per_device: int = feature(4, 0.7, 1, 2, 3, 5)
    global_batch: int | None = feature(None, 0.3, *range(5, 14))
    rows: int = feature(32, 0.95, *range(3, 70))
    dataset: str = feature("tensors", 0.5, "list", "subset", "stream", "stream", "damaged")
    order: str = feature("plain", 0.6, "shuffle", "shuffle", "generator", "weighted", "by_epoch")
    stateful: bool = feature(False, 0.2, True)
    drop_last: bool = feature(False, 0.25, True)
    workers: int = feature(0, 0.1, 1, 2)
    reload_every: int = feature(0, 0.15, 1, 2)
    validation_loaders: int = feature(0, 0.75, 1, 1, 2)
    validation_rows: int = feature(16, 0.95, *range(1, 30))
    # The module
    norm: str | None = feature(None, 0.3, "batch", "batch", "layer")
    embedding: str | None = feature(None, 0.25, "sparse", "dense")
    branch: str | None = feature(None, 0.35, "by_row", "by_batch", "skip")
    thaw: bool = feature(False, 0.2, True)
    recompute: bool = feature(False, 0.1, True)
    buffer: str | None = feature(None, 0.3, "teacher", "center")
    loss: str = feature("mean", 0.6, "sum", "tokens", "contrast", "classes", "masked", "two_means", "bare_sum", "loop")
    optimization: str = feature("automatic", 0.3, "manual", "two_optimizers", "closure")
    scheduler: str | None = feature(None, 0.5, "epoch", "step", "plateau")
    gradient_hook: bool = feature(False, 0.15, True)
    logs: bool = feature(False, 0.7, True)
    metric: str | None = feature(None, 0.45, "object", "collection", "running")
    # The Trainer and the strategy
    epochs: int = feature(2, 0.4, 1, 3)
    accumulate: int = feature(1, 0.4, 2, 3, 4)
    clip: float | None = feature(None, 0.3, 0.3)
    max_steps: int = feature(-1, 0.2, 1, 3, 5, 8)
    limit_train: int | None = feature(None, 0.15, 1, 2, 3)
    validate_every: int | None = feature(None, 0.25, 1, 2, 3)
    loss_scaling: bool = feature(False, 0.1, True)
    callback: str | None = feature(None, 0.3, "early_stopping", "averaging", "pruning", "stop")
    bucket_cap_mb: float | None = feature(None, 0.2, 0.0005)
    micro_batch: int | str | None = feature(None, 0.3, 1, 2, 3, "auto")
    lengths: bool = feature(False, 0.25, True)
    balance: bool = feature(False, 0.2, True)
    flow: str = feature("fit", 0.6, "fit_twice", "resume", "test_and_predict", "validate_first")

    def __repr__(self):
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Features({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def without(self, *names):
        return replace(self, **{name: getattr(Features, name) for name in names})


#: When a condition holds, these features are taken out: Lightning refuses them, or has no result to compare with.
CONFLICTS = [
    (lambda f: f.dataset == "stream", "order"),
    (lambda f: f.dataset == "damaged", "order global_batch drop_last stateful"),  # so that only whole shards are lost
    (lambda f: f.optimization != "automatic", "accumulate clip loss_scaling gradient_hook"),
    (lambda f: f.optimization != "automatic" and f.scheduler == "plateau", "scheduler"),
    (lambda f: f.loss == "tokens", "accumulate"),  # plain Lightning cannot weigh a whole window
    (lambda f: f.loss == "tokens" and f.optimization == "two_optimizers", "optimization"),
    (lambda f: f.optimization != "automatic" or f.norm == "batch" or f.buffer or f.metric == "running", "micro_batch"),
    (lambda f: f.loss in ("contrast", "tokens", "two_means"), "micro_batch"),
    (lambda f: f.dataset == "damaged", "micro_batch lengths balance"),
    (lambda f: f.dataset == "stream", "lengths"),
    (lambda f: f.embedding == "sparse", "clip gradient_hook loss_scaling"),
    (lambda f: f.callback == "pruning" and f.buffer == "teacher", "buffer"),  # it would read a stale, pruned copy
    (lambda f: not f.validation_loaders, "validate_every"),
    (lambda f: not f.validation_loaders and f.scheduler == "plateau", "scheduler"),
    (lambda f: not f.validation_loaders and f.callback == "early_stopping", "callback"),
    (lambda f: not f.validation_loaders and f.flow == "validate_first", "flow"),
    # A resumed run is compared with an uninterrupted one, which Lightning itself does not match with these.
    (lambda f: f.flow == "resume", "callback max_steps scheduler reload_every metric"),
]


def consistent(features):
    for applies, names in CONFLICTS:
        features = features.without(*names.split()) if applies(features) else features
    return features


def drawn(seed, attempt=0):
    dice = random.Random(f"{seed}/{attempt}")
    odd = (f for f in fields(Features) if dice.random() < f.metadata["chance"])
    return consistent(Features(**{f.name: dice.choice(f.metadata["others"]) for f in odd}))
