import re
from pathlib import Path

import pytest
from harness import ROOT, python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_dpx.report.model import Report


def example(name, *arguments):
    """Run on CPU, since the verdicts depend on the hardware."""
    result = python(ROOT / "examples" / f"{name}.py", *arguments, env={"CUDA_VISIBLE_DEVICES": ""}, deadline=200)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout, [Report.load(path) for path in sorted(Path().glob("lightning_logs/*/dpx"))]


@pytest.mark.parametrize(
    ("arguments", "least"),
    [
        pytest.param(["digits"], 0.97, marks=pytest.mark.heavy),
        pytest.param(["kfac"], 0.94, marks=pytest.mark.heavy),
        (["second_order", "--mode=dp"], 0.94),
    ],
)
def test_the_classifiers_learn(arguments, least):
    output, (report,) = example(*arguments)
    assert float(re.search(r"test_accuracy\D+([\d.]+)", output)[1]) >= least
    assert str(report) in output and report.devices == 2


@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "kind"), [("slow_loader", "input"), ("toy", "overhead"), ("cluster", "communication")]
)
def test_a_story_shows_its_verdict_and_then_the_remedy(name, kind):
    _, (before, after) = example(name)
    assert before.verdict.kind == kind
    phase = before.verdict.phase
    assert after.phases_ms[phase] < before.phases_ms[phase]


@pytest.mark.heavy
def test_the_gan_takes_fewer_products_and_logs_images():
    _, (before, after) = example("gan_cgd", "--epochs=1")
    assert before.verdict.kind == "curvature" and after.products_per_step < before.products_per_step
    assert EventAccumulator("lightning_logs/version_1").Reload().Images("samples")[0].width == 80


def test_the_lookup_agrees_three_ways():
    assert len(example("similarity")[0].splitlines()) == 3


@pytest.mark.heavy
def test_the_language_model_learns_to_count():
    assert float(re.search(r"loss per token: ([\d.]+)", example("language_model")[0])[1]) < 0.8


@pytest.mark.heavy
def test_the_first_example_ends_with_one_loss_three_times():
    output, (one, before, after) = example("uneven")
    losses = list(map(float, re.findall(r"times as fast +loss ([\d.]+)", output)))
    assert len(losses) == 3 and max(losses) - min(losses) < 0.005 and max(losses) < 6
    assert (one.devices, before.devices) == (1, 2) and before.shape_spread > 0.05 and after.settings.lengths
