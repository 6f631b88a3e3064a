// Asks the router again and again, hands the answers to the panels, and carries out clicks.

import { SignInNeeded, send, session } from "./api.js";
import { byId, h, show } from "./dom.js";
import { duration } from "./format.js";
import { showHealth } from "./health.js";
import { showHeatMap } from "./heatmap.js";
import { showHot } from "./hot.js";
import { showNodes } from "./nodes.js";
import { showPlan } from "./plan.js";
import { loadOf, showTables } from "./tables.js";

const REST_MS = 2000;
const REST_BUSY_MS = 700; // While a plan runs.
const REST_PER_WORK = 2; // A cluster that is slow to answer is asked less often.
const OLD_AFTER_MS = 8000;

const view = { status: null, heat: null, plan: null, planId: null, table: null, refusals: {} };
const contact = { at: null, trouble: "" };
let wake = () => {};

async function refresh() {
  const asked = Date.now();
  view.status = await send("GetStatus");
  showSignedIn(true);
  showHealth(view.status);
  const tables = refreshTables();
  const panels = { plan: refreshPlan(), hot: refreshHot(), tables, heat: tables.then(refreshHeatMap) };
  await Promise.all(Object.entries(panels).map(([id, work]) => greyOnFailure(id, work)));
  showNodes(view.status, view.heat, view.refusals.nodes);
  Object.assign(contact, { at: asked, trouble: "" });
}

/** With no controller there is no word of a plan, but the rest of the page is still true. */
async function greyOnFailure(id, work) {
  const failure = await work.then(() => null, (error) => error);
  if (failure) byId(id).dataset.old = `Out of date: ${failure.message}`;
  else delete byId(id).dataset.old;
}

async function refreshPlan() {
  // Another proposal never takes the place of one that the reader may be about to approve.
  const [current] = view.status.plans;
  const isReading = ["proposed", "stale"].includes(view.plan?.state);
  if (current && !(isReading && current.state === "proposed")) view.planId = current.id;
  const id = view.planId;
  const plan = id && (await send("GetPlan", { plan: id }));
  if (id === view.planId) setPlan(plan);
}

function setPlan(plan) {
  Object.assign(view, { plan, planId: plan?.id ?? null });
  showPlan(plan, view.status.nodes, view.refusals.plan);
}

async function refreshHot() {
  view.heat = null; // If this fails, the nodes show no load, and not an old one.
  view.heat = await send("GetHeat");
  showHot(view.heat);
}

async function refreshTables() {
  const spaces = await send("ListKeySpaces");
  const names = spaces.map((space) => space.table);
  showTables(spaces, view.status);
  if (!names.includes(view.table)) {
    view.table = spaces.toSorted((a, b) => loadOf(b) - loadOf(a))[0]?.table;
  }
  show(byId("heat-table"), names.map((name) => h("option", { value: name }, name)));
  byId("heat-table").value = view.table;
  byId("heat-table").hidden = !names.length;
}

async function refreshHeatMap() {
  const table = view.table;
  const map = table && (await send("GetHeatMap", { table }));
  if (table === view.table) showHeatMap(map);
}

function showSignedIn(signedIn, refusal = "") {
  document.querySelector("main").hidden = !signedIn;
  byId("sign-in").hidden = signedIn;
  byId("sign-out").hidden = !signedIn || !session.token;
  byId("freshness").hidden = !signedIn;
  show(byId("refusal"), refusal);
}

function showFreshness() {
  const age_ms = contact.at && Date.now() - contact.at;
  const isOld = Boolean(contact.trouble) || age_ms > OLD_AFTER_MS;
  const age = contact.at ? `This is ${duration(age_ms / 1000)} old` : "No data yet";
  const live = contact.at ? `Live${session.token ? ` · ${session.role} role` : ""}` : "Connecting…";
  document.body.classList.toggle("old", isOld);
  if (isOld) document.title = "Out of date · shardkv";
  show(byId("freshness"), isOld ? `${age}: ${contact.trouble || "waiting for the router"}` : live);
}

/** Send a command that answers with a plan. A refusal is shown in the panel of its button. */
async function order(panel, type, fields) {
  view.refusals = {};
  try {
    setPlan(await send(type, fields));
    byId("plan").focus();
  } catch (error) {
    view.refusals[panel] = error.message;
    setPlan(view.plan);
  }
}

const steer = (action) => (plan) => order("plan", "SteerPlan", { plan, action, who: "the dashboard" });
const ACTIONS = {
  approve: steer("approve"),
  pause: steer("pause"),
  resume: steer("resume"),
  cancel: (plan) => confirm(`Cancel plan ${plan}? Finished moves stay.`) && steer("cancel")(plan),
  review: (plan) => order("plan", "GetPlan", { plan }),
  dismiss: () => setPlan(null),
  makePlan() {
    const token = crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
    return order("nodes", "MakePlan", { token, who: "the dashboard" });
  },
  signOut() {
    session.token = "";
    location.reload();
  },
};

document.addEventListener("click", async ({ target, detail: clicks }) => {
  const { action, plan } = target.closest("[data-action]")?.dataset ?? {};
  if (!action || clicks > 1) return; // A second click would land on the next button.
  await ACTIONS[action](Number(plan));
  wake();
});
document.addEventListener("visibilitychange", () => wake());
byId("heat-table").addEventListener("change", ({ target }) => {
  view.table = target.value;
  greyOnFailure("heat", refreshHeatMap());
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  session.token = byId("token").value.trim();
  byId("sign-in").reset();
  wake();
});
setInterval(showFreshness, 1000);

while (true) {
  const began = performance.now();
  const woken = new Promise((resolve) => (wake = resolve));
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error instanceof SignInNeeded) showSignedIn(false, session.token && error.message);
    else contact.trouble = error.message;
  }
  showFreshness();
  const rest_ms = Math.max(
    view.plan?.state === "running" ? REST_BUSY_MS : REST_MS,
    REST_PER_WORK * (performance.now() - began),
  );
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, rest_ms))]);
}
