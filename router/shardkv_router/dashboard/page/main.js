// What is asked of the router, how often, and which panel gets the answer.

import { Failure, send } from "./api.js";
import { fetchStatus, isInTouch } from "./contact.js";
import { byId, h, show } from "./dom.js";
import { showHealth } from "./health.js";
import { showHeatMap } from "./heatmap.js";
import { showHot } from "./hot.js";
import { showNodes } from "./nodes.js";
import { clearPassingNotice } from "./notice.js";
import { EVERY_MS, poll, wake } from "./polling.js";
import { showSlow } from "./slow.js";
import { isPlanRunning, refreshPlan } from "./steering.js";
import { loadOf, showTables } from "./tables.js";
import { showClocks, showVitals } from "./vitals.js";

const RUNNING_PLAN_EVERY_MS = 700;
const SELDOM_MS = 10_000;
const SLOW_REQUESTS_MAX = 6;

const view = { status: null, heat: null, table: null };

async function refreshStatus() {
  const wasInTouch = isInTouch();
  const status = await fetchStatus();
  if (!status) return false;
  view.status = status;
  showHealth(status);
  showNodes(status, view.heat);
  showVitals(status);
  if (status.routers.some((router) => router.controller)) clearPassingNotice();
  if (!wasInTouch) wake();
  return true;
}

async function refreshHot() {
  try {
    view.heat = await send("GetHeat");
    showHot(view.heat);
  } catch (failure) {
    view.heat = null; // The nodes then show no load, and not an old one.
    throw failure;
  } finally {
    showNodes(view.status, view.heat);
  }
}

async function refreshTables() {
  const spaces = await send("ListKeySpaces");
  const names = spaces.map((space) => space.table);
  showTables(spaces, view.status);
  show(byId("heat-table"), names.map((name) => h("option", { value: name }, name)));
  byId("heat-table").hidden = !names.length;
  if (names.length && !names.includes(view.table)) {
    view.table = spaces.toSorted((a, b) => loadOf(b) - loadOf(a))[0].table;
    wake();
  }
  if (!names.length) view.table = null;
  byId("heat-table").value = view.table;
}

async function refreshHeatMap() {
  const table = view.table;
  const map = table && (await send("GetHeatMap", { table }));
  if (table === view.table) showHeatMap(map);
}

async function refreshSlow() {
  showSlow(await send("GetSlow", { by: byId("slow-by").value, limit: SLOW_REQUESTS_MAX }));
}

/** A panel that fails turns grey, while the rest of the page is still true. */
function keepFresh(id, refresh, every_ms = () => EVERY_MS) {
  const panel = byId(id);
  const ask = async () => {
    if (!isInTouch() || "forbidden" in panel.dataset) return false;
    try {
      await refresh();
      delete panel.dataset.old;
      return true;
    } catch (failure) {
      if (!(failure instanceof Failure)) reportError(failure);
      if (failure.status === 403) panel.dataset.forbidden = "";
      else panel.dataset.old = `Out of date: ${failure.message}`;
      return false;
    }
  };
  poll(ask, () => (panel.dataset.old ? EVERY_MS : every_ms()));
}

byId("heat-table").addEventListener("change", ({ target }) => {
  view.table = target.value;
  wake();
});
byId("slow-by").addEventListener("change", wake);

poll(() => refreshStatus().catch(reportError));
keepFresh("plan", () => refreshPlan(view.status), () => (isPlanRunning() ? RUNNING_PLAN_EVERY_MS : EVERY_MS));
keepFresh("hot", refreshHot);
keepFresh("tables", refreshTables);
keepFresh("heat", refreshHeatMap);
keepFresh("slow", refreshSlow, () => SELDOM_MS);
keepFresh("clocks", async () => showClocks(await send("GetClock")), () => SELDOM_MS);
