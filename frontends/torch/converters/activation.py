"""Activations that the back end keeps whole, or that are simpler than their decompositions."""

from __future__ import annotations

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes, special
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value, is_float


@converts(aten.relu)
def relu(x: Value) -> Value:
    return R.nn.relu(x) if is_float(dtype(x)) else P.maximum(x, 0)


@converts(aten.relu6)
def relu6(x: Value) -> Value:
    return P.clamp(x, 0, 6)


@converts(aten.gelu)
def gelu(x: Value, *, approximate: str) -> Value:
    return R.nn.gelu_tanh(x) if approximate == "tanh" else R.nn.gelu(x)


@converts(aten.silu)
def silu(x: Value) -> Value:
    return R.nn.silu(x)


@converts(aten.leaky_relu)
def leaky_relu(x: Value, slope: float) -> Value:
    return P.where(P.gt(x, 0), x, P.cast(P.mul(P.widen(x), slope), dtype(x)))


@converts(aten.elu)
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return special.elu(x, alpha, scale, input_scale)


@converts(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return P.cast(P.div(relu6(P.add(P.widen(x), 3)), 6), dtype(x))


@converts(aten.hardswish)
def hardswish(x: Value) -> Value:
    return P.cast(P.mul(P.widen(x), hardsigmoid(P.widen(x))), dtype(x))


@converts(aten.softplus)
def softplus(x: Value, beta: float, threshold: float) -> Value:
    scaled = P.mul(P.widen(x), beta)
    return P.where(
        P.gt(scaled, threshold), x, P.cast(P.div(special.softplus(scaled), beta), dtype(x))
    )


@converts(aten.softmax.int, aten._softmax)
def softmax(x: Value, dim: int, _half_to_float: object = None, *, call: Call) -> Value:
    x = shapes.reshape(P.cast(x, call.dtype), shape(x) or (1,))
    return shapes.reshape(R.nn.softmax(x, dim % rank(x)), call.shape)


@converts(aten.log_softmax.int, aten._log_softmax)
def log_softmax(x: Value, dim: int, _half_to_float: object = None, *, call: Call) -> Value:
    x = shapes.reshape(P.cast(x, call.dtype), shape(x) or (1,))
    return shapes.reshape(R.nn.log_softmax(x, dim % rank(x)), call.shape)
