// The text panes, which show the source and the four levels of IR.

class Pane {
  constructor(id, select) {
    this.head = byId(id).querySelector("h2");
    this.body = byId(id).querySelector(".body");
    this.select = select;
    this.links = [];
  }

  link(line, locations, kernel) {
    line.classList.add("link");
    line.onclick = () => this.select({ locations, kernel });
    this.links.push({ line, locations, kernel });
  }

  mark({ locations, kernel }) {
    const isPicked = (link) =>
      link.locations.length ? touches(link.locations, locations) : link.kernel && link.kernel === kernel?.name;
    for (const link of this.links) link.line.classList.toggle("picked", Boolean(isPicked(link)));
    const picked = this.links.filter(isPicked);
    const outer = this.body.getBoundingClientRect();
    const isSeen = ({ line }) => {
      const { top } = line.getBoundingClientRect();
      return top >= outer.top && top + 18 <= outer.top + this.body.clientHeight;
    };
    const calls = picked.filter((link) => link.locations.length);
    const best = calls.filter((link) => link.kernel === kernel?.name);
    const wanted = best.length ? best : calls.length ? calls : picked;
    if (!wanted.some(isSeen)) reveal(wanted[0]?.line);
  }

  lineAt(section, number) {
    return section.elements[number];
  }
}

class SourcePane extends Pane {
  constructor(files, select) {
    super("source", select);
    this.sections = files.map(({ lines }) => ({ lines: lines.map((line) => line.html) }));
    const blocks = files.flatMap(({ file, lines }, n) => {
      this.sections[n].elements = lines.map(({ number, html, locations }, k) => {
        const line = codeLine(html);
        line.prepend(make("span", "number", String(number)));
        line.classList.toggle("gap", k > 0 && number > lines[k - 1].number + 1);
        if (locations.length) this.link(line, locations);
        return line;
      });
      const title = make("div", "file", file.split("/").at(-1));
      title.title = file;
      return [title, ...this.sections[n].elements];
    });
    const nothing = make("p", "empty", "The model records no source.");
    this.body.append(files.length ? block("code", blocks) : nothing);
  }
}

// Shows the whole of Graph IR or Schedule IR.
class LevelPane extends Pane {
  constructor(id, sections, note, select) {
    super(id, select);
    this.sections = sections;
    this.choices = make("span");
    const widen = button("↔", () => widen.classList.toggle("on", byId(id).classList.toggle("wide")));
    widen.classList.add("widen");
    widen.title = "Widen";
    this.head.append(make("span", "dim", note || ""), this.choices, widen);
  }

  show(sections) {
    if (this.shown?.length === sections.length && sections.every((x, n) => x === this.shown[n])) return;
    this.shown = sections;
    this.links = [];
    for (const section of sections) {
      section.elements = section.lines.map((html, number) => {
        const line = codeLine(html);
        const link = section.links[number];
        if (link) this.link(line, link[0], link[1] || undefined);
        else if (section.kernel && html && sections === this.sections) this.link(line, [], section.kernel);
        return line;
      });
    }
    this.body.replaceChildren(block("code", sections.flatMap((section) => section.elements)));
    this.body.scrollTo(0, 0);
  }

  mark(selection) {
    this.show(this.sections);
    super.mark(selection);
  }
}

// Shows Tile IR or the target's code, for one kernel at a time.
class KernelPane extends LevelPane {
  constructor(id, sections, note, select, ownerOf) {
    super(id, sections, note, select);
    this.ownerOf = ownerOf;
    this.parts = [...new Set(sections.map((section) => section.part))].reverse();
    this.part = this.parts[0];
  }

  mark(selection) {
    this.selection = selection;
    const owner = selection.kernel ? this.ownerOf(selection.kernel) : "";
    this.show(this.sections.filter((x) => x.kernel === owner && x.part === this.part));
    const choose = (part) => () => {
      this.part = part;
      this.mark(this.selection);
    };
    const parts = this.parts.filter(Boolean);
    this.choices.replaceChildren(...parts.map((x) => button(x, choose(x), x === this.part)));
    Pane.prototype.mark.call(this, selection);
  }

  lineAt(section, number, kernels) {
    this.part = section.part;
    const kernel = kernels.find((x) => section.kernel && this.ownerOf(x) === section.kernel);
    this.select({ locations: [], kernel: kernel?.name });
    return section.elements[number];
  }
}
