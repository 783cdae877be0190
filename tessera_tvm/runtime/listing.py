"""The text of one level of a compiled model."""

from __future__ import annotations

from dataclasses import dataclass

from tessera_tvm.errors import OptionError

LEVELS = ("graph", "schedule", "tile", "target")


def check_level(level: str) -> None:
    """Refuse anything but the name of a level."""
    if level not in LEVELS:
        raise OptionError(f"there is no level {level!r}", hints=f"use one of {', '.join(LEVELS)}")


@dataclass(frozen=True, repr=False)
class Listing:
    """IR that prints as plain text, and is highlighted in Jupyter."""

    level: str
    text: str

    def __post_init__(self) -> None:
        check_level(self.level)

    @property
    def language(self) -> str:
        """The name of the Pygments lexer for the text."""
        if self.level != "target":
            return "python"
        return "cpp" if self.text.startswith("//") else "llvm"

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def __contains__(self, part: str) -> bool:
        return part in self.text

    def _repr_html_(self) -> str:
        from pygments import formatters, highlight, lexers

        formatter = formatters.get_formatter_by_name("html", noclasses=True, nobackground=True)
        return highlight(self.text, lexers.get_lexer_by_name(self.language), formatter)
