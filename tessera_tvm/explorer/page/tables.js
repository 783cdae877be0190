// The table of kernels, and the passes with their diffs. Both are panes, as `panes.js` describes.

const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

// `columns` maps each title to a function from an item to its cell. Empty columns are left out.
function table(columns, items, action) {
  const used = Object.entries(columns).filter(([, cell]) => items.some((item) => cell(item)));
  const body = make("tbody");
  for (const item of items) {
    item.row = make("tr", "", ...used.map(([, cell]) => make("td", "", cell(item) || "")));
    body.append(actionable(item.row, () => action(item)));
  }
  const head = make("tr", "", ...used.map(([title]) => make("th", "", title)));
  return make("table", "", make("thead", "", head), body);
}

// Lets a long name wrap after its dots and underscores.
const breakable = (name) => make("span", "", ...name.split(/(?<=[._])(?!\d+$)/).flatMap((x) => [x, make("wbr")]));

function shareBar(share) {
  const bar = make("span", "share", percent(share));
  bar.style.setProperty("--share", `${100 * share}%`);
  return bar;
}

class KernelTable {
  constructor({ kernels, places, notes }, select) {
    this.id = "kernels";
    this.kernels = kernels;
    const titles = new Set(kernels.flatMap((kernel) => Object.keys(kernel.metrics)));
    const placeOf = (kernel) => {
      const { module, where } = places[kernel.locations[0]] || {};
      return module || where || (kernel.inserted ? "inserted layout change" : "unknown");
    };
    const columns = {
      kernel: (x) => breakable(x.name),
      launches: (x) => String(x.sites.length),
      ms: (x) => x.ms?.toFixed(3),
      time: (x) => x.share !== null && shareBar(x.share),
      ...Object.fromEntries([...titles].map((title) => [title, (x) => x.metrics[title]])),
      threads: (x) => x.gpu.map((launch) => launch.threads).join(", "),
      shared: (x) => x.gpu.map((launch) => launch.shared).join(", "),
      "first used at": (x) => breakable(placeOf(x)),
    };
    const choose = (kernel) => select({ locations: [], kernel: kernel.name });
    const nothing = notes.kernels || "The model needs no kernel.";
    bodyOf("kernels").append(kernels.length ? table(columns, kernels, choose) : note(nothing));
    this.sections = [{ elements: kernels.map((kernel) => kernel.row) }];
  }

  mark({ kernel }) {
    this.row = kernel?.row;
    for (const other of this.kernels) other.row.classList.toggle("picked", other === kernel);
    this.reveal();
  }

  reveal() {
    reveal(this.row);
  }

  texts() {
    return this.kernels.map((kernel) => kernel.name);
  }

  open(section, number) {
    section.elements[number].onclick();
    return section.elements[number];
  }
}

function diffLine(text) {
  const kind = { "+": "added", "-": "removed", "@": "hunk" }[text[0]] || "";
  const at = text.search(/(?<=\S) {2}# /);
  const parts = at < 0 ? [text] : [text.slice(0, at), make("i", "c", text.slice(at))];
  return hanging(make("div", `line call ${kind}`, ...parts));
}

class PassList {
  constructor({ passes, notes }) {
    this.id = "passes";
    this.sections = passes;
    const count = (pass, sign) => pass.diff.filter((line) => line[0] === sign).length;
    const columns = {
      pass: (x) => breakable(x.name),
      ms: (x) => (x.failed ? "failed" : x.ms.toFixed(0)),
      lines: (x) => x.diff.length && `+${count(x, "+")} −${count(x, "-")}`,
    };
    byId("pass-list").hidden = !passes.length;
    byId("pass-list").append(table(columns, passes, (pass) => this.show(pass)));
    const failed = passes.find((pass) => pass.failed);
    failed?.row.classList.add("failed");
    if (failed) this.show(failed);
    else byId("diff").append(note(notes.passes || "Select a pass, to see what it changed."));
  }

  show(pass) {
    if (this.shown === pass) return;
    this.shown = pass;
    for (const other of this.sections) other.row.classList.toggle("picked", other === pass);
    const lines = pass.diff.map(diffLine);
    const summary = note(pass.rules || (lines.length ? "" : "This pass left the IR as it was."));
    pass.elements = [pass.row, summary, ...lines];
    byId("diff").replaceChildren(summary, block("code", lines));
    byId("diff").scrollTo(0, 0);
    this.reveal();
  }

  mark() {}

  reveal() {
    reveal(this.shown?.row);
  }

  texts(pass) {
    return [pass.name, pass.rules, ...pass.diff];
  }

  open(pass, number) {
    this.show(pass);
    return pass.elements[number];
  }
}
