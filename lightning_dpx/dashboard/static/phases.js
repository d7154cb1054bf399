// One colour for each phase. The hues are Okabe and Ito's, related phases differ in lightness, and waiting is hatched.

import { el } from "./dom.js";

export const PHASES = {
  data: ["#E69F00", "#000"],
  transfer: ["#F6D58E", "#000"],
  scatter: ["#6B4F3F", "#fff"],
  replicate: ["#A08370", "#000"],
  forward: ["#56B4E9", "#000"],
  gather: ["#D8C7BA", "#000"],
  backward: ["#0072B2", "#fff"],
  hvp: ["#5B3FA8", "#fff"],
  communication: ["#CC79A7", "#000"],
  wait: ["url(#hatch)", "#fff"],
  optimizer: ["#009E73", "#000"],
  hooks: ["#F0E442", "#000"],
  other: ["#9AA0A6", "#000"],
};

export const NAMES = Object.keys(PHASES);
export const fill = (name) => PHASES[name][0];
export const ink = (name) => PHASES[name][1];

export const hatch = () =>
  el("svg", { class: "defs" },
    el("defs", {},
      el("pattern", { id: "hatch", width: 7, height: 7, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
        el("rect", { width: 7, height: 7, fill: "#B3400A" }),
        el("rect", { width: 2, height: 7, fill: "#D55E00" }))));

export const swatch = (name) =>
  el("svg", { class: "swatch", width: 12, height: 12 }, el("rect", { width: 12, height: 12, rx: 2, fill: fill(name) }));
