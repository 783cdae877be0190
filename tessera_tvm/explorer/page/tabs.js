// Decides which panes are on screen: the open tab, a pinned one beside it, or one enlarged pane.

class Tabs {
  // `changed` is called after panes have appeared or changed their size.
  constructor(changed) {
    this.changed = changed;
    this.buttons = [...document.querySelectorAll("[data-tab]")];
    this.buttons.forEach((tab, n) => {
      tab.title = `Key ${n + 1}`;
      tab.setAttribute("aria-controls", tab.dataset.tab);
      tab.onclick = () => this.choose(tab.dataset.tab);
      tab.onkeydown = (event) => {
        const to = { ArrowRight: n + 1, ArrowLeft: n - 1, Home: 0, End: -1 }[event.key];
        if (to === undefined) return;
        event.preventDefault();
        this.focus(to % this.buttons.length);
      };
    });
    byId("pin").onclick = () => {
      this.pinned = this.pinned ? undefined : this.current;
      const names = this.buttons.map((tab) => tab.dataset.tab);
      const next = names[names.indexOf(this.current) + 1] || names.at(-2);
      this.show(this.pinned ? next : this.current);
    };
    byId("comments").onclick = () => {
      byId("comments").ariaPressed = byId("levels").classList.toggle("commented");
      this.changed();
    };
    for (const control of document.querySelectorAll("[data-enlarge]")) {
      control.onclick = () => this.enlarge(this.large ? undefined : control.dataset.enlarge);
    }
  }

  focus(number) {
    const tab = this.buttons.at(number);
    this.choose(tab.dataset.tab);
    tab.focus({ preventScroll: true });
  }

  // Opens a tab at the user's wish. Search sets `chosen`, to go to its first match there.
  choose(name) {
    this.show(name);
    this.chosen?.(name);
  }

  // Brings the source or a tab on screen.
  show(name) {
    const area = name === "source" ? name : "lower";
    if (this.large && this.large !== area) this.enlarge(undefined);
    if (name === "source") return;
    if (name !== this.pinned) this.current = name;
    for (const tab of this.buttons) {
      const id = tab.dataset.tab;
      tab.ariaSelected = id === this.current;
      tab.tabIndex = id === this.current ? 0 : -1;
      tab.classList.toggle("pinned", id === this.pinned);
      byId(id).hidden = id !== this.current && id !== this.pinned;
    }
    byId("pin").ariaPressed = Boolean(this.pinned);
    byId("comments").hidden = ["graph", "schedule", "tile", "passes"].every((id) => byId(id).hidden);
    byId("parts").hidden = byId("target").hidden;
    this.changed();
  }

  enlarge(name) {
    this.large = name;
    byId("upper").hidden = name === "lower";
    byId("lower").hidden = name === "source" || name === "picture";
    byId("source").hidden = name === "picture";
    byId("picture").hidden = name === "source";
    for (const control of document.querySelectorAll("[data-enlarge]")) {
      control.textContent = name ? "Restore" : "Enlarge";
    }
    this.changed();
  }

  // Shows a number on each tab, such as its count of matches.
  badge(counts) {
    for (const tab of this.buttons) tab.dataset.count = counts.get(tab.dataset.tab) || "";
  }
}
