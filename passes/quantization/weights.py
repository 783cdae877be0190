"""Products with quantized weights, and perhaps activations, in place of floating-point ones.

Whatever the operands' dtype, they are quantized from float32, and the result is in float32.
"""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.quantized import INT4_GROUP, int4_matmul
from tessera_tvm.ir.types import Value, numel
from tessera_tvm.ir.windows import POOLS, Window
from tessera_tvm.passes.quantization.integers import (
    Quantized,
    integer_product,
    is_plain_product,
    reduction_axes,
)

_FEWEST_CHANNELS = 16  # with fewer, as in an image's colours, there is much to lose and no gain
_TINY = 1e-30  # in place of a range of zero


def _number(value: float) -> Value:
    return scalar(value, "float32")


def _widened(value: Value) -> Value:
    return value if dtype(value) == "float32" else emit(R.astype(value, "float32"))


def _is_worth_it(call: Any) -> bool:
    if evaluate.weight(call.args[1]) is None or not is_plain_product(call):
        return False
    is_matmul = op_name(call) == "matmul"
    channels = shape(call.args[0])[-1 if is_matmul else Window.of(call).channel_axis]
    return isinstance(channels, int) and channels >= _FEWEST_CHANNELS


def _weights(call: Any) -> Quantized:
    """Symmetric, with a scale for each column."""
    weights = _widened(call.args[1])
    largest = R.max(R.abs(weights), reduction_axes(call)[1], keepdims=True)
    scale = emit(R.divide(R.maximum(largest, _number(_TINY)), _number(127)))
    return Quantized(emit(R.astype(R.round(R.divide(weights, scale)), "int8")), None, scale)


def is_never_negative(value: Value) -> bool:
    step = producer(value, "permute_dims", "reshape", "mean", *POOLS)
    return (
        producer(value, "nn.relu") is not None if step is None else is_never_negative(step.args[0])
    )


def _activations(call: Any) -> Quantized:
    """With a scale for each row or image, which is found as the model runs."""
    x, axes = _widened(call.args[0]), reduction_axes(call)[0]
    unsigned = is_never_negative(call.args[0])
    largest = x if unsigned else R.abs(x)
    if op_name(call) != "matmul":  # a line at a time first, which threads can share
        first = Window.of(call).spatial_axes[0]
        largest = R.max(largest, [axis for axis in axes if axis != first], keepdims=True)
    largest = emit(R.maximum(R.max(largest, axes, keepdims=True), _number(_TINY)))
    factor = emit(R.divide(_number(255 if unsigned else 127), largest))
    # The cast truncates, which after this rounds.
    codes = R.astype(R.add(R.multiply(x, factor), _number(0.5 if unsigned else 128.5)), "uint8")
    zero = None if unsigned else scalar(128, "int32")
    return Quantized(emit(codes), zero, emit(R.divide(_number(1), factor)))


def int8(call: Any) -> Value:
    if not _is_worth_it(call):
        return None
    return integer_product(call, _activations(call), _weights(call), "float32")


def int8_weights(call: Any) -> Value:
    if op_name(call) != "matmul" or not _is_worth_it(call):
        return None
    weights = _weights(call)
    return R.multiply(R.matmul(_widened(call.args[0]), weights.codes, "float32"), weights.scale)


def int4_weights(call: Any) -> Value:
    """Each group's largest weight becomes -8, so that all sixteen codes are used."""
    weights = call.args[1]
    if op_name(call) != "matmul" or rank(weights) != 2 or not _is_worth_it(call):
        return None
    depth, columns = shape(weights)
    if depth % INT4_GROUP:
        return int8_weights(call)
    groups = emit(R.reshape(_widened(weights), (depth // INT4_GROUP, INT4_GROUP, columns)))
    high, low = (emit(extreme(groups, 1, keepdims=True)) for extreme in (R.max, R.min))
    largest = emit(R.where(R.greater(R.negative(low), high), low, high))
    scales = emit(R.where(R.equal(largest, _number(0)), _number(1), R.divide(largest, _number(-8))))
    codes = R.minimum(R.add(R.round(R.divide(groups, scales)), _number(8)), _number(15))
    pairs = R.reshape(R.astype(codes, "uint8"), (depth // 2, 2, columns))
    halves = R.astype(R.reshape(R.arange(1, 17, 15, "int64"), (2, 1)), "uint8")
    packed = R.sum(R.multiply(pairs, halves), 1)
    scales = R.reshape(scales, (numel(shape(scales)[:1]), columns))
    return int4_matmul(_widened(call.args[0]), packed, scales)
