// Searches the source, every level and every pass, including what is not on screen.

const MARKED_AROUND = 100; // the matches on each side of the current one whose words are marked

// Wraps each match in <mark>. A match may span several highlighted tokens.
function markWords(element, pattern) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const pieces = [];
  for (let start = 0; walker.nextNode(); start += walker.currentNode.length) {
    pieces.push({ node: walker.currentNode, start, end: start + walker.currentNode.length });
  }
  for (const { index, 0: word } of [...element.textContent.matchAll(pattern)].reverse()) {
    for (const { node, start, end } of pieces) {
      if (end <= index || start >= index + word.length) continue;
      const range = new Range();
      range.setStart(node, Math.max(index - start, 0));
      range.setEnd(node, Math.min(index + word.length, end) - start);
      range.surroundContents(make("mark"));
    }
  }
}

function clearMarks() {
  document.querySelector(".found")?.classList.remove("found");
  for (const mark of document.querySelectorAll("mark")) {
    const parent = mark.parentNode;
    mark.replaceWith(...mark.childNodes);
    parent.normalize();
  }
}

function enableSearch(panes, tabs) {
  const input = byId("search");
  let hits = [];
  let position = 0;
  let pattern;

  function show() {
    clearMarks();
    const none = input.value ? "no match" : "";
    byId("matches").textContent = hits.length ? `${position + 1} of ${hits.length}` : none;
    byId("previous").disabled = byId("next").disabled = !hits.length;
    if (!hits.length) return;
    const { pane, section, number } = hits[position];
    tabs.show(pane.id);
    const line = pane.open(section, number);
    for (const hit of hits.slice(Math.max(position - MARKED_AROUND, 0), position + MARKED_AROUND)) {
      const element = hit.section.elements?.[hit.number];
      if (element?.isConnected) markWords(element, pattern);
    }
    line.classList.add("found");
    reveal(line);
    reveal(line.querySelector("mark"));
  }

  function find() {
    pattern = new RegExp(input.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    [hits, position] = [[], 0];
    const counts = new Map();
    for (const pane of input.value ? panes : []) {
      const before = hits.length;
      for (const section of pane.sections) {
        pane.texts(section).forEach((text, number) => {
          if (text.search(pattern) >= 0) hits.push({ pane, section, number });
        });
      }
      counts.set(pane.id, hits.length - before);
    }
    tabs.badge(counts);
    show();
  }

  function step(by) {
    position = (position + hits.length + by) % (hits.length || 1);
    show();
  }

  input.oninput = find;
  input.onkeydown = (event) => {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
    if (event.key !== "Escape") return;
    input.value = "";
    find();
  };
  byId("previous").onclick = () => step(-1);
  byId("next").onclick = () => step(1);
  tabs.chosen = (name) => {
    const first = hits.findIndex((hit) => hit.pane.id === name);
    if (first >= 0) step(hits[position].pane.id === name ? 0 : first - position);
  };
  show();
}
