// The controls that list runs. They are built once and then updated, so that focus, typing and scrolling stay as they are.

import { smallBar } from "./charts.js";
import { card, date, el, number } from "./dom.js";

const byName = new Intl.Collator("en", { numeric: true }).compare;

export class RunMenu {
  // With `none`, that is the text of an entry for no run.
  constructor(title, onChange, none) {
    this.none = none;
    this.select = el("select", { change: (event) => onChange(event.target.value), blur: () => this.show(this.runs, this.chosen) });
    this.node = el("label", { class: "picker", hidden: "" }, title);
  }

  show(runs, chosen) {
    Object.assign(this, { runs, chosen });
    this.node.hidden = !runs.length;
    if (!runs.length) return this.select.remove();
    if (!this.select.isConnected) this.node.append(this.select);
    const entries = runs.map(({ id, name }) => [id, name]).sort((a, b) => byName(a[1], b[1]));
    const listed = JSON.stringify(entries);
    // New runs wait while the menu may be open.
    const isNeeded = chosen && ![...this.select.options].some((option) => option.value === chosen);
    if (listed !== this.listed && (isNeeded || !document.hasFocus() || document.activeElement !== this.select)) {
      this.listed = listed;
      const all = this.none ? [["", this.none], ...entries] : entries;
      this.select.replaceChildren(...all.map(([value, name]) => el("option", { value }, name)));
    }
    if (this.select.value !== (chosen ?? "")) this.select.value = chosen ?? "";
  }
}

const statusOf = ({ report, scan, missing }) => (report ? (report.status ?? "") : scan ? "scan" : missing ? "no report" : "unreadable");

// Each column's value to sort by. A run's date is its start, which unlike its last update stays as it is.
const COLUMNS = {
  run: (run) => run.name,
  status: statusOf,
  date: (run) => run.date,
  devices: (run) => run.report?.devices ?? -1,
  batch: (run) => run.report?.global_batch ?? -1,
  "samples/s": (run) => run.report?.samples_per_s ?? -1,
  verdict: (run) => run.report?.kind ?? "",
  step: (run) => run.report?.step_ms ?? -1,
};

export class RunList {
  constructor(onChoose) {
    Object.assign(this, { onChoose, column: "date", sign: -1, dates: new Map(), runs: [] });
    this.search = el("input", { type: "search", placeholder: "Search", "aria-label": "Search the runs", input: () => this.draw() });
    this.heads = Object.keys(COLUMNS).map((column) => el("th", {}, el("button", { click: () => this.sortBy(column) }, column)));
    this.body = el("tbody");
    const table = el("table", {}, el("thead", {}, el("tr", {}, this.heads)), this.body);
    this.node = card("runs", "All runs", "click one to open it", this.search, el("div", { class: "scroll" }, table));
    this.node.hidden = true;
  }

  sortBy(column) {
    this.sign = column === this.column ? -this.sign : 1;
    this.column = column;
    this.order = null;
    this.draw();
  }

  show(runs, chosen) {
    for (const run of runs) if (!this.dates.has(run.id)) this.dates.set(run.id, run.report?.started ?? run.changed);
    const signature = JSON.stringify([runs, chosen]);
    if (signature === this.signature) return;
    Object.assign(this, { signature, chosen, runs: runs.map((run) => ({ ...run, date: this.dates.get(run.id) })) });
    this.node.hidden = runs.length < 2;
    this.draw();
  }

  // The order is that of the moment when it was asked for, or when a run came or went. Live figures do not shuffle it.
  sorted() {
    if (!this.order || this.order.size !== this.runs.length || this.runs.some((run) => !this.order.has(run.id))) {
      const value = COLUMNS[this.column];
      const compare = (a, b) => (typeof value(a) === "string" ? byName(value(a), value(b)) : value(a) - value(b));
      const runs = this.runs.toSorted((a, b) => this.sign * compare(a, b) || byName(a.name, b.name));
      this.order = new Map(runs.map((run, place) => [run.id, place]));
    }
    return this.runs.toSorted((a, b) => this.order.get(a.id) - this.order.get(b.id));
  }

  draw() {
    const words = this.search.value.toLowerCase().split(/\s+/);
    const matches = (run) => words.every((word) => `${run.name} ${statusOf(run)} ${run.report?.kind ?? ""}`.toLowerCase().includes(word));
    const most = Math.max(...this.runs.map((run) => run.report?.step_ms ?? 0));
    Object.keys(COLUMNS).forEach((column, k) =>
      this.heads[k].setAttribute("aria-sort", column !== this.column ? "none" : this.sign > 0 ? "ascending" : "descending"));
    this.body.replaceChildren(...this.sorted().filter(matches).map((run) => this.row(run, most)));
  }

  row(run, most) {
    const { id, name, report, error } = run;
    const figures = report && [`${report.devices} ${report.mode}`, report.global_batch, number(report.samples_per_s), report.kind ?? "", smallBar(report.phases_ms, most, 160)];
    return el("tr", { class: id === this.chosen ? "run selected" : "run", click: () => this.onChoose(id) },
      el("td", { class: "name" }, name),
      el("td", { "data-status": statusOf(run) }, statusOf(run)),
      el("td", {}, date(run.date)),
      figures ? figures.map((value) => el("td", {}, value)) : el("td", { colspan: 5, class: "reason" }, error));
  }
}
