"""Normalization layers."""

import functools

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import normalization, padding, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Value


def _per_channel(x: Value, *parameters: Value) -> list[Value]:
    return [sizes.conform(p, shape(x)[1:2], "a parameter of a norm") for p in parameters]


def _in_stash_type(x: Value, stash_type: int) -> Value:
    """Casts `x` to float64 if `stash_type` asks for it. The kernels use at least float32 anyway."""
    return P.cast(x, "float64") if dtype_name(stash_type) == "float64" else x


@converts("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> tuple[Value, ...]:
    axis = sizes.axis_index(axis, rank(x))
    scale = sizes.align(scale, shape(x), "the scale")
    bias = None if bias is None else sizes.align(bias, shape(x), "the bias")
    y = normalization.layer_norm(_in_stash_type(x, stash_type), axis, scale, bias, epsilon)
    y = P.cast(y, dtype(x))
    if not (node.wants(1) or node.wants(2)):
        return (y,)
    mean, variance = normalization.moments(x, range(axis, rank(x)))
    inverse = P.div(1, R.sqrt(P.add(variance, epsilon)))
    return y, P.cast(mean, dtype_name(stash_type)), P.cast(inverse, dtype_name(stash_type))


@converts(
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "com.microsoft::SimplifiedLayerNormalization",
)
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axis, scale = sizes.axis_index(axis, rank(x)), sizes.align(scale, shape(x), "the scale")
    y = normalization.rms_norm(_in_stash_type(x, stash_type), axis, scale, epsilon)
    return P.cast(y, dtype(scale))


@converts("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    wanted = (shape(x)[1:2] if spatial else shape(x)[1:]) or (1,)
    scale, bias, mean, variance = (
        sizes.conform(p, wanted, "a parameter of a norm") for p in (scale, bias, mean, variance)
    )
    if not training_mode:
        return (normalization.batch_norm(x, mean, variance, scale, bias, epsilon),)
    moments = normalization.moments(x, [0, *range(2, rank(x))])
    found = [shapes.reshape(moment, wanted) for moment in moments]
    running = [
        P.add(P.mul(old, momentum), P.mul(new, 1 - momentum))
        for old, new in zip((mean, variance), found, strict=True)
    ]
    return normalization.batch_norm(x, found[0], found[1], scale, bias, epsilon), *running


@converts("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = _per_channel(x, scale, bias)
    return normalization.instance_norm(x, scale, bias, epsilon)


@converts("GroupNormalization", since=18)
def group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Value:
    members = sizes.quotient(shape(x)[1], num_groups, "the number of channels")
    if node.opset < 21:  # one scale and one bias for each group
        columns = (sizes.conform(p, [num_groups], "a parameter of a norm") for p in (scale, bias))
        scale, bias = (shapes.flatten(shapes.tile(along(p, 0, 2), [1, members])) for p in columns)
    scale, bias = _per_channel(x, scale, bias)
    y = normalization.group_norm(_in_stash_type(x, stash_type), num_groups, scale, bias, epsilon)
    return P.cast(y, dtype(x))


@converts("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide, axes = P.widen(x), [sizes.axis_index(axis, rank(x))]
    if choice("p", p, 1, 2) == 1:
        norm = reduction.reduce("sum", R.abs(wide), axes, True)
    else:
        norm = emit(R.sqrt(reduction.reduce("sum", P.mul(wide, wide), axes, True)))
    return P.cast(P.where(P.eq(norm, 0), 0, P.div(wide, norm)), dtype(x))


@converts("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    wide, channels = P.widen(x), shape(x)[1]
    widths = [((size - 1) // 2, size // 2), *[(0, 0)] * (rank(x) - 2)]
    squares = padding.pad(P.mul(wide, wide), widths)
    total = functools.reduce(P.add, (shapes.narrow(squares, 1, i, channels) for i in range(size)))
    return P.cast(P.div(wide, P.power(P.add(P.mul(total, alpha / size), bias), beta)), dtype(x))
