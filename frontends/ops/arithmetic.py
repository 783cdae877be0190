"""Elementwise operators for formulas: a number or a size takes the dtype of the tensor beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, scalar, size_tensor
from tessera_tvm.ir.types import Dim, Value, as_dim, as_expr

Operand: TypeAlias = Any  # a tensor, a Python number or a symbolic size


def is_tensor(x: Operand) -> bool:
    return hasattr(x, "ty") and not isinstance(x.ty, ir.PrimType)


def tensor(x: Operand, to: str) -> Value:
    """The operand as a tensor of dtype `to`."""
    if not is_tensor(x):
        x = as_dim(x)
        if not hasattr(x, "ty"):
            return scalar(x, to)
        x = R.reshape(size_tensor([x]), [])
    x = emit(x)
    return x if dtype(x) == to else emit(R.astype(x, to))


def widen(x: Value) -> Value:
    """Float32 for a 16-bit float, so that a formula rounds once."""
    return tensor(x, "float32") if dtype(x) in ("float16", "bfloat16") else emit(x)


def _alike(a: Operand, b: Operand) -> tuple[Value, Value]:
    if is_tensor(a):
        a = emit(a)
        return a, tensor(b, dtype(a))
    b = emit(b)
    return tensor(a, dtype(b)), b


def _binary(operator: Callable[..., Value]) -> Callable[[Operand, Operand], Value]:
    return lambda a, b: emit(operator(*_alike(a, b)))


add = _binary(R.add)
sub = _binary(R.subtract)
mul = _binary(R.multiply)
div = _binary(R.divide)
floor_div = _binary(R.floor_divide)
floor_mod = _binary(R.floor_mod)
power = _binary(R.power)
maximum = _binary(R.maximum)
minimum = _binary(R.minimum)
equal = _binary(R.equal)
less = _binary(R.less)
at_most = _binary(R.less_equal)
both = _binary(R.logical_and)
either = _binary(R.logical_or)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return emit(R.where(condition, *_alike(a, b)))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def within(x: Value, start: Operand, stop: Operand) -> Value:
    """Whether `start <= x < stop`."""
    return both(at_most(start, x), less(x, stop))


def iota(size: Dim, to: str = "int64") -> Value:
    """0, 1, ..., size - 1."""
    counted = R.arange(as_expr(0), as_expr(size), as_expr(1), "int64")
    return tensor(R.reshape(counted, [as_expr(size)]), to)


def along(x: Value, axis: int, rank: int) -> Value:
    """`x` with trailing unit axes, so that it broadcasts from `axis` of a tensor of `rank`."""
    x = emit(x)
    missing = rank - axis - x.ty.ndim
    if missing <= 0 or x.ty.ndim == 0:
        return x
    return emit(R.expand_dims(x, list(range(x.ty.ndim, x.ty.ndim + missing))))
