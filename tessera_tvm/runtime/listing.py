"""The IR of a model at one level, as text and as a TVM module, either of which can be edited."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from tessera_tvm.base import display
from tessera_tvm.base.display import Displayed
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import write_text
from tessera_tvm.runtime.artifact import LEVELS, Artifact

if TYPE_CHECKING:
    import numpy as np

IRModule = Any  # a `tvm.IRModule`. The runtime does not import TVM.


class Level(Protocol):
    """What the compiler offers of a level beyond its text."""

    @property
    def editor(self) -> Callable[[object, Mapping[str, object]], object] | None: ...

    def module(self) -> IRModule: ...

    def weights(self) -> Mapping[str, np.ndarray]: ...

    def with_constants(self) -> IRModule: ...


def check_level(level: str) -> None:
    """Refuses anything but the name of a level."""
    if level not in LEVELS:
        raise OptionError(f"there is no level {level!r}", hints=f"use one of {', '.join(LEVELS)}")


@dataclass(frozen=True, repr=False)
class Listing(Displayed):
    """IR that prints as plain text, and is highlighted in Jupyter."""

    level: str
    text: str
    _ir: Callable[[], Level] | None = field(default=None, compare=False)

    @staticmethod
    def of(artifact: Artifact, level: str) -> Listing:
        """Returns a level of a compiled model. One that was loaded has only the text."""
        check_level(level)
        trace = getattr(artifact.ir, "trace", artifact.ir)  # the cache stores it compressed
        read = getattr(trace, "compiled_level", None) if level != "target" else None
        return Listing(level, artifact.ir(level), read and partial(read, level, artifact.weights))

    def __post_init__(self) -> None:
        check_level(self.level)

    @property
    def language(self) -> str:
        """The name of the Pygments lexer for the text."""
        if self.level != "target":
            return "python"
        return "cpp" if self.text.startswith("//") else "llvm"

    @property
    def module(self) -> IRModule:
        """A copy of this level as a `tvm.IRModule`. Weights are the trailing parameters."""
        return self._level().module()

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only copies of this level's weights, by the names of their parameters."""
        return self._level().weights()

    def with_constants(self) -> IRModule:
        """Returns `module` with the weights bound as constants, for TVM's own tools."""
        return self._level().with_constants()

    def script(self, **options: object) -> str:
        """Returns `module` as TVMScript, with TVM's options, or the text if there is no module."""
        return str(self.module.script(**options)) if self._ir or options else self.text

    def show(self, **options: object) -> None:
        """Displays `module` as TVM does, or the text if there is no module."""
        if self._ir or options:
            self.module.show(**options)
        else:
            display.show(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, self.text)

    def edit(
        self, text: str | os.PathLike[str] | IRModule, weights: Mapping[str, object] | None = None
    ) -> Any:
        """Makes a `Program` from an edited copy of the text, its path, or a transformed `module`.

        With a module of Graph IR, `weights` gives the values of new or changed weights.
        """
        if self._ir is None or (editor := self._ir().editor) is None:
            raise OptionError(
                "only a Program's Graph, Schedule and Tile IR can be edited",
                hints='start from tessera.import_model(...).lower("graph"), or "schedule"',
            )
        return editor(text, {} if weights is None else weights)

    def _level(self) -> Level:
        if self._ir is not None:
            return self._ir()
        if self.level == "target":
            message, hint = "Target IR is not a TVM module", 'read its text, or use "tile"'
        else:
            message = "this listing has only its text, as does a model that was loaded or pickled"
            hint = (
                f'use tessera.import_model(...).lower("{self.level}"), or compile the model again'
            )
        raise OptionError(message, where=self.level, hints=hint)

    def __reduce__(self) -> tuple[object, ...]:
        return Listing, (self.level, self.text)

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
