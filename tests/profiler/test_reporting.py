"""What becomes of the report when runs crash, hang, resume or have other loggers."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
from harness import Net, Raised, both_modes, every_mode, run, samples
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_dpx import PhaseMonitor
from lightning_dpx.profiler import reporter, stuck
from lightning_dpx.profiler.courier import within
from lightning_dpx.report.model import Report


def status():
    return Report.load(".").status if any(Path().rglob("report.json")) else None


@every_mode
def test_a_run_that_crashes_is_not_healthy(mode):
    class Crashing(Net):
        def loss(self, batch):
            if self.global_step == 41 and self.global_rank == self.trainer.world_size - 1:
                raise ValueError("planted\nand a second line")
            return super().loss(batch)

    began = time.time()
    run(lambda on: on.fit(Crashing(), on.loader(samples(800))), mode, may_raise=True)
    report = Report.load(".")
    assert (report.status, report.error) == ("failed", "rank 1: " * (mode == "ddp") + "ValueError: planted")
    assert began < report.updated < time.time() and "healthy" not in str(report) and "Status: failed" in str(report)


def test_a_failure_after_training_shows_too():
    class Late(Net):
        def on_fit_end(self):
            raise KeyError("late")

    run(lambda on: on.fit(Late(), max_epochs=4), "single", may_raise=True)
    assert (status(), Report.load(".").error) == ("failed", "KeyError: 'late'")


@both_modes
def test_training_goes_on_while_the_log_folder_blocks(mode):
    def job(on):
        released, write = threading.Event(), reporter.write_json
        reporter.write_json = lambda *args: (released.wait(), write(*args))
        ending = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: released.set())
        on.fit(Net(), on.loader(samples(800)), callbacks=[ending], max_epochs=1)

    run(job, mode)
    assert (status(), Report.load(".").steps) == ("finished", 95)


class Tracker(Logger):
    """Like MLflow's with a server, it has no folder."""

    name, version, rows = "tracker", "a/b", []

    def log_metrics(self, metrics, step=None):
        assert threading.current_thread() is threading.main_thread()
        self.rows.append(metrics)

    def log_hyperparams(self, *args):
        pass


@pytest.mark.parametrize(
    ("loggers", "pattern"),
    [
        (lambda: [Tracker()], "root/lightning_logs/run_*/dpx"),
        (lambda: [Tracker(), CSVLogger("csv"), TensorBoardLogger("tb")], "tb/lightning_logs/version_0/dpx"),
        (lambda: [Tracker(), CSVLogger("root")], "root/lightning_logs/version_0/dpx"),
    ],
)
def test_where_the_report_goes(loggers, pattern, capfd):
    def job(on):
        on.fit(Net(), logger=loggers(), default_root_dir="root", max_epochs=4, enable_checkpointing=False)
        return any("dpx/step_ms" in row for row in Tracker.rows)

    assert run(job, "single") == [True]
    ((folder,), (path,)) = Path().glob(pattern), Path().rglob("report.json")
    assert path.parent == folder and f"{folder}\n" in capfd.readouterr().out


def test_resuming_keeps_the_earlier_report_and_counts_on():
    def job(on):
        options = {"accumulate_grad_batches": 2, "logger": TensorBoardLogger(".", version=0)}
        on.fit(Net(), on.loader(samples(160)), max_epochs=1, **options)
        (checkpoint,) = Path().rglob("*.ckpt")
        on.trainer(max_epochs=3, **options).fit(Net(), on.loader(samples(160)), ckpt_path=checkpoint)

    run(job, "single")
    earlier, later = (Report.load(f"lightning_logs/version_0/dpx{name}") for name in ("/earlier_1", ""))
    assert (earlier.steps, earlier.history.steps[-1]) == (15, 10) and Report.load(".") == later
    assert (later.history.first_step, later.history.steps[-1]) == (12.5, 30) and 20 <= later.timeline.step < 30


def test_what_an_earlier_attempt_has_left_in_the_store_loses_no_rank():
    class Restarted(Net):
        def on_fit_start(self):
            from lightning_dpx.compat.distributed import default_store

            default_store().add("dpx/runs/1", 1)

    run(lambda on: on.fit(Restarted(), max_epochs=4), "ddp")
    assert len(Report.load(".").ranks) == 2


class Halting(Net):
    def __init__(self, rank, halt):
        super().__init__()
        self.rank, self.halt = rank, halt

    def loss(self, batch):
        if self.global_step == 30 and self.global_rank == self.rank:
            within(20, status)
            self.halt()
        return super().loss(batch)


def until_stuck():
    within(40, lambda: status() == "stuck")
    Path("seen").write_text(str(Report.load(".")))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(stuck, "_ALARM_S", 1.0)


@both_modes
@pytest.mark.parametrize("rank", [0, 1])
def test_a_sleeping_rank_is_named_once_with_its_stack_and_the_run_recovers(mode, rank, capfd, impatient):
    run(lambda on: on.fit(Halting(rank, until_stuck), on.loader(samples(400)), max_epochs=1), mode)
    printed, seen = capfd.readouterr().err, Path("seen").read_text()
    assert printed.count("the run is stuck") == 1 and status() == "finished"
    for text in (printed, seen):
        assert all(
            x in text for x in (f"Rank {rank} is behind, in `forward`", "in until_stuck", f"it: rank {1 - rank}.")
        )


def thawed_once_another_fails():
    """Stop this process, until a child of it sees that."""
    if not os.fork():
        within(50, Path("failed").exists)
        os.kill(os.getppid(), signal.SIGCONT)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("rank", "halt", "phrase"),
    [
        (0, thawed_once_another_fails, "Rank 0 gives no sign of life"),
        (1, thawed_once_another_fails, "Rank 1 gives no sign of life"),
        (0, lambda: within(50, Path("failed").exists), "Rank 0 is behind, in `forward`"),
    ],
)
def test_the_error_at_the_timeout_names_the_rank(rank, halt, phrase, capfd, impatient):
    def job(on):
        try:
            on.fit(Halting(rank, halt), on.loader(samples(400)), dpx={"timeout": timedelta(seconds=8)})
        finally:
            if int(os.environ["LOCAL_RANK"]) != rank:
                Path("failed").write_text(status())

    error = run(job, "ddp", may_raise=True)[1 - rank]
    assert isinstance(error, Raised) and phrase in error.text, error
    assert (printed := capfd.readouterr().err).count("the run is stuck") == 1 and phrase in printed, printed
    assert Path("failed").read_text() == ("failed" if rank else "stuck")


@both_modes
def test_what_takes_long_on_all_ranks_raises_no_alarm(mode, capfd, impatient):
    class Patient(Net):
        def loss(self, batch):
            time.sleep(2.5 * (self.global_step == 6))
            return super().loss(batch)

        def validation_step(self, batch, batch_idx):
            time.sleep(0.25 * self.global_rank * (not self.trainer.sanity_checking))

        def on_save_checkpoint(self, checkpoint):
            time.sleep(2.5 * self.trainer.is_global_zero)

    run(lambda on: on.fit(Patient(), on.loader(samples(96)), on.loader(samples(80)), max_epochs=1), mode)
    assert "stuck" not in capfd.readouterr().err


@pytest.mark.alone
def test_a_live_report_shows_a_rank_that_has_turned_slow():
    class Turning(Net):
        def loss(self, batch):
            time.sleep(0.08 if self.global_step >= 60 and self.global_rank else 0.02)
            return super().loss(batch)

        def on_train_batch_end(self, *args):
            verdict = self.monitor.report and self.monitor.report["verdict"]
            self.trainer.should_stop |= bool(verdict and verdict["kind"] == "straggler" and verdict["since_step"])

    def job(on):
        (module := Turning()).monitor = PhaseMonitor()
        on.fit(module, on.loader(samples(8 * 250)), callbacks=[module.monitor], max_epochs=1)
        return module.global_step, module.monitor.report.verdict.since_step

    stopped_at, since = run(job, "ddp")[0]
    assert stopped_at < 60 + 15 / 0.08 and 57 <= since <= 63
