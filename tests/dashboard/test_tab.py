from pathlib import Path

import pytest
from board import dpx_tab, tensorboard
from harness import Net, run, samples
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from recorded import recorded

from lightning_dpx.report.model import Report, write_json
from lightning_dpx.report.scaling import best_setting, with_speedups

HOSTILE = "<img src=x onerror=alert(1)> & #1?"


def train(name, mode):
    def job(on):
        logger = TensorBoardLogger(".", version=name)
        on.fit(Net(), on.loader(samples(400)), logger=logger)

    run(job, mode)
    return Report.load(Path("lightning_logs", name))


def drawn(tab, selector):
    blocks = tab.locator(f"{selector} rect.phase")
    return blocks.evaluate_all("all => all.map(r => [r.dataset.phase, +r.dataset.ms, r.width.baseVal.value])")


@pytest.mark.parametrize("fast_loader", ["true", "false"])
def test_the_tab_draws_a_real_runs_report(fast_loader):
    report = train(HOSTILE, "ddp")
    with tensorboard("lightning_logs", f"--load_fast={fast_loader}") as url, dpx_tab(url) as (page, tab):
        expect(page.get_by_role("tab", name="DPX")).to_be_visible()
        expect(tab.locator("#verdict p")).to_have_text(report.verdict.message)
        expect(tab.locator("#verdict li")).to_have_text([advice.replace("`", "") for advice in report.verdict.advice])
        expect(tab.locator("option")).to_have_text([HOSTILE])
        expect(tab.locator("img")).to_have_count(0)

        charts = {"#step": report, **{f"#ranks [data-rank='{rank.rank}']": rank for rank in report.ranks}}
        for selector, figures in charts.items():
            names, times, widths = zip(*drawn(tab, selector))
            assert dict(zip(names, times)) == {name: ms for name, ms in figures.phases_ms.items() if ms}
            assert [w / sum(widths) for w in widths] == pytest.approx([ms / sum(times) for ms in times], abs=1e-4)
        spans = [end - start for _, start, end in report.timeline.ranks[1].spans]
        assert [ms for _, ms, _ in drawn(tab, "#timeline [data-rank='1']")] == pytest.approx(spans)
        expect(tab.locator("#history g[data-tip]")).to_have_count(len(report.history.steps))

        tab.locator("#step rect[data-phase=forward]").hover()
        expect(tab.locator("#tip")).to_contain_text(f"forward: {report.phases_ms['forward']:.2f} ms")


def test_it_starts_empty_follows_new_runs_and_shrugs_off_damaged_ones():
    Path("lightning_logs").mkdir()
    with tensorboard("lightning_logs") as url, dpx_tab(url, "dark") as (_, tab):
        expect(tab.locator("#verdict")).to_contain_text("Trainer(strategy=DPXStrategy())")
        expect(tab.locator("html")).to_have_class("dark")
        report = train("real", "dp")
        write_json({"format": 1}, "lightning_logs/broken/dpx/report.json")
        expect(tab.locator("#runs tbody tr")).to_have_count(2, timeout=15_000)
        expect(tab.locator("#verdict p")).to_have_text(report.verdict.message)
        tab.locator("select").select_option("broken")
        expect(tab.locator("#verdict")).to_contain_text("not a whole DPX report")


def test_many_ranks_many_runs_and_a_scan():
    for k in range(50):
        write_json(recorded(*[{"forward": 10 + k}] * (1 + k % 4)), f"logs/version_{k}/dpx/report.json")
    ranks = [{"forward": 10, "communication": 31}] * 64
    ranks[41] = {"forward": 40, "communication": 1}
    write_json(recorded(*ranks), "logs/wide/dpx/report.json")
    trials = [(1, "single", 100), (2, "dp", 120), (2, "ddp", 190), (4, "ddp", None)]
    runs = with_speedups(
        [
            {
                "scaling": "strong",
                "devices": d,
                "mode": m,
                "samples_per_s": s,
                "global_batch": 8,
                "status": "ok" if s else "hung",
            }
            for d, m, s in trials
        ]
    )
    scan = {"format": 1, "script": HOSTILE, "runs": runs, "best": best_setting(runs, {"batch": "global"})}
    write_json(scan, "logs/dpx_scans/train.json")
    with tensorboard("logs") as url, dpx_tab(url) as (_, tab):
        expect(tab.locator(".paste")).to_have_text(
            'Trainer(devices=2, strategy=DPXStrategy(mode="ddp", batch="global"))'
        )
        assert tab.locator("#strong .dot").evaluate_all("all => all.map(d => +d.dataset.speed)") == [100, 120, 190]
        expect(tab.locator("#strong")).to_contain_text("DDP 1.90×")
        expect(tab.locator("#strong .error")).to_have_text("hung")
        expect(tab.locator("#scaling .dot")).to_have_count(51)
        tab.locator("#runs tr", has_text="wide").click()
        expect(tab.locator("h1")).to_contain_text("Rank 41 is slow in forward")
        expect(tab.locator("#ranks .slow")).to_contain_text("slow: rank 41")
        assert tab.locator("#ranks").bounding_box()["height"] < 600
