"""Finds products of quantized tensors, and computes them on the 8-bit codes themselves.

What results is always uint8 times int8, summed in int32, with the zero points taken out after.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import constant, dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value, is_empty, is_one, is_static, numel, same_shape
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window, product_like
from tessera_tvm.passes.rewrite import rule

_CODES, _SUMS = ("uint8", "int8"), ("int32", "float32")
LONGEST_SUM = 1 << 15  # of terms that cannot overflow int32


@dataclass(frozen=True)
class Quantized:
    """`(codes - zero) * scale`. The others have the codes' rank, or none."""

    codes: Value
    zero: Value = None  # int32
    scale: Value = None


def _aligned(value: Value, count: int) -> Value:
    if value is None or is_one(numel(shape(value))):
        return value if value is None else emit(R.reshape(value, ()))
    return emit(R.reshape(value, (*(1,) * (count - rank(value)), *shape(value))))


def _zero_point(value: Value, of: str) -> bool:
    """Whether a value holds only numbers of the codes' dtype."""
    while (step := producer(value, "reshape", "astype", "broadcast_to")) is not None and dtype(
        value
    ) != of:
        value = step.args[0]
    known = None if dtype(value) == of else evaluate.constant_value(value)
    return dtype(value) == of or (known is not None and bool((known.astype(of) == known).all()))


def _quantized(value: Value) -> Quantized | None:
    if (moved := producer(value, "permute_dims")) is not None:
        found = _quantized(moved.args[0])
        parts = vars(found).values() if found else ()
        return found and Quantized(
            *(emit(with_args(moved, x)) if x is not None and rank(x) else x for x in parts)
        )
    if dtype(value) not in _SUMS:  # a narrower one might not hold the codes or their differences
        return None
    sizes, scale, zero = shape(value), None, None
    if dtype(value) == "float32" and (scaled := producer(value, "multiply")) is not None:
        value, scale = scaled.args
    if (shifted := producer(value, "subtract")) is not None:
        value, zero = shifted.args
    cast = producer(value, "astype")
    if cast is None or dtype(cast.args[0]) not in _CODES or not same_shape(shape(cast), sizes):
        return None
    if zero is not None:
        if not _zero_point(zero, dtype(cast.args[0])):
            return None
        known = evaluate.constant_value(zero)
        zero = None if known is not None and not known.any() else emit(R.astype(zero, "int32"))
    return Quantized(cast.args[0], _aligned(zero, len(sizes)), _aligned(scale, len(sizes)))


def _as_dtype(operand: Quantized, wanted: str) -> Quantized:
    """Flipping the top bit moves every code by 128."""
    if dtype(operand.codes) == wanted:
        return operand
    flipped = R.bitwise_xor(R.astype(operand.codes, "uint8"), scalar(128, "uint8"))
    shift = scalar(128 if wanted == "uint8" else -128, "int32")
    zero = shift if operand.zero is None else emit(R.add(operand.zero, shift))
    known = evaluate.constant_value(zero)
    zero = None if known is not None and not known.any() else zero
    return Quantized(emit(R.astype(flipped, wanted)), zero, operand.scale)


def reduction_axes(call: Any) -> tuple[list[int], list[int]]:
    """The axes of each operand that a result's terms run along."""
    a, b = map(rank, call.args)
    if op_name(call) == "matmul":
        return [a - 1], [b - 2]
    kept = Window.of(call).layout.index("N"), str(call.attrs.kernel_layout).index("O")
    return [n for n in range(a) if n != kept[0]], [n for n in range(b) if n != kept[1]]


def by_column(call: Any, value: Value) -> Value:
    """One number for each of the weights' columns, placed to broadcast to the result."""
    if op_name(call) == "matmul" or not rank(value):
        return value
    axis = Window.of(call).channel_axis
    return R.reshape(value, [numel(shape(value)) if n == axis else 1 for n in range(rank(call))])


def _padded(call: Any, a: Quantized) -> Value:
    """Padding stands for zero, so its code is the zero point."""
    window, widths = Window.of(call), [0] * 2 * rank(call)
    for axis, before, after in zip(window.spatial_axes, window.before, window.after, strict=True):
        widths[2 * axis : 2 * axis + 2] = before, after
    code = emit(R.astype(a.zero, "uint8"))
    return emit(R.bitwise_xor(R.nn.pad(R.bitwise_xor(a.codes, code), widths), code))


def integer_product(call: Any, a: Quantized, b: Quantized, result_dtype: str) -> Value:
    """The product `call`, of two quantized operands."""
    a, b = _as_dtype(a, "uint8"), _as_dtype(b, "int8")
    is_matmul, (_, axes) = op_name(call) == "matmul", reduction_axes(call)
    pads = not is_matmul and a.zero is not None and any(call.attrs.padding)
    codes = _padded(call, a) if pads else a.codes

    def times(weights: Value) -> Value:
        return emit(product_like(call, codes, weights, "int32", padded=pads))

    total, weights = times(b.codes), emit(R.astype(b.codes, "int32"))
    if b.zero is not None:
        if is_matmul:
            sums = R.sum(R.astype(codes, "int32"), -1, keepdims=True)
        else:
            sums = times(
                constant(
                    np.ones([n if x in axes else 1 for x, n in enumerate(shape(b.codes))], np.int8)
                )
            )
        total = R.subtract(total, R.multiply(sums, by_column(call, b.zero)))
        weights = R.subtract(weights, b.zero)
    if a.zero is not None:
        total = R.subtract(
            total, R.multiply(by_column(call, emit(R.sum(weights, axes, keepdims=True))), a.zero)
        )
    total = R.astype(total, result_dtype)
    scales = [
        x
        for x in (a.scale, b.scale if b.scale is None else by_column(call, b.scale))
        if x is not None
    ]
    if len(scales) == 2 and not rank(a.scale):  # which folds, where both are constants
        scales = [R.multiply(*scales)]
    for scale in scales:
        total = R.multiply(total, scale)
    return total


def is_plain_product(call: Any) -> bool:
    if any(is_empty(shape(x)) for x in call.args) or not is_static(shape(call.args[1])):
        return False
    if numel(shape(call.args[1])[n] for n in reduction_axes(call)[1]) > LONGEST_SUM:
        return False
    if op_name(call) == "matmul":
        return True
    layouts = call.attrs.data_layout + call.attrs.kernel_layout
    return (
        call.attrs.groups == 1
        and layouts.isalpha()
        and call.attrs.out_layout == call.attrs.data_layout
    )


@rule("matmul", *CONVOLUTIONS)
def recognize_integer_product(call: Any) -> Value:
    if dtype(call) not in _SUMS or not is_plain_product(call):
        return None
    a, b = map(_quantized, call.args)
    if a is None or b is None:
        return None
    for operand, axes in zip((a, b), reduction_axes(call), strict=True):
        varying = (x for x in (operand.zero, operand.scale) if x is not None and rank(x))
        if any(not is_one(shape(x)[axis]) for x in varying for axis in axes):
            return None
    return integer_product(call, a, b, dtype(call))


@rule(*(name for name in POOLS if "max" in name))
def pool_codes(call: Any) -> Value:
    """With one positive scale, the largest code stands for the largest value."""
    found = _quantized(call.args[0]) if dtype(call) == "float32" else None
    if found is None or found.scale is None or (found.zero is not None and rank(found.zero)):
        return None
    scale, window = evaluate.constant_value(found.scale), Window.of(call)
    reach = min(window.size) if set(window.dilation) == {1} else 1  # no window is all padding
    if scale is None or scale.ndim or not 0 < scale < np.inf:
        return None
    if call.attrs.ceil_mode or max(window.before + window.after) >= reach:
        return None
    pooled = R.astype(with_args(call, found.codes), "float32")
    if found.zero is not None:
        pooled = R.subtract(pooled, R.astype(found.zero, "float32"))
    return R.multiply(pooled, found.scale)
