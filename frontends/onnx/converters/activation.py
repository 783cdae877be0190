"""Activations and softmax. An activation that has its own kernel is not decomposed."""

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters.matmul import add_bias
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import reduction, shapes, special
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value, is_empty, numel
from tessera_tvm.schedules.families.rows.row import PRECISE_LOG_SOFTMAX

converts("Relu")(special.relu)
converts("Softplus")(special.softplus)
converts("Mish")(special.mish)


@converts("Gelu", "com.microsoft::Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    tanh = choice("approximate", approximate, "none", "tanh") == "tanh"
    return R.nn.gelu_tanh(x) if tanh else R.nn.gelu(x)


@converts("com.microsoft::BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return R.nn.gelu(add_bias(x, bias))


@converts("com.microsoft::FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return R.nn.gelu_tanh(add_bias(x, bias))


@converts("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return R.nn.silu(x)
    wide = P.widen(x)
    return P.cast(P.mul(wide, R.sigmoid(P.mul(wide, alpha))), dtype(x))


@converts("com.microsoft::QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return P.where(P.lt(x, 0), P.cast(P.mul(P.widen(x), alpha), dtype(x)), x)


@converts("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return P.where(P.lt(x, 0), P.mul(x, sizes.align(slope, shape(x), "the slope")), x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return P.where(P.gt(P.widen(x), alpha), x, 0)


@converts("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return special.elu(x, alpha)


@converts("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return special.elu(x, alpha, gamma)


@converts("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return special.elu(x, alpha, input_scale=1 / alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return P.cast(P.clamp(P.add(P.mul(P.widen(x), alpha), beta), 0, 1), dtype(x))


@converts("HardSwish")
def hard_swish(x: Value) -> Value:
    wide = P.widen(x)
    return P.cast(P.mul(wide, hard_sigmoid(wide, alpha=1 / 6)), dtype(x))


@converts("Softsign")
def softsign(x: Value) -> Value:
    wide = P.widen(x)
    return P.cast(P.div(wide, P.add(R.abs(wide), 1)), dtype(x))


@converts("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = P.to_float(x)
    above = P.where(P.gt(wide, lambd), P.sub(wide, bias), 0)
    return P.cast(P.where(P.lt(wide, -lambd), P.add(wide, bias), above), dtype(x))


def _log_softmax(x: Value, axis: int) -> Value:
    """ONNX wants results near zero to stay precise, which PyTorch's formula does not give."""
    return PRECISE_LOG_SOFTMAX(x, axis=axis)


def _hardmax(x: Value, axis: int) -> Value:
    positions = shapes.iota(shape(x)[axis], rank(x) - 1 - axis)
    return P.cast(P.eq(reduction.arg_reduce("max", x, axis, True), positions), dtype(x))


_ALONG_AN_AXIS = {"Softmax": R.nn.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}


@converts(*_ALONG_AN_AXIS)
def softmax_of_trailing_axes(x: Value, *, axis: int = 1, node: Node) -> Value:
    """Before opset 13, these operators treat all the axes from `axis` on as one."""
    axis = sizes.axis_index(axis, rank(x))
    rows = shapes.reshape(x, (*shape(x)[:axis], numel(shape(x)[axis:])))
    return shapes.reshape(softmax(rows, node=node), shape(x))


@converts(*_ALONG_AN_AXIS, since=13)
def softmax(x: Value, *, axis: int = -1, node: Node) -> Value:
    axis = sizes.axis_index(axis, rank(x))
    return x if is_empty(shape(x)) else _ALONG_AN_AXIS[node.operator](x, axis)
