// The DPX tab: fetches the runs, follows TensorBoard's theme, and redraws what has changed.

import { el, installTooltip } from "./dom.js";
import { besidePanel, emptyPanel, problemPanel, reportPanels, scalingPanel, scanPanels } from "./panels.js";
import { hatch } from "./phases.js";
import { RunList, RunMenu } from "./runs.js";

const POLL_MS = 3000;
// The chosen runs stand in the address, after TensorBoard's own `#dpx`.
const KEYS = { chosen: "dpxRun", beside: "dpxBeside" };
const state = { runs: [], chosen: null, beside: null, run: null, signature: null, request: 0 };

const here = (path) => new URL(path, import.meta.url);
const get = async (path) => (await fetch(here(path))).json();

const menu = new RunMenu("Run", (id) => choose({ chosen: id }));
const besideMenu = new RunMenu("Compare with", (id) => choose({ beside: id || null }), "no other");
const list = new RunList((id) => choose({ chosen: id }).then(() => scrollTo(0, 0)));
const notice = el("div", { id: "notice", role: "alert", hidden: "" });
const [panels, scaling] = [el("div", { class: "stack" }), el("div", { class: "stack" })];
const page = el("main", {}, el("div", { class: "bar" }, menu.node, besideMenu.node), notice, panels, list.node, scaling);

function readAddress() {
  const fields = new URLSearchParams(parent.location.hash.slice(1));
  for (const [name, key] of Object.entries(KEYS)) state[name] = fields.get(key) ?? (name === "chosen" ? state.chosen : null);
}

function writeAddress() {
  const others = parent.location.hash.slice(1).split("&").filter((field) => !Object.values(KEYS).includes(field.split("=")[0]));
  const own = Object.entries(KEYS).filter(([name]) => state[name]).map(([name, key]) => `${key}=${encodeURIComponent(state[name])}`);
  parent.history.replaceState(parent.history.state, "", `#${[...others, ...own].join("&")}`);
}

function tell(text) {
  notice.hidden = !text;
  if (notice.textContent !== text) notice.textContent = text;
}

async function choose(choice) {
  Object.assign(state, choice);
  writeAddress();
  await refresh();
}

async function refresh() {
  const request = ++state.request;
  let listing;
  try {
    listing = await get("../runs");
    if (listing.error) throw listing;
    if (request !== state.request) return;
    state.runs = listing.runs;
    // The newest run is chosen once. After that only the user chooses.
    state.chosen ??= (state.runs.find((run) => !run.error) ?? state.runs.find((run) => !run.missing) ?? state.runs[0])?.id ?? null;
    const versions = [state.chosen, state.beside].map((id) => [id, state.runs.find((run) => run.id === id)]);
    const signature = JSON.stringify(versions);
    if (signature !== state.signature) {
      const query = new URLSearchParams({ id: state.chosen, ...(state.beside && { beside: state.beside }) });
      const run = state.chosen && (await get(`../run?${query}`));
      if (request !== state.request) return;
      Object.assign(state, { run: run && { ...run, id: state.chosen }, signature });
      drawRun();
    }
    tell("");
  } catch (problem) {
    if (request !== state.request) return;
    const stale = state.run?.id === state.chosen;
    tell(problem.error ?? `TensorBoard's server does not answer.${stale ? " These figures are the last that it gave." : ""}`);
    if (!stale) {
      Object.assign(state, { run: { id: null, error: "Its figures could not be fetched." }, signature: null });
      drawRun();
    }
  }
  drawRuns();
}

function widths() {
  const room = Math.max(page.clientWidth, 420);
  page.classList.toggle("wide", room >= 1000);
  return { full: room - 34, half: room >= 1000 ? (room - 12) / 2 - 34 : room - 34 };
}

function runPanels({ report, basis, scan, beside, doubt, error }) {
  const name = (id) => state.runs.find((run) => run.id === id)?.name ?? id;
  if (scan) return scanPanels(scan, doubt, widths());
  if (!report) return [problemPanel(error)];
  const [verdict, ...rest] = reportPanels(report, basis, widths());
  return [verdict, beside && besidePanel(beside, report, name(state.beside), name(state.chosen), widths()), ...rest];
}

function drawRun() {
  try {
    panels.replaceChildren(...(state.run ? runPanels(state.run) : [emptyPanel()]).filter(Boolean));
  } catch {
    panels.replaceChildren(problemPanel("Its file is damaged."));
  }
}

function drawRuns() {
  const reports = state.runs.filter((run) => run.report);
  menu.show(state.runs, state.chosen);
  besideMenu.show(reports.length > 1 && state.run?.report ? reports : [], state.beside);
  list.show(state.runs, state.chosen);
  scaling.replaceChildren(...[scalingPanel(reports, state.run?.report, widths())].filter(Boolean));
}

export async function render() {
  const sheet = el("link", { rel: "stylesheet", href: here("style.css") });
  await new Promise((loaded) => {
    sheet.onload = loaded;
    document.head.append(sheet);
  });
  document.body.append(hatch(), page);
  installTooltip();

  const host = parent.document.body;
  const followTheme = () => document.documentElement.classList.toggle("dark", host.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(host, { attributeFilter: ["class"] });
  followTheme();

  addEventListener("resize", () => state.signature && (drawRun(), drawRuns()));
  parent.addEventListener("hashchange", () => (readAddress(), refresh()));
  readAddress();
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}
