// Builds elements. A string always becomes a text node, so no name or log line can be markup.

function build(element, classes, parts) {
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part == null || part === false) continue;
    if (part instanceof Node || typeof part !== "object") element.append(part);
    else for (const [name, value] of Object.entries(part)) set(element, name, value);
  }
  return element;
}

function set(element, name, value) {
  if (value == null || value === false) return;
  if (typeof value === "function") element.addEventListener(name.slice(2), value);
  else if (name === "style") Object.assign(element.style, value);
  else element.setAttribute(name, value);
}

/** h("a.name", {href}, "text", [children]) */
export function h(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, parts);
}

export function svg(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, parts);
}

export function fill(element, ...parts) {
  element.replaceChildren();
  return build(element, [], parts);
}

const shown = new WeakMap();

/** Draws only when `data` has changed, so that a poll keeps the selection and the focus. */
export function update(element, data, draw) {
  const key = JSON.stringify(data);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  const scrolled = [...element.querySelectorAll(".scroll")].map((e) => [e.scrollLeft, e.scrollTop]);
  const folds = () => [...element.querySelectorAll("details[data-key]")];
  const opened = new Map(folds().map((each) => [each.dataset.key, each.open]));
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(element, draw(data));
  for (const each of folds()) each.open = opened.get(each.dataset.key) ?? each.open;
  element.querySelectorAll(".scroll").forEach((each, i) => scrolled[i] && each.scrollTo(...scrolled[i]));
  if (focused) element.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}
