// The charts, as SVG of a given width.

import { el, number, percent } from "./dom.js";
import { NAMES, fill, ink } from "./phases.js";

const total = (phases) => NAMES.reduce((sum, name) => sum + (phases[name] ?? 0), 0);
const frame = (width, height, ...children) => el("svg", { width, height, role: "img" }, ...children);
const label = (x, y, text, anchor = "start", more = {}) => el("text", { x, y, "text-anchor": anchor, ...more }, text);

function ticks(most, count) {
  const rough = most / count || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.floor(most / step + 1e-9) + 1 }, (_, k) => +(k * step).toPrecision(6));
}

const tickText = (value) => value.toLocaleString("en-US", { maximumFractionDigits: 4 });

function xAxis(x, values, top, bottom, title, middle) {
  const marks = values.map((value) => [
    el("line", { class: "grid", x1: x(value), x2: x(value), y1: top, y2: bottom + 4 }),
    label(x(value), bottom + 17, tickText(value), "middle"),
  ]);
  return [...marks, label(middle, bottom + 33, title, "middle")];
}

function yAxis(y, most, left, right, title) {
  const marks = ticks(most, 4).map((value) => [
    el("line", { class: "grid", x1: left - 4, x2: right, y1: y(value), y2: y(value) }),
    label(left - 8, y(value) + 4, tickText(value), "end"),
  ]);
  return [...marks, label(0, 11, title)];
}

function block(name, x, y, width, height, tip, texts, ms) {
  const text = height >= 16 && texts.find((candidate) => candidate.length * 7 + 10 < width);
  return [
    el("rect", { class: "phase", x, y, width: Math.max(width, 0), height, fill: fill(name), "data-phase": name, "data-ms": ms, "data-tip": tip }),
    text ? label(x + width / 2, y + height / 2 + 4, text, "middle", { class: "inside", style: `fill:${ink(name)}` }) : null,
  ];
}

function stack(phases, x, y, height, owner) {
  const sum = total(phases);
  let start = 0;
  return NAMES.filter((name) => phases[name] > 0).map((name) => {
    const ms = phases[name];
    const figures = `${number(ms)} ms (${percent(ms / sum)})`;
    const texts = [`${name} ${figures}`, `${name} ${number(ms)}`, name];
    const from = x(start);
    start += ms;
    return block(name, from, y, x(start) - from, height, `${owner}${name}: ${figures}`, texts, ms);
  }).flat();
}

export function stepBar(phases, width) {
  const sum = total(phases);
  const x = (ms) => 6 + (ms / sum) * (width - 20);
  return frame(width, 84, xAxis(x, ticks(sum, width / 110), 0, 46, "ms", width / 2), stack(phases, x, 0, 46, ""));
}

export function smallBar(phases, most, width, height = 14) {
  return frame(width, height, stack(phases, (ms) => (ms / most) * width, 0, height, ""));
}

// A row for each rank. With many ranks the rows get thin, and only some are labelled.
function rankRows(ranks, slow, most, width, title, draw) {
  const pitch = Math.max(7, Math.min(46, Math.floor(190 / ranks.length)));
  const left = slow === null || slow === undefined ? 56 : 96;
  const x = (ms) => left + (ms / most) * (width - left - 14);
  const bottom = ranks.length * pitch + 4;
  const every = Math.ceil(14 / pitch);
  const slowRow = ranks.findIndex((rank) => rank.rank === slow);
  const rows = ranks.map((rank, k) => {
    const y = 4 + k * pitch;
    const height = pitch - (pitch > 12 ? 6 : 1);
    const named = k === slowRow || (k % every === 0 && (slowRow < 0 || Math.abs(k - slowRow) >= every));
    const text = `${k === slowRow ? "slow: " : ""}rank ${rank.rank}`;
    return el("g", { "data-rank": rank.rank, class: k === slowRow ? "slow" : null },
      named && label(left - 8, y + height / 2 + 4, text, "end"),
      draw(rank, x, y, height),
      k === slowRow && el("rect", { class: "outline", x: left - 1, y: y - 1, width: width - left - 12, height: height + 2 }));
  });
  return frame(width, bottom + 38, xAxis(x, ticks(most, width / 100), 0, bottom, title, (left + width) / 2), rows);
}

export function ranksChart(ranks, slow, width) {
  const most = Math.max(...ranks.map((rank) => total(rank.phases_ms)));
  return rankRows(ranks, slow, most, width, "ms per step", (rank, x, y, height) =>
    stack(rank.phases_ms, x, y, height, `rank ${rank.rank}, `));
}

export function timelineChart(ranks, slow, width) {
  const most = Math.max(...ranks.flatMap((rank) => rank.spans.map((span) => span[2])));
  const hides = ranks.some((rank) => rank.hidden.length);
  return rankRows(ranks, slow, most, width, "ms from the step's start", (rank, x, y, height) => {
    const strip = hides ? Math.max(2, height / 4) : 0;
    const piece = (name, title, start, end, top, size) => {
      const tip = `rank ${rank.rank}, ${title}: ${number(end - start)} ms, from ${number(start)} ms`;
      return block(name, x(start), top, x(end) - x(start), size, tip, [title, name], end - start);
    };
    return [
      rank.spans.map(([name, start, end]) => piece(name, name === "communication" ? "exposed communication" : name, start, end, y, height - strip)),
      rank.hidden.map(([start, end]) => piece("communication", "hidden communication", start, end, y + height - strip, strip)),
    ];
  });
}

// The axis of steps, which under a resumed run starts far from 0.
function stepAxis(first, last, left, right, bottom) {
  const x = (step) => left + ((step - first) / (last - first || 1)) * (right - left);
  const [, stride = 1] = ticks(last - first, (right - left) / 100);
  const marks = Array.from({ length: Math.floor(last / stride) - Math.ceil(first / stride) + 1 }, (_, k) => (Math.ceil(first / stride) + k) * stride);
  return [x, xAxis(x, marks.filter(Number.isInteger), bottom, bottom, "step", (left + right) / 2)];
}

const span = (from, to) => (Math.ceil(to) - Math.floor(from) > 1 ? `steps ${Math.floor(from)} to ${Math.ceil(to) - 1}` : `step ${Math.floor(from)}`);
const duration = (ms) => (ms >= 1000 ? `${number(ms / 1000)} s` : `${number(ms)} ms`);

export function historyChart(history, first, report, width) {
  const { steps } = history;
  const at = (k) => Object.fromEntries(Object.entries(history.phases_ms).map(([name, values]) => [name, values[k]]));
  const sums = steps.map((_, k) => total(at(k)));
  // One stall must not flatten the rest, so the scale follows the usual steps and taller ones are cut off.
  const usual = Math.max(sums.toSorted((a, b) => a - b)[Math.floor((sums.length - 1) * 0.9)], (report.since?.step_ms ?? 0) / 2);
  const most = Math.min(Math.max(...sums), 3 * usual) * 1.05;
  const [left, top, bottom] = [46, 40, 188];
  const [x, axis] = stepAxis(first, steps.at(-1), left, width - 14, bottom);
  const y = (ms) => bottom - (Math.min(ms, most) / most) * (bottom - top);
  const columns = steps.map((step, k) => {
    const [from, phases] = [k ? steps[k - 1] : first, at(k)];
    const shown = NAMES.filter((name) => phases[name] > 0);
    const lines = shown.map((name) => `${name}: ${number(phases[name])} ms`);
    let base = 0;
    return el("g", { "data-tip": [`${span(from, step)}: ${number(sums[k])} ms`, ...lines].join("\n") },
      shown.map((name) => {
        const floor = y(base);
        base += phases[name];
        return el("rect", { x: x(from), width: x(step) - x(from), y: y(base), height: floor - y(base), fill: fill(name), "shape-rendering": "crispEdges" });
      }));
  });
  // Every bar that is cut off or holds the stall has a mark, and the tallest say their value where there is room.
  const { stall, since } = report;
  const stalled = stall ? steps.findIndex((end) => end > stall.step - (report.status ? 0 : 1)) : -1;
  const taken = [];
  const marks = steps.map((_, k) => k).filter((k) => sums[k] > most || k === stalled).sort((a, b) => sums[b] - sums[a]).map((k) => {
    const middle = (x(k ? steps[k - 1] : first) + x(steps[k])) / 2;
    const text = k === stalled ? `stall of ${duration(stall.seconds * 1000)}` : duration(sums[k]);
    const hasRoom = taken.every((other) => Math.abs(other - middle) > 100) && taken.push(middle);
    return el("g", { class: "cut" }, el("path", { d: `M${middle - 5},${top - 2}h10l-5,-8z` }),
      hasRoom && label(Math.min(Math.max(middle, left + 44), width - 48), top - 14, text, "middle"));
  });
  const change = since && el("line", { class: "change", x1: x(since.step), x2: x(since.step), y1: top, y2: bottom });
  return frame(width, bottom + 38, yAxis(y, most, left, width - 14, "ms per step"), axis, columns, change, marks);
}

// A row for each rank and a column for each stretch of steps. Only lags are drawn, so a slow rank shows among hundreds.
export function rankMap(history, first, ranks, width) {
  const { steps, lag_percent: lags } = history;
  const pitch = Math.min(22, 256 / lags.length);
  const [left, top, right] = [70, 6, width - 150];
  const bottom = top + pitch * lags.length;
  const [x, axis] = stepAxis(first, steps.at(-1), left, right, bottom);
  const shade = (lag) => Math.min(1, 0.1 + lag / 45);
  const height = Math.max(pitch, 3);
  const cells = lags.flatMap((row, r) => row.map((lag, k) => ({ lag, r, k }))).filter(({ lag }) => lag >= 4).sort((a, b) => a.lag - b.lag);
  const rects = cells.map(({ lag, r, k }) => {
    const from = k ? steps[k - 1] : first;
    const tip = `rank ${ranks[r].rank}, ${span(from, steps[k])}: ${lag}% of the step longer`;
    return el("rect", { class: "lag", x: x(from), width: x(steps[k]) - x(from), y: top + (r + 0.5) * pitch - height / 2, height, opacity: shade(lag), "data-rank": ranks[r].rank, "data-tip": tip });
  });
  const weights = lags.map((row) => row.reduce((sum, lag) => sum + (lag >= 10 ? lag : 0), 0));
  const named = [];
  const middle = (r) => top + (r + 0.5) * pitch + 4;
  const isFree = (r) => named.every((other) => Math.abs(other - r) * pitch >= 14) && named.push(r);
  const worst = weights.map((_, r) => r).filter((r) => weights[r] > Math.max(...weights) / 3).sort((a, b) => weights[b] - weights[a]).slice(0, 4).filter(isFree);
  const plain = lags.map((_, r) => r).filter((r) => r % 2 ** Math.ceil(Math.log2(Math.max(1, 20 / pitch))) === 0).filter(isFree);
  const names = [...worst, ...plain].map((r) => label(left - 8, middle(r), `rank ${ranks[r].rank}`, "end", { class: worst.includes(r) && "worst" }));
  const key = [5, 20, 40].map((lag, k) => [
    el("rect", { class: "lag", x: right + 16, y: top + 14 * k, width: 14, height: 11, opacity: shade(lag) }),
    label(right + 36, top + 14 * k + 10, `${lag}% of the step`),
  ]);
  return frame(width, Math.max(bottom + 38, 54), el("rect", { class: "ground", x: left, y: top, width: right - left, height: bottom - top }), axis, rects, names, key);
}

// Points are [step, value]. `level` is a value to draw a dashed line at, with its text.
export function lineChart(points, width, title, level) {
  const values = points.map(([, value]) => value);
  const [least, most] = [Math.min(0, ...values), Math.max(0, ...values, level?.value ?? 0) * 1.08 || 1];
  const [left, top, bottom, right] = [56, 22, 150, width - 14];
  const [x, axis] = stepAxis(points[0][0], points.at(-1)[0], left + 6, right - 6, bottom);
  const y = (value) => bottom - ((value - least) / (most - least)) * (bottom - top);
  const path = points.map(([step, value], k) => `${k ? "L" : "M"}${x(step)},${y(value)}`).join("");
  const dots = points.map(([step, value]) => el("circle", { class: "dot ddp", cx: x(step), cy: y(value), r: 3.5, "data-value": value, "data-tip": `step ${step}: ${value.toPrecision(4)}` }));
  const line = level && [el("path", { class: "series ideal", d: `M${left},${y(level.value)}H${right}` }), label(right, y(level.value) - 5, level.text, "end")];
  return frame(width, bottom + 38, yAxis(y, most, left, right, title), axis, line, el("path", { class: "series ddp", d: path }), dots);
}

// Throughput against device count. Each point has `devices`, `samples_per_s`, `mode` and `tip`.
export function scalingChart(points, width, joined) {
  const fewest = Math.min(...points.map((point) => point.devices));
  const widest = Math.max(...points.map((point) => point.devices));
  const base = Math.max(...points.filter((point) => point.devices === fewest).map((point) => point.samples_per_s)) / fewest;
  const most = Math.max(base * widest, ...points.map((point) => point.samples_per_s)) * 1.08;
  const [left, top, bottom, right] = [64, 22, 210, width - 96];
  const x = (devices) => left + 24 + ((devices - fewest) / (widest - fewest || 1)) * (right - left - 24);
  const y = (speed) => bottom - (speed / most) * (bottom - top);
  const path = (line) => line.map((point, k) => `${k ? "L" : "M"}${x(point.devices)},${y(point.samples_per_s)}`).join("");
  const ideal = [fewest, widest].map((devices) => ({ devices, samples_per_s: base * devices }));
  const ends = [{ ...ideal[1], text: "ideal", mode: "ideal" }];
  const lines = ["dp", "ddp"].map((mode) => {
    const own = points.filter((point) => point.mode === mode);
    if (!own.length) return null;
    const line = [...points.filter((point) => point.devices === 1), ...own].sort((a, b) => a.devices - b.devices || a.samples_per_s - b.samples_per_s);
    const end = line.at(-1);
    if (end.devices > fewest) ends.push({ ...end, mode, text: `${mode.toUpperCase()} ${(end.samples_per_s / base / fewest).toFixed(2)}×` });
    return joined && el("path", { class: `series ${mode}`, d: path(line) });
  });
  let floor = -Infinity;
  const names = ends.sort((a, b) => b.samples_per_s - a.samples_per_s).map((end) => {
    floor = Math.max(y(end.samples_per_s) + 4, floor + 14);
    return label(x(end.devices) + 12, floor, end.text, "start", { class: `name ${end.mode}` });
  });
  const dots = points.map((point) => {
    const shared = { class: `dot ${point.mode === "dp" || point.mode === "ddp" ? point.mode : ""}`, "data-tip": point.tip, "data-speed": point.samples_per_s };
    const [cx, cy] = [x(point.devices), y(point.samples_per_s)];
    return point.mode === "dp" ? el("rect", { ...shared, x: cx - 5, y: cy - 5, width: 10, height: 10 }) : el("circle", { ...shared, cx, cy, r: 5.5 });
  });
  const counts = [...new Set(points.map((point) => point.devices))].sort((a, b) => a - b).filter((count, k, all) => !k || x(count) - x(all[k - 1]) > 14);
  return frame(width, bottom + 38, yAxis(y, most, left, right, "samples/s"), xAxis(x, counts, bottom, bottom, "devices", (left + right) / 2),
    el("path", { class: "series ideal", d: path(ideal) }), lines, names, dots);
}
