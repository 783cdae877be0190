"""ONNX Runtime's operators on codes, as a dequantization, the real operator and a quantization."""

from __future__ import annotations

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import activation, convolution, reduction, views
from tessera_tvm.frontends.onnx.converters.convolution import Ints
from tessera_tvm.frontends.onnx.converters.quantization import (
    dequantize,
    quantize,
)
from tessera_tvm.frontends.onnx.converters.quantized_gemm import channels_first, restored
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import pooling
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Value


def _like(x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """The real `y`, quantized to the type of `x`."""
    return quantize(emit(y), scale, P.cast(0, dtype(x)) if zero is None else zero)


@converts("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def arithmetic(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    node: Node,
) -> Value:
    operands = sizes.broadcastable(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _like(a, (P.add if node.operator == "QLinearAdd" else P.mul)(*operands), scale, zero)


@converts("com.microsoft::QLinearWhere")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    choices = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    return _like(a, R.where(*sizes.broadcastable(condition, *choices)), scale, zero)


@converts("com.microsoft::QLinearConcat")
def concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(views.concat(*parts, axis=axis), scale, zero)


@converts("com.microsoft::QLinearSigmoid")
def sigmoid(
    x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value | None = None
) -> Value:
    return _like(x, R.sigmoid(dequantize(x, x_scale, x_zero)), scale, zero)


@converts("com.microsoft::QLinearLeakyRelu")
def leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(x, activation.leaky_relu(dequantize(x, x_scale, x_zero), alpha=alpha), scale, zero)


@converts("com.microsoft::QLinearSoftmax")
def softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
    node: Node,
) -> Value:
    function = activation.softmax if opset >= 13 else activation.softmax_of_trailing_axes
    y = function(dequantize(x, x_scale, x_zero), axis=axis, node=node.standing_for("Softmax"))
    return _like(x, y, scale, zero)


@converts("com.microsoft::QLinearReduceMean")
def reduce_mean(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axes: list[int],
    keepdims: int = 1,
    node: Node,
) -> Value:
    real, mean = dequantize(x, x_scale, x_zero), node.standing_for("ReduceMean")
    return _like(x, reduction.reduce(real, axes=axes, keepdims=keepdims, node=mean), scale, zero)


@converts("com.microsoft::QLinearGlobalAveragePool")
def global_average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    *,
    channels_last: int = 0,
    node: Node,
) -> Value:
    y = convolution.global_pool(
        channels_first(dequantize(x, x_scale, x_zero), channels_last), node=node
    )
    return _like(x, restored(y, channels_last), scale, zero)


@converts("com.microsoft::QLinearAveragePool")
def average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    real = channels_first(dequantize(x, x_scale, x_zero), channels_last)
    slides = convolution.windows(
        shape(real)[2:], kernel_shape, strides, None, pads, auto_pad, ceil_mode
    )
    convolution.require_pixels(real)
    y = pooling.average_pool(real, slides, bool(count_include_pad))
    return _like(x, restored(y, channels_last), scale, zero)
