// Small pieces that several panels share.

import { h } from "./dom.js";

const COLOURS = ["#4f86d9", "#2fa79a", "#e0a03c", "#a479d6", "#dc7191", "#7fae45", "#4bb4d6", "#b58863"];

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

export const meter = (label, share) =>
  h("div", { role: "progressbar", "aria-label": label, "aria-valuenow": Math.round(100 * share) }, bar(share, 1));

export const badge = (tone, text) => h(`span.badge.${tone}`, text);

/** Advice names its commands between backticks. */
export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? h("code", part) : part));

/** A line for a shell, which one click or tap selects. */
export const command = (line) => line && h("code.command", line);

/** Names and their values. Those with no value are left out. */
export const facts = (pairs) =>
  h("dl.facts", pairs.filter(([, value]) => value).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
