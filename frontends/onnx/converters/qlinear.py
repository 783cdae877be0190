"""ONNX Runtime's QLinear operators, each lowered to dequantize, the float operator and quantize."""

from collections.abc import Callable

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import activation, convolution, reduction, views
from tessera_tvm.frontends.onnx.converters.convolution import Ints
from tessera_tvm.frontends.onnx.converters.quantization import dequantize, quantize
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import pooling
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Value


def _quantize_like(x: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    """Quantizes the float result `y` to the storage dtype of the input `x`."""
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
    y = (P.add if node.operator == "QLinearAdd" else P.mul)(*operands)
    return _quantize_like(a, y, scale, zero)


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
    return _quantize_like(a, R.where(*sizes.broadcastable(condition, *choices)), scale, zero)


@converts("com.microsoft::QLinearConcat")
def concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    parts = [dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return quantize(views.concat(*parts, axis=axis), scale, zero)


def _unary(name: str, function: Callable[..., Value], *, needs_zero: bool = False) -> None:
    """Registers a QLinear operator. Its attributes are the keywords of the float `function`."""

    @converts(f"com.microsoft::QLinear{name}", attributes_of=function)
    def convert(
        x: Value,
        x_scale: Value,
        x_zero: Value,
        scale: Value,
        zero: Value | None = None,
        **attributes: object,
    ) -> Value:
        if needs_zero and zero is None:
            raise Unsupported("without the result's zero point")
        y = function(dequantize(x, x_scale, x_zero), **attributes)
        return _quantize_like(x, y, scale, zero)


def _softmax(x: Value, *, opset: int, axis: int = -1, node: Node) -> Value:
    function = activation.softmax if opset >= 13 else activation.softmax_of_trailing_axes
    return function(x, axis=axis, node=node.as_operator("Softmax"))


def _reduce_mean(x: Value, *, axes: list[int], keepdims: int = 1, node: Node) -> Value:
    return reduction.reduce(x, axes=axes, keepdims=keepdims, node=node.as_operator("ReduceMean"))


def _global_average_pool(x: Value, *, channels_last: int = 0, node: Node) -> Value:
    y = convolution.global_pool(convolution.to_channels_first(x, channels_last), node=node)
    return convolution.from_channels_first(y, channels_last)


def _average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x = convolution.to_channels_first(x, channels_last)
    geometry = kernel_shape, strides, None, pads, auto_pad, ceil_mode
    windows = convolution.sliding_windows(shape(x)[2:], *geometry)
    convolution.require_nonempty_image(x)
    y = pooling.average_pool(x, windows, bool(count_include_pad))
    return convolution.from_channels_first(y, channels_last)


_unary("Sigmoid", R.sigmoid)
_unary("LeakyRelu", activation.leaky_relu)
_unary("Softmax", _softmax, needs_zero=True)
_unary("ReduceMean", _reduce_mean)
_unary("GlobalAveragePool", _global_average_pool, needs_zero=True)
_unary("AveragePool", _average_pool)
