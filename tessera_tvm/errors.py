"""The errors that Tessera raises. Each has a stable code, a phase, a place and hints."""

from __future__ import annotations

import builtins
import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

__all__ = [
    "ArtifactError",
    "CompileError",
    "ExportError",
    "LaunchError",
    "Location",
    "ModelImportError",
    "OptionError",
    "RuntimeError",
    "TesseraError",
]


@dataclass(frozen=True)
class Location:
    """Where an operator came from in the user's model. Unknown parts are empty."""

    file: str = ""
    line: int = 0
    module: str = ""  # the submodule's path, such as "encoder.layer.0"
    node: str = ""  # the exporter's name for the operator

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        module = f"in {self.module}" if self.module and place else self.module
        node = f"node {self.node}" if self.node and not self.line else ""
        return " ".join(part for part in (place, module, node) if part)

    @property
    def source(self) -> str:
        """The text of the line, if its file can still be read."""
        return linecache.getline(self.file, self.line).strip() if self.line else ""


class TesseraError(Exception):
    """The base of every error that Tessera raises.

    `where` is text; `location` is the same place as data, when it lies in the model.
    """

    default_code: ClassVar[str] = "E_UNKNOWN"
    default_phase: ClassVar[str] = "compile"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        where: Location | str = "",
        hints: Iterable[str] = (),
        phase: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.phase = phase or self.default_phase
        self.severity = "ERROR"
        self.hints = [hints] if isinstance(hints, str) else list(hints)
        self.location: Location | None = None
        self.where = ""
        self.place(where)

    def place(self, where: Location | str) -> None:
        """Say where the error happened, unless that is known already."""
        if not self.where:
            self.where = str(where)
            self.location = where if isinstance(where, Location) else None

    def __str__(self) -> str:
        lines = [f"{self.code}: {self.message} ({self.phase})"]
        if self.where:
            lines.append(f"  where: {self.where}")
        if self.location and self.location.source:
            lines.append(f"           {self.location.source}")
        if self.hints:
            lines.append("  hints: " + "\n         ".join(self.hints))
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__


class OptionError(TesseraError, ValueError):
    """An option has a value that Tessera does not accept."""

    default_code = "E_INVALID_OPTION"


class ExportError(TesseraError, builtins.RuntimeError):
    """The source could not be read, or traced into a graph."""

    default_code = "E_EXPORT_FAILED"
    default_phase = "export"


class ModelImportError(TesseraError, builtins.RuntimeError):
    """The exported graph could not be expressed as Graph IR."""

    default_code = "E_GRAPH_INVALID"
    default_phase = "import"


class CompileError(TesseraError, builtins.RuntimeError):
    """A pass, code generation or linking failed."""

    default_code = "E_GRAPH_INVALID"


class LaunchError(TesseraError, ValueError, TypeError):
    """A call's arguments do not fit the compiled model."""

    default_code = "E_LAUNCH_INVALID_SHAPE"
    default_phase = "run"


class RuntimeError(TesseraError, builtins.RuntimeError):
    """The compiled code stopped while it was running."""

    default_phase = "run"


class ArtifactError(TesseraError, OSError):
    """A `.tessera` file could not be written, read or run on this machine."""

    default_code = "E_ARTIFACT_INVALID"
    default_phase = "run"
