"""Converts and checks the arguments of public operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.modes import POLICY
from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.lang import dtypes, evaluation, primitives
from tessera_tvm.lang.dims import Dim
from tessera_tvm.lang.dtypes import BOOL, COMPLEX, FLOAT, INTEGER, KINDS, NAMES
from tessera_tvm.lang.errors import dtype_error, option_error, shape_error, user_error
from tessera_tvm.lang.operators import define
from tessera_tvm.lang.tensors import Tensor, apply, cast, from_array
from tessera_tvm.runtime import recording

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

NUMBER_KINDS: dict[type, int] = {bool: BOOL, int: INTEGER, float: FLOAT, complex: COMPLEX}
NUMBER_KINDS |= {np.float64: FLOAT, np.int64: INTEGER, np.complex128: COMPLEX, Dim: INTEGER}


def operator(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wraps a public operator, to report bad arguments at the user's line and flush its result."""

    @functools.wraps(function)
    def public(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            result = function(*args, **options)
        except TesseraError:
            raise
        except MemoryError as error:
            message = f"{function.__name__}: {error}"
            raise user_error(message, "use a smaller tensor", "E_OOM") from None
        except (TypeError, ValueError, OverflowError) as error:
            message = f"{function.__name__} cannot take these arguments: {error}"
            raise option_error(message, "see its help()") from None
        if isinstance(result, Tensor) and (
            recording.ACTIVE or result._node.is_eager or result._node.needs_size_check
        ):
            evaluation.flush([result._node])
        return result

    return public


def holds_tensors(given: object) -> bool:
    """Tells whether `given` is a list or a tuple with a tensor at any depth."""
    if not isinstance(given, list | tuple):
        return False
    kinds = set(map(type, given))
    return Tensor in kinds or (bool(kinds & {list, tuple}) and any(map(holds_tensors, given)))


def as_tensor(given: Any) -> Tensor:
    """Converts a `TensorLike`. An array is copied and keeps its dtype; Python's floats are fp32."""
    if type(given) is Tensor:
        return given
    if isinstance(given, Dim):
        return scalar(given, "int64")
    if holds_tensors(given):  # NumPy would read their values, and lose their history
        parts, dtype = promote("stack", given)
        return cast(apply(primitives.stack, *parts, axis=0), dtype)
    array = to_numpy(given)
    dtype = dtypes.canonical(array.dtype)
    if not hasattr(given, "dtype") and dtypes.is_inexact(dtype):
        dtype = dtypes.DEFAULTS[KINDS[dtype]]
    return from_array(np.array(array, numpy_dtype(dtype), order="C"), dtype, None)


@define()
def _size(size: int, dtype: str) -> torch.Tensor:
    return torch.scalar_tensor(size, dtype=dtypes.torch_dtype(dtype))


@functools.lru_cache(maxsize=256)
def _constant(given: complex, dtype: str, _text_of_zero: str) -> Tensor:
    """Returns a cached 0-d tensor. The last argument keeps -0.0 and 0.0 apart in the cache."""
    try:
        with np.errstate(over="ignore"):
            made = from_array(np.array(given, numpy_dtype(dtype)), dtype, None)
    except OverflowError:
        raise dtype_error(f"{NAMES[dtype]} cannot hold {given}", "widen it with .astype") from None
    del made._node.holder  # only the cache has this tensor, so the user does not hold it
    return made


def scalar(given: object, dtype: str) -> Tensor:
    """Makes a number an input of the program, so that another value needs no recompiling."""
    if isinstance(given, Dim):
        return apply(_size, size=given, dtype=dtype)
    given = given.item() if isinstance(given, np.generic) else given
    return _constant(given, dtype, "" if given else repr(given))


def as_float32(operands: Sequence[object]) -> list[Tensor] | None:
    """Promotes fp32 tensors and floats quickly. Returns None if there is any other operand."""
    tensors = []
    for x in operands:
        if type(x) is float:
            x = scalar(x, "float32")
        elif type(x) is not Tensor or x._node.spec.dtype != "float32":
            return None
        tensors.append(x)
    return tensors


def promote(name: str, operands: Sequence[object], least: int = BOOL) -> tuple[list[Tensor], str]:
    """Returns the operands in a common dtype of at least the kind `least`, and the result's dtype.

    A Python number adapts to the tensors. Beside a narrow float, it keeps float32's precision.
    """
    given = [x if type(x) is Tensor or type(x) in NUMBER_KINDS else as_tensor(x) for x in operands]
    own = list(dict.fromkeys([x._node.spec.dtype for x in given if type(x) is Tensor]))
    kinds = [NUMBER_KINDS[type(x)] for x in given if type(x) is not Tensor]
    dtype = functools.reduce(dtypes.promote, own or [dtypes.DEFAULTS[max(kinds, default=FLOAT)]])
    if (kind := max([least, *kinds])) > KINDS[dtype]:
        dtype = dtypes.promote(dtype, dtypes.DEFAULTS[kind])
    if own and own != [dtype] and POLICY.get() == "strict":
        found = " and ".join(NAMES[x] for x in own)
        message = f"{name} would promote {found} to {NAMES[dtype]}, and the policy is strict"
        raise dtype_error(message, f'convert with .astype("{NAMES[dtype]}")')
    working = "float32" if kinds and dtype in dtypes.FP8 + dtypes.HALVES else dtype
    return [cast(x, working) if type(x) is Tensor else scalar(x, working) for x in given], dtype


def as_real(name: str, given: object) -> Tensor:
    if KINDS[dtype_of(x := as_tensor(given))] == COMPLEX:
        raise dtype_error(f"{name} cannot take {x.dtype}", "take op.real or op.abs first")
    return x


def as_floats(name: str, *operands: object) -> list[Tensor]:
    """Promotes the operands to one real floating-point dtype."""
    return [as_real(name, x) for x in promote(name, list(map(as_tensor, operands)), FLOAT)[0]]


def widen(x: Tensor) -> Tensor:
    """Converts a float that is narrower than float32 to float32."""
    return cast(x, "float32") if x._node.spec.dtype in dtypes.FP8 + dtypes.HALVES else x


def dtype_of(x: Tensor) -> str:
    return x._node.spec.dtype


def axis_of(x: Tensor, axis: object) -> int:
    """Checks an axis of the tensor, and returns it counted from 0."""
    index = axis.__index__() if hasattr(axis, "__index__") else x.ndim
    if not -x.ndim <= index < x.ndim:
        message = f"{x._node.spec} has no axis {axis!r}"
        raise shape_error(message, "axes count from 0, or back from -1")
    return index % x.ndim
