// Searches the source and every level, including kernels that are not on screen.

function plainText(html) {
  const entities = { "&lt;": "<", "&gt;": ">", "&amp;": "&" };
  return html.replace(/<[^>]*>/g, "").replace(/&\w+;/g, (x) => entities[x]).toLowerCase();
}

function enableSearch(panes, kernels) {
  let hits = [];
  let position = 0;

  const show = () => {
    document.querySelector(".found")?.classList.remove("found");
    const none = byId("search").value ? "no match" : "";
    byId("matches").textContent = hits.length ? `${position + 1} of ${hits.length}` : none;
    if (!hits.length) return;
    const [pane, section, number] = hits[position];
    const line = pane.lineAt(section, number, kernels);
    if (!(pane instanceof KernelPane)) line.onclick?.();
    line.classList.add("found");
    reveal(line);
  };

  byId("search").oninput = () => {
    const wanted = byId("search").value.toLowerCase();
    [hits, position] = [[], 0];
    for (const pane of wanted ? panes : []) {
      for (const section of pane.sections) {
        section.plain ??= section.lines.map(plainText);
        section.plain.forEach((text, n) => text.includes(wanted) && hits.push([pane, section, n]));
      }
    }
    show();
  };

  byId("search").onkeydown = (event) => {
    if (event.key !== "Enter" || !hits.length) return;
    position = (position + (event.shiftKey ? hits.length - 1 : 1)) % hits.length;
    show();
  };
}
