"""Constants, and operators that create tensors from sizes."""

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import narrow, positions, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import constant, dtype, rank, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.types import Dim, Value, is_float, numel, working_dtype


@converts("Constant", narrow_types="handled")
def literal(
    *,
    value: narrow.Tensor | None = None,
    sparse_value: narrow.Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> narrow.Tensor:
    for tensor in (value, sparse_value):
        if tensor is not None:
            return tensor
    for numbers in (value_float, value_floats):
        if numbers is not None:
            return constant(np.array(numbers, np.float32))
    for integers in (value_int, value_ints):
        if integers is not None:
            return constant(np.array(integers, np.int64))
    raise Unsupported("without a value")


@converts("ConstantOfShape")
def constant_of_shape(target: Value, *, value: narrow.Tensor | None = None) -> narrow.Tensor:
    value = P.cast(0, "float32") if value is None else value
    fill = sizes.scalar(narrow.stored(value), "the value")
    filled = shapes.full(sizes.read(target), fill, dtype(fill))
    return narrow.tagged(filled, narrow.element_type(value))


@converts("Shape", narrow_types="handled")
def shape_of(x: narrow.Tensor, *, start: int = 0, end: int | None = None) -> Value:
    return sizes.shape_values().tensor(shape(narrow.stored(x))[start:end])


@converts("Size", narrow_types="handled")
def size_of(x: narrow.Tensor) -> Value:
    return P.cast(numel(shape(narrow.stored(x))), "int64")


@converts("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    result_dtype = dtype(start)
    start, limit, delta = (sizes.scalar(x, "a bound") for x in (start, limit, delta))
    if result_dtype != working_dtype(result_dtype):
        start, limit, delta = (P.cast(x, dtype_name(stash_type)) for x in (start, limit, delta))
    if not scalar_value(delta):
        sizes.require(P.ne(delta, 0), "the step of a range is zero")
    steps = P.cast(shapes.iota(_range_length(start, limit, delta)), dtype(start))
    steps = steps if scalar_value(delta) == 1 else P.mul(steps, delta)
    return P.cast(steps if scalar_value(start) == 0 else P.add(steps, start), result_dtype)


def _range_length(start: Value, limit: Value, delta: Value) -> Dim:
    if is_float(dtype(start)):
        span = P.sub(P.cast(limit, "float64"), start)
        length = P.cast(R.ceil(P.div(span, delta)), "int64")
    else:
        first, last, step = sizes.known(start), sizes.known(limit), sizes.static(delta)
        if first and last and step:
            span = last[0] - first[0] if step[0] > 0 else first[0] - last[0]
            return sizes.at_least(0, (span + abs(step[0]) - 1) // abs(step[0]))
        length = P.sub(0, P.floor_div(P.sub(P.cast(start, "int64"), limit), delta))
    return sizes.read(P.maximum(length, 0))[0]


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = shape(x)
    ones = P.eq(P.add(shapes.iota(rows, 1), k), shapes.iota(columns))
    return P.cast(ones, narrow.element_type(x) if dtype is None else dtype_name(dtype))


@converts("Trilu", "com.microsoft::Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = shape(x)[-2:]
    offset = 0 if k is None else sizes.scalar(k, "k")
    diagonals = positions.diagonal_numbers(rows, columns)
    return P.where((P.ge if upper else P.le)(diagonals, offset), x, 0)


@converts("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis = sizes.axis_index(axis, rank(indices) + 1)
    (classes,) = sizes.read(P.cast(sizes.scalar(depth, "the depth"), "int64"), "the depth")
    indices = shapes.unsqueeze(P.cast(indices, "int64"), axis)
    indices = positions.wrap_negative(indices, classes)
    values = sizes.conform(values, [2], "the off and on values")
    hot = P.eq(indices, shapes.iota(classes, rank(indices) - 1 - axis))
    return P.where(hot, shapes.select(values, 0, 1), shapes.select(values, 0, 0))
