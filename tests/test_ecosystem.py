"""Code that was not written for this package, with default options, against one device."""

import csv
import inspect
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from harness import Net, both_modes, every_mode, fails, in_processes, mlp, run, same_as_one_device, samples
from lightning.pytorch import callbacks as c
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos import BoringModel, LightningLSTM, LightningTransformer
from lightning.pytorch.demos.boring_classes import ManualOptimBoringModel, RandomDataset
from lightning.pytorch.demos.lstm import SequenceSampler
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn


@every_mode
@pytest.mark.parametrize("model", [BoringModel, ManualOptimBoringModel])
def test_boring_models(mode, model):
    def job(on):
        trainer, module, loader = on.trainer(num_sanity_val_steps=2), model(), on.loader(RandomDataset(32, 27))
        trainer.fit(module, loader, loader)
        trainer.test(module, loader)
        rows = trainer.predict(module, loader)
        return module.state_dict(), trainer.strategy.broadcast(rows and torch.cat(rows))

    same_as_one_device(job, mode, 3)


def text(count):
    tokens = torch.randint(50, (count, 8), generator=torch.Generator().manual_seed(0))
    return [(row[:-1], row[1:]) for row in tokens]


def without_dropout(module):
    if isinstance(module, pl.LightningModule):
        module.prepare_data = lambda: None  # the demos would download their text
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(part, nn.LSTM | nn.MultiheadAttention):
            part.dropout = 0.0
    return module


@every_mode
def test_the_transformer_demo(mode):
    same_as_one_device(lambda on: on.fit(without_dropout(LightningTransformer(50)), on.loader(text(21))), mode)


@pytest.mark.heavy
@every_mode
@pytest.mark.heavy
def test_the_lstm_demo_which_carries_a_hidden_state_for_each_row(mode):
    def job(on):
        loader = torch.utils.data.DataLoader(text(24), batch_sampler=SequenceSampler(text(24), 6))
        return on.fit(without_dropout(LightningLSTM(50)), loader, dpx={"batch": "global"}, gradient_clip_val=0.25)

    same_as_one_device(job, mode)


class Tuned(Net):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(5, 5)
        self.lr = 0.1

    def loss(self, batch):
        return super().loss([self.backbone(batch[0]), batch[1]])

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.5)


CALLBACKS = {
    "BackboneFinetuning": lambda: c.BackboneFinetuning(1),
    "DeviceStatsMonitor": c.DeviceStatsMonitor,
    "EarlyStopping": lambda: c.EarlyStopping("loss", min_delta=1, patience=1),
    "EMAWeightAveraging": lambda: c.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": lambda: c.GradientAccumulationScheduler({1: 3}),
    "LambdaCallback": lambda: c.LambdaCallback(on_train_batch_end=lambda t, m, *_: m.net[0].bias.data.mul_(0.9)),
    "LearningRateFinder": lambda: c.LearningRateFinder(num_training_steps=15),
    "LearningRateMonitor": lambda: c.LearningRateMonitor(log_momentum=True),
    "ModelCheckpoint": lambda: c.ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True),
    "ModelPruning": lambda: c.ModelPruning("l1_unstructured", amount=0.2),
    "ModelSummary": lambda: c.ModelSummary(-1),
    "OnExceptionCheckpoint": lambda: c.OnExceptionCheckpoint("."),
    "SpikeDetection": lambda: c.SpikeDetection(atol=100, window=3),
    "StochasticWeightAveraging": lambda: c.StochasticWeightAveraging(0.05, swa_epoch_start=2),
    "ThroughputMonitor": lambda: c.ThroughputMonitor(lambda batch: len(batch[0])),
    "Timer": lambda: c.Timer("00:01:00:00"),
    "TQDMProgressBar": c.TQDMProgressBar,
    "WeightAveraging": c.WeightAveraging,
}


def test_no_callback_of_lightnings_is_left_untried():
    shipped = {name for name, value in vars(c).items() if inspect.isclass(value) and issubclass(value, pl.Callback)}
    bases = {"Callback", "Checkpoint", "ProgressBar", "BaseFinetuning"}
    elsewhere = {"BasePredictionWriter", "BatchSizeFinder", "RichProgressBar", "RichModelSummary"}
    assert shipped - bases - elsewhere == CALLBACKS.keys()


def with_callback(make):
    def job(on):
        callback, module = make(), Tuned().double()
        options = {"enable_checkpointing": isinstance(callback, c.Checkpoint), "logger": CSVLogger(on.mode, version=0)}
        options.update(enable_progress_bar=isinstance(callback, c.ProgressBar), log_every_n_steps=1, max_epochs=4)
        loaders = on.loader(samples(25), shuffle=True), on.loader(samples(13))
        return on.fit(module, *loaders, callbacks=[callback], **options)

    return job


@every_mode
@pytest.mark.parametrize("name", CALLBACKS)
def test_callback(mode, name):
    same_as_one_device(with_callback(CALLBACKS[name]), mode, 3)


@pytest.mark.heavy
@every_mode
@pytest.mark.parametrize("name", ["RichProgressBar", "RichModelSummary"])
def test_rich_callback(mode, name):
    same_as_one_device(with_callback(getattr(c, name)), mode, 3)


@every_mode
def test_weight_averaging_recomputes_batchnorm_statistics(mode):
    def job(on):
        averaging = c.StochasticWeightAveraging(0.05, swa_epoch_start=2)
        return on.fit(Net(mlp(nn.BatchNorm1d(8))), callbacks=[averaging], max_epochs=3, sync_batchnorm=not on.plain)

    same_as_one_device(job, mode, tolerance=1e-6)


@every_mode
def test_the_tuner_finds_one_devices_learning_rate(mode):
    def job(on):
        trainer, module, loader = on.trainer(), Tuned(), on.loader(samples())
        Tuner(trainer).lr_find(module, loader, num_training=30)
        trainer.fit(module, loader)
        return module.lr, module.state_dict()

    same_as_one_device(job, mode)


@both_modes
def test_lightning_refuses_its_batch_size_finder(mode):
    module = Net()
    module.batch_size = 2
    fails(lambda on: Tuner(on.trainer()).scale_batch_size(module), mode, "not supported with distributed")
    fails(lambda on: on.fit(module, callbacks=[c.BatchSizeFinder()]), mode, "not supported with distributed")


@every_mode
@pytest.mark.parametrize(
    "options",
    [
        {"fast_dev_run": 2},
        {"overfit_batches": 2},
        {"limit_train_batches": 0.5, "limit_val_batches": 1},
        {"limit_train_batches": 3, "val_check_interval": 2, "accumulate_grad_batches": 2},
        {"max_steps": 6, "check_val_every_n_epoch": None, "val_check_interval": 3},
        {"barebones": True, "num_sanity_val_steps": None},
        {"detect_anomaly": True, "profiler": "pytorch"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_trainer_flags(mode, options):
    def job(on):
        trainer, module = on.trainer(**options), Tuned()
        trainer.fit(module, on.loader(samples(), shuffle=True), on.loader(samples(19)))
        return module.state_dict(), trainer.global_step, trainer.callback_metrics

    same_as_one_device(job, mode)


@both_modes
def test_loggers_get_one_devices_values(mode):
    class Logged(Tuned):
        def training_step(self, batch, batch_idx):
            self.log("train", loss := self.loss(batch), sync_dist=True, on_epoch=True)
            return loss

    def job(on):
        logger = CSVLogger(on.mode, version=0)
        on.fit(Logged(), on.loader(samples()), on.loader(samples(9)), logger=logger, log_every_n_steps=1)

    def rows(mode):
        run(job, mode)
        lines = Path(mode, "lightning_logs/version_0/metrics.csv").read_text().splitlines()
        logged = [row for row in csv.DictReader(lines) if not any(row[key] for key in row if key.startswith("dpx/"))]
        return [{key: float(value) for key, value in row.items() if value} for row in logged]

    torch.testing.assert_close(rows(mode), rows("plain"))


class FromConfig(Net):
    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return torch.utils.data.DataLoader(samples(), self.batch_size, shuffle=True)


@both_modes
def test_lightning_cli_from_yaml(mode):
    strategy = f"{{class_path: lightning_dpx.DPXStrategy, init_args: {{mode: {mode}, batch: global}}}}"
    common = (
        "seed_everything: 1\nmodel: {batch_size: 8}\ntrainer:\n  accelerator: cpu\n  precision: 64\n  max_epochs: 2\n"
    )
    Path("plain.yaml").write_text(common)
    Path("dpx.yaml").write_text(f"{common}  devices: 2\n  strategy: {strategy}\n")

    def job(config):
        return lambda: LightningCLI(FromConfig, args=["fit", "--config", config]).model.state_dict()

    (expected,), processes = in_processes(job("plain.yaml")), 2 if mode == "ddp" else 1
    for config in ("dpx.yaml", "lightning_logs/version_1/config.yaml"):
        torch.testing.assert_close(in_processes(job(config), processes)[0], expected, rtol=0, atol=1e-9)


class Pretrained(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def digest(self):
        """Every tensor, thinned out to keep the comparison small."""
        return {
            name: tensor.flatten()[:: 1 + tensor.numel() // 2000].clone() for name, tensor in self.state_dict().items()
        }


@pytest.mark.heavy
@pytest.mark.timeout(900)
@every_mode
def test_distilgpt2_with_a_padding_collator(mode):
    class Finetuned(Pretrained):
        def training_step(self, batch, batch_idx):
            return self.net(**batch).loss

    def job(on):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        tokenizer.pad_token = tokenizer.eos_token
        module = Finetuned(without_dropout(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")))
        module.tokenizer = tokenizer
        lines = [tokenizer("one two three four " * (1 + k % 4) + "five" * (k % 2)) for k in range(9)]
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        on.fit(module.train(), on.loader(lines, 2, collate_fn=collate, shuffle=True), max_epochs=1)
        return module.digest()

    same_as_one_device(job, mode, tolerance=1e-6, deadline=400)  # the model takes its loss in float32


@pytest.mark.heavy
@pytest.mark.timeout(900)
@every_mode
def test_resnet_50_with_sync_batchnorm(mode):
    class Finetuned(Pretrained):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0], labels=batch[1]).loss

    def job(on):
        import transformers

        module = Finetuned(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))
        images = torch.utils.data.TensorDataset(torch.randn(13, 3, 64, 64), torch.arange(13))
        on.fit(module.train(), on.loader(images, shuffle=True), max_epochs=1, sync_batchnorm=not on.plain)
        return module.digest()

    same_as_one_device(job, mode, tolerance=1e-8, deadline=400)
