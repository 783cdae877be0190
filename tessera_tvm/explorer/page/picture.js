// Draws Graph IR as a picture, in which each module is either one box or an open frame.

const FIRST_BOXES = 8;

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

class Picture {
  constructor(data, select) {
    this.nodes = data.nodes;
    this.select = select;
    this.open = new Set();
    this.picked = new Set();
    this.scale = 1;
    this.findModules(data.modules);
    while (this.boxes().size < FIRST_BOXES) {
      const folded = [...this.boxes().values()].filter((box) => box.module);
      if (!folded.length) break;
      this.open.add(folded.reduce((a, b) => (b.nodes.length > a.nodes.length ? b : a)).module);
    }
  }

  // Gives each node the path of its enclosing modules, without those that group nothing new.
  findModules(modules) {
    const sizes = new Map();
    for (const node of this.nodes) {
      const names = (modules[node.locations[0]] || "").split(".").filter(Boolean);
      node.path = names.map((_, n) => names.slice(0, n + 1).join("."));
      for (const module of node.path) sizes.set(module, (sizes.get(module) || 0) + 1);
    }
    const everything = this.nodes.filter((node) => node.name !== "input").length;
    for (const node of this.nodes) {
      node.path = node.path.filter((module, n) => {
        const size = sizes.get(module);
        return size > 1 && size < everything && size !== sizes.get(node.path[n + 1]);
      });
    }
  }

  boxes() {
    const boxes = new Map();
    for (const node of this.nodes) {
      const depth = node.path.findIndex((module) => !this.open.has(module));
      const module = node.path[depth];
      node.box = module ? `module ${module}` : `value ${node.value}`;
      const around = depth < 0 ? node.path : node.path.slice(0, depth);
      if (!boxes.has(node.box)) boxes.set(node.box, { v: node.box, module, around, nodes: [] });
      boxes.get(node.box).nodes.push(node);
    }
    return boxes;
  }

  layOut() {
    const within = (module, outer) => (outer ? module.slice(outer.length + 1) : module);
    const boxes = [...this.boxes().values()];
    const frames = new Map();
    for (const box of boxes) {
      const last = box.nodes.at(-1);
      const name = last.name === "input" ? last.value : last.name;
      box.label = box.module ? `⊞ ${within(box.module, box.around.at(-1))}` : name;
      box.note = box.module ? `${box.nodes.length} operators` : last.type.slice(0, 48);
      box.width = 18 + Math.max(7.4 * box.label.length, 5.8 * box.note.length);
      box.height = 34;
      box.parent = box.around.length ? `frame ${box.around.at(-1)}` : undefined;
      box.around.forEach((module, n) => {
        const outer = box.around[n - 1];
        const label = `⊟ ${within(module, outer)}`;
        frames.set(module, { v: `frame ${module}`, module, label, parent: outer && `frame ${outer}` });
      });
    }
    const boxOf = new Map(this.nodes.map((node) => [node.value, node.box]));
    const edges = new Map();
    for (const node of this.nodes) {
      for (const v of node.reads.map((value) => boxOf.get(value))) {
        if (v !== node.box) edges.set(JSON.stringify([v, node.box]), { v, w: node.box });
      }
    }
    const parts = { boxes, frames: [...frames.values()], edges: [...edges.values()] };
    const spacing = { ranksep: frames.size ? 12 : 22, nodesep: 16, edgesep: 10, rankdir: "tb" };
    dagre.layout([...parts.frames, ...boxes], parts.edges, spacing, {});
    return parts;
  }

  draw() {
    if (!this.nodes.length) return byId("picture").replaceChildren(make("p", "empty", "No graph."));
    const { boxes, frames, edges } = this.layOut();
    const group = (item, className, ...texts) => {
      const { x, y, width, height } = item;
      const outline = shape("rect", { x: x - width / 2, y: y - height / 2, width, height });
      item.element = shape("g", { class: className }, outline, ...texts);
      item.element.onclick = () => this.click(item);
      return item.element;
    };
    const tip = shape("path", { d: "M0 0L6 3L0 6z" });
    const arrow = { id: "arrow", markerWidth: 6, markerHeight: 6, refX: 6, refY: 3, orient: "auto" };
    this.svg = shape("svg", {}, shape("marker", arrow, tip));
    for (const frame of frames) {
      const corner = { x: frame.x - frame.width / 2 + 4, y: frame.y - frame.height / 2 + 11 };
      this.svg.append(group(frame, "open", shape("text", corner, frame.label)));
    }
    for (const edge of edges) {
      const d = `M${edge.points.map((point) => `${point.x} ${point.y}`).join("L")}`;
      this.svg.append(shape("path", { d, "marker-end": "url(#arrow)" }));
    }
    for (const box of boxes) {
      const label = shape("text", { x: box.x, y: box.y - 2 }, box.label);
      const note = shape("text", { x: box.x, y: box.y + 11, class: "type" }, box.note);
      this.svg.append(group(box, box.module ? "folded" : "operator", label, note));
    }
    this.items = [...boxes, ...frames];
    const corners = [...edges.flatMap((edge) => edge.points)];
    for (const { x, y, width, height } of this.items) corners.push({ x: x + width / 2, y: y + height / 2 });
    this.size = ["x", "y"].map((axis) => corners.reduce((most, p) => Math.max(most, p[axis]), 0) + 20);
    this.svg.setAttribute("viewBox", `-10 -10 ${this.size.join(" ")}`);
    byId("picture").replaceChildren(this.svg);
    this.zoom(1);
    this.mark(this.picked);
  }

  zoom(factor) {
    this.scale = Math.min(Math.max(this.scale * factor, 0.1), 3);
    this.svg?.setAttribute("width", this.size[0] * this.scale);
    this.svg?.setAttribute("height", this.size[1] * this.scale);
  }

  click(item) {
    if (!item.module) return this.select({ locations: item.nodes[0].locations });
    if (!this.open.delete(item.module)) this.open.add(item.module);
    this.draw();
    reveal(this.items.find((other) => other.module === item.module)?.element, 0.05);
  }

  mark(picked) {
    this.picked = picked;
    for (const item of this.items || []) {
      const isPicked = (item.nodes || []).some((node) => touches(node.locations, picked));
      item.element.classList.toggle("picked", isPicked);
    }
    reveal(this.svg?.querySelector(".picked"));
  }
}
