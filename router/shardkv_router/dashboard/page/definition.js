// What a table is: its key, its options and its indexes.

import { h } from "./dom.js";
import { counted, dotted, duration, number, percent, size } from "./format.js";
import { badge, facts, meter } from "./parts.js";

const columns = (names) => names.length > 0 && h("code", h("bdi", names.join(", ")));

export function definition(space) {
  const { hashed, ordered, ttl, ttl_field, history, history_bytes, holds, salts, tags } = space;
  return facts([
    ["Hash key", columns(hashed)],
    [hashed.length ? "Sort key" : "Range key", columns(ordered)],
    ["Partitioning", partitioning(space.partitioning)],
    ["Copies", number(space.replicas)],
    ["TTL", ttl],
    ["TTL field", ttl_field && columns([ttl_field])],
    ["History", dotted([
      history || "none",
      history_bytes && size(history_bytes),
      holds && `held by ${counted(holds, "snapshot")}`,
    ])],
    ...salts.map(([key, buckets]) =>
      ["Salted key", [columns([key]), ` in ${counted(buckets, space.counters ? "stripe" : "bucket")}`]]),
    ...Object.entries(tags).map(([name, value]) => ["Tag", columns([`${name}=${value}`])]),
  ]);
}

export const traits = (space) => [
  space.counters && badge("quiet", "counters"),
  space.is_changing_ttl && badge("warn", "changing its rows' TTL"),
  space.protected && badge("quiet", "protected"),
];

function partitioning({ policy, split_bytes, per_node }) {
  if (policy === "dynamic") return `dynamic, split at ${size(split_bytes)}`;
  return policy === "proportional" ? `${per_node} for each node` : policy;
}

export function indexDefinition({ name, on, scope, by, unique, asynchronous, state, progress, problem, pending, lag_s }) {
  const kind = [unique && "unique", asynchronous && "asynchronous", scope, "index", by && `by ${by}`];
  const isBuilding = state === "building";
  return [
    h("p.controls",
      h("strong", name),
      h("span.quiet", `${kind.filter(Boolean).join(" ")} on`),
      columns(on),
      isBuilding && badge("warn", progress === null ? state : `${state}, ${percent(progress)}`),
      state === "failed" && badge("bad", state),
      lag_s >= 1 && h("span.quiet", `${duration(lag_s)} behind, ${counted(pending, "update")} on the way`)),
    isBuilding && meter(`Build of ${name}`, progress ?? 0),
    problem && h("p.quiet", h("bdi", problem)),
  ];
}
