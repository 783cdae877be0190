"""Matrix products and convolutions of quantized tensors."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import convolution
from tessera_tvm.frontends.onnx.converters import matmul as matmuls
from tessera_tvm.frontends.onnx.converters.convolution import Ints
from tessera_tvm.frontends.onnx.converters.quantization import (
    dynamic_quantize,
    saturated,
    spread,
)
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value


def _of_matrix(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point for the whole of `x`, or for each row or column."""
    if rank(parameter) < 2:
        return spread(parameter, x, axis)
    return sizes.onto(parameter, shape(x), "a scale or zero point")


def _centred(codes: Value, zero: Value | None) -> Value:
    wide = P.cast(codes, "int32")
    return wide if zero is None else P.sub(wide, P.cast(zero, "int32"))


def _convolved(
    x: Value, x_zero: Value | None, weight: Value, weight_zero: Value | None, **options: Any
) -> Value:
    image = _centred(x, x_zero if x_zero is None else spread(x_zero, x, 1))
    filters = _centred(
        weight, weight_zero if weight_zero is None else spread(weight_zero, weight, 0)
    )
    return convolution.conv(image, filters, **options)


def _requantized(total: Value, factor: Value, zero: Value) -> Value:
    steps = R.round(P.mul(P.cast(total, "float32"), factor))
    return saturated(P.add(steps, sizes.scalar(zero, "the result's zero point")), dtype(zero))


def _scales(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    return P.mul(P.widen(_of_matrix(a_scale, a, -2)), _of_matrix(b_scale, b, -1))


@converts("MatMulInteger", "com.microsoft::MatMulInteger16")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = _centred(a, a_zero if a_zero is None else _of_matrix(a_zero, a, -2))
    return matmuls.matmul(
        left, _centred(b, b_zero if b_zero is None else _of_matrix(b_zero, b, -1))
    )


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
    factor = P.div(_scales(a, a_scale, b, b_scale), sizes.scalar(scale, "the result's scale"))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), factor, zero)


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
    y = P.mul(
        P.cast(matmul_integer(a, b, a_zero, b_zero), "float32"), _scales(a, a_scale, b, b_scale)
    )
    return P.cast(
        y if bias is None else P.add(y, sizes.onto(bias, shape(y), "the bias")), dtype(a_scale)
    )


@converts("com.microsoft::DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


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
    total = matmul_integer(a, b, a_zero, b_zero)
    total = total if c is None else P.add(total, sizes.onto(c, shape(total), "the bias"))
    factor = P.mul(_scales(a, a_scale, b, b_scale), alpha)
    if scale is None or zero is None:
        return P.mul(P.cast(total, "float32"), factor)
    return _requantized(total, P.div(factor, sizes.scalar(scale, "the result's scale")), zero)


@converts("ConvInteger")
def conv_integer(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    return _convolved(
        x,
        x_zero,
        weight,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


def channels_first(x: Value, channels_last: int) -> Value:
    return shapes.move_axis(x, -1, 1) if channels_last else x


def restored(x: Value, channels_last: int) -> Value:
    return shapes.move_axis(x, 1, -1) if channels_last else x


@converts("QLinearConv", "com.microsoft::QLinearConv")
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
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    total = _convolved(
        channels_first(x, channels_last),
        x_zero,
        weight,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        total = P.add(total, along(sizes.conform(bias, shape(total)[1:2], "the bias"), 1, rank(x)))
    factor = P.mul(spread(weight_scale, total, 1), sizes.scalar(x_scale, "the input's scale"))
    y = _requantized(total, P.div(factor, sizes.scalar(scale, "the result's scale")), zero)
    return restored(y, channels_last)
