"""A torchmetrics object gives what it gives on one device."""

import pytest
import torch
import torchmetrics as tm
from harness import Net, both_modes, every_mode, run, same_as_one_device, samples
from metric_catalog import calls_for, catalog
from torch import nn

from lightning_dpx.strategy import metric_sync


class Scoring(Net):
    def __init__(self):
        super().__init__()
        found = catalog()
        self.domains = {name: domain for name, (domain, _) in found.items()}
        self.metrics = nn.ModuleDict({name: metric for name, (_, metric) in found.items()})
        self.values = []
        self.net.double()

    def feed(self, batch, by_forward=()):
        for name, metric in self.metrics.items():
            for arguments in calls_for(self.domains[name], name, batch[2]):
                (metric if self.domains[name] in by_forward else metric.update)(*arguments)

    def training_step(self, batch, batch_idx):
        self.feed(batch, by_forward=("wrappers", "aggregation", "text"))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.feed(batch)

    def on_validation_epoch_end(self):
        self.values.append({name: metric.compute() for name, metric in self.metrics.items()})
        self.values[-1]["CatMetric"] = self.values[-1]["CatMetric"].sort().values  # it is in rank order
        for metric in self.metrics.values():
            metric.reset()

    on_train_epoch_end = on_validation_epoch_end


@pytest.mark.skipif(tm.__version__.startswith("1.6."), reason="the catalog's inputs fail there even on one device")
@both_modes
@pytest.mark.parametrize(
    ("count", "singles"),
    [
        pytest.param(12, True, marks=pytest.mark.heavy),
        (13, True),
        (4, True),
        pytest.param(4, False, marks=pytest.mark.heavy),
    ],
)
def test_every_metric_that_torchmetrics_ships(mode, count, singles):
    """With even batches; with a last batch for one replica; with single samples; with a replica that never has a
    sample."""

    def job(on):
        trainer = on.trainer(max_epochs=1, precision=32, inference_mode=False)
        module, loader = Scoring(), on.loader(samples(count), 2)
        module.unused = None if singles else torch.nn.BatchNorm1d(1, track_running_stats=False)
        trainer.validate(module, loader)
        trainer.fit(module, loader)
        return module.values

    (expected,), wrong = run(job, "plain", 3), set()
    assert len(expected) == 2 and len(expected[0]) > 170
    for stages in run(job, mode, 3, deadline=120):
        for stage, (values, true_values) in enumerate(zip(stages, expected)):
            for name in values:
                try:
                    torch.testing.assert_close(values[name], true_values[name], rtol=1e-5, atol=1e-6, equal_nan=True)
                except AssertionError:
                    wrong.add((name, stage))
    assert not wrong


@every_mode
@pytest.mark.parametrize("metric", [tm.MeanSquaredError, tm.ExplainedVariance, tm.CosineSimilarity])
@pytest.mark.parametrize("count", [24, 26])
def test_a_metric_that_is_synchronized_in_the_step_can_be_the_loss(mode, metric, count):
    class Scored(Net):
        def __init__(self):
            super().__init__()
            self.score = metric(dist_sync_on_step=True).set_dtype(torch.float64)

        def training_step(self, batch, batch_idx):
            loss = self.score(self.net(batch[0]), batch[0][:, :3].contiguous())
            self.log("score", self.score, on_step=True, on_epoch=True)
            return 0.1 * loss

    def job(on):
        (trainer := on.trainer()).fit(module := Scored(), on.loader(samples(count)))
        return module.state_dict(), trainer.callback_metrics

    same_as_one_device(job, mode, 3, tolerance=1e-5 if metric is tm.CosineSimilarity else 1e-9)  # it works in float32


@pytest.mark.parametrize("count", [16, 13])
def test_lists_come_in_torchmetrics_own_order(count):
    class Listing(tm.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("numbers", [], dist_reduce_fx=None)

        def update(self, numbers):
            self.numbers.append(numbers)

        def compute(self):
            return torch.cat(self.numbers)

    class Listed(Net):
        def validation_step(self, batch, batch_idx):
            self.listing.update(batch[2])

        def on_validation_epoch_end(self):
            self.result = self.listing.compute().tolist()

    def job(on):
        module = Listed()
        module.listing = Listing()
        on.trainer().validate(module, on.loader(samples(count), 2))
        return module.result

    assert run(job, "ddp") == [list(range(count))] * 2


def test_torchmetrics_gathers_for_itself_when_all_ranks_hold_alike():
    class Counted(Net):
        def validation_step(self, batch, batch_idx):
            self.total.update(batch[2])
            self.log("total", self.total)

    def job(on):
        module, metric_sync._merge = Counted(), None
        module.total = tm.SumMetric()
        return on.trainer().validate(module, on.loader(samples(16)))

    assert run(job, "ddp") == [[{"total": 120}]] * 2
