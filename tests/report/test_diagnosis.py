import random
import re

import pytest
from recorded import recorded

from lightning_dpx.report.phases import KIND_OF_PHASE, PHASES

MODEL = {"forward": 10, "backward": 20}


@pytest.mark.parametrize("phase", [name for name in PHASES if name != "wait"])
def test_the_phase_that_dominates_gives_its_kind(phase):
    times = {**MODEL, phase: 100}
    verdict = recorded(times, times).verdict
    assert (verdict.kind, verdict.phase, verdict.rank) == (KIND_OF_PHASE[phase], phase, None)


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "hooks"])
def test_one_slow_rank_among_many(phase):
    fast, slow = {**MODEL, "communication": 32}, {**MODEL, "communication": 2}
    slow[phase] = slow.get(phase, 0) + 30
    report = recorded(*[fast] * 5, slow, *[fast] * 2)
    assert (report.verdict.kind, report.verdict.rank, report.verdict.phase) == ("straggler", 5, phase)
    assert report.phases_ms["communication"] == 2 and report.verdict.remedies[0].gain == pytest.approx(62 / 32)


def test_ranks_that_are_slow_in_turn_are_told_from_one_slow_rank():
    verdict = recorded(
        {"forward": [10, 70], "communication": [61, 1]}, {"forward": [70, 10], "communication": [1, 61]}
    ).verdict
    assert (
        verdict.kind == "straggler"
        and "whichever rank" in verdict.message
        and "one rank in one step" in verdict.advice[0]
    )


def test_a_healthy_run_is_told_so_and_a_short_one_nothing():
    times = {**MODEL, "communication": 2, "optimizer": 1}
    report = recorded(times, times)
    assert report.estimated_speedup == pytest.approx(2 * 31 / 33) and "healthy" in report.verdict.message
    assert recorded(times, times, steps=9).verdict is None


def test_communication_gets_its_figures_and_remedies():
    times = {"forward": 10, "backward": 26, "communication": 60, "optimizer": 4}
    report = recorded(times, times, sent=66e6)
    assert report.verdict.message == (
        "2 devices run at an estimated 0.8× the speed of one, and 60% of each 100 ms step is spent exchanging 66.0 MB"
        " of gradients (1.10 GB/s); they would start to pay at about 50 samples per device."
    )
    assert report.verdict.remedies[0].change == {"accumulate_grad_batches": 4}
    assert report.verdict.remedies[0].gain == pytest.approx(100 / 52)
    assert "compression" not in " ".join(report.verdict.advice), "On a link this fast, it would not pay."
    assert 'compression="powersgd"' in " ".join(recorded(times, times, sent=6e6).verdict.advice)


def test_a_fixed_global_batch_earns_nothing_from_the_steps_fixed_cost():
    times = {**MODEL, "optimizer": 10}
    assert recorded(times, times, settings={"batch": "global"}).estimated_speedup == pytest.approx(70 / 40)


@pytest.mark.parametrize(("workers", "advised", "gain"), [(0, 3, 4), (2, 8, 4)])
def test_advice_starts_from_the_runs_own_workers(workers, advised, gain):
    times = {**MODEL, "data": 90}
    verdict = recorded(times, times, settings={"num_workers": workers}).verdict
    assert f"from {workers} to {advised}" in verdict.advice[0] and verdict.remedies[0].gain == pytest.approx(gain)


def test_workers_are_not_promised_cores_that_the_machine_lacks():
    times = {**MODEL, "data": 90}
    assert "num_workers" not in " ".join(recorded(times, times, settings={"cores": 2}, cpu_ms=120).verdict.advice)


def test_threads_that_slow_each_other_are_overhead_however_the_time_is_split():
    assert recorded(MODEL, MODEL, mode="dp", uncontended_compute_ms=29).verdict.kind == "compute"
    assert recorded(MODEL, MODEL, mode="dp", uncontended_compute_ms=15).verdict.kind == "overhead"
    assert recorded({**MODEL, "wait": 30}, MODEL, mode="dp").verdict.kind == "overhead"


def test_what_outweighs_training_comes_first():
    assert recorded(MODEL, aside_s={"startup": 40}).verdict.message.startswith(
        "Start-up took 40.0 s, more than the 3.00 s"
    )


def once(ms, at=40, otherwise=0):
    return [ms if step == at else otherwise for step in range(105)]


@pytest.mark.parametrize("phase", ["forward", "communication", "optimizer", "hooks"])
@pytest.mark.parametrize("mode", ["dp", "ddp"])
def test_a_single_stall_is_named_and_does_not_decide_the_verdict(mode, phase):
    usual = MODEL.get(phase, 0)
    times = {**MODEL, phase: once(usual + 6000, otherwise=usual)}
    report = recorded(times, {**times, "communication": 0} if mode == "dp" else times, mode=mode)
    assert report.step_ms == pytest.approx(90) and report.estimated_speedup == pytest.approx(2)
    assert report.verdict.message.startswith(f"Step 41 stalled for 6.00 s in {phase}; otherwise 2 devices run")
    assert report.verdict.kind == "compute"


def test_a_stall_that_the_other_rank_waits_out_in_its_next_step():
    report = recorded({**MODEL, "communication": once(6000, 41)}, {**MODEL, "hooks": once(6000)})
    assert (report.verdict.kind, report.stall.step, report.stall.phase) == ("compute", 41, "hooks")


@pytest.mark.parametrize(
    ("kind", "times", "settings"),
    [
        ("hooks", {"hooks": [0] * 49 + [3000]}, {}),
        ("input", {"data": once(6000)}, {}),
        ("communication", {"communication": once(6000, 63)}, {"accumulate_grad_batches": 64}),
    ],
)
def test_a_stall_that_recurs_or_is_bound_to_counts(kind, times, settings):
    report = recorded({**MODEL, **times}, {**MODEL, **times}, settings=settings)
    assert report.verdict.kind == kind and "stalled" not in report.verdict.message


def test_a_stall_that_hardly_moves_the_means_is_not_named():
    assert recorded({**MODEL, "hooks": once(100)}).stall is None


def test_any_times_give_one_sentence_and_sound_advice():
    rng = random.Random(0)
    for _ in range(400):
        ranks = [{name: rng.choice([0, 10 ** rng.uniform(-3, 3)]) for name in PHASES} for _ in range(rng.randint(1, 4))]
        mode = rng.choice(["dp", "ddp"]) if len(ranks) > 1 else "single"
        report = recorded(*ranks, mode=mode, steps=12, sent=rng.choice([0, 1e7]), products=rng.choice([0, 9]))
        verdict = report.verdict
        assert re.fullmatch(r"[^.]+(\.\d[^.]*)*\.", verdict.message) and str(report)
        assert all(remedy.gain > 1 for remedy in verdict.remedies)
        assert (verdict.rank is not None) == (verdict.kind == "straggler")
        assert verdict.kind != "compute" or (report.estimated_speedup or 2) > 1


def test_a_dp_gpu_that_waits_for_a_slower_one_inside_the_sum_is_waiting():
    verdict = recorded({"backward": 10, "communication": 31}, {"backward": 40}, mode="dp").verdict
    assert (verdict.kind, verdict.rank) == ("straggler", 1)
