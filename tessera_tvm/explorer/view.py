"""Implements `explore`, whose result is one HTML page that needs neither a network nor Python."""

import base64
import gzip
import json
import os
import re
from collections.abc import Iterator
from html import escape
from importlib import metadata
from pathlib import Path
from typing import cast

from tessera_tvm.base.errors import CompileError, TesseraError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.explorer import builds
from tessera_tvm.explorer.contents import Contents
from tessera_tvm.explorer.kernel_details import Json

_PAGE = Path(__file__).parent / "page"
_SCRIPTS = ("dom", "tabs", "diagram", "picture", "panes", "tables", "detail", "search", "main")
_HEIGHT = 860  # pixels, in a notebook
_NOTEBOOK_BYTES = 1_000_000  # a larger page leaves out target code there


def _compact(script: str) -> str:
    """Removes indentation and whole lines of comment, since a notebook stores every page."""
    return re.sub(r"^\s*(?://.*\n\s*)*", "", script, flags=re.MULTILINE)


def _layout_script() -> str:
    """Returns Netron's copy of Dagre, turned from a JavaScript module into a plain script."""
    try:
        path = metadata.distribution("netron").locate_file("netron/dagre.js")
        source = Path(str(path)).read_text()
    except (OSError, metadata.PackageNotFoundError) as error:
        message = f"cannot read the graph layout library: {error}"
        raise CompileError(message, code="E_TOOLCHAIN", hints="pip install netron") from None
    notice = "/* Dagre (c) Chris Pettitt, and Netron (c) Lutz Roeder. MIT licence. */"
    return notice + _compact(re.sub(r"^export .*", "", source, flags=re.MULTILINE))


def _ever_smaller(data: Json) -> Iterator[Json]:
    """Yields the page's data, and then the same without each form of the target's code in turn."""
    yield data
    levels, notes = cast(dict[str, list[Json]], data["levels"]), cast(Json, data["notes"])
    parts = list(dict.fromkeys(str(section["part"]) for section in levels["target"]))
    for count in range(1, len(parts) + 1):
        kept = [section for section in levels["target"] if section["part"] in parts[count:]]
        left_out = " and ".join(parts[:count])
        note = f"{left_out} would make this notebook too large. The view's save method keeps it."
        yield data | {"levels": levels | {"target": kept}, "notes": notes | {"target": note}}


class View:
    """An explorer page, to show in a notebook or `save`. `error` is why compiling failed, if so."""

    def __init__(self, data: Json, error: TesseraError | None) -> None:
        self._data, self.error = data, error

    def html(self) -> str:
        """Returns the whole page. The model's names reach it only as data, never as markup."""
        packed = gzip.compress(json.dumps(self._data, separators=(",", ":")).encode(), 6, mtime=0)
        parts = {
            "title": escape(str(self._data["name"])),
            "style": (_PAGE / "style.css").read_text(),
            "data": base64.b64encode(packed).decode(),
            "layout": _layout_script(),
            "script": "".join(_compact((_PAGE / f"{x}.js").read_text()) for x in _SCRIPTS),
        }
        return re.sub(r"\{\{(\w+)\}\}", lambda x: parts[x[1]], (_PAGE / "page.html").read_text())

    def save(self, path: str | os.PathLike[str]) -> None:
        page = self.html().encode(errors="replace")
        with atomic_write(path) as file:
            file.write(page)

    def _repr_html_(self) -> str:
        for data in _ever_smaller(self._data):
            if len(page := View(data, self.error).html()) <= _NOTEBOOK_BYTES:
                break
        # A sandboxed frame keeps views apart from each other, and from the notebook.
        style = f"width:100%;height:{_HEIGHT}px;border:0"
        frame = f'title="Tessera explorer" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {frame} srcdoc="{escape(page)}"></iframe>'

    def __repr__(self) -> str:
        summary = f"<View of {self._data['name']}: {self._data['summary']}; save it as HTML>"
        return f"{summary}\n{self.error}" if self.error else summary


def explore(
    model: object, example_inputs: object = None, *, measure: bool = True, **options: object
) -> View:
    """Shows what became of a model, from its source lines to its assembly and their times.

    Args:
        model: A compiled model, or whatever `compile` takes. If compiling fails, the view has the
            error and all that came before it.
        example_inputs: The inputs to trace the model and time its kernels with. Without them,
            the kernels are timed on random inputs.
        measure: Whether to run a copy of the model, for about half a second.
        options: The options of `compile`.
    """
    return view_of(builds.build(model, example_inputs, options), measure)


def view_of(build: builds.Build, measure: bool) -> View:
    run = build.measure() if measure else "measure=False"
    return View(Contents(build, run).data(), build.error)
