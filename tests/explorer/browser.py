"""Opens the explorer in Chromium at a notebook's width, and measures what is on screen."""

import os
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
NOTEBOOK = {"width": 1000, "height": 860}

_IS_IN_VIEW = """(element) => {
  const [inner, outer] = [element, element.closest(".body")].map((x) => x.getBoundingClientRect());
  return inner.height > 0 && inner.top >= outer.top && inner.bottom <= outer.bottom + 1
    && inner.left >= outer.left && inner.right <= outer.right + 1;
}"""
_OVERLAPS = """(elements) => {
  const boxes = elements.map((x) => [x.textContent, x.getBoundingClientRect()]);
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  return boxes.flatMap(([first, a], n) =>
    boxes.slice(0, n).filter(([, b]) => meet(a, b)).map(([second]) => [first, second]));
}"""
_CUT_OFF = """(elements) => elements
  .filter((x) => x.scrollWidth > x.clientWidth + 1)
  .map((x) => x.id || x.ariaLabel || x.tagName)"""
_CLIPPED = """(svg) => {
  const outer = svg.getBoundingClientRect();
  const isOutside = ({ left, right }) => left < outer.left || right > outer.right;
  const shapes = svg.querySelectorAll(":scope > path, rect, text");
  return [...shapes].filter((x) => isOutside(x.getBoundingClientRect())).map((x) => x.outerHTML);
}"""


@contextmanager
def watched_page(browser, path):
    """Gives a page for the file `path`, and fails on any console error or other request."""
    page, faults = browser.new_page(viewport=NOTEBOOK), []
    page.set_default_timeout(20_000)
    page.on("console", lambda x: x.type == "error" and faults.append(x.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda x: x.url != path.as_uri() and faults.append(x.url))
    yield page
    page.close()
    assert not faults


def load(page, path):
    page.goto(path.as_uri())
    for frame in page.frames[1:] or page.frames:
        frame.wait_for_selector("body[data-ready]")
    return page


def screenshot(page, name):
    """Keeps a picture for a person to look at, if EXPLORER_SCREENSHOTS names a folder."""
    if folder := os.environ.get("EXPLORER_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


def is_in_view(locator):
    """Tells whether the whole of an element is within its pane, without scrolling."""
    return locator.evaluate(_IS_IN_VIEW)


def overlaps(locator):
    return locator.evaluate_all(_OVERLAPS)


def clipped_shapes(page):
    return page.locator("#picture svg").evaluate(_CLIPPED)


def cut_off(page):
    """Names the text panes and bars whose contents are wider than they are."""
    parts = "html, header, #summary, #detail, .bar, section:not(#picture) .body"
    return page.locator(parts).evaluate_all(_CUT_OFF)


def expect_visible_focus(page, selector):
    focused = page.locator(f"{selector}:focus-visible")
    expect(focused).to_have_count(1)
    assert is_in_view(focused)
    if selector.startswith("#picture"):
        expect(focused.locator("rect")).to_have_css("stroke-width", "3px")
    else:
        expect(focused).to_have_css("outline-style", "solid")
    return focused
