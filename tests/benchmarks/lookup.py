"""`parallelize` on two CPU workers, beside the plain call on two threads."""

import resource
import time
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from measuring import quietly, rounds, show
from workloads import conv_net, mlp

from lightning_dpx import parallelize


def _timed(make, spread, calls):
    def job():
        function, resident, x, keywords = make()
        call = parallelize(function, ["cpu"] * 2, resident) if spread else partial(function, **resident)
        before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
        with torch.no_grad():
            for _ in range(calls):
                start = time.perf_counter()
                call(x, **keywords)
                times.append((time.perf_counter() - start) * 1000)
        if spread:
            call.close()
        return median(times), times[0], (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000

    return lambda: quietly(job, threads=2)


def _compare(title, make, calls, details=False):
    results = rounds({"the plain call": _timed(make, False, calls), "parallelize": _timed(make, True, calls)})
    for k, (what, unit) in enumerate(
        [("", "ms"), (": the first call", "ms"), (": peak memory added", "MB")][: 3 if details else 1]
    ):
        show(title + what, {name: [run[k] for run in runs] for name, runs in results.items()}, unit)


def cosine():
    def make():
        return F.cosine_similarity, {"x2": torch.randn(2048, 128)}, torch.randn(512, 1, 128), {"dim": 2}

    _compare("Cosine lookup, 512 × 2,048 × 128", make, 5, details=True)


def unspread():
    _compare("MLP, 2,048 rows", lambda: (mlp(1024, 1024, 1024, 10), {}, torch.randn(2048, 1024), {}), 31)
    _compare("MLP, 3,000 rows", lambda: (mlp(700, 1500, 900, 10), {}, torch.randn(3000, 700), {}), 31)


def others():
    _compare("Conv net, 512 images", lambda: (conv_net(), {}, torch.randn(512, 3, 32, 32), {}), 9)
    _compare("tanh of 16M numbers", lambda: (torch.tanh, {}, torch.randn(16384, 1024), {}), 21)
    _compare("softmax of 64 × 100", lambda: (torch.softmax, {}, torch.randn(64, 100), {"dim": 1}), 2001)


CASES = [cosine, unspread, others]
