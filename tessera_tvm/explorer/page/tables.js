// Draws the table of kernels, the selected kernel's details, and the passes with their diffs.

const milliseconds = (ms) => (ms === null || ms === undefined ? "" : ms.toFixed(3));

function table(header, items, cellsOf, click) {
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", String(cell))));
  const body = make("tbody");
  for (const item of items) {
    item.row = row("td", cellsOf(item));
    item.row.onclick = () => click(item);
    body.append(item.row);
  }
  return make("table", "", make("thead", "", row("th", header)), body);
}

function listKernels(kernels, select) {
  const metrics = [...new Set(kernels.flatMap((kernel) => Object.keys(kernel.metrics)))];
  const cellsOf = (kernel) => [
    kernel.name,
    kernel.launches,
    milliseconds(kernel.ms),
    ...metrics.map((name) => kernel.metrics[name] || ""),
  ];
  const click = (kernel) => select({ locations: [], kernel: kernel.name });
  byId("kernels").append(table(["kernel", "launches", "ms", ...metrics], kernels, cellsOf, click));
}

function describe({ kernel, candidates, locations }, select) {
  if (!kernel) {
    const hint = locations.size
      ? "No kernel computes this: it is a view or a constant, or was rewritten into a neighbour."
      : "Select a source line, an operator or a kernel, to follow it through every level.";
    return byId("detail").replaceChildren(make("span", "dim", hint));
  }
  const choose = (other) => () => select({ locations: [...locations], kernel: other.name });
  const names = candidates.map((other) => button(other.name, choose(other), other === kernel));
  const facts = [`${kernel.launches} ${kernel.launches === 1 ? "launch" : "launches"}`];
  if (kernel.ms !== null) facts.push(`${milliseconds(kernel.ms)} ms in all`);
  for (const [name, value] of Object.entries(kernel.metrics)) facts.push(`${value} ${name}`);
  byId("detail").replaceChildren(
    make("div", "", ...names, facts.join(" · ")),
    make("div", "", make("code", "", kernel.plan)),
    make("div", "dim", kernel.reason),
  );
}

function listPasses(passes) {
  const kinds = { "+": "added", "-": "removed", "@": "hunk" };
  const open = (pass) => {
    for (const other of passes) other.row.classList.toggle("picked", other === pass);
    const lines = pass.diff.map((line) => make("div", `line ${kinds[line[0]] || ""}`, line));
    const note = pass.rules || (lines.length ? pass.name : "This pass left the IR as it was.");
    byId("diff").replaceChildren(make("p", "empty", note), block("code", lines));
    byId("diff").scrollTo(0, 0);
  };
  const count = (pass, sign) => pass.diff.filter((line) => line[0] === sign).length;
  const cellsOf = (pass) => [
    pass.name,
    pass.failed ? "failed" : pass.ms.toFixed(0),
    pass.diff.length ? `+${count(pass, "+")} −${count(pass, "-")}` : "",
  ];
  byId("pass-list").append(table(["pass", "ms", "lines"], passes, cellsOf, open));
  const hint = passes.length ? "Select a pass." : "No pass is on record. A saved model has none.";
  byId("diff").append(make("p", "empty", hint));
  const failed = passes.find((pass) => pass.failed);
  failed?.row.classList.add("failed");
  if (failed) open(failed);
}
