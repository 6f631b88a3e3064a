// One plan: each node before and after it, its progress, and the buttons that steer it.

import { byId, h, show } from "./dom.js";
import { counted, duration, number, percent, rate, size } from "./format.js";
import { adminButton, badge, bar, colourOf, listing } from "./parts.js";

const TONES = { proposed: "warn", paused: "warn", running: "good", done: "good", failed: "bad" };
const ONWARD = { proposed: "Approve", running: "Pause", paused: "Resume" };
const MEASURES = [
  ["Data", "bytes", size],
  ["Load", "load", rate],
  ["Primaries", "primaries", number],
];

export function showPlan(plan, nodes, refusal) {
  byId("plan").hidden = !plan;
  if (!plan) return;
  show(byId("plan"),
    h("div.heading",
      h("div",
        h("h2", `Plan ${plan.id} `, badge(TONES[plan.state] ?? "quiet", plan.state)),
        h("p.quiet", story(plan))),
      h("div.controls", buttons(plan))),
    h("div.progress", progress(plan), refusal && h("p.bad", { role: "alert" }, refusal)),
    h("div.forecast", MEASURES.map((measure) => forecast(plan, nodes, ...measure))),
    listing("move", plan.moves, ["Table", "Partition", "From", "To", "Size", "State"], (move) => [
      move.table, move.partition, move.from ?? "–", move.to ?? "–", size(move.bytes),
      move.blocked || move.state,
    ]));
}

function story({ reason, outcome, proposed_by, approved_by }) {
  const people = [proposed_by && `proposed by ${proposed_by}`, approved_by && `approved by ${approved_by}`];
  return [reason, ...people, outcome].filter(Boolean).join(" · ");
}

function buttons({ id, state }) {
  const onward = ONWARD[state];
  if (!onward) return h("button", { "data-action": "dismiss" }, "Dismiss");
  return [
    adminButton(onward, onward.toLowerCase(), { plan: id, primary: state !== "running" }),
    adminButton("Cancel plan", "cancel", { plan: id }),
  ];
}

function progress({ state, moves, forecast, progress, approved_at, rate: limit }) {
  const total = forecast.moved_bytes;
  const left = progress.seconds_left === null ? "" : duration(Math.max(progress.seconds_left, 1));
  if (!approved_at) {
    const share = (bytes) => percent(bytes / (forecast.total_bytes || 1));
    const work = [
      counted(moves.length, "move"),
      forecast.handovers && `${counted(forecast.handovers, "change")} of primary`,
      forecast.splits && counted(forecast.splits, "split"),
      forecast.merges && counted(forecast.merges, "merge"),
    ];
    return h("p",
      `${work.filter(Boolean).join(", ")}. It copies ${size(total)}, ${share(total)} of the data`,
      ` (least possible: ${share(forecast.least_bytes)})`,
      left ? `, in about ${left} at ${size(limit)}/s.` : ".");
  }
  const done = state === "done" ? 1 : total ? progress.copied_bytes / total : 0;
  const figures = [
    `${number(progress.moves_done)} of ${counted(moves.length, "move")}`,
    `${size(progress.copied_bytes)} of ${size(total)}`,
    state === "running" && `${size(progress.bytes_per_s)}/s`,
    left && `about ${left} left`,
  ];
  const meter = { role: "progressbar", "aria-label": "Copied", "aria-valuenow": Math.round(100 * done) };
  return [
    h("div", meter, bar(done, 1)),
    h("p", figures.filter(Boolean).join(" · ")),
    progress.blocked.map((reason) => h("p.warn", `Blocked: ${reason}`)),
  ];
}

function forecast(plan, nodes, title, field, format) {
  const shares = plan.forecast.nodes;
  const most = Math.max(...shares.flatMap(({ before, after }) => [before[field], after[field]]));
  return h("div",
    h("h3", title, h("span.quiet", " before → after")),
    shares.map(({ name, before, after }) =>
      h("div.change", { style: colourOf(name, nodes) },
        h("span", name),
        h("span", h("span.quiet", `${format(before[field])} → `), format(after[field])),
        bar(before[field], most, ".before"),
        bar(after[field], most))));
}
