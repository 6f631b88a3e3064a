// Each table's partitions along its key space, in the colours of their primaries.

import { byId, h, show } from "./dom.js";
import { counted, number, rate, size, sum } from "./format.js";
import { colourOf, grouped, listing, prose } from "./parts.js";

const HEADINGS = ["Partition", "From", "Primary", "Copies", "Rows", "Size", "Load"];
const STRETCHES_MAX = 64; // More would be too thin to see on a phone.

export const loadOf = (space) => sum(space.partitions.map((partition) => partition.ops_per_s));

export function showTables(spaces, { nodes, problems }) {
  const ailing = new Set(problems.flatMap((problem) => problem.partitions));
  const stretch = (run, { method }) =>
    h(run.some(({ id }) => ailing.has(id)) ? "span.short" : "span",
      { style: { "flex-grow": 1000 * sum(run.map(({ width }) => width)) }, title: describe(run) },
      grouped(run, ({ primary }) => primary).map(([name, own]) =>
        h("span", { style: { ...colourOf(name, nodes), "flex-grow": own.length } },
          run.length === 1 && h("bdi", name))),
      method === "range" && h("bdi.from", run[0].start));
  const table = (space) =>
    h("li", { "data-table": space.table },
      h("div.heading",
        h("h3", space.table, h("span.quiet", ` ${space.method} `, h("bdi", space.key.join(", ")))),
        h("p.quiet", totals(space))),
      h("div.strip", { "aria-hidden": "true" }, runs(space.partitions).map((run) => stretch(run, space))),
      listing("partition", space.partitions, HEADINGS, cells));
  show(byId("tables"),
    h("div.heading",
      h("h2", "Tables"),
      h("p.quiet", "Partitions in key order, by primary. Hatched ones need attention.")),
    spaces.length
      ? h("ul.findings", spaces.map(table))
      : h("p.quiet", prose("None yet. Try `shardkv table create users --hash name:str`.")));
}

/** Each partition alone, or else runs of neighbours, which are drawn as a stack of their owners. */
function runs(partitions) {
  const step = Math.ceil(partitions.length / STRETCHES_MAX);
  return [...Map.groupBy(partitions, (_, index) => Math.floor(index / step)).values()];
}

const describe = (run) =>
  run.length > 1
    ? `${run.length} partitions, from ${run[0].start || "the start"}`
    : cells(run[0]).map((cell, index) => `${HEADINGS[index]}: ${cell}`).join("\n");

function totals(space) {
  const total = (field) => sum(space.partitions.map((partition) => partition[field] ?? 0));
  const partial = space.partitions.some((partition) => partition.rows === null) ? "at least " : "";
  return `${partial}${counted(total("rows"), "row")} · ${size(total("bytes"))} · ${rate(loadOf(space))}`;
}

const cells = ({ id, start, primary, replicas, in_sync, rows, bytes, ops_per_s }) => [
  id,
  start || "the start",
  primary,
  replicas.map((node) => (in_sync.includes(node) ? node : `${node} (not in sync)`)).join(", "),
  rows === null ? "–" : number(rows),
  bytes === null ? "–" : size(bytes),
  rate(ops_per_s),
];
