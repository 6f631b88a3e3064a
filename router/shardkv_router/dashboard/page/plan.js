// One plan: what it will do or what became of it, each node before and after, and its buttons.

import { session } from "./api.js";
import { byId, h, show } from "./dom.js";
import { counted, dotted, duration, number, percent, rate, size } from "./format.js";
import { listing } from "./listing.js";
import { badge, bar, colourOf, meter } from "./parts.js";

const TONES = { proposed: "warn", paused: "warn", running: "good", done: "good", failed: "bad" };
const ONWARD = { proposed: "Approve", running: "Pause", paused: "Resume" };
const MEASURES = [
  ["Data", "bytes", size],
  ["Load", "load", rate],
  ["Primaries", "primaries", number],
];

export function showPlan(plan, nodes) {
  byId("plan").hidden = !plan;
  if (!plan) return;
  const { id, reason, proposed_by, approved_by } = plan;
  const state = plan.state === "proposed" && !plan.work ? "nothing to do" : plan.state;
  const isForecastTrue = state in ONWARD || state === "done";
  show(byId("plan"),
    h("div.heading",
      h("h2", `Plan ${id} `, badge(TONES[state] ?? "quiet", state)),
      h("div.controls", buttons(id, state))),
    h("div.story",
      h("p.quiet", dotted([reason, proposed_by && `proposed by ${proposed_by}`, approved_by && `approved by ${approved_by}`])),
      story(plan, state),
      plan.warnings.length > 0 && h("ul.warnings", plan.warnings.map((text) => h("li", text))),
      state in ONWARD && !session.maySteer &&
        h("p.quiet", "To steer a plan, sign in with an admin token for the whole cluster.")),
    isForecastTrue && h("div.forecast", MEASURES.map((measure) => forecast(plan, nodes, ...measure))),
    plan.moves.length > 0 && (isForecastTrue || plan.approved_at) &&
      listing(`plan ${id}`, "move", plan.moves, (move) => ({
        Table: move.table,
        Partition: move.partition,
        From: move.from ?? "(new copy)",
        To: move.to ?? "(dropped)",
        Size: size(move.bytes),
        ...(plan.approved_at && { State: move.blocked ? `blocked: ${move.blocked}` : move.state }),
      })));
}

function buttons(id, state) {
  const onward = ONWARD[state];
  if (!onward || !session.maySteer) return h("button", { "data-action": "dismiss" }, "Dismiss");
  return [
    h(state === "running" ? "button" : "button.primary", { "data-action": onward.toLowerCase(), "data-plan": id }, onward),
    h("button", { "data-action": "cancel", "data-plan": id }, "Cancel plan"),
  ];
}

function story(plan, state) {
  const { outcome, table, moves, progress } = plan;
  if (state === "nothing to do") return h("p", "The cluster is as this plan would leave it, so nothing needs to move.");
  if (state === "proposed") return h("p", `${plan.work}. ${cost(plan)}`);
  if (state in ONWARD || state === "done") return advance(plan);
  const cause = {
    stale: `It can no longer run, because the cluster has changed: ${outcome}.`,
    failed: `It failed: ${outcome}.`,
    cancelled: `It was ${outcome}.`,
  }[state];
  const made = `${number(progress.moves_done)} of its ${counted(moves.length, "move")}`;
  const left = table ? `Table ${table} is as it was.` : `It made ${made}, and will make no more.`;
  return h("p", `${cause} ${plan.approved_at ? left : "It never ran, and nothing has moved."}`);
}

function cost({ forecast: { moved_bytes, least_bytes, total_bytes }, progress, table, rate: limit }) {
  if (!moved_bytes) return "It copies no data.";
  const share = (bytes) => percent(bytes / total_bytes);
  const what = table
    ? `: the whole of table ${table}, in all its copies`
    : `, ${share(moved_bytes)} of the data (least possible: ${share(least_bytes)})`;
  const time = progress.seconds_left === null ? "" : `, in ${timeLeft(progress)} at ${size(limit)}/s`;
  return `It copies ${size(moved_bytes)}${what}${time}.`;
}

const timeLeft = ({ seconds_left }) => `about ${duration(Math.max(seconds_left, 1))}`;

function advance({ state, moves, forecast: { moved_bytes }, progress }) {
  return [
    meter("Copied", state === "done" ? 1 : progress.copied_bytes / (moved_bytes || 1)),
    h("p", dotted([
      `${number(progress.moves_done)} of ${counted(moves.length, "move")}`,
      `${size(progress.copied_bytes)} of ${size(moved_bytes)}`,
      state === "running" && `${size(progress.bytes_per_s)}/s`,
      progress.seconds_left !== null && `${timeLeft(progress)} left`,
    ])),
    progress.blocked.map((reason) => h("p.warn", `Blocked: ${reason}`)),
  ];
}

function forecast({ table, forecast: { nodes: shares } }, nodes, title, field, format) {
  const most = Math.max(...shares.flatMap(({ before, after }) => [before[field], after[field]]));
  return h("div",
    h("h3", table ? `${title} of ${table} alone` : title, h("span.quiet", " before → after")),
    shares.map(({ name, before, after }) =>
      h("div.change", { style: colourOf(name, nodes) },
        h("span", name),
        h("span", h("span.quiet", `${format(before[field])} → `), format(after[field])),
        bar(before[field], most, ".before"),
        bar(after[field], most))));
}
