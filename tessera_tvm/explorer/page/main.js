// Unpacks the data, and keeps the selection the same in every pane.

async function unpack() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (x) => x.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function start(data) {
  // Source locations link the levels. Selecting a kernel selects all of its locations.
  function select({ locations, kernel: name }) {
    const named = data.kernels.find((kernel) => kernel.name === name);
    const picked = new Set(locations.length || !named ? locations : named.locations);
    const reached = data.kernels.filter((kernel) => locations.length && touches(kernel.locations, picked));
    const kernel = named || reached[0];
    const selection = { locations: picked, kernel, candidates: reached.length ? reached : [kernel] };
    for (const pane of panes) pane.mark(selection);
    for (const other of data.kernels) other.row.classList.toggle("picked", other === kernel);
    reveal(kernel?.row);
    picture.mark(picked);
    describe(selection, select);
  }

  function showTab(name) {
    for (const tab of document.querySelectorAll("[data-tab]")) {
      tab.classList.toggle("on", tab.dataset.tab === name);
      byId(tab.dataset.tab).hidden = tab.dataset.tab !== name;
      tab.onclick = () => showTab(tab.dataset.tab);
    }
    byId("zoom").hidden = name !== "picture";
  }

  byId("name").textContent = data.name;
  byId("summary").textContent = byId("summary").title = data.summary;
  byId("error").textContent = data.error;
  byId("error").hidden = !data.error;

  const level = (id) => [id, data.levels[id], data.notes[id], select];
  const panes = [
    new SourcePane(data.sources, select),
    new LevelPane(...level("graph")),
    new LevelPane(...level("schedule")),
    new KernelPane(...level("tile"), (kernel) => kernel.name),
    new KernelPane(...level("target"), (kernel) => kernel.symbol),
  ];
  const picture = new Picture(data, select);
  listKernels(data.kernels, select);
  listPasses(data.passes);
  enableSearch(panes, data.kernels);
  showTab(data.error ? "passes" : "picture");
  picture.draw();
  select({ locations: data.failing, kernel: data.error ? undefined : data.kernels[0]?.name });

  byId("smaller").onclick = () => picture.zoom(0.8);
  byId("larger").onclick = () => picture.zoom(1.25);
  byId("theme").onclick = () => {
    const isDark = Number(getComputedStyle(document.body).color.match(/\d+/)[0]) > 128;
    document.documentElement.style.colorScheme = isDark ? "light" : "dark";
  };
  document.body.dataset.ready = "true";
}

unpack().then(start);
