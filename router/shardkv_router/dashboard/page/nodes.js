// The nodes by zone, each with its data, load and primaries.

import { byId, h, show } from "./dom.js";
import { counted, number, rate, size } from "./format.js";
import { adminButton, badge, bar, colourOf, grouped } from "./parts.js";

const TONES = { up: "good", slow: "warn", stopping: "warn" };
const LOAD_SCALE_MIN = 100; // Or a trickle would fill the bar.

export function showNodes({ nodes, plans }, heat, refusal) {
  const loads = new Map(heat?.nodes.map((n) => [n.name, n.reads_per_s + n.writes_per_s]));
  const most = {
    bytes: Math.max(...nodes.map((node) => node.bytes)),
    load: Math.max(LOAD_SCALE_MIN, ...loads.values()),
    primaries: Math.max(...nodes.map((node) => node.primaries)),
  };
  const hasHosts = new Set(nodes.map((node) => node.host)).size > 1;
  const card = (node) => {
    const load = loads.get(node.name);
    const heard = node.used_bytes > 0;
    const state = node.slow && node.state === "up" ? "slow" : node.state;
    return h("li.node", { style: colourOf(node.name, nodes), title: node.address },
      h("div.heading",
        h("strong", h("span.swatch"), node.name),
        badge(TONES[state] ?? "bad", state)),
      hasHosts && h("p.quiet", `Host ${node.host || "unknown"}`),
      figure("Data", heard ? size(node.bytes) : "–", node.bytes, most.bytes),
      figure("Load", load === undefined ? "–" : rate(load), load ?? 0, most.load),
      figure("Primaries", number(node.primaries), node.primaries, most.primaries),
      h("p.heading.quiet",
        h("span", counted(node.replicas, "copy", "copies")),
        heard && h("span", `${size(node.free_bytes)} free`)));
  };
  const zones = grouped(nodes, (node) => node.zone);
  const isBusy = plans.some((plan) => plan.state !== "proposed");
  show(byId("nodes"),
    h("div.heading", h("h2", "Nodes"), !isBusy && adminButton("Plan a rebalance", "makePlan")),
    h("div.zones", zones.map(([zone, own]) =>
      h("div.zone", { style: { "--nodes": own.length } },
        (zone || zones.length > 1) && h("h3.quiet", zone ? `Zone ${zone}` : "No zone"),
        h("ul", own.map(card))))),
    refusal && h("p.bad", { role: "alert" }, refusal));
}

const figure = (label, text, value, most) =>
  h("div.figure", h("span.quiet", label), h("span", text), bar(value, most));
