"""Implements ONNX Runtime's Python interface, so that its users need only change an import."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.base.options import as_tuple, check_names
from tessera_tvm.caching.onnx_source import OnnxSource
from tessera_tvm.driver.api import compiling, name_of
from tessera_tvm.driver.request import CPU_OPTIONS, Request
from tessera_tvm.integrations.onnx_interface import Interface, ModelMetadata, NodeArg
from tessera_tvm.integrations.onnx_runner import Runner, invalid_argument

_PROVIDER = "CPUExecutionProvider"
ProviderOptions = Mapping[str, object]
Providers = Sequence[str | tuple[str, ProviderOptions]]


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


# For each of our passes, the lowest level at which ONNX Runtime makes the same rewrites.
_PASS_LEVELS = {
    "fold_batch_norm": GraphOptimizationLevel.ORT_ENABLE_BASIC,
    **dict.fromkeys(
        ("integer_products", "recognize", "merge_qkv"), GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ),
}
_MEMORY_SETTINGS = ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse")
_ON_BY_DEFAULT = (*_MEMORY_SETTINGS, "use_per_session_threads")


@dataclass(slots=True)  # so that a misspelt setting is refused, as ONNX Runtime does
class SessionOptions:
    """A session's settings. The thread count, optimization level and fixed sizes take effect.

    A setting that asks for a file is refused. A setting that tunes only ONNX Runtime gives a
    warning.
    """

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
    use_deterministic_compute: bool = False  # a session gives the same bits in every run
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the symbolic dimension `name` at `size`."""
        if not isinstance(size, Integral) or size < 0:
            message = f"the size of {name!r} cannot be {size!r}"
            raise errors.OptionError(message, where="size", hints="give a whole number, 0 or more")
        self._sizes[name] = int(size)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            hint = "add it with add_session_config_entry"
            raise errors.OptionError(f"there is no entry {key!r}", where="key", hints=hint)
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """The settings of one call. `terminate` refuses the calls that start after it is set."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False


class InferenceSession:
    """An ONNX model, compiled for this CPU. `options` are keywords of `tessera_tvm.compile`."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **options: object,
    ) -> None:
        self._settings = settings = _checked_session_options(sess_options)
        self.set_providers(providers, provider_options)
        check_names(options, CPU_OPTIONS)
        with compiling(name_of(path_or_bytes)):
            request = Request(**_compile_options(settings, options)).validated()
            self._interface = Interface(_read(path_or_bytes), settings._sizes)
            self._runner = Runner(self._interface, request)
        self._outputs: list[NodeArg] | None = None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        """Returns the outputs that are named, or else all of them."""
        known = self._runner.outputs
        if unknown := [name for name in output_names or () if name not in known]:
            problem = f"the model has no output named {unknown[0]!r}"
            hint = f"give None, or a list of some of: {', '.join(known)}"
            raise invalid_argument(problem, "output_names", hint)
        if run_options is not None:
            _check_run_options(run_options)
        results = self._runner.run(input_feed)
        return [results[known.index(name)] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return [x.node_arg() for x in self._runner.required.values()]

    def get_outputs(self) -> list[NodeArg]:
        self._outputs = self._outputs or self._interface.outputs()
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [x.node_arg() for x in self._runner.overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata()

    def get_session_options(self) -> SessionOptions:
        return self._settings

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        """Warns of any provider but the CPU's and carries on, as ONNX Runtime's CPU build does."""
        entries = [providers] if isinstance(providers, str) else providers or ()
        for name in (x[0] if isinstance(x, tuple) else x for x in entries):
            if name != _PROVIDER:
                warnings.warn(f"there is no {name}, so the model runs on the CPU", stacklevel=2)
        inline = (x[1:] for x in entries if isinstance(x, tuple))
        if any(map(any, inline)) or any(provider_options or ()):
            warnings.warn("provider options have no effect", stacklevel=2)


def _compile_options(settings: SessionOptions, options: dict[str, Any]) -> dict[str, Any]:
    """Merges the session's keywords with what its `SessionOptions` imply for `compile`."""
    threads, given = settings.intra_op_num_threads or None, options.get("threads")
    if None not in (threads, given) and threads != given:
        message = f"threads is {given!r}, but intra_op_num_threads is {threads!r}"
        raise errors.OptionError(message, where="threads", hints="give one of them")
    level = settings.graph_optimization_level
    if level not in list(GraphOptimizationLevel):
        message, hint = f"there is no optimization level {level!r}", "give a GraphOptimizationLevel"
        raise errors.OptionError(message, where="graph_optimization_level", hints=hint)
    disabled = [name for name, least in _PASS_LEVELS.items() if int(level) < least]
    return options | {
        "threads": threads if given is None else given,
        "disabled_passes": [*as_tuple(options.get("disabled_passes")), *disabled],
    }


def _warn_of_ignored(settings: SessionOptions | RunOptions, ignored: Sequence[str]) -> None:
    """Warns of settings that change no result, as refusing them would stop working programs."""
    if settings.log_severity_level in (0, 1) or settings.log_verbosity_level:
        ignored = [*ignored, "the log level (use tessera_tvm.logging.set_level)"]
    if ignored:
        message = f"these {type(settings).__name__} have no effect: {', '.join(ignored)}"
        warnings.warn(message, stacklevel=4)


def _check_run_options(settings: object) -> None:
    if not isinstance(settings, RunOptions):
        kind = f"{type(settings).__module__}.{type(settings).__name__}"
        hint = "pass a tessera_tvm.session.RunOptions"
        raise errors.OptionError(f"run_options is a {kind}", where="run_options", hints=hint)
    if settings.terminate:
        hint = "set run_options.terminate to False"
        raise errors.TimeoutError("the call was terminated", where="run_options", hints=hint)
    ignored = ["only_execute_path_to_fetches"] if settings.only_execute_path_to_fetches else []
    _warn_of_ignored(settings, ignored)


def _checked_session_options(settings: object) -> SessionOptions:
    if not isinstance(settings, SessionOptions | None):
        kind = f"{type(settings).__module__}.{type(settings).__name__}"
        hint = "pass a tessera_tvm.session.SessionOptions"
        raise errors.OptionError(f"sess_options is a {kind}", where="sess_options", hints=hint)
    if settings is None:
        return SessionOptions()
    for name, hint in (
        ("enable_profiling", "TESSERA_PROF_TRACE=FILE writes a trace of every call"),
        ("optimized_model_filepath", "tessera_tvm.compile(path).save(FILE) keeps a compiled model"),
    ):
        if getattr(settings, name):
            message = f"SessionOptions.{name} asks for a file that is not written"
            raise errors.OptionError(message, where=name, hints=["leave it out", hint])
    ignored = [name for name in _ON_BY_DEFAULT if not getattr(settings, name)]
    ignored += [name for name in ("execution_mode", "execution_order") if getattr(settings, name)]
    _warn_of_ignored(settings, [*ignored, *settings._entries])
    return settings


def _read(source: object) -> OnnxSource:
    if isinstance(source, bytes):
        return OnnxSource(source)
    if not isinstance(source, str | os.PathLike):
        message, hint = f"cannot load a {type(source).__name__}", "pass a path, or a file's bytes"
        raise errors.ExportError(message, where="path_or_bytes", hints=hint)
    return OnnxSource.read(Path(source))
