"""Matmuls and convolutions of quantized tensors, which accumulate in int32."""

from collections.abc import Callable
from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import convolution, quantization
from tessera_tvm.frontends.onnx.converters import matmul as matmuls
from tessera_tvm.frontends.onnx.converters.quantization import broadcast_parameter
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Value


def _matrix_parameter(parameter: Value, x: Value, axis: int) -> Value:
    """Broadcasts a scale or zero point, given for all of `x` or for each row or column."""
    if rank(parameter) < 2:
        return broadcast_parameter(parameter, x, axis)
    return sizes.align(parameter, shape(x), "a scale or zero point")


def _minus_zero_point(
    x: Value, zero: Value | None, axis: int, broadcast: Callable[[Value, Value, int], Value]
) -> Value:
    """Widens quantized values to int32, and subtracts their zero point along `axis`."""
    zero = None if zero is None else broadcast(zero, x, axis)
    if zero is None or ((known := constant_value(zero)) is not None and not known.any()):
        return P.cast(x, "int32")
    return P.sub(P.cast(x, "int32"), P.cast(zero, "int32"))


def _requantize(accumulator: Value, factor: Value, scale: Value, zero: Value) -> Value:
    """Quantizes `accumulator * factor` with the result's `scale` and `zero` point."""
    factor = P.div(factor, sizes.scalar(scale, "the result's scale"))
    steps = R.round(P.mul(P.cast(accumulator, "float32"), factor))
    shifted = P.add(steps, sizes.scalar(zero, "the result's zero point"))
    return quantization.saturate_to(shifted, dtype(zero))


def _scales(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    return P.mul(P.widen(_matrix_parameter(a_scale, a, -2)), _matrix_parameter(b_scale, b, -1))


@converts("MatMulInteger", "com.microsoft::MatMulInteger16")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = _minus_zero_point(a, a_zero, -2, _matrix_parameter)
    return matmuls.matmul(left, _minus_zero_point(b, b_zero, -1, _matrix_parameter))


@converts("QLinearMatMul")
def matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    factor = _scales(a, a_scale, b, b_scale)
    return _requantize(matmul_integer(a, b, a_zero, b_zero), factor, scale, zero)


@converts("com.microsoft::MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    accumulator = P.cast(matmul_integer(a, b, a_zero, b_zero), "float32")
    y = P.mul(accumulator, _scales(a, a_scale, b, b_scale))
    return P.cast(matmuls.add_bias(y, bias), dtype(a_scale))


@converts("com.microsoft::DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    quantized, a_scale, a_zero = quantization.dynamic_quantize(a)
    return matmul_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft::QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (shapes.swap_axes(x, 0, 1) if swap else x for x, swap in ((a, transA), (b, transB)))
    accumulator = matmuls.add_bias(matmul_integer(a, b, a_zero, b_zero), c)
    factor = P.mul(_scales(a, a_scale, b, b_scale), alpha)
    if scale is None or zero is None:
        return P.mul(P.cast(accumulator, "float32"), factor)
    return _requantize(accumulator, factor, scale, zero)


@converts("ConvInteger", attributes_of=convolution.conv)
def conv_integer(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    image = _minus_zero_point(x, x_zero, 1, broadcast_parameter)
    filters = _minus_zero_point(weight, weight_zero, 0, broadcast_parameter)
    return convolution.conv(image, filters, **attributes)


@converts("QLinearConv", "com.microsoft::QLinearConv", attributes_of=convolution.conv)
def conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    x = convolution.to_channels_first(x, channels_last)
    accumulator = conv_integer(x, weight, x_zero, weight_zero, **attributes)
    accumulator = convolution.add_channel_bias(accumulator, bias)
    weight_scale = broadcast_parameter(weight_scale, accumulator, 1)
    factor = P.mul(weight_scale, sizes.scalar(x_scale, "the input's scale"))
    y = _requantize(accumulator, factor, scale, zero)
    return convolution.from_channels_first(y, channels_last)
