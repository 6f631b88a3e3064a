// Each table's partitions along its key space, in the colours of their primaries.

import { byId, h, show } from "./dom.js";
import { counted, number, rate, size, sum } from "./format.js";
import { colourOf, listing, prose } from "./parts.js";

const HEADINGS = ["Partition", "From", "Primary", "Copies", "Rows", "Size", "Load"];

export const loadOf = (space) => sum(space.partitions.map((partition) => partition.ops_per_s));

export function showTables(spaces, { nodes, problems }) {
  const ailing = new Set(problems.flatMap((problem) => problem.partitions));
  const stretch = (partition) =>
    h(ailing.has(partition.id) ? "span.short" : "span",
      {
        style: { ...colourOf(partition.primary, nodes), "flex-grow": 1000 * partition.width },
        title: cells(partition).map((cell, index) => `${HEADINGS[index]}: ${cell}`).join("\n"),
      },
      h("bdi", partition.primary));
  const table = (space) =>
    h("li", { "data-table": space.table },
      h("div.heading",
        h("h3", space.table, h("span.quiet", ` ${space.method} `, h("bdi", space.key.join(", ")))),
        h("p.quiet", totals(space))),
      h("div.strip", { "aria-hidden": "true" }, space.partitions.map(stretch)),
      listing("partition", space.partitions, HEADINGS, cells));
  show(byId("tables"),
    h("div.heading",
      h("h2", "Tables"),
      h("p.quiet", "Partitions in key order, by primary. Hatched ones need attention.")),
    spaces.length
      ? h("ul.findings", spaces.map(table))
      : h("p.quiet", prose("None yet. Try `shardkv table create users --hash name:str`.")));
}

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
