"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable
from functools import partial

import ml_dtypes
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import bit_width, dtype_name, storage_dtype
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import narrow, shapes, special
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.narrow import Tensor
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.types import Value, is_float, working_dtype

Operator = Callable[..., Value]
_LIBM = ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Log1p", "Expm1")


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
    """Makes a function of floats compute in at least float32, and keep its operand's dtype."""
    return lambda x: P.cast(function(P.to_float(x)), dtype(x))


def _sign(x: Value) -> Value:
    sign = special.sign(x)
    return P.where(P.ne(x, x), x, sign) if is_float(dtype(x)) else sign


def _if_float(function: Operator) -> Operator:
    return lambda x: _wide(function)(x) if is_float(dtype(x)) else x


for _name in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Erf", "Sigmoid"):
    _unary(_name, _wide(getattr(R, _name.lower())))
for _name in _LIBM:
    _unary(_name, _wide(partial(special.libm, _name.lower())))
for _name in ("Floor", "Ceil", "Round"):
    _unary(_name, _if_float(getattr(R, _name.lower())))
for _name in ("And", "Or", "Xor"):
    _binary(_name, getattr(R, f"logical_{_name.lower()}"))
    _binary(f"Bitwise{_name}", getattr(R, f"bitwise_{_name.lower()}"))

_unary("Abs", special.absolute)
_unary("Neg", special.negate)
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


@converts("Pow")
def power(base: Value, exponent: Value) -> Value:
    result_dtype = dtype(base)
    if rank(exponent) <= rank(base) and (number := scalar_value(exponent)) in special.SMALL_POWERS:
        return P.cast(special.SMALL_POWERS[number](P.widen(base)), result_dtype)
    if is_float(result_dtype):
        working = "float64" if dtype(exponent) == "float64" else working_dtype(result_dtype)
    else:
        working = "float64" if is_float(dtype(exponent)) else "int64"
    operands = (P.cast(x, working) for x in sizes.broadcastable(base, exponent))
    return P.cast(P.power(*operands), result_dtype)


@converts("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    left = choice("direction", direction, "LEFT", "RIGHT") == "LEFT"
    return special.bit_shift(*sizes.broadcastable(x, count), left=left)


@converts("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return R.where(*sizes.broadcastable(condition, a, b))


@converts("IsNaN", narrow_types="handled")
def is_nan(x: Tensor) -> Value:
    return R.isnan(P.widen(narrow.decode(x)))


@converts("IsInf", narrow_types="handled")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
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
    """An absent bound defaults to the dtype's finite limit, so infinities are clipped too."""
    limit = float(ml_dtypes.finfo(numpy_dtype(dtype(x))).max) if is_float(dtype(x)) else None
    low = limit and -limit if low is None else sizes.scalar(low, "a bound")
    return P.clamp(x, low, limit if high is None else sizes.scalar(high, "a bound"))


@converts("Cast", narrow_types="handled")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    choice("round_mode", round_mode, "up", "down", "nearest")
    return narrow.convert(x, dtype_name(to), bool(saturate), round_mode)


@converts("CastLike", narrow_types="handled")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    choice("round_mode", round_mode, "up", "down", "nearest")
    return narrow.convert(x, narrow.element_type(like), bool(saturate), round_mode)


@converts("BitCast", narrow_types="handled")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    source, target = narrow.element_type(x), dtype_name(to)
    if bit_width(source) != bit_width(target):
        raise sizes.mismatch(f"{source} and {target} have different widths")
    bits = P.cast(x, "uint8") if source == "bool" else narrow.stored(x)
    if target == "bool":
        return P.ne(bits, 0)
    stored = storage_dtype(target)
    return narrow.tagged(bits if dtype(bits) == stored else ops.bitcast(bits, stored), target)
