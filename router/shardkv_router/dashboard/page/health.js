// The verdict, then whatever needs attention, and then what is only worth knowing.

import { byId, h, show } from "./dom.js";
import { counted, dotted, duration, percent, sentence, size, sum } from "./format.js";
import { badge, command, prose } from "./parts.js";

const INDEX_LAG_MAX_S = 5;
const FINDINGS_MAX = 20;
const TABLES_NAMED_MAX = 5;
const TONES = { Healthy: "good", Degraded: "warn", Unavailable: "bad" };
const PLAN_LABELS = { proposed: ["warn", "Awaits approval"], paused: ["warn", "Paused"], running: ["good", "Running"] };

export function showHealth(status) {
  const [word, ...rest] = status.verdict.split(": ");
  const alike = Map.groupBy(status.problems, (p) => [p.unavailable, !p.partitions.length, p.cause, p.impact, p.advice].join("\n"));
  const findings = [
    ...[...alike.values()].map(problem),
    ...status.indexes.map(index).filter(Boolean),
  ];
  const unlisted = findings.splice(FINDINGS_MAX).length;
  findings.push(...status.plans.map(plan), ...status.suggestions.map(suggestion));
  const members = [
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
      h("p.quiet", dotted(members))),
    findings.length > 0 && h("ul.findings", { "aria-label": "Needs attention" }, findings),
    unlisted > 0 && h("p.quiet", prose(`And ${unlisted} more: see \`shardkv status\`.`)));
}

const finding = (tone, label, what, details, control) =>
  h("li", h("span.label", badge(tone, label)), h("div", h("p", what), details), control);

const aside = (text) => text && h("p.quiet", text);

/** One cause, with every table that it touches. */
function problem(alike) {
  const [{ unavailable, cause, impact, advice }] = alike;
  const count = sum(alike.map(({ partitions }) => partitions.length));
  const names = alike.map((each) => each.table);
  const tables = names.length > TABLES_NAMED_MAX
    ? counted(new Set(names.map((name) => name?.split("/")[0])).size, "table") // An index is TABLE/INDEX.
    : names.join(", ");
  const where = count ? `: ${counted(count, "partition")} of ${tables}` : "";
  const label = unavailable ? "Unavailable" : count ? "Short of copies" : "Warning";
  return finding(unavailable ? "bad" : "warn", label, cause + where,
    [impact && h("p", sentence(impact)), aside(prose(`What to do: ${advice}`))]);
}

function index({ table, name, state, problem, progress, pending, lag_s }) {
  const title = `Index ${name} of ${table}`;
  if (state === "failed") return finding("bad", "Index failed", title, aside(problem));
  if (state !== "ready") {
    return finding("quiet", "Index building", title, aside(progress !== null && `${percent(progress)} of the rows are read`));
  }
  if (lag_s < INDEX_LAG_MAX_S) return null;
  return finding("warn", "Index lag", `${title} is ${duration(lag_s)} behind`, aside(`${counted(pending, "update")} on the way`));
}

const plan = ({ id, state, reason, moves, bytes }) =>
  finding(...PLAN_LABELS[state], `Plan ${id}: ${reason}`, aside(`${counted(moves, "move")}, ${size(bytes)}`),
    h("button", { "data-action": "review", "data-plan": id, "aria-label": `Review plan ${id}` }, "Review"));

const suggestion = ({ reason, command: line }) => finding("quiet", "Suggestion", reason, command(line));
