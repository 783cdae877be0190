// The text panes, which show the source and the four levels of IR.
//
// Every pane has `mark`, which shows a selection, and `reveal`, which scrolls to it. Search reads
// the `texts` of a pane's `sections`, and calls `open` to get the element of one of those lines.

function plainText(html) {
  const entities = { "&lt;": "<", "&gt;": ">", "&amp;": "&" };
  return html.replace(/<[^>]*>/g, "").replace(/&\w+;/g, (x) => entities[x] || x);
}

class Pane {
  constructor(id, select) {
    this.id = id;
    this.body = bodyOf(id);
    this.select = select;
    this.links = [];
  }

  link(line, link) {
    line.classList.add("link");
    this.links.push({ line, ...link });
    actionable(line, () => this.select({ ...link, from: this }));
  }

  mark({ locations, leading, kernel, from }) {
    const isPicked = (link) => {
      if (link.locations.length) return touches(link.locations, locations);
      return Boolean(kernel) && link.kernel === kernel.name;
    };
    for (const link of this.links) link.line.classList.toggle("picked", isPicked(link));
    const picked = this.links.filter(isPicked);
    const calls = picked.filter((link) => link.locations.length);
    const bestFirst = [
      calls.filter((link) => kernel && link.kernel === kernel.name),
      calls.filter((link) => touches(link.locations, leading)),
      calls,
      picked,
    ];
    this.wanted = bestFirst.find((links) => links.length)?.[0].line;
    if (from !== this) this.reveal();
  }

  reveal() {
    reveal(this.wanted);
  }

  texts(section) {
    return (section.plain ??= section.lines.map(plainText));
  }

  open(section, number) {
    section.elements[number].onclick?.();
    return section.elements[number];
  }
}

class SourcePane extends Pane {
  constructor({ sources, error }, select) {
    super("source", select);
    this.sections = sources.map(({ lines }) => ({ lines: lines.map((line) => line.html) }));
    const files = sources.map(({ file, lines }, n) => {
      this.sections[n].elements = lines.map(({ number, html, locations }, k) => {
        const line = codeLine(html);
        line.dataset.number = number;
        line.classList.toggle("gap", k > 0 && number > lines[k - 1].number + 1);
        if (locations.length) this.link(line, { locations });
        return line;
      });
      const title = make("div", "file", file.split("/").at(-1));
      title.title = file;
      return block(lines[0].number ? "code numbered" : "code", [title, ...this.sections[n].elements]);
    });
    const nothing = error ? "The error names no line of the model." : "The model records no source.";
    this.body.append(files.length ? block("", files) : note(nothing));
  }
}

// Shows the whole of Graph IR or Schedule IR.
class LevelPane extends Pane {
  constructor(id, data, select) {
    super(id, select);
    this.sections = data.levels[id];
    this.note = data.notes[id];
  }

  show(sections) {
    if (this.shown?.length === sections.length && sections.every((x, n) => x === this.shown[n])) return;
    this.shown = sections;
    this.links = [];
    for (const section of sections) {
      section.elements = section.lines.map((html, number) => {
        const [locations, kernel] = section.links[number] || [];
        const line = codeLine(locations ? html.replace(/ = ([\w.]+)\(/, " = <i class=f>$1</i>(") : html);
        line.classList.toggle("call", Boolean(locations));
        if (locations) this.link(line, { locations, kernel: kernel || undefined });
        else if (section.kernel && html && sections === this.sections) {
          this.link(line, { locations: [], kernel: section.kernel });
        }
        return line;
      });
    }
    this.body.replaceChildren(note(this.note), block("code", sections.flatMap((x) => x.elements)));
    this.body.scrollTo(0, 0);
  }

  mark(selection) {
    this.show(this.sections);
    super.mark(selection);
  }
}

// Shows Tile IR or the target's code for one kernel at a time, or the host's code if none is selected.
class KernelPane extends LevelPane {
  constructor(id, data, select, ownerOf) {
    super(id, data, select);
    this.ownerOf = ownerOf;
    this.kernels = data.kernels;
    this.parts = [...new Set(this.sections.map((section) => section.part))].reverse();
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
    const choices = this.parts.filter(Boolean).map((x) => button(x, choose(x), x === this.part));
    if (choices.length) replaceButtons(byId("parts"), choices);
    Pane.prototype.mark.call(this, selection);
  }

  open(section, number) {
    this.part = section.part;
    const kernel = this.kernels.find((x) => section.kernel && this.ownerOf(x) === section.kernel);
    this.select({ locations: [], kernel: kernel?.name });
    return section.elements[number];
  }
}
