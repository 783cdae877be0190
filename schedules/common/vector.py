"""Operations on values in registers. Scalar operands are broadcast to match vector ones."""

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import is_float
from tessera_tvm.schedules.common.index import lane_count

Vector: TypeAlias = ir.Expr  # a TIR expression of one or more lanes


def storage_dtype(dtype: str) -> str:
    """Returns the dtype in which a tensor's elements are loaded and stored."""
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def element(value: Vector) -> str:
    return str(value.ty).partition("x")[0]


def with_lanes(dtype: str, count: int) -> str:
    return dtype if count == 1 else f"{dtype}x{count}"


def number(value: float, dtype: str) -> Vector:
    return tirx.FloatImm(dtype, value) if is_float(dtype) else tirx.IntImm(dtype, int(value))


def like(value: float, other: Vector) -> Vector:
    """Returns a constant with the dtype and the lanes of `other`."""
    return splat(number(value, element(other)), lane_count(other))


def splat(value: Vector, count: int) -> Vector:
    return value if lane_count(value) == count else tirx.Broadcast(value, count)


def cast(value: Vector, dtype: str) -> Vector:
    if element(value) == dtype:
        return value
    return tirx.Cast(with_lanes(dtype, lane_count(value)), value)


def reinterpret(value: Vector, dtype: str) -> Vector:
    if element(value) == dtype:
        return value
    return tirx.reinterpret(with_lanes(dtype, lane_count(value)), value)


def select(condition: Vector, a: Vector, b: Vector) -> Vector:
    """Returns `a` where `condition` holds, else `b`. One of the two may be a Python number."""
    a = like(a, b) if isinstance(a, int | float) else a
    b = like(b, a) if isinstance(b, int | float) else b
    count = max(map(lane_count, (condition, a, b)))
    return tirx.Select(splat(condition, count), splat(a, count), splat(b, count))


def equal(a: Vector, b: Vector) -> Vector:
    b = like(b, a) if isinstance(b, int | float) else b
    if element(a) == "bool":  # TVM would compare them as floats
        a, b = cast(a, "uint8"), cast(b, "uint8")
    count = max(lane_count(a), lane_count(b))
    return tirx.EQ(splat(a, count), splat(b, count))


def both(a: Vector, b: Vector) -> Vector:
    count = max(lane_count(a), lane_count(b))
    return tirx.And(splat(a, count), splat(b, count))


def either(a: Vector, b: Vector) -> Vector:
    count = max(lane_count(a), lane_count(b))
    return tirx.Or(splat(a, count), splat(b, count))


def _wrapping(function: Callable[[Vector, Vector], Vector], a: Vector, b: Vector) -> Vector:
    """Applies an arithmetic operator so that integer overflow wraps around.

    TVM tells LLVM that arithmetic of 32 bits or more never overflows, signed or not. At twice the
    width that is true, and LLVM narrows the operation again without the promise.
    """
    dtype = element(a)
    bits = 8 * numpy_dtype(dtype).itemsize
    if is_float(dtype) or bits < 32:
        return function(a, b)
    a, b = (cast(cast(x, f"int{bits}"), f"int{2 * bits}") for x in (a, b))
    return cast(function(a, b), dtype)


add = partial(_wrapping, operator.add)
subtract = partial(_wrapping, operator.sub)
multiply = partial(_wrapping, operator.mul)


def larger(a: Vector, b: Vector) -> Vector:
    """Returns the maximum in one instruction. If either operand is NaN, the result is `b`."""
    return select(a > b, a, b)


def smaller(a: Vector, b: Vector) -> Vector:
    """Returns the minimum in one instruction. If either operand is NaN, the result is `b`."""
    return select(a < b, a, b)


def maximum(a: Vector, b: Vector) -> Vector:
    """Returns the maximum, or NaN if either operand is NaN."""
    return select(either(a > b, tirx.isnan(a)), a, b) if is_float(element(a)) else larger(a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return select(either(a < b, tirx.isnan(a)), a, b) if is_float(element(a)) else smaller(a, b)


def magnitude(value: Vector) -> Vector:
    """Returns the bits of a float32's absolute value, which sort as integers with NaN highest."""
    bits = reinterpret(value, "int32")
    return bits & like(0x7FFFFFFF, bits)


def shuffle(vectors: list[Vector], lanes: list[int]) -> Vector:
    return tirx.Shuffle(vectors, [tirx.IntImm("int32", lane) for lane in lanes])


def pad_lanes(vector: Vector, lanes: int) -> Vector:
    """Extends a vector to `lanes` by repeating its last element."""
    count = lane_count(vector)
    if count in (1, lanes):
        return splat(vector, lanes)
    return shuffle([vector] * -(-lanes // count), [min(n, count - 1) for n in range(lanes)])
