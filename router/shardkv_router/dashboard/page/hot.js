// Hot spots, each with the advice that `shardkv hot` gives.

import { byId, h, show } from "./dom.js";
import { percent, rate } from "./format.js";
import { badge, command } from "./parts.js";

const KINDS = {
  "rising key": "Rising key",
  "hash key": "Hot key",
  "read row": "Hot row",
  "written row": "Hot row",
  node: "Busy node",
};

let places = []; // A spot keeps its place for as long as it lasts, and new ones come after.

const nameOf = ({ kind, table, key_text, node, of }) =>
  JSON.stringify({ node: [node], "rising key": [table] }[kind] ?? [table, key_text, of]);

export function showHot({ spots, silent }) {
  const named = new Map(spots.map((each) => [nameOf(each), each]));
  places = [...new Set([...places, ...named.keys()])].filter((name) => named.has(name));
  show(byId("hot"),
    h("h2", "Hot spots"),
    spots.length
      ? h("ul.findings.advice", { tabindex: 0 }, places.map((name) => spot(named.get(name))))
      : h("p.quiet", "None. Traffic is even, or idle."),
    silent.length > 0 && h("p.warn", `Nothing is known of the traffic on ${silent.join(", ")}.`));
}

function spot({ kind, table, key_text, node, nodes, share, of, per_s, advice, command: line }) {
  const pace = of === "bytes" ? "" : `, ${rate(per_s)}`;
  const parts = Object.entries(nodes).map(([name, part]) => `${name} ${percent(part)}`);
  return h("li",
    h("div.heading",
      h("strong", kind === "node" ? node : [`${table} `, h("bdi", key_text)]),
      badge("warn", KINDS[kind])),
    h("p", `${percent(share)} of ${of}${pace}, on ${parts.length > 1 ? parts.join(", ") : node}`),
    h("p.quiet", advice.slice(0, advice.length - line.length)),
    command(line));
}
