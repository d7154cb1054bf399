"""The report's estimates, beside what is then measured."""

import contextlib
import time
from statistics import median

import torch
from measuring import can_link, gigabit_link, quietly, rounds, step_ms
from torch.utils.data import DataLoader
from workloads import Classifier, Samples, conv_net, mlp, transformer

from lightning_dpx import DPXStrategy, PhaseMonitor


class _FromSlowDisk(Samples):
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)


WORKLOADS = {
    "conv net, DDP": {"net": conv_net, "shape": (3, 32, 32), "batch_size": 32, "steps": 32},
    "transformer, DP": {"net": transformer, "shape": (32, 128), "batch_size": 16, "steps": 32, "mode": "dp"},
    "tiny MLP, DP": {"net": lambda: mlp(32, 64, 64, 10), "shape": (32,), "steps": 600, "mode": "dp"},
    "wide MLP, batch 4, DDP": {"net": lambda: mlp(512, 1500, 1500, 10), "shape": (512,), "batch_size": 4, "steps": 120},
    "slow disk, DDP": {"net": lambda: mlp(256, 512, 512, 10), "shape": (256,), "data": _FromSlowDisk, "steps": 72},
    "Adam, batch 4, DDP": {
        "net": lambda: mlp(512, 1024, 1024, 10),
        "shape": (512,),
        "batch_size": 4,
        "optimizer": torch.optim.Adam,
        "steps": 120,
    },
    "4M MLP, link": {"net": lambda: mlp(64, 2000, 2000, 10), "shape": (64,), "link": True, "steps": 32},
    "transformer, link": {"net": transformer, "shape": (32, 128), "batch_size": 4, "link": True, "steps": 48},
}


def _measure(net, shape, steps, batch_size=32, devices=2, mode="ddp", data=Samples, link=False, num_workers=0, **more):
    """Samples per second on an outside clock, and the report."""

    def job():
        monitor, module = PhaseMonitor(), Classifier(net(), optimizer=more.pop("optimizer", torch.optim.SGD))
        loader = DataLoader(data(shape, batch_size * steps * devices), batch_size, num_workers=num_workers)
        time_ms = step_ms(module, loader, devices, strategy=DPXStrategy(mode), callbacks=[monitor], **more)
        return batch_size * devices / time_ms * 1000, monitor.report

    return quietly(job, devices if mode == "ddp" else 1, link=link and devices > 1)


def estimates():
    print("\nEstimated and measured: the speed-up over one device, and the gain from the first advice")
    linked, speedup_errors, gain_errors = can_link(), [], []
    for name, workload in WORKLOADS.items():
        if workload.get("link") and not linked:
            continue
        with gigabit_link() if workload.get("link") else contextlib.nullcontext():
            remedies = _measure(**workload)[1].verdict.remedies
            change = remedies[0].change if remedies and remedies[0].change.get("devices", 0) <= 2 else {}
            settings = {"as it is": {}, "one device": {"devices": 1}, **({"advised": change} if change else {})}
            results = rounds({key: lambda s=s, w=workload: _measure(**w | s) for key, s in settings.items()})
        speed = {key: median(speed for speed, _ in runs) for key, runs in results.items()}
        reports = [report for _, report in results["as it is"]]
        estimated, measured = median(r.estimated_speedup for r in reports), speed["as it is"] / speed["one device"]
        speedup_errors.append(abs(estimated / measured - 1))
        line = f"  {name:<24}{reports[0].verdict.kind:<15}{estimated:.2f} and {measured:.2f}"
        if gains := [
            remedy.gain for r in reports for remedy in r.verdict.remedies if change and remedy.change == change
        ]:
            gained = speed["advised"] / speed["as it is"]
            gain_errors.append(abs(median(gains) / gained - 1))
            line += f"   {change}: {median(gains):.2f} and {gained:.2f}"
        print(line, flush=True)
    print(f"  Median error: {median(speedup_errors):.1%} for the speed-up, {median(gain_errors):.1%} for the advice")


CASES = [estimates]
