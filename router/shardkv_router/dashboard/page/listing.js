// A long list as a folded table, a page at a time. Only what can be seen is built.

import { h, onAction, show } from "./dom.js";
import { counted, number } from "./format.js";

const PAGE_ROWS = 25;

const lists = new Map(); // By name, so that a refresh leaves the reader's place as it was.

/** `cellsOf` gives an item's cells by their headings. */
export function listing(name, noun, items, cellsOf) {
  const list = { isOpen: false, page: 0, ...lists.get(name), noun, items, cellsOf };
  lists.set(name, list);
  return h("details", { "data-list": name, open: list.isOpen }, contents(name));
}

function contents(name) {
  const list = lists.get(name);
  const { noun, items, cellsOf } = list;
  const last = Math.ceil(items.length / PAGE_ROWS) - 1;
  const page = (list.page = Math.max(0, Math.min(list.page, last)));
  const first = page * PAGE_ROWS;
  const rows = list.isOpen ? items.slice(first, first + PAGE_ROWS).map(cellsOf) : [];
  const turner = (label, sign, step, isEnd) =>
    h("button", {
      "data-action": "turn", "data-of": name, "data-step": step, "data-repeats": true,
      "aria-label": `${label} page`, "aria-disabled": String(isEnd),
    }, sign);
  const cell = ([heading, value]) => h("td", { "data-heading": heading }, value instanceof Node ? value : String(value));
  return [
    h("summary", counted(items.length, noun)),
    rows.length > 0 && last > 0 &&
      h("div.controls.pager",
        turner("First", "«", -Infinity, page === 0),
        turner("Previous", "‹", -1, page === 0),
        h("span.quiet", { role: "status" }, `${number(first + 1)}–${number(first + rows.length)} of ${number(items.length)}`),
        turner("Next", "›", 1, page === last),
        turner("Last", "»", Infinity, page === last)),
    rows.length > 0 &&
      h("div.scrolling", { tabindex: 0 },
        h("table",
          h("thead", h("tr", Object.keys(rows[0]).map((heading) => h("th", heading)))),
          h("tbody", rows.map((row) => h("tr", Object.entries(row).map(cell)))))),
  ];
}

onAction({
  turn({ of: name, step }) {
    lists.get(name).page += Number(step);
    show(document.querySelector(`[data-list="${CSS.escape(name)}"]`), contents(name));
  },
});
document.addEventListener("toggle", ({ target }) => {
  const name = target.dataset.list;
  if (!name) return;
  lists.get(name).isOpen = target.open;
  show(target, contents(name));
}, { capture: true });
