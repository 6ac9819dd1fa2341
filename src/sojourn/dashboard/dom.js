// Builds DOM elements. Every string becomes a text node or an attribute's value, and none is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (state) => html("span", { class: "badge", "data-state": state }, state);

// Write the text only if it has changed, so that a screen reader does not repeat it and a selection is kept.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function setChildren(element, ...children) {
  const fresh = fill(element.cloneNode(false), {}, children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

// Reuse each item's element from one redraw to the next, so that it keeps its focus and stays expanded.
export function setList(parent, items, keyOf, make, update = () => {}) {
  const keys = new Set(items.map(keyOf));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (keys.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const element = kept.get(keyOf(item)) ?? make(item);
    element.dataset.key = keyOf(item);
    update(element, item);
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
  });
}

// Return a function that cuts a list to `step` items. Each click on the button shows `step` more.
export function pager(button, step, redraw) {
  let most = step;
  button.addEventListener("click", () => {
    most += step;
    redraw();
  });
  return (items) => {
    button.hidden = items.length <= most;
    setText(button, `Show more: ${most} of ${items.length.toLocaleString("en")}`);
    return items.slice(0, most);
  };
}

export function choices(parent, options, chosen, choose) {
  const make = ({ value }) => {
    const button = html("button");
    button.addEventListener("click", () => choose(value));
    return button;
  };
  setList(parent, options, ({ value }) => String(value), make, (button, { value, label }) => {
    setText(button, label);
    button.setAttribute("aria-pressed", value === chosen);
  });
}
