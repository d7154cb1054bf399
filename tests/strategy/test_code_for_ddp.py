"""Modules as libraries write them for Lightning's DDP."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torchmetrics
from harness import Manual, Net, both_modes, every_mode, fails, mlp, run, same_as_one_device, samples
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from lightning_dpx import PhaseMonitor, gather

pytestmark = pytest.mark.parity


def all_gathered(x):
    if not dist.is_initialized():
        return x
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts)


class Contrastive(Net):
    """Each sample is told from all others in the global batch."""

    def loss(self, batch):
        own = self.net(batch[0])
        everyone = torch.cat(differentiable.all_gather(own)) if dist.is_initialized() else own
        labels = torch.arange(len(own), device=self.device) + self.global_rank * len(own)
        assert len(everyone) == self.trainer.world_size * len(own)
        return nn.functional.cross_entropy(own @ everyone.T, labels)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))
        self.log("rows", float(len(all_gathered(batch[2]))), reduce_fx="min")


class ManualContrastive(Contrastive, Manual):
    pass


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(samples(self.rows))


LOADERS = {
    "workers": lambda on, rows: on.loader(samples(rows), shuffle=True, num_workers=1),
    "collate": lambda on, rows: on.loader(samples(rows), collate_fn=lambda items: default_collate(items)),
    "stream": lambda on, rows: on.loader(Stream(rows)),
    "plain": lambda on, rows: on.loader(samples(rows), shuffle=True),
}


@both_modes
@pytest.mark.parametrize(
    ("module", "loader", "tail"),
    [(Contrastive, "plain", tail) for tail in (1, 3, 8)]
    + [
        (ManualContrastive, "plain", 8),
        (Contrastive, "workers", 4),
        (Contrastive, "collate", 8),
        (Contrastive, "stream", 8),
    ],
)
def test_raw_collectives_span_the_replicas_and_short_batches_get_equal_shards(mode, module, loader, tail):
    def job(on):
        trainer = on.trainer({"split_iterable": True})
        trainer.fit(model := module(), LOADERS[loader](on, 24 + tail), on.loader(samples(12 + tail)))
        return model.state_dict(), dict(trainer.callback_metrics)

    same_as_one_device(job, mode, 3, tolerance=1e-6)


@both_modes
def test_a_batch_that_cannot_be_equal_is_padded_and_reported(mode):
    class Watching(Contrastive):
        def training_step(self, batch, batch_idx):
            self.rows = all_gathered(batch[2]).tolist()
            return self.loss(batch)

    def job(on):
        on.fit(module := Watching(), on.loader(samples(13)), callbacks=[monitor := PhaseMonitor()])
        return module.rows, monitor.report["differences"]

    for rows, (difference,) in run(job, mode):
        assert (
            rows == [8, 9, 10, 11, 12, 8] and difference["cause"] == "padding" and "drop_last" in difference["message"]
        )


@both_modes
def test_unequal_shards_before_any_step_has_shown_the_need_raise(mode):
    fails(lambda on: on.fit(Contrastive(), on.loader(samples(5))), mode, "`torch.distributed.all_gather`", "drop_last")


@both_modes
@pytest.mark.parametrize(
    ("layer", "synchronized", "sizes"),
    [(nn.BatchNorm1d, False, [2]), (nn.BatchNorm1d, True, [1, 1]), (nn.LayerNorm, False, [1, 1])],
)
def test_a_sample_is_held_back_only_for_local_batchnorm(mode, layer, synchronized, sizes):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            self.sizes = gather([len(batch[0])])
            return self.loss(batch)

    def job(on):
        on.fit(module := Counting(mlp(layer(8))), on.loader(samples(10)), sync_batchnorm=synchronized)
        return module.sizes

    assert run(job, mode)[0] == sizes


@pytest.mark.cpu
def test_every_collective_in_dp_gives_what_gloo_gives():
    class Calling(Net):
        def setup(self, stage):
            self.results = None

        def validation_step(self, batch, batch_idx):
            rank, size, results = dist.get_rank(), dist.get_world_size(), []

            def call(function, *outputs, **options):
                function(*outputs, **options)
                results.append(outputs[0])

            def own(length=size):
                return torch.arange(length) + 10 * rank

            for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
                call(dist.all_reduce, own(), op=op)
            dist.all_reduce(results[0], async_op=True).wait()
            call(dist.broadcast, own(), src=1)
            call(dist.all_gather_into_tensor, own(2 * size), own(2))
            call(dist.reduce_scatter_tensor, own(1), own())
            call(dist.all_to_all_single, own(), own())
            call(dist.scatter, own(1), list(own().split(1)) if rank == 2 else None, src=2)
            call(dist.all_gather_object, [None] * size, "x" * rank)
            call(dist.broadcast_object_list, [{"rank": rank}], src=2)
            dist.gather(own(1), gathered := list(own().split(1)) if rank == 1 else None, dst=1)
            dist.reduce(reduced := own(), dst=1)
            dist.barrier()
            self.results = gather([repr([results, gathered, rank == 1 and reduced])])

    dp, ddp = (
        run(lambda on: (on.trainer().validate(m := Calling(), on.loader(samples(12))), m.results)[1], mode, 3)[0]
        for mode in ("dp", "ddp")
    )
    assert dp == ddp and len(set(dp)) == 3


@every_mode
def test_the_process_group_agrees_with_the_trainer_everywhere(mode):
    class Asking(Net):
        def check(self, *args):
            if isinstance(self.trainer.strategy, DDPStrategy):
                assert (dist.get_rank(), dist.get_world_size()) == (self.global_rank, self.trainer.world_size)

        def setup(self, stage):
            self.check()
            self.group = dist.new_group() if dist.is_initialized() else None

        def train_dataloader(self):
            ddp = isinstance(self.trainer.strategy, DDPStrategy)
            return DataLoader(
                data := samples(32), self.size, sampler=DistributedSampler(data, shuffle=False) if ddp else None
            )

        def loss(self, batch):
            self.check()
            total = batch[0].sum()
            if dist.is_initialized():
                dist.all_reduce(total, group=self.group)
            return super().loss(batch) * total.cos()

        on_train_batch_end = on_train_epoch_end = check

    def job(on):
        module = Asking()
        module.size = on.batch(4)
        on.trainer().fit(module)
        assert dist.is_initialized() == (on.mode == "ddp")
        return module.state_dict()

    same_as_one_device(job, mode)


class Collecting(Net):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append({"losses": self.loss(batch, reduction="none"), "name": "x"})

    def losses(self, outputs):
        return torch.cat([output["losses"] for output in outputs])


@every_mode
@pytest.mark.parametrize("sync_dist", [False, True])
def test_an_epoch_hooks_value_is_the_mean_over_samples_and_gather_makes_it_exact(mode, sync_dist):
    class Scoring(Collecting):
        def on_validation_epoch_end(self):
            self.log("mean", self.losses(self.outputs).mean(), sync_dist=sync_dist)
            self.log("median", self.losses(gather(self.outputs)).median(), sync_dist=sync_dist)
            self.log("all_gathered", self.all_gather(self.losses(self.outputs)).flatten().std())

    def job(on):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = on.trainer(callbacks=[monitor := PhaseMonitor()])
            trainer.fit(Scoring(), on.loader(samples()), on.loader(samples(37)))
        said = [
            str(warning.message)
            for warning in caught
            if "sync_dist" in str(warning.message) or "DPX" in str(warning.message)
        ]
        assert len(said) == (on.mode == "ddp" and trainer.is_global_zero), said
        assert len(monitor.report["differences"]) == (on.mode == "ddp")
        for difference in monitor.report["differences"]:
            assert difference["cause"] == "logging" and "median" not in difference["message"]
            assert "'mean'" in difference["message"] and "gather(self.outputs)" in difference["message"]
        return {key: value.item() for key, value in trainer.callback_metrics.items()}

    same_as_one_device(job, mode, tolerance=1e-6)


@every_mode
def test_a_metric_logged_for_the_step_covers_the_global_batch(mode):
    seen = []

    class Scored(Net):
        def __init__(self):
            super().__init__()
            self.f1, self.spearman = (
                torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
                torchmetrics.SpearmanCorrCoef(),
            )

        def training_step(self, batch, batch_idx):
            self.f1(self.net(batch[0]), batch[1])
            self.spearman(batch[0][:, 0], batch[0][:, 1])
            self.log_dict({"f1": self.f1, "spearman": self.spearman}, on_epoch=True)
            return self.loss(batch)

        def on_train_batch_end(self, *args):
            seen.append([self.trainer.callback_metrics[key].item() for key in ("f1_step", "spearman_step")])

    def job(on):
        trainer = on.trainer()
        trainer.fit(Scored(), on.loader(samples(26)))
        return seen, trainer.callback_metrics["f1_epoch"].item()

    same_as_one_device(job, mode, 3, tolerance=1e-6)


@both_modes
@pytest.mark.parametrize(("base", "accumulate"), [(Manual, 1), (Net, 1), (Net, 3)])
def test_backward_hooks_see_the_gradient_of_the_replicas_own_loss(mode, base, accumulate):
    class Hooked(base):
        def loss(self, batch):
            def check(gradient):
                assert torch.allclose(gradient, torch.full_like(gradient, 1 / len(gradient) / accumulate))

            (losses := super().loss(batch, reduction="none")).register_hook(check)
            return losses.mean()

    same_as_one_device(lambda on: on.fit(Hooked(), on.loader(samples(37)), accumulate_grad_batches=accumulate), mode, 2)


@both_modes
def test_a_backward_hook_takes_back_what_its_forward_hook_stored(mode):
    def store(layer, inputs, output):
        if layer.training:
            layer.stack.append(output.detach())

    def take(layer, input_gradients, output_gradients):
        return (input_gradients[0] * layer.stack.pop()[:, :1].cos(),)

    def job(on):
        layer = (module := Net()).net[2]
        layer.stack = []
        layer.register_forward_hook(store), layer.register_full_backward_hook(take)
        return on.fit(module), layer.stack

    same_as_one_device(job, mode)


def test_dp_refuses_per_sample_gradients_on_the_parameters():
    def job(on):
        module = Net()
        module.net[2].register_full_backward_hook(lambda layer, _, out: setattr(layer.weight, "grad_sample", out[0]))
        on.fit(module)

    fails(job, "dp", "`grad_sample`", 'mode="ddp"')


@every_mode
def test_no_sync_on_the_trainers_model(mode):
    class Skipping(Manual):
        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            with (
                self.trainer.model.no_sync() if isinstance(self.trainer.strategy, DDPStrategy) else torch.enable_grad()
            ):
                self.manual_backward(self.loss(batch))
            self.manual_backward(self.loss([2 * batch[0], batch[1]]))
            self.optimizers().step()

    same_as_one_device(lambda on: on.fit(Skipping()), mode)


def inner_loader(size):
    data = samples(32)
    return DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False) if dist.is_initialized() else None)


class Zipped(DataLoader):
    def __init__(self, size):
        super().__init__(samples(99), size)
        self.inner = {"loaders": [inner_loader(size), inner_loader(size)]}

    def __len__(self):
        return len(self.inner["loaders"][0])

    def __iter__(self):
        return ((a[0] + b[0], a[1]) for a, b in zip(*self.inner["loaders"]))


class Ignoring(DataLoader):
    def __init__(self, size):
        super().__init__(samples(32 // dist.get_world_size() if dist.is_initialized() else 32), size)

    def __iter__(self):
        yield from inner_loader(self.batch_sampler.batch_size)


@every_mode
@pytest.mark.parametrize(("loader", "distributed_sampler"), [(Ignoring, False), (Zipped, False), (Zipped, True)])
def test_a_loader_that_yields_other_loaders_batches(mode, loader, distributed_sampler):
    def job(on):
        module = Net()
        module.train_dataloader = lambda: loader(on.batch(4))
        on.trainer(use_distributed_sampler=distributed_sampler).fit(module)
        return module.state_dict()

    same_as_one_device(job, mode)


def test_predictions_of_a_class_that_pickle_cannot_name():
    class Predicting(Net):
        def predict_step(self, batch, batch_idx):
            class Output(dict):
                pass

            return Output(rows=batch[2], then=lambda: 1)

    def job(on):
        return [
            row
            for output in on.trainer().predict(Predicting(), on.loader(samples()))
            for row in output["rows"].tolist()
        ]

    assert run(job, "ddp") == [list(range(29)), []]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", ["dist", "trainer", "attribute", "collective"])
def test_split_iterable_on_a_stream_that_shards_itself_raises(how, workers):
    def job(on):
        trainer = on.trainer({"split_iterable": True})

        class Sharded(IterableDataset):
            def __init__(self):
                self.place = {"rank": trainer.global_rank if how == "attribute" else 0}

            def __iter__(self):
                ask = {"dist": dist.get_rank, "trainer": lambda: trainer.global_rank, "collective": dist.barrier}
                yield from list(samples())[ask.get(how, lambda: self.place["rank"])() :: 2]

        trainer.fit(Net(), on.loader(Sharded(), num_workers=workers))

    texts = [result.text for result in run(job, "ddp", may_raise=True)]
    assert "Drop `split_iterable`" in texts[0]
