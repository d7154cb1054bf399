"""`CurvatureMonitor`, and the options of `hvp`."""

import os
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import simulator
import torch
import torch.nn.functional as F
import torchmetrics as tm
from harness import Manual, Net, both_modes, every_mode, fails, in_processes, mlp, run, same_as_one_device, samples
from hessians import Game, dense_hessian, flat, probe
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx import CurvatureMonitor, gather, grad, hvp
from lightning_dpx.autograd import spectrum
from lightning_dpx.report.model import Report

pytestmark = pytest.mark.parity


class Attention(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.out = nn.Linear(1, 4), nn.Linear(4, 3)
        self.layer = nn.TransformerEncoderLayer(4, 2, 3, dropout, "gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        return self.out(self.layer(self.embed(x[..., None])).mean(1))


class Seen(pl.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, *args):
        self.values.append([trainer.callback_metrics[f"dpx/{name}"].item() for name in ("sharpness", "hessian_trace")])


@pytest.mark.cpu
@pytest.mark.parametrize("seed", range(10))
def test_the_top_eigenvalue_of_a_random_matrix(seed):
    generator = torch.Generator().manual_seed(seed)
    a = torch.randn(150, 150, generator=generator)
    a = a + a.T - seed * 5 * torch.eye(150)  # the largest is not the largest in size, and may be negative
    found = spectrum.top_eigenvalue(a.mv, torch.randn(150, generator=generator))
    assert found == pytest.approx(torch.linalg.eigvalsh(a)[-1].item(), rel=0.01)


@pytest.mark.parametrize(
    ("net", "kind", "dpx"), [(mlp, Net, {}), (Attention, Manual, {}), (mlp, Net, {"micro_batch": 3})]
)
def test_it_logs_the_global_batchs_figures_in_every_mode(net, kind, dpx):
    class Dense(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            with sdpa_kernel(SDPBackend.MATH):
                x, y, _ = (each.to(module.device) for each in samples(17)[8 * batch_idx : 8 * batch_idx + 8])
                values = torch.linalg.eigvalsh(dense_hessian(module.net, x, y).cpu())
            dense.append([values[-1].item(), values.sum().item(), values.norm().item()])

    def job(on):
        callbacks = [Dense()] if on.plain else [CurvatureMonitor(1), seen := Seen()]
        on.fit(kind(net()), on.loader(samples(17)), callbacks=callbacks, max_epochs=1, dpx=dpx)
        return np.array(dense if on.plain else seen.values)

    dense = []
    (expected,), (alone,) = run(job, "plain"), run(job, "single")
    assert alone[:, 0] == pytest.approx(expected[:, 0], rel=0.01)
    # A probe's standard deviation is at most √2 times the Frobenius norm. The MLP is so small that its trace is exact.
    allowed = np.maximum(3 * 2**0.5 * expected[:, 2] / 10, 0.12 * abs(expected[:, 1])) if net is Attention else 1e-6
    assert (abs(alone[:, 1] - expected[:, 1]) <= allowed).all()
    for values in (*run(job, "dp"), *run(job, "ddp")):
        assert values == pytest.approx(alone, rel=1e-6)


class Busy(Net):
    """Its step does all that a second run could spoil."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm1d(5), Attention(0.2)))
        self.average = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.total, self.calls, self.kept, self.generator = tm.SumMetric(), 0, [], torch.Generator()

    def training_step(self, batch, batch_idx):
        self.calls += 1
        batch[0].add_(random.random() + np.random.rand() + torch.rand((), generator=self.generator).item())
        self.average.data.lerp_(self.net[1].out.bias.data, 0.5)
        loss = self.loss(batch) * (1 + self.calls / 10) + self.average @ self.net[1].out.bias
        self.total.update(batch[2])
        self.kept.append(loss.item())
        self.log("loss", loss, on_epoch=True, reduce_fx="sum")
        return loss


@every_mode
@pytest.mark.parametrize("kind", ["busy", "accumulating", "game", "attribute"])
def test_it_leaves_the_run_exactly_as_it_was(mode, kind):
    def job(on, callbacks):
        module = {"game": lambda: Game("adaptive"), "attribute": lambda: Game("BCGD")}.get(kind, Busy)()
        window = 2 if kind == "accumulating" else 1
        trainer = on.trainer(callbacks=callbacks, deterministic=True, accumulate_grad_batches=window)
        trainer.fit(module, on.loader(samples(20), shuffle=True))
        assert ("dpx/sharpness" in trainer.callback_metrics) == bool(callbacks)
        own = (
            [module.kept, module.total.sum_value, trainer.callback_metrics["loss"]] if isinstance(module, Busy) else []
        )
        return module.state_dict(), own, trainer.global_step, torch.rand(3), random.random()

    watched, unwatched = (run(lambda on, c=c: job(on, c), mode) for c in ([CurvatureMonitor(2, max_probes=2)], []))
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)


@both_modes
def test_it_reaches_tensorboard_and_the_report_and_is_charged_to_hvp(mode):
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 14 or (batch_idx == 7 and self.global_rank) else self.loss(batch)

    run(lambda on: on.fit(Skipping(), on.loader(samples(200)), callbacks=[CurvatureMonitor(7)], max_epochs=1), mode)
    report, events = Report.load("."), EventAccumulator("lightning_logs/version_0").Reload()
    for name in ("sharpness", "hessian_trace"):
        logged = [[event.step, event.value] for event in events.Scalars(f"dpx/{name}")]
        assert [step for step, _ in logged] == [0, 7, 21]
        assert np.array(report["curvature"][name]) == pytest.approx(np.array(logged), rel=1e-4)
    assert report.products_per_step > 1 and report.phases_ms["hvp"] > report.phases_ms["forward"]


def test_the_monitor_names_what_it_needs():
    fails(lambda on: on.fit(Net(), callbacks=[CurvatureMonitor()]), "plain", "strategy=DPXStrategy()")
    with pytest.raises(ValueError, match="every_n_steps=0"):
        CurvatureMonitor(0)


@every_mode
@pytest.mark.parametrize("gathering", [False, True])
def test_batched_differentiable_products_with_a_frozen_parameter(mode, gathering):
    class Centered(nn.Module):
        def forward(self, x):
            return x - 0.5 * gather(x).mean(0)

    class Penalized(Net):
        def training_step(self, batch, batch_idx):
            weights = torch.tensor([1.0, 2.0, 5.0]).to(batch[0])
            loss, params = self.loss(batch, weight=weights), list(self.parameters())
            vectors = [torch.stack(rows) for rows in zip(*(probe(params, seed) for seed in range(3)))]
            if type(self.trainer.strategy).__name__ == "DPXStrategy":
                frozen, *products = hvp(loss, params, vectors, create_graph=True, batched=True)
                assert frozen.shape == vectors[0].shape and not frozen.any()
            else:
                slopes = torch.autograd.grad(loss, params[1:], create_graph=True)
                products = torch.autograd.grad(
                    slopes, params[1:], vectors[1:], create_graph=True, is_grads_batched=True
                )
            return loss + 0.01 * flat(products).square().mean()

    def job(on):
        module = Penalized(mlp(Centered() if gathering else nn.Identity()))
        module.net[0].weight.requires_grad_(False)
        return on.fit(module, on.loader(samples(26)))

    same_as_one_device(job, mode, 3)


@both_modes
def test_batched_products_take_one_payload_each_and_rows_of_the_hessian_are_right(mode):
    class Rows(Net):
        def training_step(self, batch, batch_idx):
            loss, bias = self.loss(batch), self.net[-1].bias
            eye, slope = torch.eye(3).to(bias), grad(loss, bias, create_graph=True)
            (rows,) = grad(slope, bias, eye, is_grads_batched=True, create_graph=True)
            torch.testing.assert_close(hvp(loss, bias, eye, batched=True)[0], rows)
            return loss + rows.square().sum()

    same_as_one_device(lambda on: on.fit(Rows()), mode)


@every_mode
def test_products_on_attention_in_hooks_and_in_validation(mode):
    class Watched(Net):
        def product(self, batch):
            with torch.enable_grad():
                self.products.append(flat(hvp(self.loss(batch), self.parameters(), probe(self.parameters()))))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.product([gather(batch[0]), gather(batch[1])])

        def validation_step(self, batch, batch_idx):
            self.product(batch)

    def job(on, dpx):
        (module := Watched(Attention())).products = []
        with sdpa_kernel(SDPBackend.MATH) if on.plain else torch.enable_grad():
            on.trainer(dpx, limit_val_batches=0).fit(module, on.loader(samples(15)))
            on.trainer(dpx, inference_mode=False).validate(module, on.loader(samples(8)))
        return module.products[:5]

    same_as_one_device(lambda on: job(on, {"second_order": True}), mode)
    if not simulator.installed():  # which has no fused kernel
        fails(lambda on: job(on, {}), mode, "fused attention", "second_order=True")


@pytest.mark.parametrize(("mode", "dpx"), [("dp", {}), ("single", {"micro_batch": 3}), ("ddp", {"micro_batch": 3})])
def test_a_batch_hook_gathers_the_whole_batch_or_is_refused(mode, dpx):
    class Gathering(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("highest", (ids := gather(batch[2] + 1 if self.derived else batch[2])).max().double())
            self.ids.append(ids)

    def job(on, derived=False):
        module = Gathering()
        module.ids, module.derived = [], derived
        on.fit(module, dpx=dpx)
        return module.ids

    same_as_one_device(job, mode)
    fails(lambda on: job(on, derived=True), mode, "gathers something that it has computed")


@pytest.mark.cpu
def test_a_product_on_one_rank_alone_names_the_fix():
    def job():
        torch.distributed.init_process_group("gloo", rank=(rank := int(os.environ["LOCAL_RANK"])), world_size=2)
        torch.distributed.barrier()
        if rank:
            raise SystemExit
        net = mlp().double()
        return hvp(F.cross_entropy(net(samples()[:][0]), samples()[:][1]), net.parameters(), probe(net.parameters()))

    text = in_processes(job, 2, may_raise=True)[0].text
    assert "Call them on all ranks" in text and "local()" in text
