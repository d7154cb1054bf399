// The page's panels. `widths` holds the room for a chart in a full and in a half card.

import { historyChart, lineChart, rankMap, ranksChart, scalingChart, smallBar, stepBar, timelineChart } from "./charts.js";
import { card, date, el, number, percent, size, withCode } from "./dom.js";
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

const STATUS_TITLES = { failed: "The run has failed", stuck: "The run is stuck" };
const MOST_ROWS = 24;

function verdictPanel(report, basis) {
  const { verdict, status } = report;
  const cause = verdict?.kind === "straggler" ? `Rank ${verdict.rank} is slow in ${verdict.phase}` : (TITLES[verdict?.kind] ?? verdict?.kind);
  const text = [
    el("h1", {}, STATUS_TITLES[status] ?? cause ?? "No verdict yet", verdict && el("span", { class: "kind" }, verdict.kind)),
    status && el("div", { id: "status", class: "soft" }, `${status}, last updated ${date(report.updated)}`),
    (report.error || report.stuck) && el("pre", {}, report.error ?? report.stuck),
    el("p", {}, verdict?.message ?? "There are too few steps after warm-up."),
    verdict && el("ul", {}, verdict.advice.map((advice) => el("li", {}, withCode(advice)))),
  ];
  const which = report.since ? ` since step ${report.since.step}` : basis.step_ms === report.step_ms ? "" : ", stall aside";
  return banner(STATUS_TITLES[status] ? "bad" : !verdict ? "" : verdict.kind === "compute" ? "good" : "bad", text, [
    figure(number(basis.step_ms), `ms per step${which}`),
    figure(number(basis.samples_per_s), "samples/s"),
    report.estimated_speedup && figure(`${report.estimated_speedup.toFixed(1)}×`, "one device, estimated"),
  ]);
}

// Of many ranks, the slow one and an even spread of the others.
function someOf(ranks, slow) {
  const every = Math.ceil(ranks.length / MOST_ROWS);
  return ranks.filter((rank, k) => k % every === 0 || rank.rank === slow);
}

function asidePanel(report) {
  const names = { startup: "start-up", warmup: "warm-up", validation: "validation", checkpoint: "checkpoints" };
  const memory = report.settings?.device === "cuda" ? "peak memory of a GPU" : "peak memory of a process";
  return card("aside", "Beside the steps", null, el("div", { class: "figures" },
    figure(`${number((report.steps * report.step_ms) / 1000)} s`, "training steps"),
    Object.entries(report.aside_s ?? {}).map(([name, seconds]) => figure(`${number(seconds)} s`, names[name] ?? name)),
    report.peak_memory_bytes > 0 && figure(size(report.peak_memory_bytes), memory)));
}

function seriesPanels(report, widths) {
  const { noise_history: noise = [], curvature = {} } = report;
  const batch = report.global_batch * (report.settings?.accumulate_grad_batches ?? 1);
  const series = (id, title, note, points, ...rest) => points?.length > 0 && card(id, title, note, lineChart(points, widths.half, ...rest));
  return [
    series("noise", "Gradient noise scale", "a batch below it gains almost in full from being larger", noise, "samples", { value: batch, text: "this run's batch" }),
    series("sharpness", "Sharpness", "the Hessian's top eigenvalue, for the global batch", curvature.sharpness, "eigenvalue"),
    series("trace", "Hessian trace", "estimated from random probes", curvature.hessian_trace, "trace"),
  ];
}

function legend(report) {
  return el("div", { class: "legend" }, NAMES.filter((name) => report.phases_ms[name] > 0).map((name) => {
    const spread = report.p95_ms && !report.since && `median ${number(report.median_ms[name])} ms, 95th percentile ${number(report.p95_ms[name])} ms`;
    return el("span", { "data-phase": name, "data-tip": spread }, swatch(name), name, el("b", {}, number(report.phases_ms[name])));
  }), (report.unseen ?? []).map((name) => el("span", {}, `${name}: not seen under this strategy`)));
}

export function reportPanels(whole, basis, widths) {
  const report = { ...whole, ...whole.since };
  const { history, timeline, devices } = report;
  const slow = report.verdict?.rank;
  const traffic = report.communication;
  const setting = `${report.mode}, ${devices} device${devices > 1 ? "s" : ""}, global batch ${report.global_batch}`;
  const covered = `${report.steps.toLocaleString("en-US")} steps${whole.since ? ` since step ${whole.since.step}` : ""}`;
  const stall = basis.step_ms === report.step_ms ? "" : ", with the stall";
  const split = traffic?.bytes
    ? `on average ${number(traffic.hidden_ms)} ms of communication is hidden (thin bars) and ${number(traffic.exposed_ms)} ms exposed`
    : null;
  const some = report.ranks.length > MOST_ROWS ? `${someOf(report.ranks, slow).length} of ${report.ranks.length}` : null;
  const first = history?.first_step ?? report.warmup_steps;
  const hasCourse = history?.steps.length > 0;
  return [
    verdictPanel(whole, basis),
    report.differences?.length > 0 &&
      card("differences", "The result is not one device's", null,
        el("ul", {}, report.differences.map(({ cause, message }) => el("li", {}, el("b", {}, `${cause}: `), withCode(message))))),
    card("step", "One step", `mean of ${covered}${stall}${devices > 1 ? " and of all ranks, slow ones included" : ""}; ${setting}`,
      stepBar(report.phases_ms, widths.full), legend(report)),
    el("div", { class: "pair" },
      card("ranks", "Ranks side by side", some, ranksChart(someOf(report.ranks, slow), slow, widths.half)),
      hasCourse && card("history", "Over the course of training", null, historyChart(history, first, whole, widths.half))),
    hasCourse && history.lag_percent?.length > 1 &&
      card("map", "Ranks over time", "how much longer each has worked than the median rank", rankMap(history, first, report.ranks, widths.full)),
    card("timeline", timeline ? `Timeline of step ${timeline.step + (report.status ? 0 : 1)}` : "Timeline", split,
      timeline ? timelineChart(someOf(timeline.ranks, slow), slow, widths.full) : el("p", { class: "soft" }, "No step has been traced on all ranks yet.")),
    el("div", { class: "pair" }, asidePanel(whole), seriesPanels(report, widths)),
  ];
}

export function besidePanel(beside, report, nameOfA, nameOfB, widths) {
  const [heads, ...rows] = beside.changes;
  const most = Math.max(...[beside, report].map(({ phases_ms }) => Object.values(phases_ms).reduce((a, b) => a + b)));
  const bar = (title, { phases_ms }) => [el("div", { class: "soft" }, title), smallBar(phases_ms, most, widths.half, 30)];
  return card("beside", "Two runs side by side", null, el("div", { class: "pair" },
    el("div", {}, bar(`A: ${nameOfA}`, beside), bar(`B: ${nameOfB}`, report), beside.remarks.map((remark) => el("p", {}, remark))),
    table(heads, rows.map((row) => el("tr", {}, cells(...row))))));
}

// Only runs of the shown run's model and data can be set against it.
export function scalingPanel(runs, shown, widths) {
  const alike = runs.filter(({ report }) => shown?.workload && report.workload === shown.workload);
  if (new Set(alike.map(({ report }) => report.devices)).size < 2) return null;
  const points = alike.map(({ name, report }) => ({ ...report, tip: `${name}: ${number(report.samples_per_s)} samples/s at global batch ${report.global_batch}` }));
  const fewest = Math.min(...points.map((point) => point.devices));
  const note = `measured in ${alike.length} runs of this model and data; ratios are to the best on ${fewest === 1 ? "one device" : `${fewest} devices`}`;
  return card("scaling", "Throughput by device count", note, scalingChart(points, Math.min(widths.full, 760), false));
}

export function scanPanels(scan, doubt, widths) {
  const { best } = scan;
  const studies = [["strong", "Strong scaling", "the global batch stays fixed"], ["weak", "Weak scaling", "the per-device batch stays fixed"]];
  const text = best
    ? [
        el("h1", {}, `Fastest on ${best.devices === 1 ? "one device" : `${best.devices} devices with ${best.mode.toUpperCase()}`}`, el("span", { class: "kind" }, "scan")),
        el("p", {}, `Measured on ${scan.script}. The line to paste:`),
        el("code", { class: "paste" }, best.line),
        scan.runs.some((run) => run.trusted === false) && el("p", { class: "error" }, `? ${doubt}`),
      ]
    : [el("h1", {}, "No trial finished")];
  const cards = studies.map(([scaling, title, note]) => {
    const runs = scan.runs.filter((run) => run.scaling === scaling);
    const points = runs.filter((run) => run.status === "ok").map((run) => ({ ...run, tip: `${run.devices} × ${run.mode}: ${number(run.samples_per_s)} samples/s` }));
    const rows = runs.map((run) => el("tr", {}, cells(run.devices, run.mode, run.global_batch ?? ""),
      run.status === "ok"
        ? cells(number(run.samples_per_s), run.trials ? `${number(run.trials[0])} to ${number(run.trials.at(-1))}` : "",
            ...(run.speedup ? [`${run.speedup.toFixed(2)}×`, percent(run.efficiency)].map((text) => text + (run.trusted === false ? "?" : "")) : ["", ""]), run.verdict ?? "")
        : el("td", { colspan: 5, class: "error", "data-tip": run.error }, run.status)));
    return card(scaling, title, note, points.length > 0 && scalingChart(points, widths.half, true),
      table(["devices", "mode", "batch", "samples/s", "range", "speed-up", "efficiency", "verdict"], rows));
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
