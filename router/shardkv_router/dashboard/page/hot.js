// Hot spots, each with the advice that `shardkv hot` gives.

import { byId, h, show } from "./dom.js";
import { percent, rate } from "./format.js";
import { badge } from "./parts.js";

const KINDS = {
  "rising key": "Rising key",
  "hash key": "Hot key",
  "read row": "Hot row",
  "written row": "Hot row",
  node: "Busy node",
};

export function showHot({ spots, silent }) {
  show(byId("hot"),
    h("h2", "Hot spots"),
    spots.length
      ? h("ul.findings", { tabindex: 0 }, spots.map(spot))
      : h("p.quiet", "None. Traffic is even, or idle."),
    silent.length > 0 && h("p.warn", `Nothing is known of the traffic on ${silent.join(", ")}.`));
}

function spot({ kind, table, key, node, share, of, per_s, advice, command }) {
  const pace = of === "bytes" ? "" : `, ${rate(per_s)}`;
  return h("li",
    h("div.heading",
      h("strong", kind === "node" ? node : [`${table} `, h("bdi", key.join(", "))]),
      badge("warn", KINDS[kind])),
    h("p", `${percent(share)} of ${of}${pace}, on ${node}`),
    h("p.quiet", advice.replace(command, "")),
    command && h("code.command", command));
}
