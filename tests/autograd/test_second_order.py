"""Derivatives of any order are the global batch's."""

import gc
import os

import lightning.pytorch as pl
import pytest
import pytorch_optimizer
import torch
import torch.nn.functional as F
import torch_optimizer
from harness import (
    Manual,
    Net,
    both_modes,
    every_mode,
    fails,
    in_processes,
    mlp,
    run,
    same_as_one_device,
    samples,
    two_and_three,
)
from hessians import Game, dense_hessian, flat, probe
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.func import functional_call

from lightning_dpx import PhaseMonitor, grad, hvp, local, loss_weight
from lightning_dpx.optim import CGD, NewtonCG

pytestmark = pytest.mark.parity

ON = {"second_order": True}


class Checking(Manual):
    """Compares some way of taking H·v with the dense Hessian of the global batch."""

    def __init__(self, product, penalty=0.0, net=None):
        super().__init__(net)
        self.product, self.penalty, self.errors = product, penalty, []

    def on_train_batch_start(self, batch, batch_idx):
        size = 4 * self.trainer.strategy.num_replicas
        x, y, _ = samples(self.count)[batch_idx * size : (batch_idx + 1) * size]
        self.hessian = dense_hessian(self.net, x, y, self.penalty)

    def training_step(self, batch, batch_idx):
        params, loss = list(self.parameters()), self.loss(batch)
        if self.penalty:
            loss = loss + self.penalty * flat(grad(loss, params, create_graph=True)).square().sum()
        multiply = self.product(loss, params)
        for seed in range(2):
            vectors = probe(params, seed)
            self.errors.append((flat(multiply(vectors)) - self.hessian @ flat(vectors)).abs().max().item())


def by_hvp(loss, params):
    def multiply(vectors):
        products = hvp(loss, params, vectors)
        assert all(p.grad is None for p in params)
        return products

    return multiply


def by_grad(differentiate):
    def product(loss, params):
        gradients = differentiate(loss, params, create_graph=True)
        return lambda vectors: differentiate(gradients, params, vectors, retain_graph=True)

    return product


def by_backward(loss, params):
    for p in params:
        p.grad = None
    loss.backward(create_graph=True)
    gradients = [p.grad for p in params]

    def multiply(vectors):
        for p in params:
            p.grad = None
        (flat(gradients) @ flat(vectors)).backward(inputs=params, retain_graph=True)
        products = [p.grad for p in params]
        for p, saved in zip(params, gradients):
            p.grad = saved
        return products

    return multiply


WAYS = {
    "hvp": (by_hvp, {}),
    "grad": (by_grad(grad), {}),
    "autograd.grad": (by_grad(torch.autograd.grad), ON),
    "backward": (by_backward, {}),
}


@pytest.mark.cpu
@both_modes
@two_and_three
@pytest.mark.parametrize("penalty", [0.0, 0.5])
@pytest.mark.parametrize("way", WAYS)
def test_products_equal_the_dense_hessians(mode, devices, way, penalty):
    def job(on):
        module = Checking(WAYS[way][0], penalty, nn.Sequential(nn.Linear(5, 2), nn.Tanh(), nn.Linear(2, 3)))
        module.count = 17 if devices == 3 else 13
        on.fit(module, on.loader(samples(module.count)), dpx=WAYS[way][1], max_epochs=1)
        return module.errors

    errors = [error for errors in run(job, mode, devices) for error in errors]
    assert len(errors) >= 8 and max(errors) < 1e-10


@every_mode
@two_and_three
@pytest.mark.parametrize("reduction", ["mean", "sum", "tokens"])
def test_mixed_derivatives_and_a_gradient_norm_penalty(mode, devices, reduction):
    class Penalized(Net):
        def training_step(self, batch, batch_idx):
            tokens = (batch[2] // 4 % 3 != 1).double() if reduction == "tokens" else torch.ones_like(batch[2])
            loss = (self.loss(batch, reduction="none") * tokens).sum() / (10 if reduction == "sum" else tokens.sum())
            if reduction == "tokens":
                loss_weight(tokens.sum())
            first, second = list(self.net[0].parameters()), list(self.net[-1].parameters())
            slope = torch.autograd.grad(loss, first, create_graph=True)
            mixed = torch.autograd.grad(slope, second, probe(first), retain_graph=True)
            self.mixed.append(flat(mixed))
            return loss + flat(slope).square().sum()

    def job(on):
        module = Penalized(mlp(nn.BatchNorm1d(8)))
        module.mixed = []
        options = {**ON, "loss_reduction": "sum" if reduction == "sum" else "mean"}
        weights = on.fit(module, on.loader(samples(27)), dpx=options, sync_batchnorm=not on.plain)
        return weights, module.mixed[0]

    same_as_one_device(job, mode, devices, tolerance=1e-10)


OPTIMIZERS = {
    "torch_optimizer.Adahessian": lambda p: torch_optimizer.Adahessian(p, lr=0.05),
    "AdaHessian": lambda p: pytorch_optimizer.AdaHessian(p, lr=0.05, num_samples=2),
    "SophiaH": lambda p: pytorch_optimizer.SophiaH(p, lr=0.05, update_period=2),
    "LBFGS": lambda p: torch.optim.LBFGS(p, max_iter=3, line_search_fn="strong_wolfe"),
    "NewtonCG": lambda p: NewtonCG(p, max_iter=4),
}


class Optimized(Net):
    def __init__(self, name, net=None):
        super().__init__(net)
        self.name = name

    def configure_optimizers(self):
        return OPTIMIZERS[self.name](self.parameters())

    def backward(self, loss):
        plain = type(self.trainer.strategy).__name__ != "DPXStrategy"
        loss.backward(create_graph=plain and self.name != "LBFGS")


@every_mode
@two_and_three
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_unmodified_optimizers(mode, devices, name):
    same_as_one_device(lambda on: on.fit(Optimized(name)), mode, devices, tolerance=1e-7)


@every_mode
def test_accumulation_with_a_second_order_optimizer(mode):
    def job(on):
        return on.fit(Optimized("AdaHessian"), on.loader(samples(49)), accumulate_grad_batches=3)

    same_as_one_device(job, mode, 3, tolerance=1e-7)


@every_mode
@pytest.mark.parametrize("name", ["LBFGS", "AdaHessian", "NewtonCG"])
def test_closures_under_manual_optimization(mode, name):
    class Closing(Optimized):
        def training_step(self, batch, batch_idx):
            def closure():
                self.optimizers().zero_grad()
                loss = self.loss(batch)
                loss.backward(create_graph=name != "LBFGS")
                return loss

            self.optimizers().step(closure)

    def job(on):
        module = Closing(name)
        module.automatic_optimization = False
        return on.fit(module)

    same_as_one_device(job, mode, 3, tolerance=1e-7)


@every_mode
@two_and_three
@pytest.mark.parametrize("kind", ["BCGD", "plain", "adaptive"])
def test_competitive_gradient_descent(mode, devices, kind):
    same_as_one_device(lambda on: on.fit(Game(kind)), mode, devices, tolerance=1e-7)


@every_mode
def test_mamls_inner_loop_stays_local_by_default(mode):
    class MAML(Net):
        def training_step(self, batch, batch_idx):
            losses = []
            for x, y in zip(batch[0].split(4), batch[1].split(4)):
                weights = dict(self.net.named_parameters())
                slopes = torch.autograd.grad(self.loss([x[:2], y[:2]]), list(weights.values()), create_graph=True)
                fast = {name: weight - slope for (name, weight), slope in zip(weights.items(), slopes)}
                losses.append(F.cross_entropy(functional_call(self.net, fast, x[2:]), y[2:]))
            return torch.stack(losses).mean()

    same_as_one_device(lambda on: on.fit(MAML(), on.loader(samples(32))), mode)


@every_mode
def test_an_outer_loss_through_a_global_inner_step(mode):
    class Lookahead(Net):
        def training_step(self, batch, batch_idx):
            weights = dict(self.net.named_parameters())
            slopes = torch.autograd.grad(self.loss(batch), list(weights.values()), create_graph=True)
            fast = {name: weight - slope for (name, weight), slope in zip(weights.items(), slopes)}
            return F.cross_entropy(functional_call(self.net, fast, batch[0].flip(1)), batch[1])

    same_as_one_device(lambda on: on.fit(Lookahead(), dpx=ON), mode, 3)


@every_mode
def test_local_derivatives_send_nothing(mode):
    class Peeking(pl.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.is_global_zero:
                torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)
                hvp(
                    module.loss([x.to(module.device) for x in samples(3)[:]]),
                    module.parameters(),
                    probe(module.parameters()),
                )

    class Own(Net):
        def training_step(self, batch, batch_idx):
            if self.global_rank:
                x = batch[0].clone().requires_grad_()
                torch.autograd.grad(self.net(x).sum(), x)
                with local():
                    (slope,) = grad(self.net(x).sum(), self.net[2].bias)
                assert slope.tolist() == [len(x)] * 3
            return self.loss(batch)

    same_as_one_device(lambda on: on.fit(Own(), dpx=ON, callbacks=[Peeking()]), mode)


@both_modes
@pytest.mark.parametrize("route", ["assigned", "in place", "torch.func", "overridden backward"])
def test_rank_local_updates_are_caught(mode, route):
    class Local(Manual):
        def training_step(self, batch, batch_idx):
            if route == "overridden backward":
                return self.loss(batch)
            if route == "torch.func":
                weights = {name: p.detach() for name, p in self.net.named_parameters()}
                slopes = torch.func.grad(lambda w: functional_call(self.net, w, batch[0]).sum())(weights).values()
            else:
                slopes = torch.autograd.grad(self.loss(batch), list(self.parameters()))
            for p, slope in zip(self.parameters(), slopes):
                p.data.sub_(0.01 * slope) if route == "in place" else setattr(p, "grad", slope)
            return None if route == "in place" else self.optimizers().step()

        def backward(self, loss):
            for p, slope in zip(self.parameters(), torch.autograd.grad(loss, list(self.parameters()))):
                p.grad = slope

    def job(on):
        module = Local()
        module.automatic_optimization = route == "overridden backward"
        return on.fit(module)

    fails(job, mode, "second_order=True")


@both_modes
def test_vectors_that_differ_between_replicas_raise(mode):
    class Careless(Manual):
        def training_step(self, batch, batch_idx):
            hvp(self.loss(batch), self.parameters(), [torch.randn_like(p) for p in self.parameters()])

    fails(lambda on: on.fit(Careless()), mode, "different vectors", "torch.Generator")


@both_modes
def test_probes_agree_while_dropout_differs_also_after_a_resume(mode, tmp_path):
    def fit(on, epochs, resume=None):
        trainer, module = on.trainer(max_epochs=epochs, deterministic=True), Optimized("AdaHessian", mlp(nn.Dropout()))
        trainer.fit(module, on.loader(samples(), shuffle=True), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    whole = run(lambda on: fit(on, 3), mode)
    run(lambda on: fit(on, 1), mode)
    for resumed in run(lambda on: fit(on, 3, tmp_path / "1.ckpt"), mode):
        torch.testing.assert_close(resumed, whole[0], rtol=0, atol=1e-12)


@every_mode
@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-7), ("bf16-mixed", 0.05)])
def test_attention(mode, precision, tolerance):
    class Attending(Optimized):
        def loss(self, batch):
            x = batch[0].to(self.dtype)[:, :4].view(-1, 1, 2, 2)
            attended = F.scaled_dot_product_attention(self.net(x), x, x).flatten(1)
            return F.cross_entropy(attended, batch[1])

        def configure_optimizers(self):
            return NewtonCG(self.parameters(), damping=2, adaptive=False)

    def job(on):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH) if on.plain else torch.enable_grad():
            return on.fit(Attending("NewtonCG", nn.Linear(2, 2)), precision=precision, max_epochs=1)

    same_as_one_device(job, mode, tolerance=tolerance)


@every_mode
def test_loss_scaling_is_refused(mode):
    def job(on):
        on.fit(Optimized("NewtonCG"), precision=None, plugins=MixedPrecision("16-mixed", "cpu"))

    fails(job, mode, "NewtonCG", "bf16-mixed")


def test_torchs_reducer_and_compression_are_refused():
    fails(lambda on: on.fit(Optimized("SophiaH")), "torch", "SophiaH", 'reducer="dpx"')
    fails(lambda on: on.fit(Optimized("SophiaH"), dpx={"compression": "bf16"}), "ddp", "compression=None")


@both_modes
def test_each_product_costs_one_payload_and_shows_in_the_report(mode):
    class Probing(Manual):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            for seed in range(5):
                hvp(loss, self.parameters(), probe(self.parameters(), seed))

    def job(on):
        on.fit(module := Probing(), on.loader(samples(96)), callbacks=[monitor := PhaseMonitor()], max_epochs=1)
        return monitor.report, sum(p.nbytes for p in module.parameters())

    for report, size in run(job, mode):
        divisors = report.communication.bytes - 5 * size  # those that are on a GPU take a small message
        assert report.products_per_step == 5 and 0 <= divisors <= 64
        assert report.phases_ms["hvp"] > 0


def test_outside_a_trainer_on_two_ranks():
    def job():
        rank = int(os.environ["LOCAL_RANK"])
        torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
        net, (x, y, _) = mlp().double(), samples(7)[:]
        own, params = [slice(0, 2), slice(2, 7)][rank], list(net.parameters())
        loss, vectors = F.cross_entropy(net(x[own]), y[own]), probe(params)
        loss_weight(len(x[own]))
        by_grad = grad(grad(loss, params, create_graph=True), params, vectors, retain_graph=True)
        return flat(hvp(loss, params, vectors)), flat(by_grad), dense_hessian(net, x, y) @ flat(vectors)

    for direct, by_grad, expected in in_processes(job, 2):
        torch.testing.assert_close([direct, by_grad], [expected] * 2, rtol=0, atol=1e-10)


@pytest.mark.cpu
@both_modes
@pytest.mark.parametrize("kind", ["AdaHessian", "game"])
def test_no_graph_outlives_its_step(mode, kind):
    class Counting(pl.Callback):
        counts = []

        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step in (20, 150):
                self.counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))

    def job(on):
        gc.disable()
        module = Optimized(kind) if kind != "game" else Game("plain")
        if kind == "game":
            module.configure_optimizers = lambda: CGD(
                module.critic.parameters(), module.generator.parameters(), max_iter=1
            )
        on.fit(module, on.loader(samples(1200)), callbacks=[Counting()], max_epochs=1)
        return Counting.counts

    for early, late in run(job, mode, deadline=120):
        assert late <= early + 10
