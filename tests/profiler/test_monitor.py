"""`PhaseMonitor` in real runs. Planted delays are long enough to stand out on a busy machine."""

import csv
import itertools
import json
import os
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from harness import Manual, Net, On, both_modes, every_mode, in_processes, run, same_as_one_device, samples
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.profilers import SimpleProfiler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_dpx import PhaseMonitor, hvp
from lightning_dpx.profiler.courier import within
from lightning_dpx.report.model import Report
from lightning_dpx.report.phases import PHASES

DELAY = 0.03
pytestmark = pytest.mark.alone


class Slow(Net):
    """Sleeps at `place`, on one rank or on all."""

    def __init__(self, place=None, rank=None, net=None):
        super().__init__(net)
        self.place, self.rank, self.ends = place, rank, []

    def pause(self, place, rank=None):
        if place == self.place and self.rank in (None, self.global_rank if rank is None else rank):
            time.sleep(DELAY)

    def collate(self, items):
        self.pause("data")
        return torch.utils.data.default_collate(items)

    def training_step(self, batch, batch_idx):
        self.pause("forward")
        loss, rank = self.loss(batch), self.global_rank
        loss.register_hook(lambda _: self.pause("backward", rank))
        return loss

    def configure_gradient_clipping(self, *args, **kwargs):
        self.pause("optimizer")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.pause("transfer")
        return batch

    def on_train_batch_end(self, *args):
        self.pause("hooks")
        self.ends.append(time.perf_counter())

    def validation_step(self, batch, batch_idx):
        self.pause("validation")


def profiled(on, module, steps=25, per_device=4, validation=None, **options):
    loader = on.loader(
        samples(per_device * on.devices * steps), per_device, collate_fn=getattr(module, "collate", None)
    )
    monitor = PhaseMonitor(options.pop("dirpath", None))
    options = {"max_epochs": 1, "callbacks": [monitor, *options.pop("callbacks", ())], **options}
    on.fit(module, loader, validation, **options)
    report, ends = monitor.report, getattr(module, "ends", None)
    assert list(report.phases_ms) == list(PHASES) and sum(report.phases_ms.values()) == pytest.approx(report.step_ms)
    if ends and report.steps >= 20 and validation is None:
        outside_ms = (ends[-1] - ends[4]) / report.steps * 1000
        for rank in report.ranks:
            assert sum(rank.phases_ms.values()) == pytest.approx(outside_ms, rel=0.05)
    return report


@every_mode
@pytest.mark.parametrize(
    ("place", "kind"), [("data", "input"), ("forward", "compute"), ("optimizer", "optimizer"), ("hooks", "hooks")]
)
def test_a_delay_on_every_replica(mode, place, kind):
    for report in run(lambda on: profiled(on, Slow(place)), mode):
        assert (report.verdict.kind, report.verdict.rank, report.verdict.phase) == (kind, None, place)
        assert report.phases_ms[place] >= 29 and report.phases_ms["other"] < 0.1 * report.step_ms
        assert (report.mode, report.global_batch, report.steps) == (mode, 8, 20)
        assert report.samples_per_s == pytest.approx(8000 / report.step_ms)


@pytest.mark.parametrize(
    ("mode", "place"),
    [
        *(("ddp", place) for place in ("data", "transfer", "forward", "backward", "hooks")),
        ("dp", "forward"),
        ("dp", "backward"),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_delay_on_one_replica(mode, place, rank):
    for report in run(lambda on: profiled(on, Slow(place, rank)), mode):
        assert (report.verdict.kind, report.verdict.rank, report.verdict.phase) == ("straggler", rank, place)
        assert report.ranks[1 - rank].phases_ms["wait"] > 24 and report.phases_ms["other"] < 0.1 * report.step_ms


def test_a_large_model_with_a_tiny_batch_is_bound_by_communication():
    class Wide(Slow):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    net = nn.Sequential(nn.Linear(5, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 3))
    report = run(lambda on: profiled(on, Wide(net=net), per_device=1), "ddp")[0]
    assert report.verdict.kind == "communication", str(report)
    assert report.communication.bytes == 8 * sum(p.numel() for p in net.parameters())
    assert report.communication.exposed_ms == report.phases_ms["communication"]
    assert "accumulate_grad_batches=4" in report.verdict.advice[0]


@every_mode
def test_many_products_are_curvature(mode):
    class Probing(Manual):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            for _ in range(30):
                hvp(loss, self.parameters(), [torch.ones_like(p) for p in self.parameters()])

    assert run(lambda on: profiled(on, Probing()), mode)[0].verdict.kind == "curvature"


@both_modes
def test_one_long_pause_does_not_hide_the_cause(mode):
    class Pausing(Slow):
        def on_before_optimizer_step(self, optimizer):
            time.sleep(3 if (self.global_step, self.global_rank) == (15, 0) else 0)

    report = run(lambda on: profiled(on, Pausing("forward")), mode)[0]
    assert (report.verdict.kind, report.stall.step, report.stall.phase) == ("compute", 15, "hooks"), str(report)
    assert report.stall.seconds == pytest.approx(3, rel=0.1)


def test_a_tiny_model_in_dp_is_overhead():
    (report,) = run(lambda on: profiled(on, Net(), 100), "dp")
    assert report.verdict.kind == "overhead" and report.estimated_speedup < 1.1, str(report)


@both_modes
@pytest.mark.parametrize("how", ["accumulation", "closures", "two optimizers"])
def test_phases_add_up_however_the_optimizer_steps(mode, how):
    class Stepping(Slow):
        def training_step(self, batch, batch_idx):
            if self.automatic_optimization:
                return super().training_step(batch, batch_idx)
            for optimizer in self.optimizers():
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()
            return None

        def configure_optimizers(self):
            if how == "closures":
                return torch.optim.LBFGS(
                    self.parameters(), max_iter=2, max_eval=9, tolerance_grad=0, tolerance_change=0
                )
            return (
                super().configure_optimizers()
                if how == "accumulation"
                else [Net.configure_optimizers(self) for _ in "ab"]
            )

    def job(on):
        module = Stepping("backward")
        module.automatic_optimization = how != "two optimizers"
        return profiled(on, module, accumulate_grad_batches=3 if how == "accumulation" else 1)

    phases = run(job, mode)[0].phases_ms
    assert (
        phases["backward"] == pytest.approx(33 if how == "accumulation" else 66, rel=0.2) and phases["optimizer"] < 10
    )


@both_modes
def test_validation_and_checkpoints_stand_beside_the_step(mode):
    class Saving(Slow):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.1)

    def job(on):
        options = {"max_epochs": 3, "enable_checkpointing": True}
        PhaseMonitor._first_fit = False
        return profiled(on, Saving("validation"), 9, validation=on.loader(samples(8 * 15)), **options)

    report = run(job, mode)[0]
    assert report.aside_s.validation == pytest.approx(3 * 15 * DELAY, rel=0.35)
    assert report.aside_s.checkpoint == pytest.approx(0.3, rel=0.5) and report.step_ms < 20
    assert report.verdict.message.startswith("Validation took")


@both_modes
def test_files_scalars_and_the_table(mode, capfd):
    class Peeking(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 59:
                within(20, lambda: any(Path("tb").rglob("report.json")))
                assert 0 < Report.load("tb").steps < 55 and Report.load("tb").status == "running"

    def job(on):
        loggers = [TensorBoardLogger("tb", version=0), CSVLogger("csv", version=0)]
        return profiled(on, Net(), 60, logger=loggers, callbacks=[Peeking()])

    reports, folder = run(job, mode), Path("tb/lightning_logs/version_0")
    assert all(report == json.loads((folder / "dpx/report.json").read_text()) for report in reports)
    assert sorted(path.name for path in (folder / "dpx").iterdir()) == ["report.json", "trace.json"]
    tags = {f"dpx/{name}_ms" for name in (*PHASES, "step")} | {"dpx/samples_per_s"}
    assert tags <= set(EventAccumulator(str(folder)).Reload().Tags()["scalars"])
    assert tags <= set(next(csv.reader(Path("csv/lightning_logs/version_0/metrics.csv").read_text().splitlines())))
    assert capfd.readouterr().out.count(str(reports[0])) == 1

    events = json.loads((folder / "dpx/trace.json").read_text())["traceEvents"]
    tracks = {(e["pid"], e["args"]["name"]): e["tid"] for e in events if e["name"] == "thread_name"}
    assert len(set(tracks.values()) - {0}) == 4  # Perfetto puts every thread 0 on one track
    for rank in range(2):
        own = [e for e in events if (e["ph"], e["pid"], e.get("tid")) == ("X", rank, tracks[rank, "phases"])]
        assert {event["args"]["step"] for event in own if event["name"] == "backward"} == set(range(40, 60))
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(own))


def test_with_no_logger_nothing_is_written_unless_there_is_a_dirpath():
    run(lambda on: profiled(on, Net(), 3, logger=False, enable_checkpointing=False), "dp")
    assert not list(Path().iterdir())
    (report,) = run(lambda on: profiled(on, Net(), 3, logger=False, dirpath=Path("here")), "dp")
    assert Report.load("here") == report and report.verdict is None and "too few steps" in str(report)


@pytest.mark.parametrize(("place", "rank", "kind"), [("hooks", 1, "straggler"), ("data", None, "input")])
def test_beside_lightnings_ddp_and_a_users_profiler(place, rank, kind):
    def job():
        on, profiler = On("plain", 2), SimpleProfiler()
        on.trainer = lambda dpx, **options: pl.Trainer(devices=2, strategy="ddp", precision="64-true", **options)
        report = profiled(on, Slow(place, rank), 50, 2, profiler=profiler)
        return report, len(profiler.recorded_durations["[Strategy]DDPStrategy.backward"])

    report, profiled_steps = in_processes(job, 2)[0]
    assert (report.verdict.kind, report.verdict.rank, report.verdict.phase) == (kind, rank, place)
    assert report.unseen == ["communication"] and report.estimated_speedup is None and profiled_steps == 25
    assert rank is None or report.ranks[0].phases_ms["wait"] > 24


def test_beside_lightnings_single_device_strategy():
    (report,) = run(lambda on: profiled(on, Slow("backward")), "plain")
    assert (report.mode, report.devices, report.global_batch, report.verdict.phase) == ("single", 1, 8, "backward")


@every_mode
def test_profiling_changes_no_weights_and_survives_a_full_disk(mode):
    Path("full").mkdir()

    def job(on):
        def refuse(*args, **kwargs):
            raise OSError(28, "No space left on device")

        Path.write_text = refuse
        return on.fit(Net(), callbacks=[] if on.plain else [PhaseMonitor("full")], max_epochs=8)

    same_as_one_device(job, mode)
    assert not list(Path("full").iterdir())


def test_a_monitor_on_one_rank_only_does_not_hang():
    def job(on):
        monitor = PhaseMonitor()
        callbacks = [monitor] if os.environ["LOCAL_RANK"] == "0" else []
        on.fit(Net(), callbacks=callbacks, dpx={"profile": False}, max_epochs=4)
        return monitor.report and (monitor.report.steps, len(monitor.report.ranks))

    assert run(job, "ddp") == [(11, 1), None]


def test_waiting_for_a_rank_that_is_still_validating_is_not_part_of_the_step():
    class Plotting(Slow):
        def on_validation_end(self):
            time.sleep(0.4 * (self.global_rank == 0))

    report = run(lambda on: profiled(on, Plotting(), 6, validation=on.loader(samples(8)), max_epochs=4), "ddp")[0]
    assert report.step_ms < 15 and report.aside_s.validation > 1.5


@pytest.mark.parametrize("mode", ["plain", "single", "dp", "ddp"])
@pytest.mark.parametrize("place", ["backward", "optimizer"])
def test_a_manual_step_that_goes_round_lightning(mode, place):
    class Raw(Slow):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx).backward()
            self.optimizers(use_pl_optimizer=False).step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_post_hook(lambda *_: self.pause("optimizer"))
            return optimizer

    def job(on):
        module = Raw(place)
        module.automatic_optimization = False
        return profiled(on, module)

    assert run(job, mode)[0].verdict.phase == place
