"""The language's dtypes, and how they promote. Inside, each goes by NumPy's name for it."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.lang.scope import mistake

FP8 = ("float8_e4m3fn", "float8_e5m2")
HALVES = ("float16", "bfloat16")
_FLOATS = dict(
    zip(
        (*FP8, *HALVES, "float32", "float64"),
        ("fp8_e4m3", "fp8_e5m2", "fp16", "bf16", "fp32", "fp64"),
        strict=True,
    )
)
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NAMES = _FLOATS | {name: name for name in (*_INTEGERS, "bool", "complex64", "complex128")}
_BY_ANY_NAME = {alias: name for name, short in NAMES.items() for alias in (name, short)}

BOOL, INTEGER, FLOAT, COMPLEX = range(4)
KINDS = dict.fromkeys(NAMES, COMPLEX) | dict.fromkeys(_FLOATS, FLOAT)
KINDS |= dict.fromkeys(_INTEGERS, INTEGER) | {"bool": BOOL}
DEFAULTS = ("bool", "int64", "float32", "complex64")  # by kind


def _find(given: Any) -> str | None:
    if isinstance(given, type) and issubclass(given, np.generic):
        given = np.dtype(given)
    name = given.name if isinstance(given, np.dtype) else str(given).removeprefix("torch.")
    return _BY_ANY_NAME.get(name)


def named(given: Any) -> str:
    """From the language's name, or NumPy's or PyTorch's dtype."""
    if name := _find(given):
        return name
    raise wrong_dtype(f"there is no dtype {given!r}", f"use one of {', '.join(NAMES.values())}")


def wrong_dtype(message: str, hint: str) -> Exception:
    return mistake(message, hint, "E_DTYPE_MISMATCH")


class DType(str):
    """A dtype's name in the language. It also equals NumPy's and PyTorch's dtype."""

    def __eq__(self, other: object) -> bool:
        return _find(other) == _find(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def carrier(dtype: str) -> str:
    """What holds values of a dtype within a program."""
    return "float32" if dtype in FP8 else dtype


def is_inexact(dtype: str) -> bool:
    return KINDS[dtype] >= FLOAT


@cache
def promoted(a: str, b: str) -> str:
    """The narrowest dtype that holds both, except that an integer takes on any float's dtype."""
    low, high = sorted((a, b), key=lambda x: (KINDS[x], numpy_dtype(x).itemsize))
    if low == high or KINDS[low] < FLOAT <= KINDS[high]:
        return high
    if low in FP8:
        return "float16" if high in FP8 else high
    if low in HALVES:
        return "float32" if high in HALVES else high
    return np.promote_types(low, high).name
