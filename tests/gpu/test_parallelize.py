"""With one GPU, the two workers share it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import in_processes, mlp, samples, two_gpus
from torch import nn

from lightning_dpx import parallelize

pytestmark = pytest.mark.gpu


def check(job):
    """`job` gets `parallelize` for two workers, and returns what it gave and what the plain call gives."""

    def spread(*args, **kwargs):
        made.append(parallelize(*args, devices=[k % torch.cuda.device_count() for k in (0, 1)], chunk_size=7, **kwargs))
        return made[-1]

    def checked():
        try:
            torch.testing.assert_close(*job(spread))
        finally:
            for parallel in made:
                parallel.close()

    made = []
    in_processes(checked)


class Shifted(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.shift = torch.ones(5, device=device)

    def forward(self, x):
        return x + self.shift


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["resident", "partial", "plain attribute"])
def test_tensors_that_the_function_holds(home, kind):
    def job(spread):
        table, x = torch.randn(9, 5, device=home), torch.randn(50, 5, device=home)
        if kind == "resident":
            return spread(F.linear, resident={"weight": table})(x), F.linear(x, table)
        function = partial(torch.cdist, x2=table) if kind == "partial" else Shifted(home)
        return spread(function)(x), function(x)

    check(job)


@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["module", "method", "resident", "partial"])
def test_gradients_reach_the_inputs_and_a_modules_weights(home, kind):
    def apply(x, net):
        return net(x)

    def job(spread):
        net, x = mlp().double().to(home), samples(50)[:][0].to(home).requires_grad_()
        function = {"module": net, "method": net.forward, "resident": apply, "partial": partial(apply, net=net)}[kind]
        parallel = spread(function, resident={"net": net} if kind == "resident" else None)
        with torch.no_grad():
            parallel(x)
            net[0].bias.add_(1)
        return [torch.autograd.grad(f(x).square().sum(), [x, *net.parameters()]) for f in (parallel, net)]

    check(job)


def test_autocasts_cache_and_the_users_stream():
    def job(spread):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad(), torch.autocast("cuda"):
            net, x = nn.Linear(8, 8).cuda(), torch.randn(64, 8).cuda()
            parallel = spread(net)
            return [parallel(x).cpu() for _ in range(2)], [net(x).cpu()] * 2

    check(job)


def test_a_tensor_that_the_function_makes_once():
    cache = {}

    def shifted(x):
        if x.device not in cache:
            torch.cuda._sleep(10_000_000)
            cache[x.device] = torch.ones(5, device=x.device)
        return x + cache[x.device]

    check(lambda spread: (spread(shifted)(x := torch.randn(50, 5).cuda()), x + 1))


@two_gpus
def test_a_lambda_that_captures_a_model_is_refused():
    def job(spread):
        net = nn.Linear(8, 8).cuda()
        with pytest.raises(RuntimeError, match="resident"):
            spread(lambda x: net(x))(torch.randn(64, 8).cuda())
        return 0, 0

    check(job)
