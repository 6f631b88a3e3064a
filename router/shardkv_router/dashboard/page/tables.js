// Each table: its definition, and its partitions along its keys in the colours of their primaries.

import { session } from "./api.js";
import { definition, indexDefinition, traits } from "./definition.js";
import { byId, h, show } from "./dom.js";
import { counted, number, rate, size, sum } from "./format.js";
import { distinguished } from "./keys.js";
import { listing } from "./listing.js";
import { colourOf, grouped, prose } from "./parts.js";

const STRETCHES_MAX = 64; // More would be too thin to see on a phone.

export const loadOf = (space) => sum(space.partitions.map((partition) => partition.ops_per_s));

export function showTables(spaces, { nodes, problems }) {
  const ailing = new Set(problems.flatMap((problem) => problem.partitions));
  const named = new Map(spaces.map((space) => [space.table, space]));
  const partitions = (space) => space && [
    strip(space, nodes, ailing),
    listing(`table ${space.table}`, "partition", space.partitions, cells),
  ];
  const table = (space) =>
    h("li", { "data-table": space.table },
      h("div.heading", h("h3.controls", space.table, traits(space)), h("p.quiet", totals(space))),
      definition(space),
      partitions(space),
      space.indexes.length > 0 &&
        h("ul.indexes", { "aria-label": "Indexes" }, space.indexes.map((index) =>
          h("li", indexDefinition(index), partitions(named.get(`${space.table}/${index.name}`))))));
  const none = session.tables
    ? `This token is limited to ${session.tables}, and there is no such table.`
    : prose("None yet. Try `shardkv table create users --hash name:str`.");
  show(byId("tables"),
    h("div.heading",
      h("h2", "Tables"),
      h("p.quiet", "Partitions in key order, by primary. Hatched ones need attention.")),
    spaces.length
      ? h("ul.findings", spaces.filter((space) => space.method !== "index").map(table))
      : h("p.quiet", none));
}

/** Each partition alone, or else runs of neighbours, which are drawn as a stack of their owners. */
function strip({ method, partitions }, nodes, ailing) {
  const step = Math.ceil(partitions.length / STRETCHES_MAX);
  const runs = [...Map.groupBy(partitions, (_, index) => Math.floor(index / step)).values()];
  const starts = distinguished(runs.map((run) => run[0].start));
  return h("div.strip", { "aria-hidden": "true" }, runs.map((run, index) =>
    h(run.some(({ id }) => ailing.has(id)) ? "span.short" : "span",
      { style: { "flex-grow": 1000 * sum(run.map(({ width }) => width)) }, title: describe(run) },
      grouped(run, ({ primary }) => primary).map(([name, own]) =>
        h("span", { style: { ...colourOf(name, nodes), "flex-grow": own.length } },
          run.length === 1 && h("bdi", name))),
      method === "range" && h("bdi.from", starts[index]))));
}

const describe = (run) =>
  run.length > 1
    ? `${run.length} partitions, from ${run[0].start || "the start"}`
    : Object.entries(cells(run[0])).map(([heading, cell]) => `${heading}: ${cell.textContent ?? cell}`).join("\n");

function totals(space) {
  const total = (field) => sum(space.partitions.map((partition) => partition[field] ?? 0));
  const partial = space.partitions.some((partition) => partition.rows === null) ? "at least " : "";
  return `${partial}${counted(total("rows"), "row")} · ${size(total("bytes"))} · ${rate(loadOf(space))}`;
}

const cells = ({ id, start, primary, replicas, in_sync, rows, bytes, ops_per_s }) => ({
  Partition: id,
  From: h("bdi", start || "the start"),
  Primary: primary,
  Copies: replicas.map((node) => (in_sync.includes(node) ? node : `${node} (not in sync)`)).join(", "),
  Rows: rows === null ? "–" : number(rows),
  Size: bytes === null ? "–" : size(bytes),
  Load: rate(ops_per_s),
});
