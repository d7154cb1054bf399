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

export function smallBar(phases, most, width) {
  return frame(width, 14, stack(phases, (ms) => (ms / most) * width, 0, 14, ""));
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

export function historyChart(history, first, width) {
  const { steps } = history;
  const at = (k) => Object.fromEntries(Object.entries(history.phases_ms).map(([name, values]) => [name, values[k]]));
  const sums = steps.map((_, k) => total(at(k)));
  // One stall must not flatten the rest, so the scale follows the usual steps and taller ones are cut off.
  const most = Math.min(Math.max(...sums), 3 * [...sums].sort((a, b) => a - b)[Math.floor(sums.length * 0.9)]) * 1.05;
  const [left, top, bottom, last] = [46, 22, 170, steps.at(-1)];
  const x = (step) => left + ((step - first) / (last - first)) * (width - left - 14);
  const y = (ms) => bottom - (Math.min(ms, most) / most) * (bottom - top);
  const columns = steps.map((step, k) => {
    const [from, phases] = [k ? steps[k - 1] : first, at(k)];
    const shown = NAMES.filter((name) => phases[name] > 0);
    const lines = shown.map((name) => `${name}: ${number(phases[name])} ms`);
    let base = 0;
    return el("g", { "data-tip": [`steps ${from + 1} to ${step}: ${number(sums[k])} ms`, ...lines].join("\n") },
      shown.map((name) => {
        const floor = y(base);
        base += phases[name];
        return el("rect", { x: x(from), width: x(step) - x(from), y: y(base), height: floor - y(base), fill: fill(name), "shape-rendering": "crispEdges" });
      }));
  });
  const marks = ticks(last, width / 100).filter((step) => step >= first && Number.isInteger(step));
  return frame(width, bottom + 38, yAxis(y, most, left, width - 14, "ms per step"), xAxis(x, marks, bottom, bottom, "step", width / 2), columns);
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
    ends.push({ ...line.at(-1), mode, text: `${mode.toUpperCase()} ${(line.at(-1).samples_per_s / base / fewest).toFixed(2)}×` });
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
