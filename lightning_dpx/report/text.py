"""Reports as plain text."""

import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_dpx.report.phases import PHASES

_BAR = 24
_WIDTH = 100


def number(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def size(count: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= s), ("bytes", 1))
    return f"{number(count / scale)} {unit}"


def is_latency(traffic: Mapping[str, Any]) -> bool:
    """Whether a step sends so little that a rate would say nothing of the link."""
    return traffic["bytes"] < 64_000


def printable(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join(
            cell.ljust(w) if k in left else cell.rjust(w) for k, (cell, w) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    )


def headline(report: Mapping[str, Any]) -> str:
    devices = f"{report['devices']} device{'s' * (report['devices'] != 1)}"
    return (
        f"{printable(report['mode'])}, {devices}, global batch {report['global_batch']}: {number(report['step_ms'])} ms"
        f" a step, {number(report['samples_per_s'])} samples/s over {report['steps']:,} steps"
    )


def render(report: Mapping[str, Any]) -> str:
    step_ms, unseen = report["step_ms"], report.get("unseen", ())
    columns = {"median": report.get("median_ms"), "p95": report.get("p95_ms"), "host": report.get("host_phases_ms")}
    if since := report.get("since"):
        columns[f"from {since['step']:,}"] = {**since["phases_ms"], "step": since["step_ms"]}
    extra = {title: values for title, values in columns.items() if values}
    rows = [["phase", "mean ms", *extra, "share", ""]]
    for name in PHASES:
        if name in unseen:
            rows.append([name, "unseen", *[""] * (len(extra) + 2)])
        elif mean := report["phases_ms"].get(name, 0):
            share = min(1, mean / step_ms) if step_ms else 0
            cells = [number(values.get(name, 0)) for values in extra.values()]
            rows.append([name, number(mean), *cells, f"{share:.0%}", "#" * round(share * _BAR)])
    rows.append(["step", number(step_ms), *(number(values.get("step", step_ms)) for values in extra.values()), "", ""])
    lines = [
        f"DPX: {headline(report)}",
        *_status(report),
        "",
        table(rows, left=(0, len(rows[0]) - 1)),
        "",
        *_details(report),
    ]

    if (verdict := report["verdict"]) is None:
        lines.append(
            "No verdict: too few steps after warm-up. Train for at least 10 batches, or 25 if their times vary."
        )
    else:
        lines.append(wrapped(f"Verdict ({verdict['kind']}): {verdict['message']}", ""))
        lines += [wrapped(f"- {advice}", "  ") for advice in verdict["advice"]]
    for each in report.get("differences", ()):
        lines += ["", wrapped(f"Not one device's result ({each['cause']}): {each['message']}", "")]
    if folder := report.get("folder"):
        lines += ["", f"The report is in {printable(folder)}"]
    return "\n".join(lines)


def _status(report: Mapping[str, Any]) -> list[str]:
    if (status := report.get("status", "finished")) == "finished":
        return []
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(report.get("updated") or 0, 2**33)))
    why = [report["error"]] if report.get("error") else (report.get("stuck") or "").splitlines()
    return [f"Status: {printable(status)}, as of {when}", *map(printable, why)]


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        printable(text), _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _details(report: Mapping[str, Any]) -> list[str]:
    lines = []
    if (traffic := report.get("communication", {})).get("bytes"):
        rate = ", so its time is latency" if is_latency(traffic) else f" at {size(traffic.get('bytes_per_s', 0))}/s"
        lines.append(
            f"Communication: {size(traffic['bytes'])} a step{rate}; {number(traffic.get('hidden_ms', 0))} ms hidden,"
            f" {number(traffic.get('exposed_ms', 0))} ms exposed, {number(traffic.get('wait_ms', 0))} ms waiting"
        )
    if products := report.get("products_per_step"):
        lines.append(f"Hessian-vector products: {number(products)} a step")
    if noise_scale := report.get("noise_scale"):
        lines.append(f"Gradient noise scale: {number(noise_scale)} samples")
    if peak := report.get("peak_memory_bytes"):
        lines.append(f"Peak memory: {size(peak)}")
    if asides := [f"{printable(name)} {number(s)} s" for name, s in report.get("aside_s", {}).items() if s]:
        lines.append(f"Beside the steps: {', '.join(asides)}")
    return [*lines, ""] if lines else []


def changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[list[str]]:
    """A table of what has changed from run A to run B, phase by phase."""
    rows = [["phase", "A ms", "B ms", "change", ""]]
    pairs = [(name, a["phases_ms"].get(name, 0), b["phases_ms"].get(name, 0)) for name in PHASES]
    for name, before, after in [*pairs, ("step", a["step_ms"], b["step_ms"])]:
        if before or after:
            change = f"{'-' if after < before else '+'}{number(abs(after - before))}"
            rows.append(
                [name, number(before), number(after), change, f"{after / before - 1:+.0%}" if before else "new"]
            )
    return rows


def remarks(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """On the same two runs."""
    lines = []
    if a["samples_per_s"]:
        lines.append(f"B handles {b['samples_per_s'] / a['samples_per_s']:.2f}x the samples per second of A.")
    if a.get("workload") and b.get("workload") and a["workload"] != b["workload"]:
        lines.append("The runs differ in their model, data or precision, so that is no measure of scaling.")
    if a["global_batch"] != b["global_batch"]:
        lines.append(
            f"The global batches differ ({a['global_batch']} and {b['global_batch']}), so a step is not the same work"
            " in both: go by samples per second."
        )
    kinds = [printable(report["verdict"]["kind"]) if report["verdict"] else "none" for report in (a, b)]
    return [*lines, f"Verdict: {kinds[0]} in A, {kinds[1]} in B."]


def comparison(a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    return "\n".join([f"A: {headline(a)}", f"B: {headline(b)}", "", table(changes(a, b)), "", *remarks(a, b)])
