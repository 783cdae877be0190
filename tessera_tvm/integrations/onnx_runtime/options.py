"""ONNX Runtime's settings for a session and for a call, and what they mean for `compile`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from tessera_tvm.base import errors
from tessera_tvm.base.options import as_tuple, require
from tessera_tvm.integrations.onnx_runtime import config_entries
from tessera_tvm.integrations.onnx_runtime.exceptions import catchable
from tessera_tvm.integrations.onnx_runtime.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# For each of our passes, the lowest level at which ONNX Runtime makes the same rewrites.
_PASS_LEVELS = {
    "fold_batch_norm": GraphOptimizationLevel.ORT_ENABLE_BASIC,
    **dict.fromkeys(
        ("integer_products", "recognize", "merge_qkv"), GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ),
}


class _MissingEntry(errors.OptionError, RuntimeError):
    """A config entry was never added. ONNX Runtime raises a `RuntimeError` for that."""


@dataclass(slots=True)  # so that a misspelt setting is refused, as ONNX Runtime does
class SessionOptions:
    """A session's settings. Those for ONNX Runtime's own memory, executor or log are ignored.

    One that would change the results, or asks for a file, is either honoured or refused by name.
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
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False  # a session gives the same bits in every run
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _weights: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    @catchable
    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the symbolic dimension `name` at `size`."""
        if not isinstance(size, Integral) or size < 0:
            message = f"the size of {name!r} cannot be {size!r}"
            raise errors.OptionError(message, where="size", hints="give a whole number, 0 or more")
        self._sizes[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Only warns: the dimension stays symbolic, which gives the same results."""
        message = f"{denotation} stays symbolic; add_free_dimension_override_by_name fixes a size"
        warnings.warn(message, stacklevel=2)

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Replaces an initializer's values. A session copies them when it is made."""
        self._weights[name] = np.asarray(ort_value)

    @catchable
    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supplies initializers whose external data file then need not exist."""
        require(len(names) == len(values), "names", names, "give one name for each value")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    @catchable
    def add_external_initializers_from_files_in_memory(self, *args: object) -> NoReturn:
        """Is refused."""
        hint = "use add_external_initializers, or keep the data in files"
        raise _unsupported("add_external_initializers_from_files_in_memory", hint)

    @catchable
    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Is refused, since such a library holds kernels for ONNX Runtime."""
        hint = 'give each of its operators a converter, with @tessera_tvm.converts("domain::Name")'
        raise _unsupported("register_custom_ops_library", hint)

    def has_providers(self) -> bool:
        return False

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "add_session_config_entry")


@dataclass(slots=True)
class RunOptions:
    """The settings of one call. `terminate` refuses the calls that start after it is set."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    @catchable
    def add_run_config_entry(self, key: str, value: str) -> None:
        config_entries.check({key: value})
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key, "add_run_config_entry")

    @catchable
    def add_active_adapter(self, adapter: object) -> NoReturn:
        """Is refused."""
        raise _unsupported("add_active_adapter", "pass the adapter's parameters in the feed")


def _unsupported(method: str, hint: str) -> errors.OptionError:
    return errors.OptionError(f"Tessera does not support {method}", where=method, hints=hint)


def _entry(entries: Mapping[str, str], key: str, adder: str) -> str:
    if key not in entries:
        raise _MissingEntry(f"there is no entry {key!r}", where="key", hints=f"add it with {adder}")
    return entries[key]


def _foreign(name: str, settings: object, wanted: type) -> errors.OptionError:
    """ONNX Runtime's own settings cannot be taken, since they do not show all that they hold."""
    kind = f"{type(settings).__module__}.{type(settings).__name__}"
    hints = f"pass a tessera_tvm.session.{wanted.__name__}", "call install() before making options"
    return errors.OptionError(f"{name} is a {kind}", where=name, hints=hints)


def check_run_options(settings: object) -> None:
    if not isinstance(settings, RunOptions):
        raise _foreign("run_options", settings, RunOptions)
    if settings.terminate:
        hint = "set run_options.terminate to False"
        raise errors.TimeoutError("the call was terminated", where="run_options", hints=hint)


def checked_session_options(settings: object) -> SessionOptions:
    if settings is None:
        return SessionOptions()
    if not isinstance(settings, SessionOptions):
        raise _foreign("sess_options", settings, SessionOptions)
    if settings.optimized_model_filepath:
        raise errors.OptionError(
            "SessionOptions.optimized_model_filepath asks for a file that is not written",
            where="optimized_model_filepath",
            hints=[
                "leave it out: compiled models are cached",
                "only ONNX Runtime writes that file, so run this step without install()",
            ],
        )
    config_entries.check(settings._entries)
    return settings


def compile_options(settings: SessionOptions, options: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the session's keywords with what its `SessionOptions` imply for `compile`."""
    threads, given = settings.intra_op_num_threads or None, options.get("threads")
    if None not in (threads, given) and threads != given:
        message = f"threads is {given!r}, but intra_op_num_threads is {threads!r}"
        raise errors.OptionError(message, where="threads", hints="give one of them")
    level = getattr(settings.graph_optimization_level, "value", settings.graph_optimization_level)
    if level not in list(GraphOptimizationLevel):
        message, hint = f"there is no optimization level {level!r}", "give a GraphOptimizationLevel"
        raise errors.OptionError(message, where="graph_optimization_level", hints=hint)
    disabled = [name for name, least in _PASS_LEVELS.items() if level < least]
    if settings._entries.get(config_entries.NO_INTEGER_KERNELS) == "1":
        disabled = list(dict.fromkeys([*disabled, "integer_products"]))
    return {
        **options,
        "threads": threads if given is None else given,
        "disabled_passes": [*as_tuple(options.get("disabled_passes")), *disabled],
    }
