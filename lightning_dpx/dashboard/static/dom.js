// Building elements. Every string becomes a text node, so users' text stays text.

const SVG = new Set(["svg", "g", "rect", "line", "text", "path", "circle", "defs", "pattern"]);

export function el(tag, attributes = {}, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined && value !== null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(3).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export function number(value) {
  const digits = value >= 100 || value === 0 ? 0 : value >= 10 ? 1 : 2;
  return value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

export const percent = (share) => `${Math.round(share * 100)}%`;

export const date = (seconds) => new Date(seconds * 1000).toLocaleString("sv-SE").slice(0, 16);

export function size(bytes) {
  const [unit, scale] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, least]) => bytes >= least) ?? ["bytes", 1];
  return `${number(bytes / scale)} ${unit}`;
}

export const withCode = (text) => text.split("`").map((part, k) => (k % 2 ? el("code", {}, part) : part));

export const card = (id, title, note, ...content) =>
  el("section", { id, class: "card" }, el("h2", {}, title, note && el("span", { class: "note" }, note)), ...content);

// Shows the `data-tip` of whatever is under the pointer.
export function installTooltip() {
  const tip = el("div", { id: "tip", hidden: "" });
  document.body.append(tip);
  document.addEventListener("mousemove", (event) => {
    const text = event.target.closest?.("[data-tip]")?.dataset.tip;
    tip.hidden = !text;
    if (!text) return;
    tip.textContent = text;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  });
}
