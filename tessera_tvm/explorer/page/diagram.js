// Places the boxes, frames and edges of the graph, given the modules that are open.

const BOX_HEIGHT = 32;
const LABEL_HEIGHT = 18;
const LONGEST_LABEL = 44;

// The picture's font is monospaced, so a text's width follows from its length.
const textWidth = (text, size) => 0.61 * size * text.length;
const clipped = (text) => (text.length > LONGEST_LABEL ? `…${text.slice(1 - LONGEST_LABEL)}` : text);

// Names a module within the frame around it. A bare number keeps the name of its list.
function within(module, outer) {
  const name = outer ? module.slice(outer.length + 1) : module;
  return clipped(/^\d+$/.test(name) ? module.split(".").slice(-2).join(".") : name);
}

// Gives each node the path of its enclosing modules, without those that group nothing new.
function findModules(nodes, places) {
  const sizes = new Map();
  for (const node of nodes) {
    node.owner = places[node.locations[0]]?.module || "";
    const names = node.owner.split(".").filter(Boolean);
    node.path = names.map((_, n) => names.slice(0, n + 1).join("."));
    for (const module of node.path) sizes.set(module, (sizes.get(module) || 0) + 1);
  }
  const everything = nodes.filter((node) => node.name !== "input").length;
  for (const node of nodes) {
    node.path = node.path.filter((module, n) => {
      const size = sizes.get(module);
      return size > 1 && size < everything && size !== sizes.get(node.path[n + 1]);
    });
  }
}

// A box is an operator, or a folded module with all of its operators.
function findBoxes(nodes, isOpen) {
  const boxes = new Map();
  for (const node of nodes) {
    const depth = node.path.findIndex((module) => !isOpen(module));
    const module = node.path[depth];
    node.box = module ? `module ${module}` : `value ${node.value}`;
    const around = depth < 0 ? node.path : node.path.slice(0, depth);
    if (!boxes.has(node.box)) boxes.set(node.box, { v: node.box, module, around, nodes: [] });
    boxes.get(node.box).nodes.push(node);
  }
  return [...boxes.values()];
}

function labelBox(box) {
  const [node] = box.nodes;
  if (box.module) {
    const names = box.nodes.map((x) => x.name.split(".").at(-1));
    box.label = `+ ${within(box.module, box.around.at(-1))}`;
    box.note = clipped(names.length > 3 ? `${names.length} operators` : names.join(", "));
  } else {
    box.label = clipped(node.name === "input" ? node.value : node.name);
    box.note = clipped(node.type);
  }
  box.width = 16 + Math.max(textWidth(box.label, 12), textWidth(box.note, 10));
  box.height = BOX_HEIGHT;
}

// A frame's first box is made as wide as the frame's label, so that the label fits.
function findFrames(boxes) {
  const frames = new Map();
  for (const box of boxes) {
    box.parent = box.around.length ? `frame ${box.around.at(-1)}` : undefined;
    box.around.forEach((module, n) => {
      if (frames.has(module)) return;
      const outer = box.around[n - 1];
      const label = `− ${within(module, outer)}`;
      const labelWidth = 12 + textWidth(label, 11);
      frames.set(module, { v: `frame ${module}`, module, label, labelWidth, parent: outer && `frame ${outer}` });
      box.width = Math.max(box.width, labelWidth);
    });
  }
  return [...frames.values()];
}

function findEdges(nodes) {
  const boxOf = new Map(nodes.map((node) => [node.value, node.box]));
  const edges = new Map();
  for (const node of nodes) {
    for (const v of node.reads.map((value) => boxOf.get(value))) {
      if (v !== node.box) edges.set(JSON.stringify([v, node.box]), { v, w: node.box });
    }
  }
  return [...edges.values()];
}

// Dagre leaves no room for a frame's label, so all that lies below the top of a frame moves down.
function makeRoomForLabels({ boxes, frames, edges }) {
  const tops = [...new Set(frames.map((frame) => Math.round(frame.y - frame.height / 2)))];
  const moved = (y) => y + LABEL_HEIGHT * tops.filter((top) => top < y - 1).length;
  for (const box of boxes) box.y = moved(box.y);
  for (const point of edges.flatMap((edge) => edge.points)) point.y = moved(point.y);
  for (const frame of frames) {
    const [top, bottom] = [-1, 1].map((side) => moved(frame.y + (side * frame.height) / 2));
    Object.assign(frame, { y: (top + bottom) / 2, height: bottom - top });
  }
}

function layOut(nodes, isOpen) {
  const boxes = findBoxes(nodes, isOpen);
  boxes.forEach(labelBox);
  const diagram = { boxes, frames: findFrames(boxes), edges: findEdges(nodes) };
  const spacing = { ranksep: 18, nodesep: 14, edgesep: 8, rankdir: "tb" };
  dagre.layout([...diagram.frames, ...boxes], diagram.edges, spacing, {});
  makeRoomForLabels(diagram);
  return diagram;
}
