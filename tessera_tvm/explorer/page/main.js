// Unpacks the data, and keeps the selection the same in every pane.

async function unpack() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (x) => x.charCodeAt(0));
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

// Source locations link the levels. Selecting a kernel alone selects all of its locations.
// Of the kernels that compute some locations, those whose anchor is one of them come first.
function selectionOf(kernels, asked, name) {
  const named = kernels.find((kernel) => kernel.name === name);
  const locations = new Set(asked.length || !named ? asked : named.locations);
  const reached = kernels.filter((kernel) => asked.length && touches(kernel.locations, locations));
  reached.sort((a, b) => touches(b.anchors, locations) - touches(a.anchors, locations));
  const kernel = named || reached[0];
  const leading = new Set(kernel?.anchors.filter((location) => locations.has(location)));
  return { asked, locations, leading, kernel, candidates: reached.length ? reached : [kernel] };
}

function enableShortcuts(tabs) {
  document.onkeydown = (event) => {
    if (event.target === byId("search") || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "/") {
      event.preventDefault();
      byId("search").focus({ preventScroll: true });
      byId("search").select();
    } else if (tabs.buttons[event.key - 1]) tabs.focus(event.key - 1);
  };
}

function start(data) {
  function select({ locations, kernel, from, isFirst }) {
    const selection = { ...selectionOf(data.kernels, locations, kernel), from, isFirst };
    describe(selection, data, select); // first, since its height decides that of the panes
    for (const pane of [...panes, picture]) pane.mark(selection);
  }

  byId("name").textContent = data.name;
  byId("summary").textContent = byId("summary").title = data.summary;
  byId("error").textContent = data.error;
  byId("error").hidden = !data.error;
  byId("detail").classList.toggle("brief", !data.kernels.length);
  for (const kernel of data.kernels) {
    kernel.locations = kernel.sites.flat();
    kernel.anchors = kernel.sites.flatMap((site) => site.slice(0, 1));
  }

  const panes = [
    new SourcePane(data, select),
    new LevelPane("graph", data, select),
    new LevelPane("schedule", data, select),
    new KernelPane("tile", data, select, (kernel) => kernel.name),
    new KernelPane("target", data, select, (kernel) => kernel.symbol),
    new KernelTable(data, select),
    new PassList(data),
  ];
  const picture = new Picture(data, select);
  const tabs = new Tabs(() => [...panes, picture].forEach((pane) => pane.reveal()));
  document.querySelectorAll(".body").forEach(enableKeys);
  enableShortcuts(tabs);
  enableSearch(panes, tabs);
  tabs.show(data.error ? "passes" : "schedule");
  if (data.error && !data.passes.length) tabs.enlarge("source"); // there is nothing else to see
  const slowest = data.error ? undefined : data.kernels[0]?.name;
  select({ locations: data.failing, kernel: slowest, isFirst: !data.error });

  byId("theme").onclick = () => {
    const isDark = Number(getComputedStyle(document.body).color.match(/\d+/)[0]) > 128;
    document.documentElement.style.colorScheme = isDark ? "light" : "dark";
  };
  new ResizeObserver(() => picture.resize()).observe(byId("picture"));
  document.body.dataset.ready = "true";
}

unpack().then(start);
