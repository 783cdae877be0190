"""`install`, which puts Tessera behind the name `onnxruntime` for every library in the process.

If the real package can be imported it stays in place, with its tools, and only the names that lead
to a session are replaced. Otherwise a stand-in takes its name.
"""

import functools
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from tessera_tvm.base.options import check_names
from tessera_tvm.driver.request import CPU_OPTIONS, Request
from tessera_tvm.integrations.inference_session import InferenceSession
from tessera_tvm.integrations.onnx_interface import ModelMetadata, NodeArg
from tessera_tvm.integrations.onnx_runtime import environment
from tessera_tvm.integrations.onnx_runtime.io_binding import IOBinding
from tessera_tvm.integrations.onnx_runtime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tessera_tvm.integrations.onnx_runtime.values import OrtValue

_REPLACED = (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    IOBinding,
    InferenceSession,
    ModelMetadata,
    NodeArg,
    OrtValue,
    RunOptions,
    SessionOptions,
    environment.get_available_providers,
    environment.get_device,
    environment.set_default_logger_severity,
)
_ONLY_IN_STAND_IN = (
    environment.disable_telemetry_events,
    environment.enable_telemetry_events,
    environment.get_all_providers,
    environment.get_version_string,
    environment.preload_dlls,
    environment.set_default_logger_verbosity,
)
_WORKER_KEY = "tessera_tvm.session"
_undo = ExitStack()


def install(**options: Any) -> None:
    """Makes libraries that import `onnxruntime` run their models on Tessera.

    It works whether or not that package is installed or already imported, and in the workers that
    `multiprocessing` starts afterwards. `options` are keywords of `tessera_tvm.compile` for every
    new session. Calling it again only replaces them.
    """
    import multiprocessing

    check_names(options, CPU_OPTIONS)
    if options:
        request = Request(**options)
        request.validated()
        options = {name: getattr(request, name) for name in options}  # iterators become tuples
    is_new, older = InferenceSession._installed is None, []
    if is_new:
        was_imported = sys.modules.get("onnxruntime") is not None
        if real := _real_session_class():
            older = _sessions_of(real) if was_imported else []
            _redirect(real)
        else:
            _add_stand_in()
    InferenceSession._installed = options
    # Each new `Process` copies this private dict, and unpickles it before its target.
    inherited = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    inherited[_WORKER_KEY] = _InstallInWorker(options)
    if is_new:
        _undo.callback(inherited.pop, _WORKER_KEY, None)
    if older:
        names = ", ".join(sorted({str(x._model_path or "a model in memory") for x in older}))
        message = f"sessions made before install() stay on ONNX Runtime; load these again: {names}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def uninstall() -> None:
    """Undoes `install`, if it is active.

    Sessions made meanwhile stay on Tessera, and so do names that a library imported meanwhile with
    `from onnxruntime import ...`.
    """
    InferenceSession._installed = None
    _undo.close()


class _InstallInWorker:
    """Calls `install` in the process that unpickles it."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options

    def __getstate__(self) -> dict[str, Mapping[str, object]]:
        return {"options": self._options}

    def __setstate__(self, state: Mapping[str, Mapping[str, object]]) -> None:
        self._options = state["options"]
        install(**self._options)


def _real_session_class() -> Any:
    """Imports ONNX Runtime and returns its session class, or None if it cannot be imported."""
    if "onnxruntime" not in sys.modules:
        # Libraries opt out before they import it, which would now be too late.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        importlib.import_module("onnxruntime")
        module = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    except ImportError:
        return None
    return module.InferenceSession


def _sessions_of(real: type) -> list[Any]:
    """Finds the live sessions that run on ONNX Runtime."""
    classes = [real]
    for cls in classes:
        classes += cls.__subclasses__()
    return [x for x in gc.get_referrers(*classes) if type(x) in classes and "_sess" in vars(x)]


def _redirect(real: Any) -> None:
    """Replaces ONNX Runtime's names in the package, and in each module that has imported them."""
    package = vars(sys.modules["onnxruntime"])
    ours = {id(package[x.__name__]): x for x in _REPLACED if x.__name__ in package}
    for name, module in list(sys.modules.items()):
        is_exempt = f"{name}.".startswith(("onnxruntime.capi.", "tessera_tvm."))
        if issubclass(type(module), ModuleType) and not is_exempt:
            members = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
            for key in [key for key, value in list(members.items()) if id(value) in ours]:
                _replace(members, key, ours[id(members[key])])

    # The class may also be held where it cannot be found, as by a closure or a subclass.
    @functools.wraps(real.__init__)
    def initialize(session: InferenceSession, *args: Any, **kwargs: Any) -> None:
        InferenceSession.__init__(session, *args, **kwargs)

    _undo.callback(setattr, real, "__init__", real.__init__)
    real.__init__ = initialize


def _add_stand_in() -> None:
    from importlib import metadata

    from tessera_tvm.integrations.onnx_runtime import stand_in

    names = {x.__name__: x for x in (*_REPLACED, *_ONLY_IN_STAND_IN)}
    for name, module in stand_in.modules(names).items():
        _replace(sys.modules, name, module)
    try:
        metadata.version("onnxruntime")
    except metadata.PackageNotFoundError:
        sys.meta_path.append(finder := stand_in.MetadataFinder())
        _undo.callback(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def _replace(namespace: MutableMapping[str, Any], key: str, value: object) -> None:
    """Sets an entry until `uninstall`."""
    if key in namespace:
        _undo.callback(namespace.__setitem__, key, namespace[key])
    else:
        _undo.callback(namespace.pop, key, None)
    namespace[key] = value
