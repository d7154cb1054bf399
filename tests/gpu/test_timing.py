"""The device's clock."""

import time

import pytest
import torch
from harness import Net, every_mode, in_processes, mlp, run, samples, two_gpus
from torch import nn

from lightning_dpx import PhaseMonitor
from lightning_dpx.profiler import rows as r
from lightning_dpx.profiler import timeline as t
from lightning_dpx.profiler.clocks import DeviceClock

pytestmark = pytest.mark.gpu


def profiled(on, module, steps=14, **options):
    on.fit(module, on.loader(samples(8 * steps)), callbacks=[monitor := PhaseMonitor()], max_epochs=1, **options)
    return monitor.report


def kernel_ms(cycles):
    """The shortest that a sleep takes on the host's clock."""
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def test_events_measure_a_known_kernel(record_property):
    def job():
        expected, timeline = kernel_ms(200_000_000), t.Timeline(DeviceClock(torch.device("cuda", 0)))
        for _ in range(5):
            timeline.push(t.FORWARD)
            torch.cuda._sleep(200_000_000)
            timeline.pop()
            timeline.end_step()
        torch.cuda.synchronize()
        return 1000 * float(r.to_rows(timeline.drain())[:, t.FORWARD].min()), expected

    ((measured, expected),) = in_processes(job)
    record_property("event_ms_and_host_ms", (measured, expected))
    assert measured == pytest.approx(expected, rel=0.05)


@every_mode
def test_queued_work_is_charged_to_backward(mode):
    class Queueing(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            loss.register_hook(lambda _: torch.cuda._sleep(300_000_000))
            return loss

        def configure_gradient_clipping(self, *args, **kwargs):
            self.net[0].weight.sum().item()

    report = run(lambda on: profiled(on, Queueing(), 10), mode, cuda=True)[0]
    assert report.phases_ms["backward"] > max(50, 3 * report.phases_ms["optimizer"])
    assert report.host_phases_ms["backward"] < report.phases_ms["backward"] / 2
    assert 0 < report.peak_memory_bytes < 200e6


def test_a_starved_device_is_overhead():
    class Launching(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            loss.register_hook(lambda _: time.sleep(0.1))
            return loss

    (report,) = run(lambda on: profiled(on, Launching(), 25), "single", cuda=True)
    assert report.verdict.kind == "overhead" and "waiting for the host" in report.verdict.message


@two_gpus
@pytest.mark.simulator
def test_an_all_reduce_that_backward_hides_is_timed():
    class Slow(Net):
        def loss(self, batch):
            (hidden := self.net[0](batch[0])).register_hook(lambda _: torch.cuda._sleep(150_000_000))
            return self.net[1:](hidden).square().mean()

    def job(on):
        from simulator.collectives import NCCL

        NCCL.seconds_per_call = 0.02
        return profiled(on, Slow(mlp(nn.Linear(8, 8))), 8, dpx={"bucket_cap_mb": 700 / 2**20})

    assert run(job, "ddp")[0].communication.hidden_ms >= 19


class StillTime:
    """The host's clock and the simulator's, which only the test moves."""

    def __init__(self):
        from simulator.runtime import state

        self._state, state.frozen_time = state, 100
        t.perf_counter = lambda: state.frozen_time

    def spend(self, timeline, phase, host_s, device_s=0):
        from simulator.cuda import CYCLES_PER_S

        timeline.push(phase)
        torch.cuda._sleep(device_s * CYCLES_PER_S)
        self.wait(host_s)
        timeline.pop()

    def wait(self, seconds):
        self._state.frozen_time += seconds


@pytest.mark.simulator
def test_a_step_is_read_only_when_its_work_is_done():
    def job():
        clock = StillTime()
        timeline = t.Timeline(DeviceClock(torch.device("cuda", 0)))
        clock.spend(timeline, t.BACKWARD, 0.001, device_s=0.030)
        clock.spend(timeline, t.OPTIMIZER, 0.002)
        timeline.end_step()
        assert timeline.drain() == []
        clock.wait(0.03)
        (row,) = r.to_rows(timeline.drain())
        return row[[t.BACKWARD, t.OPTIMIZER, r.HOST + t.BACKWARD, r.HOST + t.OPTIMIZER, r.STARVED]]

    assert in_processes(job)[0] == pytest.approx([0.030, 0, 0.001, 0.002, 0], abs=1e-6)


@pytest.mark.simulator
def test_each_device_has_a_small_pool_of_its_own_events_and_reads_each_once():
    def job():
        from simulator import log

        clock, rows = StillTime(), []
        timelines = [t.Timeline(DeviceClock(torch.device("cuda", k))) for k in range(2)]
        for _ in range(500):
            for k, timeline in enumerate(timelines):
                with torch.cuda.device(k):
                    clock.spend(timeline, t.BACKWARD, 0.001, device_s=0.00001)
                timeline.end_step()
                rows += list(r.to_rows(timeline.drain()))
        assert log.counts["event made"] < 30 and log.counts["event read"] <= log.counts["timing event"]
        assert len(rows) > 990 and all(row[r.STARVED] for row in rows)

    in_processes(job)
