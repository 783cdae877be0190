"""The IR of a model at one level, as text that can be printed, saved and edited."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tessera_tvm.base.display import Displayed
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import write_text
from tessera_tvm.runtime.artifact import LEVELS


def check_level(level: str) -> None:
    """Refuses anything but the name of a level."""
    if level not in LEVELS:
        raise OptionError(f"there is no level {level!r}", hints=f"use one of {', '.join(LEVELS)}")


@dataclass(frozen=True, repr=False)
class Listing(Displayed):
    """IR that prints as plain text, and is highlighted in Jupyter."""

    level: str
    text: str
    _reader: Callable[[str | os.PathLike[str]], object] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_level(self.level)

    @property
    def language(self) -> str:
        """The name of the Pygments lexer for the text."""
        if self.level != "target":
            return "python"
        return "cpp" if self.text.startswith("//") else "llvm"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, self.text)

    def edit(self, text: str | os.PathLike[str]) -> Any:
        """Makes a `Program` with these weights from an edited copy of the text, or its `Path`."""
        if self._reader is None:
            hint = 'start from tessera.import_model(...).lower("graph")'
            raise OptionError("only a Program's Graph IR can be edited", hints=hint)
        return self._reader(text)

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def __contains__(self, part: str) -> bool:
        return part in self.text

    def _repr_html_(self) -> str:
        return highlighted(self.text, self.language)


def highlighted(text: str, language: str) -> str:
    """Returns scrollable HTML. It sets its own background, so that it is legible in any theme."""
    from pygments import formatters, highlight, lexers

    box = "max-height:32em;overflow:auto;white-space:pre;word-break:normal;padding:.5em"
    styles = f"{box};color:#e6edf3;background:#0d1117"
    formatter = formatters.HtmlFormatter(noclasses=True, style="github-dark", prestyles=styles)
    return str(highlight(text, lexers.get_lexer_by_name(language), formatter))
