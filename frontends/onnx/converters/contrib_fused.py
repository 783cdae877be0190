"""ONNX Runtime's fused operators (com.microsoft), decomposed so that our passes can fuse them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import activation as activations
from tessera_tvm.frontends.onnx.converters import convolution, matmul
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import indexing, normalization, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value


def _sum(x: Value, *terms: Value | None) -> Value:
    present = (sizes.align(term, shape(x), "a term") for term in terms if term is not None)
    return functools.reduce(P.add, present, x)


def _layer_norm(x: Value, gamma: Value, beta: Value | None, epsilon: float) -> Value:
    gamma, beta = (sizes.conform_optional(p, shape(x)[-1:], "a parameter") for p in (gamma, beta))
    return normalization.layer_norm(x, -1, gamma, beta, epsilon)


@converts("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(x, bias, skip)
    mean, variance = normalization.moments(total, [rank(x) - 1])
    return _layer_norm(total, gamma, beta, epsilon), mean, R.rsqrt(P.add(variance, epsilon)), total


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _sum(x, bias, skip)
    y = normalization.rms_norm(total, -1, sizes.conform(gamma, shape(x)[-1:], "the scale"), epsilon)
    mean_square = reduction.reduce("mean", P.mul(P.widen(total), total), [-1], True)
    mean = shapes.full(shape(mean_square), 0, dtype(mean_square))
    return y, mean, R.rsqrt(P.add(mean_square, epsilon)), total


@converts("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    batch, length = shape(tokens)
    positions = shapes.iota(length) if positions is None else positions
    lookups = ((token_table, tokens), (position_table, positions), (segment_table, segments))
    rows = (indexing.take(table, ids, 0, wrap=False) for table, ids in lookups if ids is not None)
    total = _sum(*rows)
    counts = shapes.full([batch], 0, "int32")
    if mask is not None:
        present = P.eq(sizes.conform(mask, (batch, length), "the mask"), 1)
        counts = reduction.reduce("sum", P.cast(present, "int32"), [1])
    return _layer_norm(total, gamma, beta, epsilon), counts, total


@converts("com.microsoft::BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _sum(x, bias, skip)


@converts("com.microsoft::BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    half = sizes.quotient(shape(x)[-1], 2, "the hidden size")
    values, gates = shapes.split(_sum(x, bias), -1, [half, half])
    return P.mul(values, R.nn.gelu(gates))


@converts("com.microsoft::GemmFastGelu")
def gemm_fast_gelu(x: Value, weight: Value, bias: Value | None = None) -> Value:
    return activations.fast_gelu(matmul.matmul(x, weight), bias)


@converts("com.microsoft::GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    x = convolution.to_channels_first(x, channels_last)
    sizes.quotient(shape(x)[1], groups, "the number of channels")
    gamma, beta = (sizes.conform(p, shape(x)[1:2], "a parameter") for p in (gamma, beta))
    y = normalization.group_norm(x, groups, gamma, beta, epsilon)
    y = R.nn.silu(y) if choice("activation", activation, 0, 1) else y
    return convolution.from_channels_first(y, channels_last)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: R.nn.relu(x),
    "Tanh": lambda x, *_: R.tanh(x),
    "Sigmoid": lambda x, *_: R.sigmoid(x),
    "HardSwish": lambda x, *_: activations.hard_swish(x),
    "LeakyRelu": lambda x, *values: activations.leaky_relu(x, alpha=values[0]),
    "HardSigmoid": lambda x, *values: activations.hard_sigmoid(x, alpha=values[0], beta=values[1]),
    "Clip": P.clamp,
}


@converts("com.microsoft::FusedConv", attributes_of=convolution.conv)
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    activate = _ACTIVATIONS[choice("activation", activation, *_ACTIVATIONS)]
    return activate(_sum(convolution.conv(x, weight, bias, **attributes), skip), *activation_params)


@converts("com.microsoft::FusedGemm", attributes_of=matmul.gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0.0,
    **attributes: Any,
) -> Value:
    activate = _ACTIVATIONS[choice("activation", activation, *_ACTIVATIONS)]
    return activate(matmul.gemm(a, b, c, **attributes), activation_alpha, activation_beta)
