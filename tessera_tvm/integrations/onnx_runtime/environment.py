"""ONNX Runtime's functions that concern the whole process: its providers, version and log."""

import logging

from tessera_tvm.base.logging import ONNX_LOG
from tessera_tvm.base.options import check_number, require
from tessera_tvm.integrations.onnx_runtime.exceptions import catchable

PROVIDER = "CPUExecutionProvider"
VERSION = "1.32.0"  # the release of ONNX Runtime whose interface is followed


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_all_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    """Returns the release of ONNX Runtime whose interface this module follows."""
    return VERSION


@catchable
def set_default_logger_severity(severity: int) -> None:
    """Silences warnings about ONNX files at severity 3 or 4. Tessera's other log is unaffected."""
    require(severity in range(5), "severity", severity, "give 0 (verbose) to 4 (fatal)")
    ONNX_LOG.setLevel(logging.ERROR if severity >= 3 else logging.NOTSET)


@catchable
def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect. `tessera_tvm.logging.set_level` makes Tessera say more."""
    check_number("verbosity", verbosity, 0, whole=True)


def disable_telemetry_events() -> None:
    """Has no effect, since Tessera sends no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect, since Tessera sends no telemetry."""


def preload_dlls(*args: object, **kwargs: object) -> None:
    """Has no effect, since a session needs none of the GPU libraries that this would load."""
