"""Twenty Hessian-vector products of one loss."""

import os
import time
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import quietly, rounds, show
from torch import nn
from workloads import conv_net, mlp

from lightning_dpx import hvp

MODELS = {
    "MLP": (lambda: mlp(256, 256, 256, 256, 10, activation=nn.Tanh), (64, 256)),
    "conv net": (lambda: conv_net(16, nn.Tanh), (32, 3, 16, 16)),
}


def _loss(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1])


def _ours(net, batch, vectors, flat):
    loss, params = _loss(net, batch), list(net.parameters())
    return [hvp(loss, params, vector) for vector in vectors]


def _batched(net, batch, vectors, flat):
    return hvp(_loss(net, batch), net.parameters(), vectors, batched=True)


def _by_hand(net, batch, vectors, flat):
    params = list(net.parameters())
    gradients = torch.autograd.grad(_loss(net, batch), params, create_graph=True)
    return [torch.autograd.grad(gradients, params, vector, retain_graph=True) for vector in vectors]


def _eigenthings(net, batch, vectors, flat):
    from hessian_eigenthings.operators.distributed.ddp import DDPHessianOperator

    operator = DDPHessianOperator(net, [batch], _loss)
    return [operator.matvec(vector) for vector in flat]


def _timed(way, model, shape, ranks):
    def job():
        if ranks > 1:
            dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=ranks)
        net, batch = model(), (torch.randn(shape), torch.randint(10, shape[:1]))
        vectors = [[torch.randn_like(p) for p in net.parameters()] for _ in range(20)]
        flat, times = [nn.utils.parameters_to_vector(vector) for vector in vectors], []
        if way is _batched:
            vectors = list(map(torch.stack, zip(*vectors)))
        for _ in range(5 if ranks > 1 else 15):
            start = time.perf_counter()
            way(net, batch, vectors, flat)
            times.append((time.perf_counter() - start) * 1000)
        return median(times[1:])

    return lambda: quietly(job, ranks)


def two_ranks():
    for name, model in MODELS.items():
        ways = {"hessian-eigenthings": _eigenthings, "hvp": _ours}
        show(f"20 products on two ranks, {name}", rounds({key: _timed(way, *model, 2) for key, way in ways.items()}))


def one_device():
    for name, model in MODELS.items():
        ways = {"a retained graph, by hand": _by_hand, "hvp": _ours}
        show(f"20 products on one device, {name}", rounds({key: _timed(way, *model, 1) for key, way in ways.items()}))


def batched():
    models = {"MLP": MODELS["MLP"], "small MLP": (lambda: mlp(16, 32, 32, 10, activation=nn.Tanh), (64, 16))}
    for name, model in models.items():
        ways = {"a loop of hvp": _ours, "batched=True": _batched}
        show(f"20 products on two ranks, {name}", rounds({key: _timed(way, *model, 2) for key, way in ways.items()}))


CASES = [two_ranks, one_device, batched]
