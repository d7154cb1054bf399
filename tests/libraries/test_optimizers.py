"""Other libraries' optimizers, unmodified and with default options, beside one plain device."""

import pytest
import torch
import torchzero as tz
from harness import Manual, both_modes, same_as_one_device, samples
from torchmin import Minimizer

TORCHZERO = {
    "L-BFGS": lambda: [tz.m.LBFGS(), tz.m.Backtracking()],
    "Newton": lambda: [tz.m.Newton(damping=2), tz.m.Backtracking()],
    "Newton-CG": lambda: [tz.m.NewtonCG(maxiter=3, reg=2), tz.m.Backtracking()],
    "Steihaug": lambda: [tz.m.NewtonCGSteihaug(maxiter=3)],
    "AdaHessian": lambda: [tz.m.AdaHessian(seed=0), tz.m.LR(0.01)],
    "SAM": lambda: [tz.m.SAM(), tz.m.LR(0.1)],
}


class Closing(Manual):
    def __init__(self, optimizer, backward):
        super().__init__()
        self.make, self.backward_by_default = optimizer, backward

    def configure_optimizers(self):
        return self.make(self.parameters())

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)

        def closure(backward=self.backward_by_default):
            if backward or not self.backward_by_default:
                optimizer.zero_grad()
            loss = self.loss(batch, weight=torch.tensor([1.0, 2.0, 3.0]).to(batch[0]))
            if backward:
                loss.backward()
            return loss

        optimizer.step(closure)


def same(mode, optimizer, backward):
    def job(on):
        return on.fit(Closing(optimizer, backward), on.loader(samples(21)), max_epochs=1)

    same_as_one_device(job, mode, tolerance=1e-7)


@both_modes
@pytest.mark.parametrize("name", TORCHZERO)
def test_torchzero(mode, name):
    same(mode, lambda params: tz.Optimizer(params, *TORCHZERO[name]()), backward=True)


@both_modes
@pytest.mark.parametrize("method", ["bfgs", "l-bfgs", "cg", "newton-cg", "trust-ncg", "newton-exact"])
def test_pytorch_minimize(mode, method):
    same(mode, lambda params: Minimizer(params, method, max_iter=2), backward=False)
