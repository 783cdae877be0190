// Draws Graph IR as a picture, in which each module is either one box or an open frame.

const FIRST_BOXES = 6;
const SMALLEST_FIT = 0.8; // below this scale, text is hard to read, so the picture scrolls instead

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const outline = ({ x, y, width, height }, more = {}) =>
  shape("rect", { x: x - width / 2, y: y - height / 2, width, height, ...more });

class Picture {
  constructor(data, select) {
    this.nodes = data.nodes;
    this.select = select;
    this.body = bodyOf("picture");
    this.opened = new Set(); // by the user, or at the start
    this.followed = new Set(); // to show the selection, and only until it moves on
    this.isOpen = (module) => this.opened.has(module) || this.followed.has(module);
    this.picked = new Set();
    this.items = [];
    this.magnification = 1;
    findModules(this.nodes, data.places);
    for (let boxes; (boxes = findBoxes(this.nodes, this.isOpen)).length < FIRST_BOXES; ) {
      const folded = boxes.filter((box) => box.module);
      if (!folded.length) break;
      this.opened.add(folded.reduce((a, b) => (b.nodes.length > a.nodes.length ? b : a)).module);
    }
    if (this.nodes.length) this.draw();
    else this.body.append(note(data.notes.graph || "The model has no operators."));
    byId("smaller").onclick = () => this.zoom(0.8);
    byId("larger").onclick = () => this.zoom(1.25);
    byId("fold").onclick = () => {
      this.opened.clear();
      this.followed.clear();
      if (this.nodes.length) this.draw();
    };
  }

  // Returns the element by which an operator is selected, or a module is opened or folded.
  control(item, className, title, ...parts) {
    item.element = shape("g", { class: className, role: "button" }, shape("title", {}, title), ...parts);
    if (item.module) item.element.ariaExpanded = !item.nodes;
    if (item.module) item.element.dataset.module = item.module;
    return actionable(item.element, () => this.activate(item));
  }

  drawBox(box) {
    const label = shape("text", { x: box.x, y: box.y - 2 }, box.label);
    const type = shape("text", { x: box.x, y: box.y + 10, class: "type" }, box.note);
    const [node] = box.nodes;
    const title = box.module ? `Open ${box.module}` : `${node.value} = ${node.name} ${node.owner}`;
    return this.control(box, box.module ? "folded" : "operator", title, outline(box), label, type);
  }

  drawLabel(frame) {
    const [left, top] = [frame.x - frame.width / 2, frame.y - frame.height / 2];
    const tab = shape("rect", { x: left, y: top, width: frame.labelWidth, height: LABEL_HEIGHT });
    const text = shape("text", { x: left + 6, y: top + 13 }, frame.label);
    return this.control(frame, "open", `Fold ${frame.module}`, tab, text);
  }

  draw() {
    const { boxes, frames, edges } = layOut(this.nodes, this.isOpen);
    const arrow = { id: "arrow", markerWidth: 6, markerHeight: 6, refX: 6, refY: 3, orient: "auto" };
    this.svg = shape("svg", {}, shape("marker", arrow, shape("path", { d: "M0 0L6 3L0 6z" })));
    for (const frame of frames) this.svg.append(outline(frame, { class: "frame" }));
    for (const edge of edges) {
      const d = `M${edge.points.map((point) => `${point.x} ${point.y}`).join("L")}`;
      this.svg.append(shape("path", { d, "marker-end": "url(#arrow)" }));
    }
    const top = (item) => item.y - item.height / 2;
    this.items = [...boxes, ...frames].sort((a, b) => top(a) - top(b) || a.x - b.x); // as keys go
    for (const item of this.items) this.svg.append(item.nodes ? this.drawBox(item) : this.drawLabel(item));
    const corners = edges.flatMap((edge) => edge.points);
    for (const { x, y, width, height } of this.items) {
      for (const side of [-0.5, 0.5]) corners.push({ x: x + side * width, y: y + side * height });
    }
    const bound = (pick) => ["x", "y"].map((axis) => corners.map((p) => p[axis]).reduce((a, b) => pick(a, b)));
    const origin = bound(Math.min).map((least) => least - 10);
    this.size = bound(Math.max).map((most, axis) => most + 10 - origin[axis]);
    this.svg.setAttribute("viewBox", [...origin, ...this.size].join(" "));
    this.body.replaceChildren(this.svg);
    this.resize();
    this.paint();
  }

  resize() {
    if (!this.svg || !this.body.clientWidth) return;
    const fit = Math.min(Math.max(this.body.clientWidth / this.size[0], SMALLEST_FIT), 1);
    this.svg.setAttribute("width", Math.floor(this.size[0] * fit * this.magnification));
    this.svg.setAttribute("height", Math.floor(this.size[1] * fit * this.magnification));
  }

  zoom(factor) {
    this.magnification = Math.min(Math.max(this.magnification * factor, 0.1), 3);
    this.reveal();
  }

  activate(item) {
    if (!item.module) {
      this.node = item.nodes[0];
      return this.select({ locations: this.node.locations, from: this });
    }
    const before = item.element.getBoundingClientRect();
    if (item.nodes) this.opened.add(item.module);
    else for (const modules of [this.opened, this.followed]) modules.delete(item.module);
    this.draw();
    // The module stays under the pointer, and keeps the focus.
    const { element } = this.items.find((other) => other.module === item.module);
    this.body.scrollTop += element.getBoundingClientRect().top - before.top;
    element.focus({ preventScroll: true });
    reveal(element);
  }

  paint() {
    for (const item of this.items) {
      const isPicked = (item.nodes || []).some((node) => touches(node.locations, this.picked));
      item.element.classList.toggle("picked", isPicked);
    }
  }

  // Opens the modules around the selected operator, unless the selection was made here.
  mark({ locations, leading, from, isFirst }) {
    this.picked = locations;
    if (from === this) return this.paint();
    const picked = this.nodes.filter((node) => touches(node.locations, locations));
    this.node = picked.find((node) => leading.has(node.locations[0])) || picked[0];
    const needed = (this.node?.path || []).filter((module) => !this.opened.has(module));
    if (this.node && !isFirst && String(needed) !== String([...this.followed])) {
      this.followed = new Set(needed);
      this.draw();
    }
    this.paint();
    this.reveal();
  }

  reveal() {
    this.resize();
    reveal(this.items.find((item) => item.nodes?.includes(this.node))?.element, 0.5);
  }
}
