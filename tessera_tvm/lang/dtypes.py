"""The language's dtypes, and how they promote. Internally, each goes by its NumPy name."""

from functools import cache

import numpy as np
import torch

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.lang.errors import dtype_error

DTypeLike = str | type | np.dtype | torch.dtype

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")
_SHORT_NAMES = ("fp8_e4m3", "fp8_e5m2", "fp16", "bf16", "fp32", "fp64")
_FLOATS = dict(zip((*FP8, *HALVES, "float32", "float64"), _SHORT_NAMES, strict=True))
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# NAMES maps each internal name to the one that users see.
NAMES = _FLOATS | {name: name for name in (*_INTEGERS, "bool", "complex64", "complex128")}
_BY_ALIAS = {alias: name for name, short in NAMES.items() for alias in (name, short)}

BOOL, INTEGER, FLOAT, COMPLEX = range(4)  # the kinds, in the order that they promote
KINDS = dict.fromkeys(NAMES, COMPLEX) | dict.fromkeys(_FLOATS, FLOAT)
KINDS |= dict.fromkeys(_INTEGERS, INTEGER) | {"bool": BOOL}
DEFAULTS = ("bool", "int64", "float32", "complex64")  # by kind


def _find(given: object) -> str | None:
    if isinstance(given, type) and issubclass(given, np.generic):
        given = np.dtype(given)
    name = given.name if isinstance(given, np.dtype) else str(given).removeprefix("torch.")
    return _BY_ALIAS.get(name)


def canonical(given: DTypeLike) -> str:
    """Returns the internal name for the language's, NumPy's or PyTorch's dtype."""
    if name := _find(given):
        return name
    raise dtype_error(f"there is no dtype {given!r}", f"use one of {', '.join(NAMES.values())}")


class DType(str):
    """A dtype's name in the language, which also equals NumPy's and PyTorch's dtype."""

    def __eq__(self, other: object) -> bool:
        return _find(other) == _find(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def compute_dtype(dtype: str) -> str:
    """Returns the dtype in which a program holds such values: float32 for the 8-bit floats."""
    return "float32" if dtype in FP8 else dtype


def torch_dtype(dtype: str) -> torch.dtype:
    return getattr(torch, compute_dtype(dtype))


def is_inexact(dtype: str) -> bool:
    return KINDS[dtype] >= FLOAT


@cache
def promote(a: str, b: str) -> str:
    """Returns the narrowest dtype that holds both, except that an integer takes any float's."""
    low, high = sorted((a, b), key=lambda x: (KINDS[x], numpy_dtype(x).itemsize))
    if low == high or KINDS[low] < FLOAT <= KINDS[high]:
        return high
    if low in FP8:
        return "float16" if high in FP8 else high
    if low in HALVES:
        return "float32" if high in HALVES else high
    return np.promote_types(low, high).name
