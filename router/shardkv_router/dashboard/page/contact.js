// Whether the page is in touch with its router, and signing in and out.

import { send, session } from "./api.js";
import { byId, onAction, show } from "./dom.js";
import { dotted, duration } from "./format.js";
import { wake } from "./polling.js";

const LATE_AFTER_MS = 3000; // Of waiting for one answer.
const OLD_AFTER_MS = 8000;
const EXPIRY_SHOWN_MS = 86_400_000;

const contact = { answeredAt: null, askedAt: null, trouble: "" };
const form = byId("sign-in");

export const isInTouch = () => contact.answeredAt !== null && !contact.trouble;

/** The cluster's status, or null if it cannot be had, in which case the page says why. */
export async function fetchStatus() {
  if (!form.hidden && !session.token) return null;
  contact.askedAt = Date.now();
  try {
    const status = await send("GetStatus");
    Object.assign(contact, { answeredAt: Date.now(), trouble: "" });
    showSignedIn(true);
    return status;
  } catch (failure) {
    if (failure.status === 401) turnedAway(failure.message);
    else contact.trouble = failure.message;
    if (contact.trouble) show(byId("refusal"), `Not signed in yet: ${contact.trouble}. Trying again…`);
    return null;
  } finally {
    contact.askedAt = null;
    showFreshness();
  }
}

function turnedAway(reason) {
  if (contact.answeredAt !== null) return signOut(reason);
  show(byId("refusal"), session.token ? reason : sessionStorage.getItem("farewell"));
  sessionStorage.removeItem("farewell");
  session.token = contact.trouble = "";
  showSignedIn(false);
  byId("token").focus();
}

/** Loading the page again leaves nothing of what the old token could see. */
function signOut(reason) {
  session.token = "";
  sessionStorage.setItem("farewell", reason);
  location.reload();
}

function showSignedIn(isSignedIn) {
  document.querySelector("main").hidden = byId("freshness").hidden = !isSignedIn;
  form.hidden = isSignedIn;
  byId("sign-out").hidden = !isSignedIn || !session.token;
}

function rights() {
  const { token, role, tables, expiresAt } = session;
  const left_ms = Math.max(expiresAt - Date.now(), 0);
  const expiry = expiresAt && left_ms < EXPIRY_SHOWN_MS && `expires in ${duration(left_ms / 1000)}`;
  return token ? [`${role} role`, tables && `only ${tables}`, expiry] : [];
}

function showFreshness() {
  const { answeredAt, askedAt, trouble } = contact;
  const age_ms = answeredAt && Date.now() - answeredAt;
  const isOld = Boolean(trouble) || age_ms > OLD_AFTER_MS;
  const age = answeredAt ? `This is ${duration(age_ms / 1000)} old` : "No data yet";
  let text = answeredAt ? dotted(["Live", ...rights()]) : "Connecting…";
  if (isOld) text = `${age}: ${trouble || "waiting for the router"}`;
  else if (askedAt && Date.now() - askedAt > LATE_AFTER_MS) text = "Waiting for the router…";
  document.body.classList.toggle("old", isOld);
  if (isOld) document.title = "Out of date · shardkv";
  show(byId("freshness"), text);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  session.token = byId("token").value.trim();
  form.reset();
  show(byId("refusal"), "Signing in…");
  wake();
});
onAction({ signOut: () => signOut("") });
setInterval(showFreshness, 500);
