// Which plan is on show, and the commands of its buttons.
//
// A plan stays until the reader dismisses it or asks for another, so that one plan's Approve never
// takes the place of another's.

import { send } from "./api.js";
import { byId, onAction } from "./dom.js";
import { agrees, notify } from "./notice.js";
import { showPlan } from "./plan.js";
import { wake } from "./polling.js";

const WHO = "the dashboard";

const view = { id: null, plan: null, nodes: [] };
const known = new Set(); // Plans that have been named, as proposed or as under way.
let turn = 0; // An answer is dropped if a click has overtaken it.

export const isPlanRunning = () => view.plan?.state === "running";

export async function refreshPlan({ plans, nodes }) {
  const nameOf = ({ id, state }) => `${id} ${state === "proposed"}`;
  const fresh = plans.find((brief) => !known.has(nameOf(brief)));
  plans.forEach((brief) => known.add(nameOf(brief)));
  if (fresh && (!view.id || (view.plan?.state === "done" && fresh.state === "running"))) view.id = fresh.id;
  view.nodes = nodes;
  const asked = turn;
  const forgotten = (failure) => (failure.status === 404 ? null : Promise.reject(failure));
  const plan = view.id && (await send("GetPlan", { plan: view.id }).catch(forgotten));
  if (asked === turn) setPlan(plan);
}

function setPlan(plan) {
  turn++;
  Object.assign(view, { plan, id: plan?.id ?? null });
  showPlan(plan, view.nodes);
}

/** Send a command that answers with a plan, and bring that into sight. */
async function order(doing, type, fields) {
  notify(`${doing}…`);
  try {
    setPlan(await send(type, fields));
    notify("");
    const panel = byId("plan");
    const { top } = panel.getBoundingClientRect();
    panel.focus({ preventScroll: true });
    if (top < 0 || top > innerHeight / 2) panel.scrollIntoView();
  } catch ({ message, isPassing }) {
    notify(`${doing} ${isPassing ? "is not confirmed" : "was refused"}: ${message}`, { tone: "bad", isPassing });
  }
  wake();
}

const steer = (doing, action, id) => order(`${doing} plan ${id}`, "SteerPlan", { plan: id, action, who: WHO });

onAction({
  async approve() {
    const { id, warnings } = view.plan;
    if (!warnings.length || (await agrees(`Approve plan ${id}`, warnings))) steer("Approving", "approve", id);
  },
  async cancel() {
    const { id, approved_at, table } = view.plan;
    const left = table ? `${table} will stay as it was` : "the moves that are done will stay done";
    const consequences = approved_at ? ["it cannot be resumed", left] : ["it will never run"];
    if (await agrees(`Cancel plan ${id}`, consequences)) steer("Cancelling", "cancel", id);
  },
  pause: () => steer("Pausing", "pause", view.plan.id),
  resume: () => steer("Resuming", "resume", view.plan.id),
  review: ({ plan }) => order(`Opening plan ${plan}`, "GetPlan", { plan: Number(plan) }),
  dismiss: () => setPlan(null),
  makePlan() {
    const token = crypto.getRandomValues(new BigUint64Array(1))[0].toString(16);
    order("Planning", "MakePlan", { token, who: WHO });
  },
});
