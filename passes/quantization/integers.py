"""Finds matmuls and convolutions of dequantized tensors, and runs them on the 8-bit values.

The result always multiplies uint8 by int8, accumulates in int32, and then corrects for the zero
points.
"""

from dataclasses import dataclass

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import (
    constant,
    dtype,
    emit,
    producer,
    rank,
    scalar,
    shape,
    shape_at_rank,
)
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value, is_empty, is_one, is_static, numel, same_shape
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window, gemm_like
from tessera_tvm.passes.rewrite import rule

_STORAGE_DTYPES, _ACCUMULATOR_DTYPES = ("uint8", "int8"), ("int32", "float32")
MAX_K = 1 << 15  # the number of terms up to which an int32 accumulator cannot overflow


@dataclass(frozen=True)
class Quantized:
    """The tensor `(values - zero) * scale`. `zero` and `scale` are 0-d or have the values' rank."""

    values: Value
    zero: Value | None = None  # int32
    scale: Value | None = None


def _align_rank(value: Value | None, count: int) -> Value | None:
    """Reshapes a scale or zero point to 0-d if it has one element, and else to `count` axes."""
    if value is None:
        return None
    sizes = () if is_one(numel(shape(value))) else shape_at_rank(value, count)
    return emit(R.reshape(value, sizes))


def _fits_dtype(value: Value, storage: str) -> bool:
    """Returns whether every element of `value` is known to be representable in `storage`."""
    if dtype(value) == storage:
        return True
    if (step := producer(value, "reshape", "astype", "broadcast_to")) is not None:
        return _fits_dtype(step.args[0], storage)
    if (rounded := producer(value, "round")) is not None:  # as a model chooses a zero point
        high = producer(rounded.args[0], "minimum")
        if high is not None and (low := producer(high.args[0], "maximum")) is not None:
            return all(_fits_dtype(x.args[1], storage) for x in (low, high))
    known = evaluate.constant_value(value)
    return known is not None and bool((known.astype(storage) == known).all())


def _is_zero(value: Value) -> bool:
    known = evaluate.constant_value(value)
    return known is not None and not known.any()


def _match_dequantize(value: Value) -> Quantized | None:
    """Returns the quantized tensor that `value` dequantizes, possibly through a transpose."""
    if (moved := producer(value, "permute_dims")) is not None:
        found = _match_dequantize(moved.args[0])
        parts = vars(found).values() if found else ()
        return found and Quantized(
            *(emit(with_args(moved, x)) if x is not None and rank(x) else x for x in parts)
        )
    if dtype(value) not in _ACCUMULATOR_DTYPES:  # a narrower dtype may not hold `values - zero`
        return None
    sizes, scale, zero = shape(value), None, None
    if dtype(value) == "float32" and (scaled := producer(value, "multiply")) is not None:
        value, scale = scaled.args
    if (shifted := producer(value, "subtract")) is not None:
        value, zero = shifted.args
    cast = producer(value, "astype")
    if cast is None or not same_shape(shape(cast), sizes):
        return None
    if (storage := dtype(cast.args[0])) not in _STORAGE_DTYPES:
        return None
    if zero is not None:
        if not _fits_dtype(zero, storage):
            return None
        zero = None if _is_zero(zero) else emit(R.astype(zero, "int32"))
    return Quantized(cast.args[0], _align_rank(zero, len(sizes)), _align_rank(scale, len(sizes)))


def _as_dtype(operand: Quantized, wanted: str) -> Quantized:
    """Converts between int8 and uint8 storage. Flipping the top bit shifts every value by 128."""
    if dtype(operand.values) == wanted:
        return operand
    flipped = R.bitwise_xor(R.astype(operand.values, "uint8"), scalar(128, "uint8"))
    shift = scalar(128 if wanted == "uint8" else -128, "int32")
    zero = shift if operand.zero is None else emit(R.add(operand.zero, shift))
    zero = None if _is_zero(zero) else zero
    return Quantized(emit(R.astype(flipped, wanted)), zero, operand.scale)


def reduction_axes(call: ir.Call) -> tuple[list[int], list[int]]:
    """Returns the K axes of each operand of a matmul or convolution: those that are summed over."""
    a, b = map(rank, call.args)
    if op_name(call) == "matmul":
        return [a - 1], [b - 2]
    kept = Window.of(call).layout.index("N"), str(call.attrs.kernel_layout).index("O")
    return [n for n in range(a) if n != kept[0]], [n for n in range(b) if n != kept[1]]


def _along_output_channels(call: ir.Call, value: Value) -> Value:
    """Reshapes a tensor of one number for each output channel, to broadcast to the result."""
    if op_name(call) == "matmul" or not rank(value):
        return value
    axis = Window.of(call).channel_axis
    return R.reshape(value, [numel(shape(value)) if n == axis else 1 for n in range(rank(call))])


def _pad_with_zero_point(call: ir.Call, a: Quantized) -> Value:
    """Pads a convolution's input with its zero point, the quantized value that stands for zero."""
    window, widths = Window.of(call), [0] * 2 * rank(call)
    for axis, before, after in zip(window.spatial_axes, window.before, window.after, strict=True):
        widths[2 * axis : 2 * axis + 2] = before, after
    zero = emit(R.astype(a.zero, dtype(a.values)))
    return emit(R.bitwise_xor(R.nn.pad(R.bitwise_xor(a.values, zero), widths), zero))


def integer_gemm(
    call: ir.Call, a: Quantized, b: Quantized, result_dtype: str, left_dtype: str = "uint8"
) -> Value:
    """Emits the matmul or convolution `call` on two quantized operands, in integer arithmetic."""
    a, b = _as_dtype(a, left_dtype), _as_dtype(b, "int8")
    is_matmul, (_, axes) = op_name(call) == "matmul", reduction_axes(call)
    pads = not is_matmul and a.zero is not None and any(call.attrs.padding)
    values = _pad_with_zero_point(call, a) if pads else a.values

    def times(weights: Value) -> Value:
        return emit(gemm_like(call, values, weights, "int32", padded=pads))

    total, weights = times(b.values), emit(R.astype(b.values, "int32"))
    if b.zero is not None:
        if is_matmul:
            sums = R.sum(R.astype(values, "int32"), -1, keepdims=True)
        else:
            sizes = [n if axis in axes else 1 for axis, n in enumerate(shape(b.values))]
            sums = times(constant(np.ones(sizes, np.int8)))
        total = R.subtract(total, R.multiply(sums, _along_output_channels(call, b.zero)))
        weights = R.subtract(weights, b.zero)
    if a.zero is not None:
        column_sums = _along_output_channels(call, emit(R.sum(weights, axes, keepdims=True)))
        total = R.subtract(total, R.multiply(column_sums, a.zero))
    total = R.astype(total, result_dtype)
    scales = [] if a.scale is None else [a.scale]
    scales += [] if b.scale is None else [_along_output_channels(call, b.scale)]
    if len(scales) == 2 and not rank(a.scale):  # two constant scales then fold into one
        scales = [R.multiply(*scales)]
    for scale in scales:
        total = R.multiply(total, scale)
    return total


def supports_integer_gemm(call: ir.Call) -> bool:
    if any(is_empty(shape(x)) for x in call.args) or not is_static(shape(call.args[1])):
        return False
    if numel(shape(call.args[1])[n] for n in reduction_axes(call)[1]) > MAX_K:
        return False
    if op_name(call) == "matmul":
        return True
    layouts = call.attrs.data_layout + call.attrs.kernel_layout
    keeps_layout = call.attrs.out_layout == call.attrs.data_layout
    return call.attrs.groups == 1 and layouts.isalpha() and keeps_layout


@rule("matmul", *CONVOLUTIONS)
def recognize_integer_product(call: ir.Call) -> Value | None:
    if dtype(call) not in _ACCUMULATOR_DTYPES or not supports_integer_gemm(call):
        return None
    a, b = map(_match_dequantize, call.args)
    if a is None or b is None:
        return None
    for operand, axes in zip((a, b), reduction_axes(call), strict=True):
        varying = (x for x in (operand.zero, operand.scale) if x is not None and rank(x))
        if any(not is_one(shape(x)[axis]) for x in varying for axis in axes):
            return None
    return integer_gemm(call, a, b, dtype(call))


@rule(*(name for name in POOLS if "max" in name))
def pool_codes(call: ir.Call) -> Value | None:
    """Max-pools the quantized values, whose order a single positive scale preserves."""
    found = _match_dequantize(call.args[0]) if dtype(call) == "float32" else None
    if found is None or found.scale is None or (found.zero is not None and rank(found.zero)):
        return None
    scale, window = evaluate.constant_value(found.scale), Window.of(call)
    # Padding must be narrower than this, or a window could hold nothing but padding.
    reach = min(window.size) if set(window.dilation) == {1} else 1
    if scale is None or scale.ndim or not 0 < scale < np.inf:
        return None
    if call.attrs.ceil_mode or max(window.before + window.after) >= reach:
        return None
    pooled = R.astype(with_args(call, found.values), "float32")
    if found.zero is not None:
        pooled = R.subtract(pooled, R.astype(found.zero, "float32"))
    return R.multiply(pooled, found.scale)
