"""`micro_batch`, `lengths` and `balance` in real runs, beside plain Lightning with the whole batch."""

import time
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
from harness import Manual, Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples
from lightning.pytorch.plugins import MixedPrecision
from loss_catalog import BY_DIVISOR, BY_SAMPLES
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_dpx import PhaseMonitor, gather, loss_weight
from lightning_dpx.optim import NewtonCG
from lightning_dpx.strategy import feedback

pytestmark = pytest.mark.parity


def texts(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.empty(count).log_normal_(1.5, 0.8, generator=generator).long() + 2
    return [(torch.randint(1, 9, (int(n),), generator=generator), k) for k, n in enumerate(lengths)]


def lengths_in(dataset):
    return [len(tokens) for tokens, _ in dataset]


def padded(rows):
    return {"tokens": pad_sequence([tokens for tokens, _ in rows], True), "ids": torch.tensor([k for _, k in rows])}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Writer(Net):
    """Predicts the next token, and keeps count of all that it sees."""

    shapes = []

    def __init__(self):
        super().__init__(nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9)))
        self.accuracy, self.f1 = (
            tm.Accuracy("multiclass", num_classes=9),
            tm.F1Score("multiclass", num_classes=9, average="macro"),
        )
        self.ids = []

    def forward(self, tokens):
        self.shapes.append((self.training, *tokens.shape))
        return self.net(tokens[:, :-1]), tokens[:, 1:]

    def training_step(self, batch, batch_idx):
        logits, targets = self(batch.pop("tokens"))
        self.ids += batch["ids"].tolist()
        loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=0)
        self.f1(logits[targets > 0], targets[targets > 0])
        self.log("f1", self.f1, on_epoch=True)
        self.log("loss", loss, on_epoch=True)
        self.log("highest", batch["ids"].max().double(), on_epoch=True, reduce_fx="max")
        self.log("mean_id", batch["ids"].double().mean(), on_epoch=True)
        return {"loss": self.at_the_end(loss)}

    def at_the_end(self, loss):
        return loss

    def validation_step(self, batch, batch_idx):
        logits, targets = self(batch["tokens"])
        self.accuracy.update(logits[targets > 0], targets[targets > 0])
        self.log("accuracy", self.accuracy)
        loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=0)
        self.log("val_loss", self.at_the_end(loss), batch_size=int((targets > 0).sum()))

    def predict_step(self, batch, batch_idx):
        return batch["ids"] + 0 * self.at_the_end(self(batch["tokens"])[0].sum()).long()

    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        ]


class Recording(pl.Callback):
    def __init__(self):
        self.seen, self.calls = [], Counter()

    def on_train_batch_start(self, trainer, *args):
        self.seen.append({key: value.item() for key, value in trainer.callback_metrics.items()})

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.seen.append(outputs["loss"].item())

    def on_before_optimizer_step(self, *args):
        self.calls["updates"] += 1

    def on_validation_end(self, *args):
        self.calls["validations"] += 1

    def on_train_epoch_end(self, trainer, module):
        self.seen.append(sorted(gather(module.ids)))
        module.ids.clear()


def outcome(on, dpx, module=None, wrap=list, workers=0, **options):
    module = module or Writer()
    trainer = on.trainer(dpx, callbacks=[recording := Recording()], val_check_interval=2, **options)
    order = {"shuffle": True} if wrap is list else {}
    train = on.loader(wrap(texts(41)), 6, collate_fn=padded, num_workers=workers, **order)
    other = on.loader(wrap(texts(17, 1)), 6, collate_fn=padded)
    trainer.fit(module, train, other)
    rows = trainer.predict(module, other)
    predicted = trainer.strategy.broadcast(rows and torch.cat(rows).tolist())
    return module.state_dict(), recording.seen, dict(recording.calls), trainer.global_step, predicted


@every_mode
@pytest.mark.parametrize(
    ("dpx", "options"),
    [
        ({"micro_batch": 4}, {"accumulate_grad_batches": 2}),
        ({"micro_batch": 2, "split_iterable": True, "balance": True}, {"wrap": Stream}),
        ({"lengths": lengths_in(texts(41))}, {}),
        ({"lengths": lengths_in, "micro_batch": 3}, {"workers": 1}),
        ({"lengths": lengths_in, "micro_batch": "auto", "balance": True}, {"max_epochs": 5}),
    ],
    ids=["micro_batch", "stream", "lengths", "both", "all"],
)
def test_to_lightning_it_is_still_one_batch(mode, dpx, options):
    def job(on):
        result = outcome(on, dpx, **options)
        if isinstance(dpx.get("micro_batch"), int) and not on.plain:
            assert max(rows for _, rows, _ in Writer.shapes) <= dpx["micro_batch"]
        return result

    same_as_one_device(job, mode, tolerance=1e-6)


@pytest.mark.cpu
@both_modes
def test_lengths_saves_padding_and_auto_saves_more(mode):
    def padded_size(dpx, **options):
        def job(on):
            on.fit(Writer(), on.loader(texts(256), 32, collate_fn=padded), dpx=dpx, max_epochs=1, **options)
            return sum(rows * columns for _, rows, columns in Writer.shapes)

        return sum(run(job, mode))

    plain, grouped = padded_size({}), padded_size({"lengths": lengths_in})
    assert padded_size({"lengths": lengths_in, "micro_batch": "auto"}, deterministic=True) < grouped < 0.6 * plain


@every_mode
def test_losses_of_every_kind_under_micro_batches(mode):
    names = [
        "class weights",
        "summed",
        "clamped count",
        "with a penalty",
        "loop",
        "by column",
        "a mean times its fraction",
    ]

    class Varied(Net):
        def loss(self, batch):
            outputs, epoch = self.net(batch[0]).tanh(), self.current_epoch
            if epoch < len(names):
                return (BY_DIVISOR | BY_SAMPLES)[names[epoch]](outputs, batch[1], batch[0][:, :3], self.net[0].weight)
            if epoch == len(names):  # two terms with one divisor
                return sum(F.cross_entropy(k * outputs, batch[1], outputs.new_tensor([1, 3, 9])) for k in (1, -2))
            loss_weight((batch[1] + 1).sum())
            return (F.cross_entropy(outputs, batch[1], reduction="none") * (batch[1] + 1)).sum() / (batch[1] + 1).sum()

    def job(on):
        scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cuda" if on.cuda else "cpu", 4))
        options = {
            "precision": None,
            "plugins": scaling,
            "max_epochs": len(names) + 2,
            "callbacks": [monitor := PhaseMonitor()],
        }
        weights = on.fit(Varied().double(), on.loader(samples(27), 5), dpx={"micro_batch": 2}, **options)
        assert not monitor.report["differences"]
        return weights

    same_as_one_device(job, mode)


@every_mode
def test_second_order_and_a_line_search_under_micro_batches(mode):
    class Newton(Net):
        def configure_optimizers(self):
            return NewtonCG(self.parameters(), max_iter=2)

        def loss(self, batch):
            return super().loss(batch, weight=batch[0].new_tensor([1, 3, 9]))

    (expected,) = run(lambda on: on.fit(Newton(), max_epochs=1), "single")
    for result in run(lambda on: on.fit(Newton(), max_epochs=1, dpx={"micro_batch": 3}), mode):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-8)


@pytest.mark.cpu
@every_mode
def test_what_micro_batches_change_is_reported(mode):
    class Changed(Net):
        def __init__(self):
            super().__init__(mlp(nn.BatchNorm1d(8)))
            self.register_buffer("steps", torch.zeros(()))

        def loss(self, batch):
            self.steps += 1
            return BY_DIVISOR["two means"](self.net(batch[0]), batch[1], batch[0][:, :3], None).nan_to_num()

    def job(on):
        on.fit(Changed(), on.loader(samples(32)), dpx={"micro_batch": 2}, callbacks=[monitor := PhaseMonitor()])
        return sorted(each["cause"] for each in monitor.report["differences"])

    assert run(job, mode)[0] == ["batchnorm", "loss", "state"]


class _Hungry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")


@every_mode
@pytest.mark.parametrize("wrap", [Stream, list])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_batch_that_runs_out_of_memory_is_redone_and_counts_once(mode, where, wrap):
    class Short(Writer):
        """From the fourth step on, the last replica has room for two samples."""

        def forward(self, tokens):
            self.too_many = (
                len(tokens) > 2 and self.global_step >= 3 and self.global_rank == self.trainer.world_size - 1
            )
            return super().forward(tokens)

        def at_the_end(self, loss):
            if self.too_many and hasattr(self.trainer.strategy, "runner"):
                if where == "backward" and loss.requires_grad:
                    return _Hungry.apply(loss) + self.net[2].bias.sum()  # which has its gradient by then
                raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
            return loss

    def job(on):
        lines = []
        feedback.rank_zero_info = pl.utilities.rank_zero_only(lines.append)
        result = outcome(on, {"micro_batch": "auto", "split_iterable": True}, Short(), wrap)
        said = [line for line in lines if "ran out of memory" in line]
        assert len(said) == (3 if not on.plain and not getattr(pl.utilities.rank_zero_only, "rank", 0) else 0), said
        return result

    same_as_one_device(job, mode, tolerance=1e-6)


@every_mode
def test_the_error_when_one_sample_does_not_fit(mode):
    class Huge(Net):
        def loss(self, batch):
            raise torch.OutOfMemoryError("CUDA out of memory")

    fails(lambda on: on.fit(Huge(), dpx={"micro_batch": "auto"}), mode, "Even one sample", everywhere=False)


@pytest.mark.cpu
@both_modes
def test_a_slow_device_gets_fewer_samples(mode):
    class Lopsided(Net):
        sizes = []

        def loss(self, batch):
            if self.trainer.world_size > 1:
                time.sleep(len(batch[0]) * (0.004 if self.global_rank else 0.0005))
                self.sizes.extend([len(batch[0])] * (not self.global_rank))
            return super().loss(batch)

    def job(on):
        weights = on.fit(Lopsided(), on.loader(samples(400), 8), dpx={"balance": True}, max_epochs=1)
        assert not Lopsided.sizes or (Lopsided.sizes[0] == 8 and Lopsided.sizes[-1] > 9), Lopsided.sizes
        return weights

    same_as_one_device(job, mode)


class Gathering(Net):
    def loss(self, batch):
        return super().loss(batch) + 0 * gather(batch[0]).sum()


class Reducing(Net):
    def loss(self, batch):
        dist.all_reduce(torch.ones(1))
        return super().loss(batch)


class Editing(Net):
    def on_train_batch_start(self, batch, batch_idx):
        batch[0].mul_(2)


class Own(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


CUT = {"micro_batch": 2}
REFUSED = {
    "manual optimization": lambda on: on.fit(Manual(), dpx=CUT),
    "collective call, such as `gather`": lambda on: on.fit(Gathering(), dpx={"micro_batch": "auto"}),
    "`torch.distributed`": lambda on: on.fit(Reducing(), dpx=CUT),
    "synchronized BatchNorm": lambda on: on.fit(Net(mlp(nn.BatchNorm1d(8))), dpx=CUT, sync_batchnorm=True),
    "edited the batch": lambda on: on.fit(Editing(), dpx=CUT),
    "never cut": lambda on: on.fit(Net(), Own(samples(), 4), dpx=CUT),
    "several loaders": lambda on: on.fit(Net(), [on.loader(samples())] * 2, dpx=CUT),
    "no indices": lambda on: on.fit(Net(), on.loader(Stream(list(samples()))), dpx={"lengths": [1] * 29}),
    "28 lengths, but the loader's `TensorDataset` has 29": lambda on: on.fit(Net(), dpx={"lengths": [1] * 28}),
    "not one number of 0 or more": lambda on: on.fit(Net(), dpx={"lengths": lambda dataset: dataset.tensors[0]}),
    "deterministic=True": lambda on: on.fit(Net(), dpx={"balance": True}, deterministic=True),
}


@pytest.mark.cpu
@every_mode
def test_what_cannot_be_cut_is_refused_before_the_first_update(mode):
    def job(on):
        torch.optim.SGD.step = lambda self, closure=None: (closure and closure(), pytest.fail("An update was made."))
        return on

    for phrase, refused in REFUSED.items():
        fails(lambda on, refused=refused: refused(job(on)), mode, phrase)


@pytest.mark.cpu
@both_modes
def test_a_recipe_for_many_devices_a_loader_in_a_dict_and_prediction_indices(mode):
    class Keyed(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["only"])

        def predict_step(self, batch, batch_idx):
            return batch[2], batch_idx

    class Indices(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            assert prediction[0].tolist() == indices and prediction[1] == batch_idx
            assert batch_idx == indices[0] or not hasattr(trainer.strategy, "runner")

    def job(on):
        trainer = on.trainer({"micro_batch": 4, "batch": "global"}, callbacks=[Indices()])
        trainer.fit(module := Keyed(), {"only": DataLoader(TensorDataset(*samples(150).tensors), 64)})
        trainer.predict(module, DataLoader(samples(30), 13))
        return module.state_dict()

    same_as_one_device(job, mode)
