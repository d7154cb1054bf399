// The DPX tab: fetches the runs, follows TensorBoard's theme, and redraws when either changes.

import { el, installTooltip } from "./dom.js";
import { comparisonPanels, emptyPanel, problemPanel, reportPanels, scanPanels } from "./panels.js";
import { hatch } from "./phases.js";

const POLL_MS = 3000;
const state = { runs: [], chosen: null, shown: null, run: null, signature: null };
const page = el("main");

const here = (path) => new URL(path, import.meta.url);
const get = async (path) => (await fetch(here(path))).json();

function select(name) {
  state.chosen = name;
  refresh().then(() => scrollTo(0, 0));
}

async function refresh() {
  const runs = await get("../runs");
  const current = runs.find((run) => run.name === state.chosen) ?? runs.find((run) => !run.error) ?? runs[0];
  const signature = JSON.stringify([current?.name, runs.map((run) => [run.name, run.changed])]);
  if (signature === state.signature) return;
  state.signature = signature;
  const run = current && (await get(`../run?name=${encodeURIComponent(current.name)}`));
  if (signature !== state.signature) return;
  Object.assign(state, { runs, run, shown: current?.name });
  draw();
}

function runPanels(widths) {
  const { run } = state;
  try {
    return run.report ? reportPanels(run.report, widths) : run.scan ? scanPanels(run.scan, widths) : [problemPanel(run.error)];
  } catch {
    return [problemPanel("Its file is damaged.")];
  }
}

function draw() {
  if (!state.run) return page.replaceChildren(emptyPanel());
  const room = Math.max(page.clientWidth, 420);
  const widths = { full: room - 34, half: room >= 1000 ? (room - 12) / 2 - 34 : room - 34 };
  page.classList.toggle("wide", room >= 1000);
  const options = state.runs.map(({ name }) => el("option", { value: name, selected: name === state.shown && "" }, name));
  const picker = el("label", { class: "picker" }, "Run", el("select", { change: (event) => select(event.target.value) }, options));
  const scrolled = page.querySelector("#runs .scroll")?.scrollTop;
  const panels = [picker, ...runPanels(widths), ...comparisonPanels(state.runs, state.shown, select, widths)];
  page.replaceChildren(...panels.filter(Boolean));
  page.querySelector("#runs .scroll")?.scrollTo(0, scrolled);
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

  addEventListener("resize", draw);
  for (;;) {
    // An open menu is left alone, and a server that is down is asked again.
    if (!page.querySelector("select:active") && !document.hidden) await refresh().catch(() => (state.signature = null));
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}
