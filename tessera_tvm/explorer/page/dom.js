// Helpers that build elements. Strings become text; only lines that were highlighted in Python are markup.

const byId = (id) => document.getElementById(id);

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function button(label, action, isOn = false) {
  const element = make("button", isOn ? "on" : "", label);
  element.onclick = action;
  return element;
}

function codeLine(html) {
  const line = make("div", "line");
  line.innerHTML = html;
  return line;
}

function block(className, children) {
  const element = make("div", className);
  for (const child of children) element.append(child); // too many to spread
  return element;
}

// Unlike scrollIntoView, this never scrolls the notebook around the view.
function reveal(element, share = 0.3) {
  const body = element?.closest(".body");
  if (!body) return;
  const inner = element.getBoundingClientRect();
  const outer = body.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.top + body.clientHeight) {
    body.scrollTop += inner.top - outer.top - body.clientHeight * share;
  }
  if (inner.width < outer.width && (inner.left < outer.left || inner.right > outer.right)) {
    body.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

const touches = (locations, picked) => locations.some((location) => picked.has(location));
