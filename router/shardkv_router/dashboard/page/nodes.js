// The nodes by zone, each with its data, load and primaries, and then the routers.

import { session } from "./api.js";
import { byId, h, show } from "./dom.js";
import { counted, number, percent, rate, size } from "./format.js";
import { badge, bar, colourOf, grouped } from "./parts.js";

const TONES = { up: "good", slow: "warn", stopping: "warn" };
const LOAD_SCALE_MIN = 100; // Or a trickle would fill the bar.

/** Otherwise its figures are zeros that mean nothing. */
export const hasAnswered = (node) => node.used_bytes > 0;

export function showNodes({ nodes, routers, plans }, heat) {
  const loads = new Map(heat?.nodes.map((n) => [n.name, n.reads_per_s + n.writes_per_s]));
  const most = {
    bytes: Math.max(...nodes.map((node) => node.bytes)),
    load: Math.max(LOAD_SCALE_MIN, ...loads.values()),
    primaries: Math.max(...nodes.map((node) => node.primaries)),
  };
  const hasHosts = new Set(nodes.map((node) => node.host)).size > 1;
  const card = (node) => {
    const load = loads.get(node.name);
    const state = node.slow && node.state === "up" ? "slow" : node.state;
    return h("li.node", { style: colourOf(node.name, nodes), title: node.address },
      h("div.heading",
        h("strong", h("span.swatch"), node.name),
        badge(TONES[state] ?? "bad", state)),
      hasHosts && h("p.quiet", `Host ${node.host || "unknown"}`),
      figure("Data", hasAnswered(node) ? size(node.bytes) : "–", node.bytes, most.bytes),
      figure("Load", load === undefined ? "–" : rate(load), load ?? 0, most.load),
      figure("Primaries", number(node.primaries), node.primaries, most.primaries),
      node.compacting !== null && figure("Compacting", percent(node.compacting), node.compacting, 1),
      h("p.heading.quiet",
        h("span", counted(node.replicas, "copy", "copies")),
        hasAnswered(node) && h("span", `${size(node.free_bytes)} free`)),
      node.state !== "down" && !node.safe_to_stop && h("p.quiet.warn", "Not safe to stop"));
  };
  const zones = grouped(nodes, (node) => node.zone);
  const mayPlan = session.maySteer && plans.every((plan) => plan.state === "proposed");
  show(byId("nodes"),
    h("div.heading", h("h2", "Nodes"), mayPlan && h("button", { "data-action": "makePlan" }, "Plan a rebalance")),
    h("div.zones", zones.map(([zone, own]) =>
      h("div.zone", { style: { "--nodes": own.length } },
        (zone || zones.length > 1) && h("h3.quiet", zone ? `Zone ${zone}` : "No zone"),
        h("ul", own.map(card))))),
    h("ul.routers.quiet", { "aria-label": "Routers" }, routers.map(({ address, controller }) =>
      h("li", `Router ${address} `, controller ? badge("good", "controller") : badge("quiet", "standby")))));
}

const figure = (label, text, value, most) =>
  h("div.figure", h("span.quiet", label), h("span", text), bar(value, most));
