// Small pieces that several panels share.

import { session } from "./api.js";
import { h } from "./dom.js";
import { counted } from "./format.js";

const COLOURS = ["#4f86d9", "#2fa79a", "#e0a03c", "#a479d6", "#dc7191", "#7fae45", "#4bb4d6", "#b58863"];
const LISTED_MAX = 200;

/** The style that gives an element a node's colour, as `--own`. */
export function colourOf(name, nodes) {
  const index = nodes.findIndex((node) => node.name === name);
  return { "--own": index < 0 ? "var(--quiet)" : COLOURS[index % COLOURS.length] };
}

/** Pairs of a name and its items, in the order of the names. */
export const grouped = (items, nameOf) =>
  [...Map.groupBy(items, nameOf)].sort(([a], [b]) => a.localeCompare(b));

export const bar = (value, most, variant = "") =>
  h(`span.bar${variant}`, h("span", { style: { width: `${(100 * value) / (most || 1)}%` } }));

export const badge = (tone, text) => h(`span.badge.${tone}`, text);

/** Advice names its commands between backticks. */
export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", part) : part));

export function adminButton(label, action, { primary = false, plan = false } = {}) {
  const disabled = session.role !== "admin";
  const title = disabled && "This needs the admin role";
  const attributes = { "data-action": action, "data-plan": plan, disabled, title };
  return h(primary ? "button.primary" : "button", attributes, label);
}

/** A folded table of the first items. */
export function listing(noun, items, headings, cellsOf) {
  const cut = items.length > LISTED_MAX ? `The first ${LISTED_MAX} of ` : "";
  const row = (item) => h("tr", cellsOf(item).map((cell) => h("td", h("bdi", cell))));
  return h("details",
    h("summary", cut + counted(items.length, noun)),
    h("div.scrolling", { tabindex: 0 },
      h("table",
        h("thead", h("tr", headings.map((heading) => h("th", heading)))),
        h("tbody", items.slice(0, LISTED_MAX).map(row)))));
}
