import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from board import dpx_tab, tensorboard
from harness import ROOT, Net, run, samples
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from recorded import recorded

from lightning_dpx.compat.tensorboard import log_directories
from lightning_dpx.dashboard import runs
from lightning_dpx.report.model import Report, write_json
from lightning_dpx.report.scaling import best_setting, with_speedups

HOSTILE = "<img src=x onerror=alert(1)> & #1?"


def train(name, mode, cuda=False):
    def job(on):
        logger = TensorBoardLogger(".", version=name)
        on.fit(Net(), on.loader(samples(400)), logger=logger)

    run(job, mode, cuda=cuda)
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
        tab.locator("select").first.select_option("real")
        expect(tab.locator("#verdict p")).to_have_text(report.verdict.message)
        tab.locator("select").first.select_option("broken")
        expect(tab.locator("#verdict")).to_contain_text("not a whole DPX report")


def test_many_ranks_many_runs_and_a_scan():
    for k in range(50):
        report = recorded(*[{"forward": 10 + k}] * (1 + k % 4), workload=f"model-{k % 5}", started=k, updated=k + 1)
        write_json(report, f"logs/sweeps/a-rather-long-name-of-an-experiment/version_{k}/dpx/report.json")
    Path("logs/bare").mkdir()
    Path("logs/bare/events.out.tfevents.1.host").touch()
    os.utime("logs/bare/events.out.tfevents.1.host", (0, 0))
    ranks = [{"forward": 10, "communication": 31}] * 256
    ranks[41] = {"forward": 40, "communication": 1}
    write_json(recorded(*ranks), "logs/wide/dpx/report.json")
    trials = [(1, "single", 100), (2, "dp", 120), (2, "ddp", 190), (4, "ddp", None)]
    results = with_speedups(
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
    scan = {"format": 1, "script": HOSTILE, "runs": results, "best": best_setting(results, {"batch": "global"})}
    write_json(scan, "logs/dpx_scans/train.json")
    with tensorboard("logs") as url, dpx_tab(url) as (_, tab):
        expect(tab.locator(".paste")).to_have_text(
            'Trainer(devices=2, strategy=DPXStrategy(mode="ddp", batch="global"))'
        )
        assert tab.locator("#strong .dot").evaluate_all("all => all.map(d => +d.dataset.speed)") == [100, 120, 190]
        expect(tab.locator("#strong")).to_contain_text("DDP 1.90×")
        expect(tab.locator("#strong .error")).to_have_text("hung")
        expect(tab.locator("#scaling")).to_have_count(0)
        names = tab.locator("#runs td.name")
        assert len(set(names.all_inner_texts())) == 53
        assert names.evaluate_all("all => all.every(cell => cell.scrollWidth <= cell.clientWidth)")
        expect(tab.locator("#runs tr", has_text="bare")).to_contain_text("It has no DPX report")
        tab.get_by_role("searchbox").fill("version_4 sweeps")
        tab.get_by_role("button", name="samples/s").click()
        assert [name.rpartition("_")[2] for name in names.all_inner_texts()][:3] == ["48", "44", "40"]
        names.first.click()
        expect(tab.locator("#scaling .dot")).to_have_count(10)  # of the fifty, those of the same model
        tab.get_by_role("searchbox").fill("")
        tab.locator("#runs tr", has_text="wide").click()
        expect(tab.locator("h1")).to_contain_text("Rank 41 is slow in forward")
        expect(tab.locator("#ranks .slow")).to_contain_text("slow: rank 41")
        assert tab.locator("#ranks").bounding_box()["height"] < 600
        expect(tab.locator("#map .worst")).to_have_text("rank 41")
        assert set(tab.locator("#map .lag[data-rank]").evaluate_all("all => all.map(r => r.dataset.rank)")) == {"41"}
        assert tab.locator("#map").bounding_box()["height"] < 400
        expect(tab.locator("#verdict p")).to_contain_text("the other ranks spend 73%")
        expect(tab.locator("#step h2")).to_contain_text("of all ranks, slow ones included")


def test_nothing_moves_unless_the_user_moves_it():
    def write(name, ms, **more):
        write_json(recorded({"forward": ms}, status="running", **more), f"logs/{name}/dpx/report.json")

    write("a & b", 10, started=1, updated=1)
    write("newest", 20, started=2, updated=2)
    write_json(
        recorded({"forward": [24] * 60 + [4024] + [24] * 44}, updated=1, started=0), "logs/stalled/dpx/report.json"
    )
    with tensorboard("logs") as url, dpx_tab(url, may_fail=True) as (page, tab):
        menu, step = tab.get_by_label("Run", exact=False).first, tab.locator("#verdict .figure").first
        expect(step).to_contain_text("20.0")
        menu.focus()
        menu.evaluate("menu => (window.kept = menu.options[0])")
        order = tab.locator("#runs td.name").all_inner_texts()
        write("newest", 21, started=2, updated=3)
        write("a & b", 11, started=1, updated=4)
        expect(step).to_contain_text("21.0", timeout=15_000)
        expect(menu).to_be_focused()
        assert menu.evaluate("menu => window.kept === menu.options[0]")
        assert tab.locator("#runs td.name").all_inner_texts() == order
        expect(tab.locator("#timeline")).to_be_visible()

        menu.select_option(label="a & b")
        tab.get_by_label("Compare with").select_option(label="newest")
        expect(tab.locator("#beside tr", has_text="forward")).to_have_text("forward21.011.0-10.0-48%")
        address = page.url
        for go in (page.reload, lambda: (page.goto("about:blank"), page.goto(address))):
            go()
            expect(tab.locator("#beside")).to_contain_text("B: a & b", timeout=15_000)

        menu.select_option(label="stalled")
        expect(tab.locator("#history .cut")).to_have_text("stall of 4.00 s")
        expect(step).to_have_text("24.0ms per step, stall aside")
        url.stop()
        expect(tab.locator("#notice")).to_contain_text("does not answer", timeout=15_000)
        menu.select_option(label="newest")
        expect(tab.locator("#verdict")).to_contain_text("could not be fetched")
        expect(tab.locator("#step")).to_have_count(0)


def test_a_remote_folder_with_the_files_of_the_first_release():
    shutil.copytree(ROOT / "tests/format-1", "served/logs")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        with tensorboard(f"http://127.0.0.1:{server.server_port}/logs/") as url, dpx_tab(url) as (_, tab):
            tab.locator("#runs tr", has_text="dpx_scans").click()
            expect(tab.locator("#strong .dot")).to_have_count(3)
            for name in ("ddp", "dp", "single"):
                tab.locator("select").first.select_option(name)
                expect(tab.locator("#verdict p")).to_have_text(Report.load(f"served/logs/{name}").verdict.message)
                assert drawn(tab, "#timeline") and drawn(tab, "#step")
                expect(tab.locator("#aside")).to_contain_text("peak memory")
    finally:
        server.shutdown()
        server.server_close()


def test_it_lists_the_folders_that_tensorboard_does(tmp_path):
    def names(logdir=None, spec=""):
        roots = log_directories(SimpleNamespace(logdir=logdir, flags=SimpleNamespace(logdir_spec=spec)))
        return sorted(run["name"] for run in runs.summaries(runs.find(roots)) if "report" in run)

    for folder in ("logs/a/dpx", "logs/a/dpx/earlier_1", os.fsdecode(b"logs/caf\xe9/dpx"), "c:d/e/dpx"):
        write_json(recorded({"forward": 1}), f"{folder}/report.json")
    Path("logs/latest").symlink_to("a")
    Path("logs/a/circle").symlink_to("..")
    expected = ["a", "a (earlier 1)", "caf\ufffd", "latest", "latest (earlier 1)"]
    assert names("logs") == names(f"file://{tmp_path}/logs") == expected
    assert names(spec=f"{tmp_path}/c:d,named:{tmp_path}/c:d/e") == ["e", "named/."]
    with tensorboard(None, f"--logdir_spec={tmp_path}/logs") as url, dpx_tab(url) as (_, tab):
        tab.locator("select").first.select_option(label="caf\ufffd")
        expect(tab.locator("#runs .selected")).to_contain_text("caf")
        expect(tab.locator("#step")).to_be_visible()


@pytest.mark.gpu
def test_a_report_from_gpus():
    report = train("on gpus", "ddp", cuda=True)
    with tensorboard("lightning_logs") as url, dpx_tab(url) as (_, tab):
        assert {name: ms for name, ms, _ in drawn(tab, "#step")} == {k: ms for k, ms in report.phases_ms.items() if ms}
        expect(tab.locator("#aside")).to_contain_text("peak memory of a GPU")
        expect(tab.locator("#timeline [data-rank]")).to_have_count(2)
