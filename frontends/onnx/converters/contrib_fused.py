"""The fusions that ONNX Runtime's optimizers write, taken apart for our own passes to fuse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import convolution, matmul
from tessera_tvm.frontends.onnx.converters.activation import (
    fast_gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
)
from tessera_tvm.frontends.onnx.converters.convolution import Ints
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import indexing, normalization, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value


def _sum(x: Value, *terms: Value | None) -> Value:
    present = (sizes.onto(term, shape(x), "a term") for term in terms if term is not None)
    return functools.reduce(P.add, present, x)


def _normalized(x: Value, gamma: Value, beta: Value | None, epsilon: float) -> Value:
    gamma, beta = (
        p if p is None else sizes.conform(p, shape(x)[-1:], "a parameter") for p in (gamma, beta)
    )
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
    return _normalized(total, gamma, beta, epsilon), mean, R.rsqrt(P.add(variance, epsilon)), total


@converts("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _sum(x, bias, skip)
    y = normalization.rms_norm(total, -1, sizes.conform(gamma, shape(x)[-1:], "the scale"), epsilon)
    power = reduction.reduce("mean", P.mul(P.widen(total), total), [-1], True)
    return y, shapes.full(shape(power), 0, dtype(power)), R.rsqrt(P.add(power, epsilon)), total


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
    total = _sum(
        *(indexing.take(table, ids, 0, wrap=False) for table, ids in lookups if ids is not None)
    )
    counts = shapes.full([batch], 0, "int32")
    if mask is not None:
        present = P.eq(sizes.conform(mask, (batch, length), "the mask"), 1)
        counts = reduction.reduce("sum", P.cast(present, "int32"), [1])
    return _normalized(total, gamma, beta, epsilon), counts, total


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
    return fast_gelu(matmul.matmul(x, weight), bias)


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
    x = shapes.move_axis(x, -1, 1) if channels_last else x
    sizes.quotient(shape(x)[1], groups, "the number of channels")
    gamma, beta = (sizes.conform(p, shape(x)[1:2], "a parameter") for p in (gamma, beta))
    y = normalization.group_norm(x, groups, gamma, beta, epsilon)
    y = R.nn.silu(y) if choice("activation", activation, 0, 1) else y
    return shapes.move_axis(y, 1, -1) if channels_last else y


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: R.nn.relu(x),
    "Tanh": lambda x, *_: R.tanh(x),
    "Sigmoid": lambda x, *_: R.sigmoid(x),
    "HardSwish": lambda x, *_: hard_swish(x),
    "LeakyRelu": lambda x, *values: leaky_relu(x, alpha=values[0]),
    "HardSigmoid": lambda x, *values: hard_sigmoid(x, alpha=values[0], beta=values[1]),
    "Clip": P.clamp,
}


@converts("com.microsoft::FusedConv")
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    y = convolution.conv(
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _ACTIVATIONS[choice("activation", activation, *_ACTIVATIONS)](
        _sum(y, skip), *activation_params
    )


@converts("com.microsoft::FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0.0,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = matmul.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _ACTIVATIONS[choice("activation", activation, *_ACTIVATIONS)](
        y, activation_alpha, activation_beta
    )
