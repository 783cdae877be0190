"""Quantization and dequantization: per tensor, per axis or in blocks."""

import ml_dtypes
import numpy as np
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import indexing, linalg, narrow, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.narrow import Tensor
from tessera_tvm.frontends.ops.positions import along, within, wrap_negative
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import constant, dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_float, is_one, numel


def broadcast_parameter(parameter: Tensor, x: Value, axis: int, block_size: int = 0) -> Value:
    """Reshapes or repeats a scale or a zero point, so that it broadcasts against `x`."""
    parameter, own, what = narrow.decode(parameter), shape(x), "a scale or zero point"
    if is_one(numel(shape(parameter))):
        return shapes.reshape(parameter, ())
    axis = sizes.axis_index(axis, len(own))
    if not block_size:
        return along(sizes.align(parameter, own[axis : axis + 1], what), axis, len(own))
    blocks = simplified((own[axis] + block_size - 1) // block_size)
    parameter = sizes.conform(parameter, shapes.replaced(own, axis, blocks), what)
    return indexing.lookup(parameter, P.floor_div(shapes.iota(own[axis]), block_size), axis)


def _clamp_to(x: Value, to: str) -> Value:
    """Clamps a float tensor to the range of an integer dtype. NaN becomes the lowest value."""
    limits = ml_dtypes.iinfo(numpy_dtype(to))
    x = P.cast(x, "float64") if limits.bits > 16 else P.widen(x)
    return P.minimum(P.where(P.gt(x, limits.min), x, limits.min), limits.max)


def saturate_to(x: Value, to: str) -> Tensor:
    """Clamps a float tensor of whole numbers to the range of an integer dtype, and casts it."""
    return narrow.convert(P.cast(_clamp_to(x, to), "int32"), to)


@converts("QuantizeLinear", "com.microsoft::QuantizeLinear", narrow_types="handled")
def quantize(
    x: Value,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    to = "uint8" if zero is None else narrow.element_type(zero)
    to = dtype_name(output_dtype) if output_dtype else to
    scale = broadcast_parameter(scale, x, axis, block_size)
    working = dtype_name(precision) if precision else dtype(scale)
    y = P.widen(P.div(P.cast(x, working if is_float(working) else "float64"), scale))
    y = y if is_float(to) else emit(R.round(y))
    y = y if zero is None else P.add(y, broadcast_parameter(zero, x, axis, block_size))
    return narrow.convert(y, to, bool(saturate)) if is_float(to) else saturate_to(y, to)


@converts("DequantizeLinear", "com.microsoft::DequantizeLinear", narrow_types="handled")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    x = narrow.decode(x)
    scale = broadcast_parameter(scale, x, axis, block_size)
    y = P.cast(x, "float32")
    y = y if zero is None else P.sub(y, broadcast_parameter(zero, x, axis, block_size))
    return P.cast(P.mul(y, scale), dtype_name(output_dtype) if output_dtype else dtype(scale))


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    least = reduction.reduce("min", x, None)
    low, high = P.minimum(least, 0), P.maximum(reduction.reduce("max", x, None), 0)
    scale = P.where(P.eq(low, high), 1, P.div(P.sub(high, low), 255))
    # A positive `least` is clamped to the same zero point as `low`, which then needs no kernel.
    zero = _clamp_to(emit(R.round(P.sub(0, P.div(least, scale)))), "uint8")
    y = saturate_to(P.add(R.round(P.div(x, scale)), zero), "uint8")
    return y, scale, P.cast(P.cast(zero, "int32"), "uint8")


def unpack_bits(data: Value, bits: int, count: Dim) -> Value:
    """Unpacks the first `count` unsigned values from bytes along the last axis, low bits first."""
    if bits < 8:
        weights = constant(np.array([1 << shift for shift in range(0, 8, bits)], np.uint8))
        values = P.floor_mod(P.floor_div(shapes.unsqueeze(data, -1), weights), 1 << bits)
        data = shapes.reshape(values, (*shape(data)[:-1], shape(data)[-1] * (8 // bits)))
    sizes.require_at_most(count, shape(data)[-1], "a packed tensor is too short")
    return shapes.narrow(data, -1, 0, count)


def _rows(x: Value, count: int, what: str) -> Value:
    return shapes.reshape(x, (count, sizes.quotient(numel(shape(x)), count, f"the size of {what}")))


@converts("com.microsoft::MatMulNBits")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """Converts MatMulNBits in the input's precision, since `accuracy_level` is only a minimum."""
    choice("weight_prepacked", weight_prepacked, 0)
    blocks = -(-K // block_size)
    choice("bits", bits, 2, 4, 8)
    values = P.cast(unpack_bits(_rows(packed, N, "the weights"), bits, K), "float32")
    block = P.floor_div(shapes.iota(K), block_size) if groups is None else groups

    def by_column(table: Value) -> Value:
        table = sizes.conform(table, (N, blocks), "the scales or zero points")
        return indexing.take(table, sizes.conform(block, [K], "g_idx"), 1, wrap=False)

    if zeros is None:
        values = P.sub(values, 1 << (bits - 1))
    else:
        zeros = _rows(zeros, N, "the zero points")
        zeros = zeros if is_float(dtype(zeros)) else unpack_bits(zeros, bits, blocks)
        values = P.sub(values, by_column(zeros))
    weight = P.cast(P.mul(values, by_column(_rows(scales, N, "the scales"))), dtype(a))
    a = sizes.conform(a, (*shape(a)[:-1], K), "the input")
    return linalg.linear(a, weight, sizes.conform_optional(bias, [N], "the bias"))


@converts("com.microsoft::GatherBlockQuantized", narrow_types="handled")
def gather_block_quantized(
    data: Tensor,
    indices: Value,
    scales: Value,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gathers the rows before it dequantizes them, so that the table stays quantized."""
    if is_float(storage := narrow.element_type(data)):
        raise Unsupported(f"with {storage} tensors")
    gather_axis, axis = sizes.axis_indices([gather_axis, quantize_axis], rank(scales))
    if storage == "uint8":
        choice("quantize_axis", axis, rank(scales) - 1)
    size, indices = shape(scales)[gather_axis], P.cast(indices, "int64")
    inside = within(indices, -size, size)  # any other index gives zeros
    rows = P.where(inside, wrap_negative(indices, size), 0)

    def gathered(x: Tensor) -> Tensor:
        table = narrow.stored(x)
        sizes.require_equal(shape(table)[gather_axis], size, "the tables' numbers of rows")
        return narrow.tagged(indexing.lookup(table, rows, gather_axis), narrow.element_type(x))

    data, scales, zeros = (x if x is None else gathered(x) for x in (data, scales, zeros))
    if storage == "uint8":
        data = unpack_bits(data, choice("bits", bits, 2, 4, 8), shape(data)[-1] * 8 // bits)
        if zeros is None:
            zeros = P.cast(1 << (bits - 1), storage)
        else:
            zeros = unpack_bits(zeros, bits, shape(scales)[-1])
    axis += (rank(indices) - 1) * (axis > gather_axis)
    y = dequantize(data, scales, zeros, axis=axis, block_size=block_size)
    return P.where(along(inside, gather_axis, rank(y)), y, 0)
