import random
import re

import numpy as np
import pytest
from recorded import recorded

from lightning_dpx.report.phases import KIND_OF_PHASE, PHASES
from lightning_dpx.report.scaling import of_trials, render_scan, with_speedups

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


def test_the_verdict_and_the_table_give_one_figure_for_waiting():
    report = recorded({"forward": [10, 70], "communication": [51, 1]}, {"forward": [60, 10], "communication": [1, 61]})
    assert f"{report.phases_ms['wait'] / report.step_ms:.0%} of each" in report.verdict.message


def test_advice_names_rank_zeros_slow_hook_and_the_curvature_monitor():
    slow, fast = {**MODEL, "hooks": 30, "communication": 1}, {**MODEL, "communication": 31}
    assert (
        "`Plots.on_train_batch_end`"
        in recorded(slow, fast, slowest_hook=["Plots.on_train_batch_end", 29]).verdict.advice[0]
    )
    assert "Plots" not in recorded(fast, slow, slowest_hook=["Plots.on_train_batch_end", 29]).verdict.advice[0]
    watched = recorded({**MODEL, "hvp": 90}, curvature={"sharpness": [[0, 1.0]]})
    assert "every_n_steps" in watched.verdict.advice[0]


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
    assert report.verdict.message.startswith(f"Step 40 stalled for 6.00 s in {phase}; otherwise 2 devices run")
    assert report.verdict.kind == "compute"


def test_a_stall_that_the_other_rank_waits_out_in_its_next_step():
    report = recorded({**MODEL, "communication": once(6000, 41)}, {**MODEL, "hooks": once(6000)})
    assert (report.verdict.kind, report.stall.step, report.stall.phase) == ("compute", 40, "hooks")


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


def turning(before, after, at, steps):
    return [before] * at + [after] * (steps - at)


@pytest.mark.parametrize("slower", [2, 1.6])
def test_a_rank_that_turns_slow_after_a_minute_is_named_within_seconds(slower):
    steps, extra = 2000 + 60, 20 * (slower - 1)
    fast = {**MODEL, "communication": turning(1, 1 + 1.5 * extra, 2000, steps)}
    slow = {
        "forward": turning(10, 10 * slower, 2000, steps),
        "backward": turning(20, 20 * slower, 2000, steps),
        "communication": 1,
    }
    report = recorded(fast, slow, steps=steps)
    assert (report.verdict.kind, report.verdict.rank, report.verdict.phase) == ("straggler", 1, "backward")
    assert 1998 <= report.verdict.since_step <= 2002 and "the steps went from 31.0 to" in report.verdict.message
    assert report.step_ms < 32 and f"from {report.verdict.since_step:,}" in str(report)


def test_steps_that_become_slow_near_the_end_and_a_change_that_is_undone():
    late = recorded({"forward": 24, "data": turning(0, 376, 3000, 3012)}, steps=3012).verdict
    assert late.kind == "input" and 2998 <= late.since_step <= 3000 and "healthy" not in late.message
    passing = recorded({"forward": 24, "data": [0] * 300 + [100] * 100 + [0] * 200}, steps=600).verdict
    assert passing.kind == "compute" and 398 <= passing.since_step <= 402


def test_a_slow_drift_is_a_change_too():
    verdict = recorded({"forward": 50, "hooks": [step / 40 for step in range(4000)]}, steps=4000).verdict
    assert verdict.kind == "hooks" and verdict.since_step > 1000


@pytest.mark.parametrize("seed", range(8))
def test_noise_stalls_and_cycles_are_no_change(seed):
    rng = random.Random(seed)
    times = [
        30 * rng.lognormvariate(0, [0.05, 0.5][seed % 2]) + 2000 * (step % 400 == 399) + 40 * (step % 4 == 3)
        for step in range(2000)
    ]
    assert recorded({"forward": times}, steps=2000).verdict.since_step is None


def test_one_of_64_ranks_that_costs_the_rest_a_fifth():
    ranks = [{"forward": 78, "communication": 22}] * 64
    ranks[17] = {"forward": 97, "communication": 3}
    assert (recorded(*ranks).verdict.kind, recorded(*ranks).verdict.rank) == ("straggler", 17)


def test_tiny_messages_are_latency_and_a_few_noisy_steps_get_no_verdict():
    report = recorded(*[{"forward": 1, "communication": 4}] * 2, sent=16)
    assert "latency" in report.verdict.message and "B/s" not in str(report) and "bytes/s" not in str(report)
    assert recorded({"forward": [5] * 5 + [5, 80, 10, 60, 7, 90, 20]}, steps=12).verdict is None
    assert recorded({"forward": [5] * 5 + [30, 31, 29, 30, 33, 30, 28]}, steps=12).verdict.kind == "compute"


def test_cpu_devices_are_set_against_one_with_all_the_cores():
    shared = {"cores": 2, "threads": 1, "threads_alone": 2}
    busy = recorded(MODEL, MODEL, settings=shared, cpu_ms=30)
    assert busy.estimated_speedup is None and "dpx scan" in busy.verdict.message
    assert "healthy" not in busy.verdict.message and not busy.verdict.advice
    assert recorded(MODEL, MODEL, settings=shared, cpu_ms=1).estimated_speedup == pytest.approx(2, rel=0.02)
    assert recorded(MODEL, MODEL, settings=shared | {"threads_alone": 1}, cpu_ms=30).estimated_speedup == 2
    assert (
        "4 devices" in recorded(MODEL, MODEL, settings={"cores": 4, "threads": 1, "threads_alone": 1}).verdict.advice[0]
    )
    slow = recorded(*[{**MODEL, "communication": 60}] * 2, settings=shared, cpu_ms=30)
    assert "`devices=1`: expect at least 1.5×" in " ".join(slow.verdict.advice)


def test_a_scan_doubts_what_a_busy_machine_gave_and_a_loser_is_not_compute():
    def setting(devices, *speeds):
        phases = {"forward": 9, "communication": 1}
        same = {
            "scaling": "strong",
            "devices": devices,
            "mode": "ddp",
            "status": "ok",
            "global_batch": 8,
            "step_ms": 10,
        }
        return of_trials(
            [{**same, "samples_per_s": speed, "verdict": "compute", "phases_ms": phases} for speed in speeds]
        )

    def scanned(*runs):
        return render_scan({"runs": with_speedups(list(runs)), "best": None})

    steady = scanned(setting(1, 100, 104), setting(2, 90, 40, 92))
    assert "40.0 to 92.0" in steady and "0.87x " in steady and "overhead" in steady and "?" not in steady
    for busy in (
        scanned(setting(1, 10, 11), setting(2, 170, 171)),
        scanned(setting(1, 100, 60, 80, 130), setting(2, 170, 171)),
    ):
        assert "%?" in busy and "cannot be trusted" in busy


def test_steps_that_vary_at_random_show_no_change():
    for seed in range(60):
        times = np.random.default_rng(seed).lognormal(np.log(200), 0.4, 65)
        assert not recorded({"forward": times}, steps=65).verdict.since_step, seed
