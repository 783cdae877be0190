"""Reports that print as aligned text, and appear as HTML in a notebook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Protocol, TextIO, TypeVar

from tessera_tvm.base.notebook import notebook_shell


class HasHtml(Protocol):
    def _repr_html_(self) -> str: ...


Part = str | HasHtml  # a paragraph, or a heading, table or plot
Shown = TypeVar("Shown", bound="Displayed")


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str = ""  # "<" or ">" for each column; any further columns are aligned left

    def _sides(self) -> str:
        return self.align.ljust(len(self.header), "<")

    def __str__(self) -> str:
        rows = [self.header, *self.rows] if any(self.header) else self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip(self._sides(), widths, strict=False)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        sides = ["right;white-space:nowrap" if side == ">" else "left" for side in self._sides()]

        def line(tag: str, row: Sequence[str]) -> str:
            pairs = zip(row, sides, strict=True)
            cells = (f'<{tag} style="text-align:{side}">{escape(x)}</{tag}>' for x, side in pairs)
            return f"<tr>{''.join(cells)}</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if any(self.header) else ""
        return (
            f"<table>{head}<tbody>{''.join(line('td', row) for row in self.rows)}</tbody></table>"
        )


@dataclass(frozen=True)
class Heading:
    text: str

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.text)}</b></p>"


def _html(part: Part) -> str:
    if isinstance(part, str):
        return f'<p style="white-space:pre-wrap">{escape(part)}</p>'
    return part._repr_html_()


class Displayed:
    """A report that a notebook displays once, even if `show` has displayed it in the same cell."""

    _repr_html_: Callable[..., str]  # each subclass defines this method

    def _ipython_display_(self) -> None:
        from IPython.display import display

        shell, cell = notebook_shell(), vars(self).get("_shown_in")
        if shell is None or cell != shell.execution_count:
            forms = {"text/plain": str(self), "text/html": _html(self)}
            display(forms, raw=True)
        vars(self).pop("_shown_in", None)


class Document(Displayed):
    """A report of headings, paragraphs and tables. A part with no text appears only as HTML."""

    def __init__(self, title: str, *parts: Part | None) -> None:
        self._parts = [Heading(title), *(part for part in parts if part)]

    def __str__(self) -> str:
        text = ""
        for part in (part for part in self._parts if str(part)):
            text += "\n" * (bool(text) and isinstance(part, Heading)) + f"{part}\n"
        return text.rstrip("\n")

    __repr__ = __str__

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def _repr_html_(self) -> str:
        # The classes stop Jupyter from reading dollar signs as mathematics.
        body = "".join(map(_html, self._parts))
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def print(self) -> None:
        show(self)


def show(report: Shown, file: TextIO | None = None) -> Shown:
    """Prints or displays a report. If a cell then ends with the report, it is not repeated."""
    if shell := notebook_shell():
        vars(report).pop("_shown_in", None)
        report._ipython_display_()
        vars(report)["_shown_in"] = shell.execution_count
    else:
        print(report, file=file)
    return report


def fact_table(*rows: tuple[str, object]) -> Table:
    """Returns a table of labels and values that leaves out the empty values."""
    return Table(("", ""), [(label, str(value)) for label, value in rows if value])


def format_si(number: float | None, unit: str = "") -> str:
    """Formats a number with three digits and an SI prefix, such as "1.5 GB"."""
    if number is None:
        return "-"
    steps = min(max(len(f"{float(f'{number:.3g}'):.0f}") - 1, 0) // 3, 5)
    return f"{number / 1000**steps:.3g} {' kMGTP'[steps].strip()}{unit}".strip()
