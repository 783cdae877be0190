"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import bit_width, dtype_name, storage_dtype
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import narrow, shapes, special
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.types import Value, is_float, working_dtype

Operator = Callable[..., Value]


def _unary(name: str, function: Operator) -> None:
    @converts(name)
    def convert(x: Value) -> Value:
        return function(x)


def _binary(name: str, function: Operator) -> None:
    @converts(name)
    def convert(a: Value, b: Value) -> Value:
        return function(*sizes.broadcastable(a, b))


def _variadic(name: str, function: Operator) -> None:
    @converts(name)
    def convert(first: Value, *rest: Value) -> Value:
        return functools.reduce(function, sizes.broadcastable(first, *rest))


def _wide(function: Operator) -> Operator:
    """A function of floats, computed in at least float32."""

    def apply(x: Value) -> Value:
        real = P.widen(x) if is_float(dtype(x)) else P.cast(x, "float64")
        return P.cast(function(real), dtype(x))

    return apply


def _if_float(function: Operator) -> Operator:
    return lambda x: _wide(function)(x) if is_float(dtype(x)) else x


def _sign(x: Value) -> Value:
    sign = P.sub(P.cast(P.gt(x, 0), dtype(x)), P.cast(P.lt(x, 0), dtype(x)))
    return P.where(P.ne(x, x), x, sign) if is_float(dtype(x)) else sign


for _name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Erf", "Sigmoid"):
    _unary(_name, _wide(getattr(R, _name.lower())))
for _name in ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"):
    _unary(_name, _wide(partial(special.libm, _name.lower())))
for _name in ("Log1p", "Expm1"):
    _unary(_name, _wide(partial(special.libm, _name.lower())))
for _name in ("Floor", "Ceil", "Round"):
    _unary(_name, _if_float(getattr(R, _name.lower())))
for _name in ("And", "Or", "Xor"):
    _binary(_name, getattr(R, f"logical_{_name.lower()}"))
    _binary(f"Bitwise{_name}", getattr(R, f"bitwise_{_name.lower()}"))

_unary("Abs", lambda x: x if dtype(x).startswith("u") else R.abs(x))
_unary("Neg", lambda x: R.negative(x) if is_float(dtype(x)) else P.sub(0, x))
_unary("Sign", _sign)
_unary("Reciprocal", lambda x: P.div(1, x))
_unary("Not", R.logical_not)
_unary("BitwiseNot", R.bitwise_not)
_binary("Add", P.add)
_binary("Sub", P.sub)
_binary("Mul", P.mul)
_binary("Div", P.div)
_binary("Equal", P.eq)
_binary("Less", P.lt)
_binary("LessOrEqual", P.le)
_binary("Greater", P.gt)
_binary("GreaterOrEqual", P.ge)
_variadic("Max", P.maximum)
_variadic("Min", P.minimum)
_variadic("Sum", P.add)


@converts("Mean")
def mean(first: Value, *rest: Value) -> Value:
    terms = [P.widen(x) for x in sizes.broadcastable(first, *rest)]
    return P.cast(P.div(functools.reduce(P.add, terms), len(terms)), dtype(first))


@converts("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    operands = map(P.widen, sizes.broadcastable(a, b))
    return P.cast((R.mod if fmod else R.floor_mod)(*operands), dtype(a))


_POWERS: dict[float, Operator] = {
    1: lambda x: x,
    2: lambda x: P.mul(x, x),
    3: lambda x: P.mul(P.mul(x, x), x),
}


@converts("Pow")
def power(base: Value, exponent: Value) -> Value:
    of = dtype(base)
    if rank(exponent) <= rank(base) and (number := scalar_value(exponent)) in _POWERS:
        return P.cast(_POWERS[number](P.widen(base)), of)
    if is_float(of):
        working = "float64" if dtype(exponent) == "float64" else working_dtype(of)
    else:
        working = "float64" if is_float(dtype(exponent)) else "int64"
    return P.cast(P.power(*(P.cast(x, working) for x in sizes.broadcastable(base, exponent))), of)


@converts("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    """A shift by the width or more, which the hardware leaves undefined, moves every bit out."""
    left = choice("direction", direction, "LEFT", "RIGHT") == "LEFT"
    x, count = sizes.broadcastable(x, count)
    width = bit_width(dtype(x))
    valid = within(count, 0, width)
    shifted = emit((R.left_shift if left else R.right_shift)(x, P.where(valid, count, width - 1)))
    return P.where(valid, shifted, 0) if left or dtype(x).startswith("u") else shifted


@converts("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return R.where(*sizes.broadcastable(condition, a, b))


@converts("IsNaN", narrow_types="handled")
def is_nan(x: Any) -> Value:
    return R.isnan(P.widen(narrow.decode(x)))


@converts("IsInf", narrow_types="handled")
def is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = P.widen(narrow.decode(x))
    if detect_negative and detect_positive:
        return R.isinf(x)
    if detect_negative or detect_positive:
        return P.eq(x, math.inf if detect_positive else -math.inf)
    return shapes.full(shape(x), False, "bool")


@converts("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clip(x, *(bound if bound is None else P.cast(bound, dtype(x)) for bound in (min, max)))


@converts("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """An absent bound is the type's largest finite number, so infinities are clipped too."""
    limit = float(ml_dtypes.finfo(numpy_dtype(dtype(x))).max) if is_float(dtype(x)) else None
    low = limit and -limit if low is None else sizes.scalar(low, "a bound")
    return P.clamp(x, low, limit if high is None else sizes.scalar(high, "a bound"))


@converts("Cast", narrow_types="handled")
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    choice("round_mode", round_mode, "up", "down", "nearest")
    return narrow.convert(x, dtype_name(to), bool(saturate), round_mode)


@converts("CastLike", narrow_types="handled")
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    choice("round_mode", round_mode, "up", "down", "nearest")
    return narrow.convert(x, narrow.element_type(like), bool(saturate), round_mode)


@converts("BitCast", narrow_types="handled")
def bit_cast(x: Any, *, to: int) -> Any:
    source, target = narrow.element_type(x), dtype_name(to)
    if bit_width(source) != bit_width(target):
        raise sizes.mismatch(f"{source} and {target} have different widths")
    bits = P.cast(x, "uint8") if source == "bool" else narrow.stored(x)
    if target == "bool":
        return P.ne(bits, 0)
    stored = storage_dtype(target)
    return narrow.tagged(bits if dtype(bits) == stored else ops.bitcast(bits, stored), target)
