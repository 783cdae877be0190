"""Runs the notebooks, and stores their outputs in a form that suits a repository.

    python -m tools.run_notebooks                             # all of them
    python -m tools.run_notebooks notebooks/5-tuning.ipynb

Each starts with an empty cache, and is left as it was if a cell fails. Paths of this machine and
erased progress lines are removed, and warnings are printed here instead of being stored. GitHub's
viewer shows neither frames nor inline SVG, so explorers and plots become pictures, which needs
Chromium. A cell's metadata can list what to click in its explorer first:
`"picture": {"click": [SELECTOR, ...]}`.
"""

from __future__ import annotations

import argparse
import base64
import gzip
import html
import io
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import nbformat
from ipykernel.compiler import get_file_name
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

Scrub = Callable[[str], str]

_SIZE = {"width": 1000, "height": 860}  # pixels, as in a notebook
_CELL_FILE = re.compile(r"(?:/[\w.-]+)*/ipykernel_\d+/(\d+\.py)|\b(\d+\.py)")
_EXPLORER = re.compile(r'<iframe [^>]*srcdoc="([^"]*)"')
_EXPLORER_DATA = re.compile(r'(?<=<script id="data" type="text/plain">)[^<]+')
_PLOT = re.compile(r"<svg .*?</svg>", re.S)


def path_scrubber(notebook: NotebookNode) -> Scrub:
    """Returns a function that names a cell's file as `In[3]`, and makes other paths relative."""
    cells = {
        Path(get_file_name(cell.source)).name: f"In[{cell.execution_count}]"
        for cell in notebook.cells
        if cell.cell_type == "code"
    }
    folders = sorted({sysconfig.get_path("purelib"), str(ROOT)}, key=len, reverse=True)

    def scrub(text: str) -> str:
        text = _CELL_FILE.sub(lambda x: cells.get(x[1] or x[2], x[0]), text)
        for folder in folders:
            text = text.replace(f"{folder}/", "")
        return text

    return scrub


def _picture(page_html: str, caption: str, clicks: Sequence[str] = ()) -> NotebookNode:
    """Returns an output with a screenshot of an explorer or a plot."""
    from PIL import Image
    from playwright.sync_api import sync_playwright

    is_plot = page_html.startswith("<svg")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=_SIZE)
        page.set_content(page_html)
        subject = page.wait_for_selector("svg" if is_plot else "body[data-ready]")
        for selector in clicks:
            page.locator(selector).first.click()
        shot = subject.screenshot(animations="disabled")
    png = io.BytesIO()
    Image.open(io.BytesIO(shot)).quantize(method=Image.Quantize.MAXCOVERAGE).save(png, "PNG")
    data = {"image/png": base64.b64encode(png.getvalue()).decode(), "text/plain": caption}
    return nbformat.v4.new_output("display_data", data)


def _scrubbed_explorer(page: str, scrub: Scrub) -> str:
    def repack(packed: re.Match[str]) -> str:
        data = scrub(gzip.decompress(base64.b64decode(packed[0])).decode())
        return base64.b64encode(gzip.compress(data.encode())).decode()

    return _EXPLORER_DATA.sub(repack, page)


def tidy_outputs(cell: NotebookNode, scrub: Scrub) -> Iterator[NotebookNode]:
    """Yields the outputs to store for a cell that has been run."""
    for output in cell.outputs:
        if output.get("name") == "stderr":
            print(f"In[{cell.execution_count}]: {output.text}", end="", file=sys.stderr)
            continue
        if output.output_type == "stream":
            output.text = scrub(output.text)
            yield output
            continue
        text, markup = (scrub(output.data.get(x, "")) for x in ("text/plain", "text/html"))
        if explorer := _EXPLORER.search(markup):
            page = _scrubbed_explorer(html.unescape(explorer[1]), scrub)
            yield _picture(page, text, cell.metadata.get("picture", {}).get("click", ()))
        elif markup if "text/html" in output.data else text:  # an erased progress line is empty
            output.data["text/plain"] = text
            # Highlighting makes a listing ten times as large, and hard to review in a diff.
            if markup and not markup.startswith('<div class="highlight"'):
                output.data["text/html"] = _PLOT.sub("", markup)
            else:
                output.data.pop("text/html", None)
            yield output
            yield from (_picture(plot, "A plot") for plot in _PLOT.findall(markup))


def run(path: Path) -> None:
    """Runs a notebook and rewrites its file, or raises `CellExecutionError`."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    with tempfile.TemporaryDirectory() as folder:
        client.km = client.create_kernel_manager()
        client.km.transport, client.km.ip = "ipc", f"{folder}/kernel"  # so it opens no port
        environment = os.environ | {"TESSERA_CACHE_DIR": f"{folder}/cache"}
        client.execute(cwd=str(path.parent), env=environment)
    scrub = path_scrubber(notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(tidy_outputs(cell, scrub))
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec}
    nbformat.write(notebook, path)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    status = 0
    for path in parser.parse_args(arguments).notebooks:
        try:
            run(path)
            print(f"ok     {path.name}", flush=True)
        except CellExecutionError as error:
            print(f"{error}\nFAILED {path.name}", flush=True)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
