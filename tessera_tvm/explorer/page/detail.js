// Describes the selected kernel: what it computes, where that came from, its cost and its plan.

const MOST_PLACES = 2;
const dim = (text) => make("span", "dim", text);

function costOf({ sites, ms, share, metrics }) {
  const facts = [counted(sites.length, "launch", "launches")];
  if (ms !== null) facts.push(`${ms.toFixed(3)} ms in all${share === null ? "" : ` (${percent(share)})`}`);
  for (const [name, value] of Object.entries(metrics)) {
    if (name !== "occupancy") facts.push(`${value} ${name}`);
  }
  return facts.join(" · ");
}

function launchesOf({ gpu, metrics }) {
  const launches = gpu.map((x) => `${counted(x.threads, "thread")} a block, ${x.shared} of shared memory`);
  return launches.join("; then ") + (metrics.occupancy ? ` · ${metrics.occupancy} occupancy` : "");
}

// Names the place of each call's anchor, starting with the calls that are selected.
function originsOf(kernel, picked, places) {
  const located = kernel.sites.filter((site) => site.length);
  located.sort((a, b) => touches(b, picked) - touches(a, picked));
  const name = ({ module, where }) => [where, module].filter(Boolean).join(" in ");
  const names = [...new Set(located.map((site) => name(places[site[0]])))];
  const shown = names.slice(0, MOST_PLACES);
  if (kernel.inserted) shown.push("a layout change that the compiler inserted");
  const more = names.length > MOST_PLACES ? ` and ${names.length - MOST_PLACES} more` : "";
  const element = make("span", "", shown.join("; ") || "no place in the source", dim(more));
  element.title = names.join("\n");
  return element;
}

function whyNoKernel({ locations }, notes) {
  if (notes.kernels) return notes.kernels;
  if (!locations.size) return "Select a source line, an operator or a kernel, to follow it through every level.";
  return "No kernel computes this: it is a view, a constant, or a rearrangement that cancelled out.";
}

function describe(selection, { places, notes }, select) {
  const { kernel, candidates, locations } = selection;
  const row = (title, ...parts) => [make("dt", "", title), make("dd", "", ...parts)];
  if (!kernel) return byId("detail").replaceChildren(...row("Kernel", dim(whyNoKernel(selection, notes))));
  const choose = (other) => () => select({ locations: selection.asked, kernel: other.name });
  const names = candidates.map((other) => button(other.name, choose(other), other === kernel));
  const computes = kernel.operators.length ? `computes ${kernel.operators.join(", ")}` : "written in TIR";
  const rows = [
    row(names.length > 1 ? "Kernels" : "Kernel", ...names, dim(computes)),
    row("From", originsOf(kernel, locations, places)),
    row("Cost", costOf(kernel)),
    kernel.gpu.length ? row("Launch", launchesOf(kernel)) : [],
    row("Plan", make("code", "", kernel.plan), make("div", "dim", kernel.reason)),
  ];
  replaceButtons(byId("detail"), rows.flat());
}
