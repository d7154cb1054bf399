"""Other libraries' modules on tiny synthetic data: on one device, under Lightning's DDP, and in both of our modes.

Each job gets the Trainer's arguments and its own batch size, and fits, validates and predicts through the library.
"""

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import pytest
import torch
from harness import Raised, in_processes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STRATEGIES = {"one device": "auto", "ddp": "ddp", "dpx_dp": "dpx_dp", "dpx_ddp": "dpx_ddp"}
RNG = np.random.default_rng(0)
WAVES = np.sin(np.arange(120) / 5) + RNG.normal(0, 0.1, (4, 120))


def darts(options, batch):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = [TimeSeries.from_values(wave) for wave in WAVES]
    model = NBEATSModel(
        8,
        2,
        num_stacks=1,
        layer_widths=8,
        batch_size=batch,
        n_epochs=2,
        random_state=0,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.01},
        pl_trainer_kwargs=options,
    )
    model.fit(series, val_series=series, dataloader_kwargs={"shuffle": False})
    return model.model, lambda: len(model.predict(4, series)), 4


def pytorch_forecasting(options, batch):
    from pytorch_forecasting import NHiTS, TimeSeriesDataSet

    frame = pd.DataFrame(
        [(str(k), t, y) for k, wave in enumerate(WAVES) for t, y in enumerate(wave[:40])], columns=["id", "t", "y"]
    )
    data = TimeSeriesDataSet(
        frame, "t", "y", ["id"], max_encoder_length=8, max_prediction_length=2, time_varying_unknown_reals=["y"]
    )
    model = NHiTS.from_dataset(data, hidden_size=8, dropout=0, optimizer="sgd", learning_rate=0.01)
    loader = data.to_dataloader(train=False, batch_size=batch)
    pl.Trainer(max_epochs=2, **options).fit(model, loader, loader)
    return model, lambda: len(model.predict(loader, trainer_kwargs=dict(options))), len(data)


def scvi_tools(options, batch):
    import scvi

    data = scvi.data.synthetic_iid(batch_size=40, n_genes=20)
    scvi.model.SCVI.setup_anndata(data)
    model = scvi.model.SCVI(data, n_hidden=8, n_latent=2)
    own = {"strategy": "ddp_find_unused_parameters_true"} if options["strategy"] == "ddp" else {}
    model.train(2, train_size=0.8, batch_size=batch, check_val_every_n_epoch=1, **options | own)
    return None, lambda: len(model.get_latent_representation()), 80


def lightly(method):
    def job(options, batch):
        import pytorch_lightning
        from lightly import loss as losses

        class Model(pytorch_lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.student, self.teacher = nn.Linear(6, 8), nn.Linear(6, 8).requires_grad_(False)
                self.criterion = {
                    "SimCLR": lambda: losses.NTXentLoss(gather_distributed=True),
                    "SwaV": lambda: losses.SwaVLoss(sinkhorn_gather_distributed=True),
                    "DINO": lambda: losses.DINOLoss(8),
                }[method]()

            def training_step(self, batch, batch_idx):
                views = [nn.functional.normalize(self.student(view)) for view in batch]
                if method == "SimCLR":
                    return self.criterion(*views)
                if method == "SwaV":
                    return self.criterion(views, [])
                return self.criterion([self.teacher(view) for view in batch], views)

            def validation_step(self, batch, batch_idx):
                self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)

            def predict_step(self, batch, batch_idx):
                return self.student(batch[0])

            def configure_optimizers(self):
                return torch.optim.SGD(self.student.parameters(), 0.01)

        model, loader = Model(), DataLoader(TensorDataset(*torch.randn(2, 44, 6)), batch)
        trainer = pytorch_lightning.Trainer(max_epochs=2, **options)
        trainer.fit(model, loader, loader)
        return model, lambda: sum(map(len, trainer.predict(model, loader))), 44

    return job


def opacus(options, batch):
    from opacus import GradSampleModule
    from opacus.optimizers import DistributedDPOptimizer, DPOptimizer

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = GradSampleModule(nn.Linear(6, 3))

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)

        def predict_step(self, batch, batch_idx):
            return self.net(batch[0])

        def configure_optimizers(self):
            private = DistributedDPOptimizer if self.trainer.world_size > 1 else DPOptimizer
            settings = {"noise_multiplier": 0.0, "max_grad_norm": 1.0, "expected_batch_size": batch}
            return private(torch.optim.SGD(self.parameters(), 0.1), **settings)

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            optimizer.step()

    model, loader = Model(), DataLoader(TensorDataset(torch.randn(48, 6), torch.randint(3, (48,))), batch)
    trainer = pl.Trainer(max_epochs=2, **options)
    trainer.fit(model, loader, loader)
    return model, lambda: sum(map(len, trainer.predict(model, loader))), 48


def torch_geometric(options, batch):
    from torch_geometric.data import Data
    from torch_geometric.data.lightning import LightningDataset
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.conv = GCNConv(4, 3)

        def forward(self, graphs):
            return global_mean_pool(self.conv(graphs.x, graphs.edge_index), graphs.batch)

        def training_step(self, graphs, batch_idx):
            return nn.functional.cross_entropy(self(graphs), graphs.y)

        def validation_step(self, graphs, batch_idx):
            self.log("loss", self.training_step(graphs, batch_idx), batch_size=len(graphs), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), y=torch.tensor([n % 3])) for n in range(3, 30)]
    model, data = Model(), LightningDataset(graphs, graphs, pred_dataset=graphs, batch_size=batch)
    trainer = pl.Trainer(max_epochs=2, **options)
    trainer.fit(model, data)
    return model, lambda: sum(map(len, trainer.predict(model, data))), 27


def chemprop(options, batch):
    from chemprop import data, models
    from chemprop import nn as layers

    molecules = data.MoleculeDataset(
        [data.MoleculeDatapoint.from_smi("C" * n + "O", np.array([n / 9])) for n in range(1, 28)]
    )
    model = models.MPNN(
        layers.BondMessagePassing(d_h=8), layers.MeanAggregation(), layers.RegressionFFN(input_dim=8), warmup_epochs=1
    )
    loader, trainer = data.build_dataloader(molecules, batch, shuffle=False), pl.Trainer(max_epochs=2, **options)
    trainer.fit(model, loader, loader)
    return model, lambda: sum(map(len, trainer.predict(model, loader))), 27


def gluonts(options, batch):
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import SimpleFeedForwardEstimator

    from lightning_dpx import DPXStrategy

    if options["strategy"] == "dpx_ddp":  # its validation stream does not shard itself, which we refuse by default
        options = options | {"strategy": DPXStrategy("ddp", split_iterable=True)}
    series = ListDataset([{"start": "2020-01-01", "target": wave} for wave in WAVES], "D")
    estimator = SimpleFeedForwardEstimator(
        2, 8, batch_size=batch, num_batches_per_epoch=6, trainer_kwargs={"max_epochs": 2, **options}
    )
    predictor = estimator.train(series, series)
    return None, lambda: len(list(predictor.predict(series))), 4


JOBS = {
    job.__name__: job for job in (darts, pytorch_forecasting, scvi_tools, opacus, torch_geometric, chemprop, gluonts)
}
JOBS |= {f"lightly {method}": lightly(method) for method in ("SimCLR", "SwaV", "DINO")}


def outcome(library, strategy):
    """The weights, unless the library draws random numbers in its step, and the share of rows predicted on rank 0."""

    def job():
        import lightning_dpx  # noqa: F401  (for the strategy's names)

        devices = 1 if strategy == "auto" else 2
        model, predict, rows = JOBS[library](
            {"accelerator": "cpu", "devices": devices, "strategy": strategy}, 8 // devices
        )
        weights = model and torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])
        try:
            return weights, predict() / rows
        except Exception as error:
            return weights, repr(error)

    results = in_processes(job, 2 if strategy.endswith("ddp") else 1, deadline=100, may_raise=True)
    return next((result for result in results if isinstance(result, Raised)), results[0])


@pytest.mark.timeout(500)
@pytest.mark.parametrize("library", JOBS)
def test_a_library(library):
    results = {name: outcome(library, strategy) for name, strategy in STRATEGIES.items()}
    expected, _ = results["one device"]
    for name, result in results.items():
        if isinstance(result, Raised):
            print(f"{library}, {name}: {result.text.strip().splitlines()[-1]}")
        else:
            gap = "not compared" if expected is None else f"off by {(result[0] - expected).abs().max():.0e}"
            print(f"{library}, {name}: weights {gap}, rows predicted: {result[1]}")

    if library == "opacus":
        assert 'mode="ddp"' in results.pop("dpx_dp").text
    for name, result in ((name, result) for name, result in results.items() if name.startswith("dpx")):
        assert not isinstance(result, Raised), result.text
        # pytorch-forecasting collects predictions in a callback of its own, and each rank's sees that rank's batches.
        assert result[1] == (results["ddp"][1] if (library, name) == ("pytorch_forecasting", "dpx_ddp") else 1)
        if expected is not None:
            torch.testing.assert_close(result[0], expected, rtol=0, atol=1e-4)
