// Builds and updates elements. A string only ever becomes a text node, so nothing that was sent can become markup.

const handlers = new WeakMap();

/** `h("a.button", { href }, "Open")`. Attributes are optional; children may be nested, and false ones are skipped. */
export const h = (selector, ...rest) => build("http://www.w3.org/1999/xhtml", selector, rest);
export const svg = (selector, ...rest) => build("http://www.w3.org/2000/svg", selector, rest);

function build(namespace, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS(namespace, tag || "div");
  const { style = {}, on = {}, class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  const names = [...classes, more].flat().filter(Boolean);
  if (names.length) element.setAttribute("class", names.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  listen(element, on);
  for (const node of nodes(rest)) element.append(node);
  return element;
}

function listen(element, on) {
  for (const type of Object.keys(handlers.get(element) ?? {})) element[`on${type}`] = null;
  for (const [type, handler] of Object.entries(on)) element[`on${type}`] = handler;
  handlers.set(element, on);
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

/** Give `parent` these children, changing only what differs, so that focus and selection outlive a refresh. */
export function fill(parent, ...children) {
  const wanted = nodes(children);
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (present[index] ? morph(present[index], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function morph(old, wanted) {
  if (old.nodeName !== wanted.nodeName) return old.replaceWith(wanted);
  if (old instanceof Text) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") old.removeAttribute(name); // The reader opened it.
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // The content security policy allows no style attribute.
    else old.setAttribute(name, value);
  }
  listen(old, handlers.get(wanted));
  fill(old, [...wanted.childNodes]);
}
