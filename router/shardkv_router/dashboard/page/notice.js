// Word of a command, and the question before one. Both stay in sight wherever the page is scrolled.

import { byId, h, onAction, show } from "./dom.js";
import { prose } from "./parts.js";

const SHOWN_MIN_MS = 3000;

let passesAt = Infinity;

/** With no text it goes away. A passing one goes by itself, once the cluster answers again. */
export function notify(text, { tone = "quiet", isPassing = false } = {}) {
  passesAt = isPassing ? Date.now() + SHOWN_MIN_MS : Infinity;
  show(byId("notice"), text &&
    h(`div.${tone}`, h("p", prose(text)), h("button", { "data-action": "closeNotice" }, "Close")));
}

export function clearPassingNotice() {
  if (Date.now() > passesAt) notify("");
}

/** Whether the reader agrees. The safe answer has the focus, and Escape gives it too. */
export async function agrees(action, consequences) {
  const dialog = byId("question");
  dialog.replaceChildren(
    h("h2", { id: "question-title" }, `${action}?`),
    h("ul.warnings", consequences.map((text) => h("li", text))),
    h("form.controls", { method: "dialog" },
      h("button", { autofocus: true }, "Go back"),
      h("button.danger", { value: "yes" }, action)));
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "yes";
}

onAction({ closeNotice: () => notify("") });
