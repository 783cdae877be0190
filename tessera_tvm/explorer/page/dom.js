// Helpers that build elements, scroll to them, and let the keyboard reach them.
// Strings become text; only lines that were highlighted in Python are markup.

const byId = (id) => document.getElementById(id);
const bodyOf = (id) => byId(id).querySelector(".body");
const touches = (locations, picked) => locations.some((location) => picked.has(location));
const counted = (n, one, many = `${one}s`) => `${n} ${n === 1 ? one : many}`;

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function block(className, children) {
  const element = make("div", className);
  for (const child of children) element.append(child); // too many to spread
  return element;
}

const note = (text) => (text ? make("p", "note", text) : "");

function button(label, action, isOn) {
  const element = make("button", "", label);
  if (isOn !== undefined) element.ariaPressed = isOn;
  element.onclick = action;
  return element;
}

// Replaces some buttons, and keeps the focus at the same place among them.
function replaceButtons(parent, children) {
  const position = [...parent.querySelectorAll("button")].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  parent.querySelectorAll("button")[position]?.focus({ preventScroll: true });
}

// A line that wraps continues a little to the right of its own indentation.
function hanging(line) {
  const indent = line.textContent.match(/^[+-]?\s*/)[0].replaceAll("\t", "    ").length;
  line.style.setProperty("--hang", `${Math.min(indent, 28) + 6}ch`);
  return line;
}

function codeLine(html) {
  const line = make("div", "line");
  line.innerHTML = html;
  return hanging(line);
}

// Returns the part of a scrolling pane that its sticky heading leaves free.
function viewport(body) {
  const { top, left } = body.getBoundingClientRect();
  const heading = body.querySelector("thead, .file")?.offsetHeight || 0;
  return { top: top + heading, bottom: top + body.clientHeight, left, right: left + body.clientWidth };
}

function isInView(element) {
  const inner = element.getBoundingClientRect();
  const outer = viewport(element.closest(".body"));
  return inner.top >= outer.top && inner.bottom <= outer.bottom;
}

// Unlike scrollIntoView, this never scrolls the notebook around the view.
function reveal(element, share = 0.35) {
  const body = element?.closest(".body");
  if (!body?.clientHeight) return;
  const inner = element.getBoundingClientRect();
  const outer = viewport(body);
  const room = Math.max(outer.bottom - outer.top - inner.height, 0);
  if (!isInView(element)) body.scrollTop += inner.top - outer.top - room * share;
  if (inner.width < body.clientWidth && (inner.left < outer.left || inner.right > outer.right)) {
    body.scrollLeft += inner.left - outer.left - (body.clientWidth - inner.width) / 2;
  }
}

// Makes an element one of its pane's items, which a click, Enter or the space bar activates.
function actionable(element, action) {
  element.tabIndex = -1;
  element.classList.add("item");
  element.onclick = action;
  return element;
}

// A pane is one stop for the Tab key. Arrows move between its items, or scroll if it has none.
function enableKeys(body) {
  body.tabIndex = 0;
  body.role = "group";
  body.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const items = [...body.querySelectorAll(".item")];
    const at = items.indexOf(document.activeElement);
    if (at >= 0 && ["Enter", " "].includes(event.key)) {
      event.preventDefault();
      return items[at].onclick();
    }
    const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: 12, PageUp: -12, End: Infinity, Home: -Infinity };
    const step = steps[event.key];
    if (!step || !items.length) return;
    event.preventDefault();
    const seen = at < 0 && Number.isFinite(step) ? items.filter(isInView) : [];
    const start = seen.find((item) => item.classList.contains("picked")) || seen[0];
    const item = start || items[Math.min(Math.max(at + step, 0), items.length - 1)];
    item.focus({ preventScroll: true });
    reveal(item, step > 0 ? 0.9 : 0.1);
  };
}
