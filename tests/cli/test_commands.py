import json
import os
from pathlib import Path
from subprocess import CompletedProcess

import pytest
from harness import ROOT, python
from recorded import recorded

from lightning_dpx.cli import main
from lightning_dpx.report.model import Report, read_json, write_json
from lightning_dpx.report.scaling import best_setting, render_scan

FAST, SLOW = recorded({"forward": 10, "data": 2}), recorded({"forward": 10, "data": 5})


def dpx(*arguments, **options):
    return python("-m", "lightning_dpx.cli", *arguments, **options)


@pytest.fixture
def scan(capsys):
    """In this process, so that all scans share the server that has imported torch."""

    def run(*arguments):
        status = main(["scan", *arguments])
        return CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def test_report_takes_a_file_a_run_or_the_newest_run_of_a_folder(capsys):
    write_json(SLOW, "logs/version_0/dpx/report.json")
    write_json(FAST, "logs/version_1/dpx/report.json")
    os.utime("logs/version_0/dpx/report.json", (0, 0))
    for place in ("logs", "logs/version_1", "logs/version_1/dpx", "logs/version_1/dpx/report.json"):
        assert main(["report", place]) == 0 and capsys.readouterr().out == f"{FAST}\n"
    assert json.loads(dpx("report", "--json", "logs/version_0").stdout) == SLOW


def test_a_report_with_only_the_promised_keys_opens(capsys):
    keys = ("format", "mode", "devices", "global_batch", "steps", "step_ms", "samples_per_s", "phases_ms", "ranks")
    verdict = {"kind": "input", "rank": None, "phase": "data", "message": "\x1b[2Jgone", "advice": []}
    write_json({key: FAST[key] for key in keys} | {"verdict": verdict}, "report.json")
    assert main(["report", "."]) == main(["compare", ".", "."]) == 0
    assert "Verdict (input): \\x1b[2Jgone" in capsys.readouterr().out


def test_compare_shows_changes_and_gates_on_time_per_sample(capsys):
    write_json(FAST, "a.json")
    write_json(SLOW, "b.json")
    write_json(recorded(*[{"forward": 15}] * 2), "twice.json")
    assert [main(["compare", "a.json", "b.json", "--fail-slower", limit]) for limit in ("24", "26")] == [1, 0]
    output = capsys.readouterr().out
    assert ["data", "2.00", "5.00", "+3.00", "+150%"] in [line.split() for line in output.splitlines()]
    assert "global batches differ" not in output
    assert main(["compare", "a.json", "twice.json", "--fail-slower", "0"]) == 0
    write_json(recorded({"forward": 1}, steps=3), "short.json")
    assert main(["compare", "a.json", "short.json", "--fail-slower", "0"]) == 2
    assert "global batches differ (32 and 64)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "damaged"),
        (b"\x80\x02PK", "damaged"),
        (b"[" * 100_000, "damaged"),
        (json.dumps(FAST).encode()[:300], "damaged"),
        (b'{"name": "other"}', "not a DPX report"),
        (b'{"format": 1}', "not a whole DPX report"),
        (json.dumps(FAST | {"step_ms": "fast"}).encode(), "not a whole DPX report"),
        (json.dumps(FAST | {"format": 2}).encode(), "Upgrade"),
        (json.dumps(FAST | {"step_ms": 10**400}).encode(), "damaged"),
        (json.dumps(FAST | {"stall": {"seconds": 1e300}}).encode(), "damaged"),
        (json.dumps(FAST | {"mode": "a " * 100_000}).encode(), "not a whole DPX report"),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line(content, message, capsys):
    if content is not None:
        Path("report.json").write_bytes(content)
    assert main(["report", "report.json"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def padded(value):
    return json.dumps(FAST)[:-1] + f', "more": {value}}}'


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (lambda: "[" + "{}," * 20_000_000 + "{}]", 2),
        (lambda: padded("[" + "[]," * 10_000_000 + "0]"), 2),
        (lambda: padded("[" * 900 + "]" * 900), 2),
        (lambda: padded('["\U0001f600",' + '"ab",' * 5_900_000 + "0]"), 0),
        (lambda: padded("[" + "[[[[[[[[]]]]]]]]," * 600_000 + "0]"), 0),
    ],
    ids=["objects", "lists", "deep", "most strings", "most lists"],
)
def test_a_huge_file_opens_or_gets_one_line_within_a_gigabyte(content, status):
    Path("report.json").write_text(content(), "utf-8")
    limited = "import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))"
    options = ["--json"] * bool(status)
    result = python("-c", f"{limited}; runpy.run_module('lightning_dpx.cli')", "report", *options, ".")
    assert (result.returncode, len(result.stderr.splitlines())) == (status, bool(status)), result.stderr[-500:]


SCRIPT = """
import sys, time, torch, lightning.pytorch as pl
from lightning.pytorch.loggers import CSVLogger
from lightning_dpx import DPXStrategy
from harness import Net, samples

class Fussy(Net):
    def training_step(self, batch, batch_idx):
        strategy = self.trainer.strategy
        if sys.argv[1] == "fussy" and strategy.mode == "dp":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if sys.argv[1] == "fussy" and self.global_rank:
            time.sleep(1000)
        if sys.argv[1] == "fussy" and len(batch[0]) == 4 and strategy.mode == "single":
            raise KeyError("planted")
        if self.global_step == 8:
            time.sleep(0.4)  # a stall
        return self.loss(batch)

    def configure_optimizers(self):
        cycle = torch.optim.lr_scheduler.OneCycleLR(super().configure_optimizers(), 0.1, total_steps=4)
        return [cycle.optimizer], [{"scheduler": cycle, "interval": "step"}]

print("noise")
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=DPXStrategy(), max_epochs=1, precision=64,
                     logger=CSVLogger("mine"), callbacks=[pl.callbacks.ModelCheckpoint("saved")])
print(trainer.checkpoint_callback.dirpath)
try:
    trainer.fit(Fussy(), torch.utils.data.DataLoader(samples(32), 4))
finally:
    open("after", "w")
"""


def test_scan_measures_both_modes_and_both_scalings_and_touches_nothing():
    Path("train.py").write_text(SCRIPT)
    result = dpx("scan", "--json", "train.py", "--plain")
    runs = json.loads(result.stdout)["runs"]
    assert [(run["scaling"], run["devices"], run["mode"], run["global_batch"]) for run in runs] == [
        *[("strong", 1, "single", 8), ("strong", 2, "dp", 8), ("strong", 2, "ddp", 8)],
        *[("weak", 1, "single", 4), ("weak", 2, "dp", 8), ("weak", 2, "ddp", 8)],
    ]
    assert all(len(run["trials"]) >= 2 and run["samples_per_s"] in run["trials"] for run in runs)
    assert all(run["phases_ms"]["forward"] < 400 / 60 for run in runs), "The stall was counted."
    assert runs[2]["efficiency"] == pytest.approx(runs[2]["samples_per_s"] / runs[0]["samples_per_s"] / 2)
    (saved,) = [path for path in Path().rglob("*") if path.is_file() and path.name != "train.py"]
    study = json.loads(saved.read_text())
    assert saved.parent == Path("lightning_logs/dpx_scans") and study["runs"] == runs
    assert study["best"]["samples_per_s"] == max(run["samples_per_s"] for run in runs)
    line = best_setting(runs[:1], {"batch": "per_device", "batch_size": 4})["line"]
    assert line == "Trainer(devices=1, strategy=DPXStrategy())  # with batch_size=8"


def test_scan_takes_the_other_namespace_and_a_strategy_given_by_name(scan):
    Path("train.py").write_text("""
import torch, pytorch_lightning as pl, lightning_dpx

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

pl.Trainer(accelerator="cpu", devices=1, strategy="dpx").fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 3), 4))
""")
    runs = json.loads(scan("--json", "train.py").stdout)["runs"]
    assert {(run["mode"], run["global_batch"], run["samples_per_s"] > 0) for run in runs} == {("single", 4, True)}


SAVING = """
import sys, torch, lightning.pytorch as pl
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning_dpx import DPXStrategy
from harness import Net, samples

def save(*args):
    open("final.pt", "w").write("trial")

class Tracker(pl.loggers.Logger):
    name = version = "run"
    experiment = property(lambda self: open("junk run", "w"))
    log_metrics = log_hyperparams = finalize = save

class Saving(Net):
    on_train_epoch_end = on_validation_epoch_end = on_train_end = on_fit_end = teardown = save

    def on_train_epoch_start(self):
        if self.current_epoch and not isinstance(self.trainer.logger, pl.loggers.logger.DummyLogger):
            save()

    def training_step(self, batch, batch_idx):
        if not self.trainer.logger.__class__.__name__.startswith("Dummy"):
            assert isinstance(self.logger, Tracker)
            self.logger.experiment.log({"step": self.global_step})
            assert sys.argv[1] == "sound" or self.global_step < 3
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        pass

tracker, loader = Tracker(), torch.utils.data.DataLoader(samples(8), 4)
tracker.experiment.config.update({"lr": 0.1})
endings = ("on_train_epoch_end", "on_validation_end", "on_train_end", "on_fit_end", "on_exception", "teardown")
trainer = pl.Trainer(accelerator="cpu", strategy=DPXStrategy(), max_epochs=3, precision=64, logger=tracker,
                     callbacks=pl.callbacks.LambdaCallback(**dict.fromkeys(endings, save)),
                     plugins=[SLURMEnvironment()])
pl.tuner.Tuner(trainer).lr_find(Saving(), loader, num_training=3, update_attr=False)
trainer.fit(Saving(), loader, loader)
"""


@pytest.mark.parametrize(("how", "status"), [("sound", "ok"), ("failing", "failed")])
def test_scan_reaches_no_hook_that_ends_anything_and_no_tracker(how, status, scan):
    Path("train.py").write_text(SAVING)
    Path("final.pt").write_text("real")
    result = scan("--json", "train.py", how)
    assert [run["status"] for run in json.loads(result.stdout)["runs"]] == [status] * 2, result.stdout
    assert Path("final.pt").read_text() == "real"
    assert sorted(os.listdir()) == ["final.pt", "lightning_logs", "train.py"]


def test_scan_goes_on_after_trials_that_fail_run_out_of_memory_or_hang(scan):
    Path("train.py").write_text(SCRIPT)
    result = scan("--timeout", "20", "train.py", "fussy")
    assert result.returncode == 0 and "Fastest" in result.stdout
    for outcome in ("out of memory: OutOfMemoryError", "hung: no result after 20 s", "failed: KeyError: 'planted'"):
        assert outcome in result.stdout


@pytest.mark.parametrize("script", [None, "raise KeyError(1)", SCRIPT.replace("DPXStrategy()", "'auto'")], ids=range(3))
def test_scan_of_a_script_that_never_uses_the_strategy(script, scan):
    if script:
        Path("train.py").write_text(script)
    result = scan("train.py", "x")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and ("DPXStrategy" if script else "does not exist") in line


def test_the_first_releases_files_open(capsys):
    folder = ROOT / "tests/format-1"
    for name in ("single", "dp", "ddp"):
        assert (
            main(["report", str(folder / name)]) == main(["compare", str(folder / "single"), str(folder / name)]) == 0
        )
        assert Report.load(folder / name).verdict.message[:30] in capsys.readouterr().out
    (scan,) = folder.glob("dpx_scans/*.json")
    assert "Fastest" in render_scan(read_json(scan))
