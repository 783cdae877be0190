"""Defines Tessera's errors. Each has a stable code, a phase, a location and hints."""

import builtins
import itertools
import linecache
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

from tessera_tvm.base import PACKAGE

TESSERA_OK = "TESSERA_OK"

# A code never changes its meaning. docs/errors.md explains them all.
CODES = frozenset(
    """TESSERA_OK E_UNKNOWN E_INVALID_OPTION E_EXPORT_FAILED E_UNSUPPORTED_OP E_GRAPH_INVALID
    E_SHAPE_MISMATCH E_SCHEDULE_FUSE_FAIL E_TILE_LOWERING E_TARGET_CODEGEN E_TOOLCHAIN
    E_LAUNCH_INVALID_ARGUMENT E_LAUNCH_INVALID_SHAPE E_LAUNCH_INVALID_DTYPE E_LAUNCH_BAD_LAYOUT
    E_LAUNCH_DEVICE_MISMATCH E_OOM E_ILLEGAL_ADDRESS E_MISALIGNED_ACCESS E_DIVISION_BY_ZERO
    E_ASSERTION_FAILED E_TIMEOUT E_CRASH E_VERIFY_MISMATCH E_NAN_INF E_REFERENCE_FAILED
    E_ARTIFACT_IO E_DTYPE_MISMATCH
    E_ARTIFACT_INVALID E_ARTIFACT_WRONG_MACHINE E_LAUNCH_STREAM_BUSY E_DRIVER E_COMM_INIT E_TOPOLOGY
    E_DESYNC E_TIMEOUT_COMM E_LOSS_SCALING E_NONDETERMINISTIC E_TUNE_SPACE_EMPTY E_TUNE_MEASURE_FAIL
    E_CACHE_IO""".split()  # noqa: SIM905
)


class Severity(StrEnum):
    FATAL = "FATAL"  # the process that was doing the work is gone
    ERROR = "ERROR"  # the call failed
    WARNING = "WARNING"  # the call succeeded, but something is unusual
    INFO = "INFO"


@dataclass(frozen=True)
class Location:
    """The place in the user's model that an operator came from. Unknown parts are empty."""

    file: str = ""
    line: int = 0
    module: str = ""  # the submodule's path, such as "encoder.layer.0"
    node: str = ""  # the exporter's name for the operator

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        prefix = "in " if place else "module " if self.node else ""
        module = prefix + self.module if self.module else ""
        node = f"node {self.node}" if self.node and not self.line else ""
        return " ".join(part for part in (place, module, node) if part)

    @property
    def source(self) -> str:
        """The text of the line, if its file can still be read."""
        return linecache.getline(self.file, self.line).strip() if self.line else ""


class TesseraError(Exception):
    """The base of every error that Tessera raises.

    `where` names the place of the error as text. If that place is in the model, `location` has it
    as data too. `pass_name` is the compiler pass that was running, if any. `blame` is "inputs" if
    the model fails on them without Tessera, "pass" or "converter" if the user's own one failed, and
    otherwise empty.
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
        severity: Severity = Severity.ERROR,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.phase = phase or self.default_phase
        self.severity = severity
        self.pass_name = ""
        self.blame = ""
        self.hints = [hints] if isinstance(hints, str) else list(hints)
        self.location: Location | None = None
        self.where = ""
        self.place(where)

    def place(self, where: Location | str) -> None:
        """Records where the error happened, unless that is known already."""
        if not self.where:
            self.where = str(where)
            self.location = where if isinstance(where, Location) else None

    def __str__(self) -> str:
        stage = f"{self.phase}, pass {self.pass_name}" if self.pass_name else self.phase
        lines = [f"{self.code}: {self.message} ({stage})"]
        if self.where:
            lines.append(f"  where: {self.where}")
        if self.location and self.location.source:
            lines.append(f"           {self.location.source}")
        if self.hints:
            lines.append("  hints: " + "\n         ".join(self.hints))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from tessera_tvm.base.display import Document, fact_table

        source = self.location.source if self.location else ""
        rows = ("phase", self.phase), ("pass", self.pass_name), ("where", self.where), ("", source)
        hints = (("hint", hint) for hint in self.hints)
        return Document(self.code, self.message, fact_table(*rows, *hints))._repr_html_()

    def _render_traceback_(self) -> list[str]:
        """Returns the traceback for IPython, without Tessera's frames. `%debug` still has them."""
        frames = traceback.extract_tb(self.__traceback__)
        outside = itertools.takewhile(lambda x: not x.filename.startswith(f"{PACKAGE}/"), frames)
        shown = [x for x in outside if "/IPython/" not in x.filename]
        return [*map(str.rstrip, traceback.format_list(shown)), f"{type(self).__name__}: {self}"]

    def as_dict(self) -> dict[str, Any]:
        """Returns the error as data that JSON can hold."""
        names = ("code", "phase", "severity", "message", "where", "hints", "pass_name")
        return {name: getattr(self, name) for name in names}

    def __reduce__(self) -> tuple[object, ...]:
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


class TimeoutError(TesseraError, builtins.TimeoutError):
    """A call ran past its `timeout`, and was stopped."""

    default_code = "E_TIMEOUT"
    default_phase = "run"


class NumericsError(TesseraError, ArithmeticError):
    """Results differ from the reference's, or are NaN where the reference's are not."""

    default_code = "E_VERIFY_MISMATCH"
    default_phase = "verify"


class DistributedError(TesseraError, builtins.RuntimeError):
    """Ranks could not communicate, or disagree."""

    default_code = "E_COMM_INIT"
    default_phase = "run"


class AutotuneError(TesseraError, builtins.RuntimeError):
    """Tuning found no candidate, could measure none, or could not store its records."""

    default_code = "E_TUNE_MEASURE_FAIL"


class ArtifactError(TesseraError, OSError):
    """A `.tessera` file could not be written, read or run on this machine."""

    default_code = "E_ARTIFACT_INVALID"
    default_phase = "run"


# Tracebacks and pickles name these classes by their public module, so that this one can move.
for _class in (Location, Severity, TesseraError, *TesseraError.__subclasses__()):
    _class.__module__ = "tessera_tvm.errors"
