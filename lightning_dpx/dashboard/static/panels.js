// The page's panels. `widths` holds the room for a chart in a full and in a half card.

import { historyChart, ranksChart, scalingChart, smallBar, stepBar, timelineChart } from "./charts.js";
import { card, el, number, percent, withCode } from "./dom.js";
import { NAMES, swatch } from "./phases.js";

const TITLES = {
  input: "Waiting for data",
  overhead: "Overhead outweighs the model",
  compute: "The model takes the time",
  curvature: "Second derivatives take the time",
  communication: "Exchanging gradients takes the time",
  optimizer: "The optimizer takes the time",
  hooks: "Callbacks and logging take the time",
};

const figure = (value, unit) => el("div", { class: "figure" }, el("b", {}, value), unit);
const table = (heads, rows) =>
  el("div", { class: "scroll" }, el("table", {}, el("thead", {}, el("tr", {}, heads.map((head) => el("th", {}, head)))), el("tbody", {}, rows)));
const cells = (...values) => values.map((value) => el("td", {}, value));
const banner = (tone, text, figures) => el("section", { id: "verdict", class: `card ${tone}` }, el("div", {}, text), el("div", { class: "figures" }, figures));

function verdictPanel(report) {
  const { verdict } = report;
  const title = verdict?.kind === "straggler" ? `Rank ${verdict.rank} is slow in ${verdict.phase}` : TITLES[verdict?.kind];
  const text = verdict
    ? [
        el("h1", {}, title ?? verdict.kind, el("span", { class: "kind" }, verdict.kind)),
        el("p", {}, verdict.message),
        el("ul", {}, verdict.advice.map((advice) => el("li", {}, withCode(advice)))),
      ]
    : [el("h1", {}, "No verdict yet"), el("p", {}, "There are too few steps after warm-up.")];
  return banner(!verdict ? "" : verdict.kind === "compute" ? "good" : "bad", text, [
    figure(number(report.step_ms), "ms per step"),
    figure(number(report.samples_per_s), "samples/s"),
    report.estimated_speedup && figure(`${report.estimated_speedup.toFixed(1)}×`, "one device, estimated"),
  ]);
}

function legend(report) {
  return el("div", { class: "legend" }, NAMES.filter((name) => report.phases_ms[name] > 0).map((name) => {
    const spread = report.p95_ms && `median ${number(report.median_ms[name])} ms, 95th percentile ${number(report.p95_ms[name])} ms`;
    return el("span", { "data-phase": name, "data-tip": spread }, swatch(name), name, el("b", {}, number(report.phases_ms[name])));
  }), (report.unseen ?? []).map((name) => el("span", {}, `${name}: not seen under this strategy`)));
}

export function reportPanels(report, widths) {
  const slow = report.verdict?.rank;
  const traffic = report.communication;
  const setting = `${report.mode}, ${report.devices} device${report.devices > 1 ? "s" : ""}, global batch ${report.global_batch}`;
  const split = traffic?.bytes
    ? `on average ${number(traffic.hidden_ms)} ms of communication is hidden (thin bars) and ${number(traffic.exposed_ms)} ms exposed`
    : null;
  return [
    verdictPanel(report),
    report.differences?.length > 0 &&
      card("differences", "The result is not one device's", null,
        el("ul", {}, report.differences.map(({ cause, message }) => el("li", {}, el("b", {}, `${cause}: `), withCode(message))))),
    card("step", "One step", `mean of ${report.steps.toLocaleString("en-US")} steps; ${setting}`, stepBar(report.phases_ms, widths.full), legend(report)),
    el("div", { class: "pair" },
      card("ranks", "Ranks side by side", null, ranksChart(report.ranks, slow, widths.half)),
      report.history?.steps.length > 0 && card("history", "Over the course of training", null, historyChart(report.history, report.warmup_steps, widths.half))),
    report.timeline && card("timeline", `Timeline of step ${report.timeline.step + 1}`, split, timelineChart(report.timeline.ranks, slow, widths.full)),
  ];
}

export function comparisonPanels(runs, selected, select, widths) {
  const good = runs.filter((run) => run.report);
  if (runs.filter((run) => !run.scan).length < 2) return [];
  const most = Math.max(...good.map((run) => run.report.step_ms));
  const rows = runs.filter((run) => !run.scan).map(({ name, report, error }) =>
    el("tr", { class: name === selected ? "run selected" : "run", click: () => select(name) },
      el("td", { class: "name", "data-tip": name }, name),
      report
        ? cells(`${report.devices} ${report.mode}`, report.global_batch, number(report.samples_per_s), report.kind ?? "", smallBar(report.phases_ms, most, Math.max(60, widths.half - 450)))
        : el("td", { colspan: 5, class: "error", "data-tip": error }, "cannot be read")));
  const points = good.map(({ name, report }) => ({ ...report, tip: `${name}: ${number(report.samples_per_s)} samples/s at global batch ${report.global_batch}` }));
  return [
    el("div", { class: "pair" },
      card("runs", "All runs", "click one to open it", table(["run", "devices", "batch", "samples/s", "verdict", "step"], rows)),
      good.length > 0 && card("scaling", "Throughput by device count", "ideal: the best run on the fewest devices, scaled", scalingChart(points, widths.half, false))),
  ];
}

export function scanPanels(scan, widths) {
  const { best } = scan;
  const studies = [["strong", "Strong scaling", "the global batch stays fixed"], ["weak", "Weak scaling", "the per-device batch stays fixed"]];
  const text = best
    ? [
        el("h1", {}, `Fastest on ${best.devices === 1 ? "one device" : `${best.devices} devices with ${best.mode.toUpperCase()}`}`, el("span", { class: "kind" }, "scan")),
        el("p", {}, `Measured on ${scan.script}. The line to paste:`),
        el("code", { class: "paste" }, best.line),
      ]
    : [el("h1", {}, "No trial finished")];
  const cards = studies.map(([scaling, title, note]) => {
    const runs = scan.runs.filter((run) => run.scaling === scaling);
    const points = runs.filter((run) => run.status === "ok").map((run) => ({ ...run, tip: `${run.devices} × ${run.mode}: ${number(run.samples_per_s)} samples/s` }));
    const rows = runs.map((run) => el("tr", {}, cells(run.devices, run.mode, run.global_batch ?? ""),
      run.status === "ok"
        ? cells(number(run.samples_per_s), run.speedup ? `${run.speedup.toFixed(2)}×` : "", run.speedup ? percent(run.efficiency) : "", run.verdict ?? "")
        : el("td", { colspan: 4, class: "error", "data-tip": run.error }, run.status)));
    return card(scaling, title, note, points.length > 0 && scalingChart(points, widths.half, true),
      table(["devices", "mode", "batch", "samples/s", "speed-up", "efficiency", "verdict"], rows));
  });
  return [banner(best ? "good" : "bad", text, best ? [figure(number(best.samples_per_s), "samples/s")] : []), el("div", { class: "pair" }, cards)];
}

export const problemPanel = (message) => banner("bad", [el("h1", {}, "This run cannot be shown"), el("p", {}, message)], []);

export const emptyPanel = () =>
  banner("", [
    el("h1", {}, "No DPX runs here yet"),
    el("p", {}, "Train with a logger that writes under this log directory, and the run appears after its first steps:"),
    el("code", { class: "paste" }, "Trainer(strategy=DPXStrategy())  # or, with any strategy: callbacks=[PhaseMonitor()]"),
  ], []);
