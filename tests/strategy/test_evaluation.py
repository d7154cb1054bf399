"""Validation, testing, prediction and logging count each sample once."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from harness import Net, both_modes, every_mode, mlp, run, same_as_one_device, samples
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from torch import nn
from torchmetrics import classification

from lightning_dpx import gather

pytestmark = pytest.mark.parity


class Scored(Net):
    def __init__(self, sync=False):
        super().__init__()
        self.sync = sync
        self.accuracy = classification.MulticlassAccuracy(3, average="micro")
        self.area = classification.MulticlassAUROC(3)
        self.several = torchmetrics.MetricCollection(
            [classification.MulticlassPrecision(3), classification.MulticlassRecall(3)]
        )
        self.in_hook = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits, numbers = self.net(batch[0]), batch[2].double()
        self.log("loss", self.loss(batch), sync_dist=self.sync, on_epoch=True)
        self.log("one", 1.0, sync_dist=self.sync, on_epoch=True)
        for how in ("sum", "min", "max"):
            self.log(how, getattr(numbers, how)(), reduce_fx=how, sync_dist=self.sync, on_epoch=True)
        if 5 in batch[2]:
            self.log("rare", 5.0, sync_dist=self.sync, on_epoch=True)
        self.accuracy(logits, batch[1])
        self.area.update(logits.softmax(1), batch[1])  # it guesses for each update whether it has logits
        self.several.update(logits, batch[1])
        self.log_dict({"accuracy": self.accuracy, "area": self.area}, on_step=False, on_epoch=True)
        self.log_dict(self.several, on_step=False, on_epoch=True)
        return {"loss": self.loss(batch), "numbers": numbers}

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        assert torch.equal(outputs["numbers"], batch[2].double())
        self.in_hook.update(outputs["numbers"])
        self.log("in_hook", self.in_hook, on_step=False, on_epoch=True)
        self.log("mean_in_hook", outputs["numbers"].mean(), on_step=False, on_epoch=True)

    test_step, on_test_batch_end = validation_step, on_validation_batch_end


@every_mode
@pytest.mark.parametrize("dpx", [{}, {"micro_batch": 3}], ids=["whole", "micro_batch"])
def test_torchs_mean_losses_are_weighed_by_their_own_divisors(mode, dpx):
    class Masked(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            logits, labels, numbers = self.net(batch[0]), batch[1], batch[2]
            kept = (numbers % 3 == 0) & ((numbers < 4) | (numbers > 7))  # so one shard has nothing to count
            ignored, weights = labels.where(kept, -100), logits.new_tensor([1, 3, 10])
            losses = {
                "ignored": F.cross_entropy(logits, ignored, label_smoothing=0.1).detach(),
                "weighted": nn.NLLLoss(weights)(logits.log_softmax(1), ignored),
                "soft": F.cross_entropy(logits[kept], logits[kept].flip(1).softmax(1)),
                "selected": F.mse_loss(logits[kept], batch[0][kept, :3]),
                "binary": F.binary_cross_entropy_with_logits(logits[kept], logits[kept].cos().square()),
            }
            self.log_dict(losses, batch_size=len(logits))
            self.log("twice", losses["ignored"], batch_size=len(logits))
            self.log("twice", losses["selected"], batch_size=len(logits))
            self.log("summed", F.l1_loss(logits, batch[0][:, :3], reduction="sum"), reduce_fx="sum")
            return losses

        def test_step(self, batch, batch_idx):
            self.log("by_step", self.validation_step(batch, batch_idx)["weighted"], on_step=True, on_epoch=True)

    def job(on):
        trainer, module, loader = on.trainer(dpx), Masked(), on.loader(samples(21))
        trainer.fit(module, on.loader(samples(16)), loader)
        fitted = {key: value.item() for key, value in trainer.callback_metrics.items()}
        return fitted, trainer.validate(module, [loader, loader], verbose=False), trainer.test(module, loader)

    same_as_one_device(job, mode, tolerance=1e-6)


@pytest.mark.cpu
def test_a_compiled_loss_has_no_graph_break_and_is_not_compiled_anew_for_each_validation():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, fullgraph=True)
    def loss_of(logits, labels):
        return F.cross_entropy(logits, labels) + F.mse_loss(logits, logits.cos())

    class Compiled(Net):
        def loss(self, batch):
            return loss_of(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))
            self.log("mapped", torch.vmap(F.l1_loss)(batch[0], 2 * batch[0]).mean())

    def job(on):
        (trainer := on.trainer(max_epochs=3)).fit(Compiled(), on.loader(samples(16)), on.loader(samples(16)))
        return dict(trainer.callback_metrics), len(graphs)

    same_as_one_device(job, "ddp", tolerance=1e-6)


@every_mode
@pytest.mark.parametrize(("count", "devices"), [(11, 2), (11, 3), (13, 3), (1, 2)])
@pytest.mark.parametrize("sync", [False, True])
def test_validate_and_test(mode, count, devices, sync):
    def job(on):
        trainer, module, loader = on.trainer(), Scored(sync), on.loader(samples(count), 2)
        return trainer.validate(module, loader, verbose=False), trainer.test(module, loader, verbose=False)

    same_as_one_device(job, mode, devices, tolerance=1e-6)


@every_mode
def test_several_validation_loaders(mode):
    class Plain(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("loss", self.loss(batch))
            self.log("size", float(len(batch[0])), reduce_fx="sum")

    same_as_one_device(lambda on: on.trainer().validate(Plain(), [on.loader(samples(n)) for n in (9, 1, 20)]), mode)


@every_mode
def test_training_logs_and_metrics_leave_filler_out(mode):
    class Logging(Scored):
        def training_step(self, batch, batch_idx):
            self.log("step_loss", self.loss(batch), sync_dist=True)
            return self.validation_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.append(self.trainer.callback_metrics["step_loss"].item())

    seen = []

    def job(on):
        trainer = on.trainer()
        trainer.fit(Logging(sync=True), on.loader(samples(25)))
        return seen, {key: value.item() for key, value in trainer.callback_metrics.items() if "rare" not in key}

    same_as_one_device(job, mode, 3, tolerance=1e-6)


def test_a_synchronized_value_logged_after_the_backward_pass():
    class Late(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("numbers", batch[2].double().mean(), sync_dist=True)

    def job(on):
        trainer = on.trainer()
        trainer.fit(Late(), on.loader(samples()))
        return trainer.callback_metrics["numbers"].item()

    same_as_one_device(job, "ddp")


@every_mode
def test_checkpointing_and_early_stopping_decide_as_on_one_device(mode, tmp_path):
    def job(on):
        best = ModelCheckpoint(tmp_path / on.mode, monitor="loss")
        callbacks = [best, EarlyStopping("loss", patience=2)]
        trainer = on.trainer(max_epochs=40, callbacks=callbacks, enable_checkpointing=True, num_sanity_val_steps=2)
        trainer.fit(Scored(), on.loader(samples(), shuffle=True), on.loader(samples(11, seed=2)))
        assert trainer.current_epoch < 40
        return trainer.current_epoch, best.best_model_score, torch.load(best.best_model_path, "cpu")["state_dict"]

    same_as_one_device(job, mode, 3)


def test_all_ranks_agree_on_a_value_computed_at_the_epochs_end():
    class Own(Net):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.log("own", self.global_rank + 1.0)
            self.log("first", self.global_rank + 1.0, rank_zero_only=True)
            self.log("synced", self.global_rank + 1.0, sync_dist=True)

        def on_train_epoch_end(self):
            self.log("stop", self.current_epoch * (1.0 if self.global_rank else -1.0))

    def job(on):
        trainer = on.trainer(max_epochs=4, callbacks=[EarlyStopping("stop", patience=1, check_on_train_epoch_end=True)])
        trainer.fit(Own(), on.loader(samples()), on.loader(samples()))
        return trainer.current_epoch, {key: value.item() for key, value in trainer.callback_metrics.items()}

    mean = (15 * 1 + 14 * 2) / 29  # the ranks have 15 and 14 samples
    assert run(job, "ddp") == [(4, pytest.approx({"own": mean, "first": 1, "synced": mean, "stop": -3 / 29}))] * 2


@both_modes
def test_every_replica_evaluates_with_the_buffers_that_get_saved(mode):
    class Evaluated(Net):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    def job(on):
        trainer, module = on.trainer(), Evaluated(mlp(nn.BatchNorm1d(8)))
        trainer.fit(module, on.loader(samples(32)), on.loader(samples(11)))
        return trainer.callback_metrics["loss"], module.eval().loss(samples(11)[:]).detach(), module.state_dict()

    results = run(job, mode)
    for logged, direct, state in results:
        torch.testing.assert_close((logged, state), (direct, results[0][2]))


def test_buffers_that_steps_change_stay_in_step():
    class Centered(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("center", torch.zeros(5))
            self.register_buffer("late", torch.zeros(5))
            self.seen = []

        def training_step(self, batch, batch_idx):
            self.seen.append(torch.cat([self.center, self.late]))
            self.center = 0.5 * self.center + batch[0].mean(0)
            if self.global_step > 4:
                self.late.data += batch[0][0]
            return self.loss(batch)

    def job(on):
        on.fit(module := Centered(), on.loader(samples(32)))
        return torch.stack(module.seen)

    first, second = run(job, "ddp")
    assert first[-1].all() and torch.equal(first, second)


@both_modes
def test_outputs_kept_in_lists_hold_each_sample_once(mode):
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.kept, self.by_name, self.result = [], {}, None

        def validation_step(self, batch, batch_idx):
            self.kept.append(batch[2])
            self.by_name.setdefault("numbers", []).extend(batch[2].tolist())
            assert gather(batch[2]).tolist() == list(range(batch_idx * 6, min(batch_idx * 6 + 6, 1801)))

        def on_validation_epoch_end(self):
            self.result = gather(torch.cat(self.kept)).tolist(), gather(torch.tensor(self.by_name["numbers"])).tolist()
            self.kept.clear()
            self.by_name = {}

    def job(on):
        trainer, module = on.trainer(), Keeping()
        for _ in range(2):
            trainer.validate(module, on.loader(samples(1801), 2))
        return module.result

    for result in run(job, mode, 3):
        assert [list(numbers) if mode == "dp" else sorted(numbers) for numbers in result] == [list(range(1801))] * 2


def test_plain_distributed_calls_go_on_without_a_rank_that_has_no_samples():
    class Raw(Net):
        def validation_step(self, batch, batch_idx):
            size = torch.tensor(len(batch[0]), device=self.device)
            torch.distributed.all_reduce(size)
            self.log("smallest", size.double(), reduce_fx="min")

    assert run(lambda on: on.trainer().validate(Raw(), on.loader(samples(14))), "ddp", 3) == [[{"smallest": 2}]] * 3


class Predicting(Net):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"rows": self.net(batch[0]), "numbers": batch[2], "shard": batch_idx}


@both_modes
@pytest.mark.parametrize("count", [1, 13, 29])
def test_predict_returns_every_row_in_order(mode, count):
    def job(on):
        return on.trainer(enable_progress_bar=True).predict(Predicting(), on.loader(samples(count), drop_last=True))

    (expected,), (shards, *others) = run(job, "plain", 3), run(job, mode, 3)
    torch.testing.assert_close(torch.cat([s["rows"] for s in shards]), torch.cat([s["rows"] for s in expected]))
    assert torch.cat([shard["numbers"] for shard in shards]).tolist() == list(range(count))
    assert [shard["shard"] for shard in shards] == list(range(len(shards)))
    assert all(other == [] for other in others)


@both_modes
def test_predict_with_several_loaders_and_large_outputs(mode):
    class Large(Net):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch[2][:, None].repeat(1, 300_000 if dataloader_idx else 1)

    def job(on):
        results = on.trainer().predict(Large(), [on.loader(samples(5)), on.loader(samples(23))])
        return [torch.cat(shards).double().mean(1).tolist() for shards in results]

    assert run(job, mode)[0] == [list(range(5)), list(range(23))]


@both_modes
def test_a_prediction_writer_gets_each_shards_indices(mode):
    class Writer(BasePredictionWriter):
        written = []

        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            assert prediction["numbers"].tolist() == batch_indices == batch[2].tolist()
            self.written.append((batch_idx, batch_indices))

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            assert [p["numbers"].tolist() for p in predictions] == batch_indices[0] == [i for _, i in self.written]

    def job(on):
        trainer = on.trainer(callbacks=[Writer("batch_and_epoch")])
        assert trainer.predict(Predicting(), on.loader(samples(17)), return_predictions=False) is None
        return Writer.written

    written = sorted(entry for entries in run(job, mode, 3) for entry in entries)
    assert written == list(enumerate([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13], [14, 15], [16]]))


@every_mode
def test_a_datamodule_with_transfer_hooks(mode):
    class Data(pl.LightningDataModule):
        def __init__(self, on):
            super().__init__()
            self.on = on

        def setup(self, stage):
            self.parts = torch.utils.data.random_split(samples(40), [29, 11])

        def train_dataloader(self):
            return self.on.loader(self.parts[0], shuffle=True)

        def val_dataloader(self):
            return self.on.loader(self.parts[1])

        test_dataloader = val_dataloader

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].float() + 1, *batch[1:]]

    class Doubling(Scored):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0].double() * self.net[0].bias.detach().sum(), *batch[1:]]

    def job(on):
        trainer, module, data = on.trainer(reload_dataloaders_every_n_epochs=1), Doubling(), Data(on)
        trainer.fit(module, data)
        return module.state_dict(), trainer.test(module, data, verbose=False)

    same_as_one_device(job, mode, tolerance=1e-6)


@pytest.mark.cpu
@every_mode
@pytest.mark.parametrize("count", [1, 9])
def test_metrics_over_several_epochs_with_an_idle_rank_and_compute_inside_the_step(mode, count):
    class Running(Net):
        def __init__(self):
            super().__init__()
            self.total, self.by_name = torchmetrics.SumMetric(), {"train": torchmetrics.SumMetric()}

        def training_step(self, batch, batch_idx):
            self.by_name["train"].update(batch[2])
            self.log("so_far", self.by_name["train"].compute(), on_step=False, on_epoch=True)
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.total.update(batch[2] + 1)
            self.log("total", self.total)

    def job(on):
        trainer = on.trainer(max_epochs=3)
        trainer.fit(Running(), on.loader(samples(25)), on.loader(samples(count)))
        return {key: value.item() for key, value in trainer.callback_metrics.items()}

    same_as_one_device(job, mode, tolerance=1e-3)


@every_mode
def test_a_scheduler_that_watches_a_plain_training_value(mode):
    class Plateau(Net):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            return loss

        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                super().configure_optimizers(), factor=0.5, patience=0
            )
            return {"optimizer": scheduler.optimizer, "lr_scheduler": scheduler, "monitor": "loss"}

    same_as_one_device(lambda on: on.fit(Plateau(), max_epochs=8), mode)


def test_step_values_cover_the_global_batch_under_every_reduction():
    class Stepwise(Net):
        def training_step(self, batch, batch_idx):
            for how in ("mean", "sum", "min", "max"):
                self.log(how, getattr(batch[2].double(), how)(), reduce_fx=how)
            return self.loss(batch)

    def job(on):
        trainer = on.trainer()
        trainer.fit(Stepwise(), on.loader(samples()))
        return trainer.callback_metrics

    same_as_one_device(job, "ddp", 3)


@pytest.mark.cpu
def test_an_idle_rank_when_the_process_group_is_bound_to_a_device():
    class Bound(Scored):
        def on_validation_start(self):
            if torch.distributed.is_initialized():
                torch.distributed.group.WORLD.bound_device_id = torch.device("cpu", 0)

    same_as_one_device(lambda on: on.trainer().validate(Bound(), on.loader(samples(9))), "ddp", tolerance=1e-6)


@every_mode
def test_saliency_in_predict_is_each_samples_own(mode):
    class Salient(Net):
        @torch.enable_grad()
        def predict_step(self, batch, batch_idx):
            self.net(x := batch[0].clone().requires_grad_()).sum().backward()
            return x.grad

    def job(on):
        trainer = on.trainer(inference_mode=False)
        maps = trainer.predict(Salient(), on.loader(samples(9)))
        return trainer.strategy.broadcast(maps and torch.cat(maps))

    same_as_one_device(job, mode)


@pytest.mark.cpu
@every_mode
def test_sparse_expanded_and_growing_buffers(mode):
    class Buffered(Scored):
        def __init__(self):
            super().__init__()
            self.register_buffer("graph", torch.eye(3).to_sparse())
            self.register_buffer("ones", torch.ones(1, dtype=torch.int64).expand(4, 3))
            self.register_buffer("cache", None, persistent=False)

        def training_step(self, batch, batch_idx):
            if (needed := int(batch[2].max())) > 12 and (self.cache is None or needed > len(self.cache)):
                self.cache = torch.arange(needed)
            return self.loss(batch)

    def job(on):
        on.fit(module := Buffered(), on.loader(samples()), on.loader(samples(9)))
        return module.net.state_dict()

    same_as_one_device(job, mode)
