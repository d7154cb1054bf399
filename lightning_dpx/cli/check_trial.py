"""One run of `dpx check`: trains the script's module on a few replayed batches, and records what it computes."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from operator import methodcaller
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import Precision
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_dpx.cli.confinement import confine_writes
from lightning_dpx.cli.replay import UncheckableError, replayed
from lightning_dpx.cli.trial import Base, is_tuning, listed
from lightning_dpx.compat.modules import running_hook
from lightning_dpx.compat.strategy import use_gloo
from lightning_dpx.compat.trainer import shard_every_loader
from lightning_dpx.data.sharding import require_lengths_fit
from lightning_dpx.nested import guess_size, tensors_in
from lightning_dpx.strategy.strategy import DPXStrategy

# Full batches. A short one follows them.
_BATCHES = {"train": 4, "val": 2}
_SKETCH = 128
#: By the class's name, or for any module: the attributes that hold a probability of dropping something.
_DROP_RATES = {"Drop": "p", "StochasticDepth": "p", "DropPath": "drop_prob"}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def sketch(tensor: Tensor) -> list[float]:
    """A few numbers, whose distance from another tensor's is about that of the tensors themselves."""
    flat = tensor.detach().to_dense()
    flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).reshape(-1)
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    rows, extra = divmod(len(flat), _SKETCH)
    if not rows:
        return flat.tolist()
    signs = torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0), device="cpu").to(flat) * 2 - 1
    sums = signs @ flat[extra:].view(rows, _SKETCH)
    sums[:extra] += flat[:extra]
    return sums.tolist()


class Trial(Base):
    """The first run, on one device, leaves its samples, weights and learning rates in `shared` for the others."""

    def __init__(
        self, devices: int, mode: str, folder: str, shared: str, precision: str | None, on_cpu: bool, seed: int
    ) -> None:
        """With no `precision`, it is the script's own. `seed` is for the steps, not for the module and the data."""
        super().__init__(devices, mode, folder)
        self._shared, self._precision, self._on_cpu, self._seed = Path(shared), precision, on_cpu, seed
        self._loaders: Counter[str] = Counter()
        self._recording, self._updates, self._where = False, 0, ""
        self._start: dict[str, list[float]] = {}
        self._sizes: list[int] = []
        self._sample_shapes: set[Any] = set()

    def install(self) -> None:
        super().install()
        tempfile.tempdir = os.environ["TMPDIR"] = os.environ["TRITON_CACHE_DIR"] = self._folder
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self._folder
        pl.seed_everything(0, verbose=False)

    def fail(self, error: BaseException) -> Any:
        if isinstance(error, UncheckableError):
            self.leave(1, status="uncheckable", error=str(error))
        super().fail(error)

    # The Trainer

    def _bend(self, strategy: DPXStrategy, devices: list[torch.device]) -> None:
        asked, on_cpu = strategy.options, self._on_cpu or devices[0].type == "cpu"
        count = len(devices) if on_cpu else torch.cuda.device_count()
        own = [
            torch.device("cpu") if on_cpu else torch.device("cuda", (devices[0].index + k) % count) for k in range(2)
        ]
        super()._bend(strategy, own)
        if len(set(own)) == 1 and not on_cpu:
            use_gloo(strategy)  # NCCL takes no two ranks on one GPU
        self._asked.update(devices=max(len(devices), self._asked_for), mode=asked.mode, compression=asked.compression)
        self._asked.update(cuda=not on_cpu)
        self._most = asked.micro_batch if isinstance(asked.micro_batch, int) else None
        micro_batch = asked.micro_batch and min(self._most or 2, 2) if self._mode != "single" else None
        self._lengths, lengths = asked.lengths, None if asked.lengths is None else methodcaller("replayed_lengths")
        plain = {"compression": None, "profile": False, "lengths": lengths, "balance": False}
        strategy.options = replace(strategy.options, micro_batch=micro_batch, **plain)  # type: ignore[arg-type]

    def _hardware(self, options: dict[str, Any]) -> dict[str, Any]:
        """The script may ask for more GPUs than there are, or for some where there are none."""
        devices: Any = options.get("devices")
        self._asked_for = len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else 1
        on_gpu = torch.cuda.is_available() and not self._on_cpu and options.get("accelerator") != "cpu"
        first = devices[:1] if isinstance(devices, list) and devices and devices[0] < torch.cuda.device_count() else 1
        options.update(accelerator="cuda" if on_gpu else "cpu", devices=first if on_gpu else 1)
        return super()._hardware(options)

    def _trainer_options(self, options: dict[str, Any]) -> dict[str, Any]:
        options = super()._trainer_options(options)
        if self._precision:
            plugins = [plugin for plugin in listed(options.get("plugins")) if not isinstance(plugin, Precision)]
            options.update(precision=self._precision, plugins=plugins)
        return {
            **options,
            "callbacks": [c for c in options["callbacks"] if not isinstance(c, LearningRateMonitor)],
            "accumulate_grad_batches": min(2, options.get("accumulate_grad_batches", 1)),
            "limit_val_batches": None if options.get("limit_val_batches") != 0 else 0,
            **dict.fromkeys(("limit_train_batches", "val_check_interval")),
            "check_val_every_n_epoch": 1,
            "overfit_batches": 0,
        }

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._recording = stage == "fit" and not is_tuning(trainer) and trainer.is_global_zero
        loaders = trainer.strategy.runner.loaders  # type: ignore[attr-defined]
        prepare, sharing = loaders.prepare, self._asked["devices"] if self._asked["batch"] == "global" else 1
        shard_every_loader(trainer)

        def per_device(size: int) -> int:
            return min(size // sharing, self._most or size)

        def small(loader: Any, stage: Any) -> Any:
            self._loaders[kind := stage.dataloader_prefix] += 1
            path = self._shared / f"{kind}-{self._loaders[kind]}"
            lengths = self._lengths if kind == "train" or callable(self._lengths) else None
            if kind == "train" and lengths is not None:
                require_lengths_fit(loader, lengths)
            return prepare(replayed(loader, path, per_device, _BATCHES.get(kind, 1), lengths), stage, batch="global")

        loaders.prepare = small

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._module = pl_module
        self._same_weights(pl_module)
        _turn_dropout_off(pl_module)
        if is_tuning(trainer):
            return
        trainer.fit_loop.epoch_loop.max_steps = -1
        for config in trainer.lr_scheduler_configs:  # the check may take more steps than a schedule allows
            config.scheduler.step, config.strict = lambda *args, **kwargs: None, False  # type: ignore[method-assign]
        register_optimizer_step_pre_hook(self._same_learning_rates)
        register_optimizer_step_post_hook(self._record_gradients)
        self._start = {name: sketch(parameter) for name, parameter in pl_module.named_parameters()}
        self._watch_permutations()
        confine_writes(str(self._shared.parent))
        pl.seed_everything(self._seed, verbose=False)

    def _same_weights(self, module: nn.Module) -> None:
        state = dict(chain(module.named_parameters(), module.named_buffers()))
        if not (path := self._shared / "weights").exists():
            return torch.save({name: tensor.detach() for name, tensor in state.items()}, path)
        for name, saved in torch.load(path, "cpu", weights_only=True, mmap=True).items():
            if name in state and state[name].shape == saved.shape and not torch.equal(state[name].cpu(), saved):
                state[name].data.copy_(saved)
        return None

    def _same_learning_rates(self, optimizer: Any, *_: Any) -> None:
        """A script may scale them by its devices, as it would by its batch. One that warms up begins at none."""
        self._updates += 1
        if not (path := self._shared / f"rates-{self._updates}").exists():
            rates = [(group.get("lr"), group.get("initial_lr")) for group in optimizer.param_groups]
            path.write_text(json.dumps([float(rate or initial or 0) for rate, initial in rates]))
        for group, rate in zip(optimizer.param_groups, json.loads(path.read_text())):
            if isinstance(group.get("lr"), float):
                group["lr"] = rate

    def _watch_permutations(self) -> None:
        stock = torch.randperm

        def randperm(n: Any, *args: Any, **kwargs: Any) -> Tensor:
            if running_hook(self._module) == "training_step":
                self._sizes.append(int(n))
            return stock(n, *args, **kwargs)

        torch.randperm = randperm

    # Recording

    def _record(self, kind: str, values: Mapping[str, list[float]]) -> None:
        if self._recording and values:
            with Path(self._folder, "records").open("a") as file:
                print(json.dumps({"kind": kind, "where": self._where, "values": values}), file=file)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, index: int) -> None:
        if index:
            self._record_logs(trainer)
        self._where = f"training batch {index + 1}"
        self._gradients: list[dict[str, list[float]]] = []
        self._sample_shapes.add(tuple(tensor.shape[1:] for tensor in tensors_in(batch)))
        self.note(pads=len(self._sample_shapes) > 1)

    def _record_gradients(self, optimizer: Any, *_: Any) -> None:
        own = {p for group in optimizer.param_groups for p in group["params"]}
        named = self._module.named_parameters() if self._recording else ()
        self._gradients.append({name: sketch(p.grad) for name, p in named if p in own and p.grad is not None})

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if not self._recording:
            return
        if isinstance(loss := outputs.get("loss") if isinstance(outputs, Mapping) else outputs, Tensor):
            self._record("loss", {"": sketch(loss)})
        for gradients in self._gradients:
            self._record("gradient", gradients)
        now = {name: sketch(parameter) for name, parameter in pl_module.named_parameters() if name in self._start}
        self._record("weight", {name: [a - b for a, b in zip(now[name], self._start[name])] for name in now})
        self._record("buffer", {name: sketch(buffer) for name, buffer in pl_module.named_buffers()})
        if not index:
            self.note(permutes_shard=guess_size(batch) in self._sizes)
        self._note_differences(trainer)

    def _note_differences(self, trainer: Any) -> None:
        self.note(differences=trainer.strategy.runner.known_differences())

    def _record_logs(self, trainer: pl.Trainer) -> None:
        numbers = {key: torch.as_tensor(value) for key, value in trainer.callback_metrics.items()}
        self._record("log", {key: sketch(value) for key, value in numbers.items()})

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record_logs(trainer)
        self._where = "validation"

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record_logs(trainer)
        self._where = "the end of the epoch"
        trainer.should_stop, trainer.fit_loop.max_epochs = True, trainer.current_epoch + 1

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record_logs(trainer)
        if self._recording:
            self._note_differences(trainer)
            self.note(status="ok")
        trainer.strategy.barrier()
        self.leave(0)


def _turn_dropout_off(module: nn.Module) -> None:
    for part in module.modules():
        rates = [rate for name, rate in _DROP_RATES.items() if name in type(part).__name__]
        for name in [*rates, "dropout"]:
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, 0.0)
    for name in _DROPOUTS:
        setattr(F, name, lambda input, *args, **kwargs: input)
    attention: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        return (
            attention(*args[:4], 0.0, *args[5:], **kwargs)
            if args[4:]
            else attention(*args, **kwargs | {"dropout_p": 0.0})
        )

    F.scaled_dot_product_attention = without_dropout
