"""What every public operator does with its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.modes import POLICY
from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.lang import dtypes, evaluation, primitives
from tessera_tvm.lang.dims import Dim
from tessera_tvm.lang.dtypes import BOOL, COMPLEX, FLOAT, INTEGER, KINDS, NAMES, wrong_dtype
from tessera_tvm.lang.operators import defined, torch_dtype
from tessera_tvm.lang.scope import mistake, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, cast, value
from tessera_tvm.runtime import recording

Function = TypeVar("Function", bound=Callable[..., Any])

NUMBER_KINDS: dict[type, int] = {bool: BOOL, int: INTEGER, float: FLOAT, complex: COMPLEX}
NUMBER_KINDS |= {np.float64: FLOAT, np.int64: INTEGER, np.complex128: COMPLEX, Dim: INTEGER}


def operator(function: Function) -> Function:
    """Make a function public: a wrong argument is an error at the user's line."""

    @functools.wraps(function)
    def public(*args: Any, **options: Any) -> Any:
        try:
            result = function(*args, **options)
        except TesseraError:
            raise
        except (TypeError, ValueError, OverflowError, MemoryError) as error:
            name = function.__name__
            if isinstance(error, MemoryError):
                raise mistake(f"{name}: {error}", "use a smaller tensor", "E_OOM") from None
            raise wrong_option(
                f"{name} cannot take these arguments: {error}", "see its help()"
            ) from None
        if type(result) is Tensor and (
            recording.ACTIVE or result._node.is_urgent or result._node.is_heavy
        ):
            evaluation.settle([result._node])
        return result

    return public  # type: ignore[return-value]


def holds_tensors(items: Sequence[object]) -> bool:
    kinds = set(map(type, items))
    nested = (x for x in items if isinstance(x, list | tuple)) if kinds & {list, tuple} else ()
    return Tensor in kinds or any(map(holds_tensors, nested))


def _stacked(items: Sequence[object]) -> Tensor:
    """NumPy would read the tensors' values, and lose their history."""
    parts, dtype = alike("stack", items)
    return cast(apply(primitives.stack, *parts, axis=0), dtype)


def as_tensor(given: Any) -> Tensor:
    """An array is copied, and keeps its dtype. Python's floats become fp32."""
    if type(given) is Tensor:
        return given
    if isinstance(given, Dim):
        return number(given, "int64")
    if isinstance(given, list | tuple) and holds_tensors(given):
        return _stacked(given)
    array = to_numpy(given)
    dtype = dtypes.named(array.dtype)
    if not hasattr(given, "dtype"):
        dtype = dtypes.DEFAULTS[KINDS[dtype]] if KINDS[dtype] >= FLOAT else dtype
    return value(np.array(array, numpy_dtype(dtype), order="C"), dtype, None)


@defined
def _size(size: Any, dtype: str) -> Any:
    return torch.scalar_tensor(size, dtype=torch_dtype(dtype))


@functools.lru_cache(maxsize=256)
def _constant(given: Any, dtype: str, _spelling: str) -> Tensor:
    try:
        with np.errstate(over="ignore"):
            made = value(np.array(given, numpy_dtype(dtype)), dtype, None)
    except OverflowError:
        raise wrong_dtype(f"{NAMES[dtype]} cannot hold {given}", "widen it with .astype") from None
    del made._node.handle  # the cache holds it, and the user does not
    return made


def number(given: Any, dtype: str) -> Tensor:
    """It is an input of the program, so that another value needs no other program."""
    if isinstance(given, Dim):
        return apply(_size, size=given, dtype=dtype)
    given = given.item() if isinstance(given, np.generic) else given
    return _constant(given, dtype, "" if given else repr(given))  # -0.0 equals 0.0


def as_float32(operands: Sequence[Any]) -> list[Tensor] | None:
    """A shortcut past `alike`, for the usual case: fp32 tensors, and Python's floats."""
    tensors = []
    for x in operands:
        if type(x) is float:
            x = number(x, "float32")
        elif type(x) is not Tensor or x._node.spec.dtype != "float32":
            return None
        tensors.append(x)
    return tensors


def alike(name: str, operands: Sequence[Any], least: int = BOOL) -> tuple[list[Tensor], str]:
    """Operands of one dtype, of at least that kind; and the dtype that the result should have.

    A Python number adapts to the tensors. Beside a narrow float, it keeps float32's precision.
    """
    given = [x if type(x) is Tensor or type(x) in NUMBER_KINDS else as_tensor(x) for x in operands]
    own = dict.fromkeys([x._node.spec.dtype for x in given if type(x) is Tensor])
    kinds = [NUMBER_KINDS[type(x)] for x in given if type(x) is not Tensor]
    dtype = (
        functools.reduce(dtypes.promoted, own)
        if own
        else dtypes.DEFAULTS[max(kinds, default=FLOAT)]
    )
    if (kind := max([least, *kinds])) > KINDS[dtype]:
        dtype = dtypes.promoted(dtype, dtypes.DEFAULTS[kind])
    if own and list(own) != [dtype] and POLICY.get() == "strict":
        found = " and ".join(NAMES[x] for x in own)
        message = f"{name} would promote {found} to {NAMES[dtype]}, and the policy is strict"
        raise wrong_dtype(message, f'convert with .astype("{NAMES[dtype]}")')
    working = "float32" if kinds and dtype in dtypes.FP8 + dtypes.HALVES else dtype
    return [cast(x, working) if type(x) is Tensor else number(x, working) for x in given], dtype


def floats(name: str, *operands: Any) -> list[Tensor]:
    """Real floats of one dtype."""
    tensors, dtype = alike(name, list(map(as_tensor, operands)), FLOAT)
    if KINDS[dtype] == COMPLEX:
        raise wrong_dtype(f"{name} cannot take {dtype}", "take op.real or op.abs first")
    return tensors


def widened(x: Tensor) -> Tensor:
    """In float32, if it is a narrower float."""
    return cast(x, "float32") if x._node.spec.dtype in dtypes.FP8 + dtypes.HALVES else x


def dtype_of(x: Tensor) -> str:
    return x._node.spec.dtype


def axis_of(x: Tensor, axis: Any) -> int:
    if (
        not -x.ndim
        <= (index := axis.__index__() if hasattr(axis, "__index__") else x.ndim)
        < x.ndim
    ):
        raise mistake(f"{x._node.spec} has no axis {axis!r}", "axes count from 0, or back from -1")
    return index % x.ndim
