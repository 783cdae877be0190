"""Activations that have kernels of their own, or that are simpler than their decompositions."""

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes, special
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import dtype, rank
from tessera_tvm.ir.types import Value

converts(aten.relu)(special.relu)
converts(aten.silu)(R.nn.silu)
converts(aten.mish)(special.mish)
converts(aten.elu)(special.elu)


@converts(aten.relu6)
def relu6(x: Value) -> Value:
    return P.clamp(x, 0, 6)


@converts(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    return R.nn.gelu_tanh(x) if approximate == "tanh" else R.nn.gelu(x)


@converts(aten.leaky_relu)
def leaky_relu(x: Value, slope: float) -> Value:
    return P.where(P.gt(x, 0), x, P.cast(P.mul(P.widen(x), slope), dtype(x)))


@converts(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return P.cast(P.div(relu6(P.add(P.widen(x), 3)), 6), dtype(x))


@converts(aten.hardswish)
def hardswish(x: Value) -> Value:
    return P.cast(P.mul(P.widen(x), hardsigmoid(P.widen(x))), dtype(x))


@converts(aten.softplus)
def softplus(x: Value, beta: float, threshold: float) -> Value:
    scaled = P.mul(P.widen(x), beta)
    is_linear = P.gt(scaled, threshold)
    return P.where(is_linear, x, P.cast(P.div(special.softplus(scaled), beta), dtype(x)))


@converts(aten.softmax.int, aten._softmax)
def softmax(x: Value, dim: int, _half_to_float: object = None, *, call: Call) -> Value:
    x = shapes.at_least_1d(P.cast(x, call.dtype))
    return shapes.reshape(R.nn.softmax(x, dim % rank(x)), call.shape)


@converts(aten.log_softmax.int, aten._log_softmax)
def log_softmax(x: Value, dim: int, _half_to_float: object = None, *, call: Call) -> Value:
    x = shapes.at_least_1d(P.cast(x, call.dtype))
    return shapes.reshape(R.nn.log_softmax(x, dim % rank(x)), call.shape)
