// Four small panels: transactions, history and feeds, scrubbing, and clocks.

import { byId, h, show } from "./dom.js";
import { duration, number, rate, size, sum } from "./format.js";
import { hasAnswered } from "./nodes.js";
import { facts } from "./parts.js";

// Past these, the rules in alerts.yaml fire.
const SCRUB_AGE_MAX_S = 2 * 86_400;
const SKEW_MAX_MS = 5000;

const SKEW_MIN_MS = 1000; // Less may be only a busy machine's delay in reporting.

let before = null; // The last counts, and when they came.

const worrying = (isSo, text) => (isSo ? h("span.warn", text) : text);

function panel(id, title, pairs, note) {
  show(byId(id), h("h2", title), facts(pairs), h("p.quiet", note));
}

export function showVitals({ nodes }) {
  const heard = nodes.filter(hasAnswered);
  showTransactions(heard);
  showHistory(heard);
  panel("scrubbing", "Scrubbing", nodes.map((node) => [node.name, scrubbed(node)]),
    "When each node last finished checking all its data.");
}

function showTransactions(nodes) {
  const now = { at: performance.now(), nodes: new Map(nodes.map((node) => [node.name, node])) };
  const total = (field) => sum(nodes.map((node) => node[field]));
  const counter = (field) => {
    // A node that has restarted counts from zero again.
    const gain = sum(nodes.map((node) => Math.max(0, node[field] - (before?.nodes.get(node.name) ?? node)[field])));
    return [gain > 0 && h("span.quiet", `${rate(Math.max(1, (1000 * gain) / (now.at - before.at)))} · `), number(total(field))];
  };
  const age_s = Math.max(0, ...nodes.map((node) => node.lock_age_s));
  panel("transactions", "Transactions", [
    ["Commits", counter("commits")],
    ["Conflicts", counter("conflicts")],
    ["Locked rows", number(total("locks"))],
    ["Oldest lock", worrying(age_s, age_s ? duration(age_s) : total("locks") ? "under 1 s" : "none")],
    ["Writes held up", worrying(total("lock_waiters"), number(total("lock_waiters")))],
  ], "Counted since the nodes started.");
  before = now;
}

function showHistory(nodes) {
  const lag_s = Math.max(0, ...nodes.map((node) => node.feed_lag_s));
  const low = nodes.filter((node) => node.low_disk).map((node) => node.name).join(", ");
  panel("history", "History and feeds", [
    ["History kept", size(sum(nodes.map((node) => node.history_bytes)))],
    ["Cut short on", low && worrying(true, low)],
    ["Feed requests waiting", number(sum(nodes.map((node) => node.feeds_waiting)))],
    ["Feed lag", lag_s < 1 ? (lag_s ? "under 1 s" : "none") : duration(lag_s)],
  ], "Lag is the age of the oldest change that a feed has read in the last minute.");
}

function scrubbed(node) {
  const age_s = node.scrubbed_s_ago;
  if (!hasAnswered(node)) return "not known";
  return age_s === null ? "not yet" : worrying(age_s > SCRUB_AGE_MAX_S, `${duration(age_s)} ago`);
}

export function showClocks({ members }) {
  panel("clocks", "Clocks", members.map(({ name, skew_ms }) => [name, skew(skew_ms)]),
    "Each machine's clock, against cluster time, to the second.");
}

function skew(ms) {
  if (ms === null) return "not known";
  const off_ms = Math.abs(ms);
  if (off_ms < SKEW_MIN_MS) return "in step";
  return worrying(off_ms > SKEW_MAX_MS, `${duration(off_ms / 1000)} ${ms > 0 ? "ahead" : "behind"}`);
}
