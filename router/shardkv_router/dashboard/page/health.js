// The verdict, and then whatever needs attention.

import { byId, h, show } from "./dom.js";
import { counted, duration, percent, size, sum } from "./format.js";
import { badge, prose } from "./parts.js";

const INDEX_LAG_MAX_S = 5;
const FINDINGS_MAX = 20;
const TABLES_NAMED_MAX = 5;
const TONES = { Healthy: "good", Degraded: "warn", Unavailable: "bad" };

export function showHealth(status) {
  const [word, ...rest] = status.verdict.split(": ");
  const alike = Map.groupBy(status.problems, (p) => [p.unavailable, !p.table, p.cause, p.advice].join("\n"));
  const findings = [
    ...[...alike.values()].map(problem),
    ...status.indexes.map(index).filter(Boolean),
  ];
  const unlisted = findings.splice(FINDINGS_MAX).length;
  findings.push(...status.plans.filter((plan) => plan.state !== "running").map(waitingPlan));
  const facts = [
    counted(status.nodes.length, "node"),
    counted(status.routers.length, "router"),
    counted(status.tables, "table"),
    counted(status.partitions, "partition"),
  ];
  document.title = `${word} · shardkv`;
  byId("health").style.setProperty("--tone", `var(--${TONES[word]})`);
  show(byId("health"),
    h("div.heading",
      h("div",
        h(`h1.${TONES[word]}`, { "aria-live": "polite" }, word),
        h("p.verdict", rest.join(": "))),
      h("p.quiet", facts.join(" · "))),
    findings.length > 0 && h("ul.findings", { "aria-label": "Needs attention" }, findings),
    unlisted > 0 && h("p.quiet", prose(`And ${unlisted} more: see \`shardkv status\`.`)));
}

const finding = (tone, label, what, advice, control) =>
  h("li", badge(tone, label), h("div", h("p", what), h("p.quiet", prose(advice))), control);

/** One cause, with every table that it touches. */
function problem(alike) {
  const [{ unavailable, table, cause, advice }] = alike;
  const count = counted(sum(alike.map(({ partitions }) => partitions.length)), "partition");
  const tables = alike.length > TABLES_NAMED_MAX
    ? counted(alike.length, "table")
    : alike.map((each) => each.table).join(", ");
  const where = table ? `: ${count} of ${tables}` : "";
  const label = unavailable ? "Unavailable" : table ? "Short of copies" : "Cluster";
  return finding(unavailable ? "bad" : "warn", label, cause + where, `What to do: ${advice}`);
}

function index({ table, name, state, problem, progress, pending, lag_s }) {
  const title = `Index ${name} of ${table}`;
  if (state === "failed") return finding("bad", "Index failed", title, problem);
  if (state !== "ready") {
    const done = progress === null ? "" : `${percent(progress)} of the rows are read`;
    return finding("quiet", "Index building", title, done);
  }
  if (lag_s < INDEX_LAG_MAX_S) return null;
  const waiting = `${counted(pending, "update")} on the way`;
  return finding("warn", "Index lag", `${title} is ${duration(lag_s)} behind`, waiting);
}

function waitingPlan({ id, state, reason, moves, bytes }) {
  return finding("warn", state === "paused" ? "Paused" : "Awaits approval",
    `Plan ${id}: ${reason}`, `${counted(moves, "move")}, ${size(bytes)}`,
    h("button", { "data-action": "review", "data-plan": id }, "Review"));
}
