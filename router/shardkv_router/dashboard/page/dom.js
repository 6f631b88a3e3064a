// Building and updating elements. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

/** `h("p.quiet", {title}, ...children)`. The attributes may be left out; so are false values. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const { style = {}, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(rest));
  return element;
}

/** Make these the children, in place, so that focus, selection and open lists survive. */
export function show(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const existing = [...parent.childNodes];
  for (const extra of existing.slice(wanted.length)) extra.remove();
  wanted.forEach((fresh, index) => {
    const old = existing[index];
    if (!old) parent.append(fresh);
    else if (identity(old) !== identity(fresh)) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) update(old, fresh);
  });
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// A button that has focus must never turn into one that does something else.
const identity = (node) => `${node.nodeName} ${JSON.stringify({ ...node.dataset })}`;

function update(old, fresh) {
  if (old instanceof Text) {
    old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else if (name !== "open") old.removeAttribute(name);
  }
  show(old, ...fresh.childNodes);
}

/** Have clicks on `[data-action]` call the function of that name, with the element's data. */
export function onAction(actions) {
  document.addEventListener("click", ({ target, detail: clicks }) => {
    const data = target.closest("[data-action]")?.dataset;
    // The second half of a double click would land on whichever button has come next.
    if (data && (clicks < 2 || "repeats" in data)) actions[data.action]?.(data);
  });
}
