"""ONNX Runtime's Python interface. Import it in place of `onnxruntime`, or call `install()`."""

from tessera_tvm.integrations.inference_session import InferenceSession
from tessera_tvm.integrations.onnx_interface import ModelMetadata, NodeArg
from tessera_tvm.integrations.onnx_runtime.environment import VERSION as __version__  # noqa: F401
from tessera_tvm.integrations.onnx_runtime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from tessera_tvm.integrations.onnx_runtime.io_binding import IOBinding
from tessera_tvm.integrations.onnx_runtime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tessera_tvm.integrations.onnx_runtime.values import OrtValue
from tessera_tvm.integrations.session_install import install, uninstall

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "uninstall",
]
