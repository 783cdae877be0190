"""ONNX Runtime's Python interface, for code that moves over by changing an import."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tessera_tvm import errors
from tessera_tvm.compiler.api import compile
from tessera_tvm.compiler.program import Program
from tessera_tvm.frontends.onnx import loading
from tessera_tvm.frontends.onnx.described import NodeArg, describe, describe_outputs
from tessera_tvm.frontends.onnx.feeds import Runner, check_option_names
from tessera_tvm.ir.imported import Imported
from tessera_tvm.runtime.model import CompiledModel

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
]

_PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)  # so that a misspelt setting is refused, as ONNX Runtime does
class SessionOptions:
    """The thread count and fixed dimensions take effect. The rest only tunes ONNX Runtime."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    execution_order: int = 0
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compile for one size of a symbolic dimension."""
        self._sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            hint = "add it with add_session_config_entry"
            raise errors.OptionError(f"there is no entry {key!r}", where="key", hints=hint)
        return self._entries[key]


@dataclass
class RunOptions:
    """`terminate` refuses the calls that start after it is set."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """An ONNX model, compiled for this CPU. `options` are keywords of `tessera_tvm.compile`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self._settings = settings = _checked(sess_options)
        self.set_providers(providers, provider_options)
        check_option_names(options)
        options.setdefault("threads", settings.intra_op_num_threads or None)
        path, self._model = _read(path_or_bytes)
        for info in self._model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param in settings._sizes:
                    dim.dim_value = settings._sizes[dim.dim_param]
        self._runner = Runner(self._model, path, partial(_build, **options))
        self._outputs: list[NodeArg] | None = None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        """The outputs that are named, or else all of them."""
        known = self._runner.outputs
        if unknown := [name for name in output_names or () if name not in known]:
            raise errors.LaunchError(
                f"the model has no output named {unknown[0]!r}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                where="output_names",
                hints=f"give None, or a list of some of: {', '.join(known)}",
            )
        if run_options is not None and run_options.terminate:
            hint = "set run_options.terminate to False"
            raise errors.TimeoutError("the call was terminated", where="run_options", hints=hint)
        results = self._runner.run(input_feed)
        return [results[known.index(name)] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return list(map(describe, self._runner.required.values()))

    def get_outputs(self) -> list[NodeArg]:
        self._outputs = self._outputs or describe_outputs(self._model)
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(describe, self._runner.overridable.values()))

    def get_modelmeta(self) -> ModelMetadata:
        model, graph = self._model, self._model.graph
        version = model.model_version if model.HasField("model_version") else 2**63 - 1
        texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
        return ModelMetadata(*texts, version, {x.key: x.value for x in model.metadata_props})

    def get_session_options(self) -> SessionOptions:
        return self._settings

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """As ONNX Runtime's build for the CPU does, warn of any other provider and carry on."""
        entries = [providers] if isinstance(providers, str) else providers or ()
        for name in (x[0] if isinstance(x, tuple) else x for x in entries):
            if name != _PROVIDER:
                warnings.warn(f"there is no {name}, so the model runs on the CPU", stacklevel=2)


def _build(imported: Imported, **options: Any) -> CompiledModel:
    return compile(Program(imported), **options)


def _checked(settings: Any) -> SessionOptions:
    if not isinstance(settings, SessionOptions | None):
        kind = f"{type(settings).__module__}.{type(settings).__name__}"
        hint = "pass a tessera_tvm.session.SessionOptions"
        raise errors.OptionError(f"sess_options is a {kind}", where="sess_options", hints=hint)
    for name in ("enable_profiling", "optimized_model_filepath"):
        if getattr(settings, name, None):
            warnings.warn(f"SessionOptions.{name} is ignored: no file is written", stacklevel=3)
    return settings or SessionOptions()


def _read(source: Any) -> tuple[Path | None, onnx.ModelProto]:
    if isinstance(source, bytes):
        return None, loading.load(loading.parse(source))
    if not isinstance(source, str | os.PathLike):
        message, hint = f"cannot load a {type(source).__name__}", "pass a path, or a file's bytes"
        raise errors.ExportError(message, where="path_or_bytes", hints=hint)
    return Path(source).absolute(), loading.load(Path(source))
