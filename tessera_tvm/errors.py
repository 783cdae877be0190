"""The errors that Tessera raises. Each has a stable code, a phase, a location and hints."""

from tessera_tvm.base.errors import (
    CODES,
    TESSERA_OK,
    ArtifactError,
    AutotuneError,
    CompileError,
    DistributedError,
    ExportError,
    LaunchError,
    Location,
    ModelImportError,
    NumericsError,
    OptionError,
    RuntimeError,
    Severity,
    TesseraError,
    TimeoutError,
)

__all__ = [
    "CODES",
    "TESSERA_OK",
    "ArtifactError",
    "AutotuneError",
    "CompileError",
    "DistributedError",
    "ExportError",
    "LaunchError",
    "Location",
    "ModelImportError",
    "NumericsError",
    "OptionError",
    "RuntimeError",
    "Severity",
    "TesseraError",
    "TimeoutError",
]
