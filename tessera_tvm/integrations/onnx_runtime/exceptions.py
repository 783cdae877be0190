"""Makes a session's errors catchable by ONNX Runtime's exception classes, as well as Tessera's."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tessera_tvm.base import errors
from tessera_tvm.base.errors import TesseraError

NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"  # where libraries find the classes
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# These stand in for ONNX Runtime's classes where that package is not installed.
CLASSES: dict[str, type[Exception]] = {
    name: type(name, (Exception,), {"__module__": NATIVE_MODULE})
    for name in """EPFail EngineError Fail InvalidArgument InvalidGraph InvalidProtobuf ModelLoaded
    NoModel NoSuchFile NotFound NotImplemented RuntimeException""".split()  # noqa: SIM905
}


def catchable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a function so that its errors are also what ONNX Runtime would have raised."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except TesseraError as error:
            also(error, *_kinds(error))
            raise

    return wrapper


def also(error: TesseraError, *kinds: str) -> TesseraError:
    """Makes `error` an instance of the exception classes of these names, unless it has some."""
    if not hasattr(error, "_onnx_runtime_kinds"):
        native = sys.modules.get(NATIVE_MODULE)
        classes = tuple(getattr(native, name, CLASSES[name]) for name in kinds)
        error.__class__ = _combined(type(error), kinds, classes)  # type: ignore[arg-type]
    return error


def _kinds(error: TesseraError) -> tuple[str, ...]:
    """Names ONNX Runtime's classes for an error. There are several where its operators differ."""
    if isinstance(error, errors.LaunchError | errors.OptionError):
        return ("InvalidArgument",)
    if error.code == "E_UNSUPPORTED_OP":
        return "NotImplemented", "InvalidGraph", "Fail"
    if isinstance(error, errors.ModelImportError):
        return "InvalidGraph", "Fail"
    if isinstance(error, errors.RuntimeError):
        return "InvalidArgument", "RuntimeException", "Fail"
    return ("Fail",)


@functools.cache
def _combined(
    own: type[TesseraError], kinds: tuple[str, ...], classes: tuple[type, ...]
) -> type[TesseraError]:
    def reduce(error: TesseraError) -> tuple[object, ...]:
        return also, (own(error.message), *kinds), vars(error)

    members = {"__module__": own.__module__, "__reduce__": reduce, "_onnx_runtime_kinds": kinds}
    return type(own.__name__, (own, *classes), members)
