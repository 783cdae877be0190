"""Attention, in ONNX's own form and in ONNX Runtime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import matmul, multihead, quantized_gemm
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, numel, working_dtype


@converts("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    node: Node,
) -> Any:
    windowed = max(left_window_size, right_window_size) >= 0
    precise = softmax_precision == onnx.TensorProto.DOUBLE
    if node.wants(3) or softcap or scale == 0 or windowed or precise or lengths is not None:
        return NotImplemented
    flat = rank(query) == 3
    pairs = ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    query, key, value = (
        multihead.split(x, count) if flat else multihead.swapped(x) for x, count in pairs
    )
    key, value = multihead.after(past_key, key), multihead.after(past_value, value)
    masks = []
    if mask is not None:
        real = working_dtype(dtype(query))
        mask = multihead.hiding(mask, real) if dtype(mask) == "bool" else P.cast(mask, real)
        if node.opset >= 24 and rank(mask):  # the keys beyond a short mask are hidden
            missing = sizes.at_least(0, shape(key)[1] - shape(mask)[-1])
            mask = padding.pad(mask, [(0, missing)], value=-math.inf)
        masks.append(mask)
    offset = multihead.cached(past_key) if is_causal else None
    y = multihead.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    return (
        multihead.merge(y) if flat else multihead.swapped(y),
        multihead.swapped(key),
        multihead.swapped(value),
    )


def _padding_mask(mask: Value, query: Value, keys: Dim, fill: float) -> Value:
    """From flags for each key, or from each sequence's length, or its end and then its start."""
    batch, real = shape(query)[0], working_dtype(dtype(query))
    if rank(mask) > 3:
        raise Unsupported(f"with a mask of rank {rank(mask)}")
    if rank(mask) > 1:
        visible = shapes.unsqueeze(P.gt(mask, 0), 1)
        return multihead.hiding(
            shapes.unsqueeze(visible, 1) if rank(mask) == 2 else visible, real, fill
        )
    mask = P.cast(mask, "int64")
    if sizes.equal(shape(mask)[0], 2 * batch):
        ends, starts = (along(x, 0, 4) for x in shapes.split(mask, 0, [batch, batch]))
    else:
        ends, starts = along(sizes.conform(mask, [batch], "the mask"), 0, 4), 0
    return multihead.hiding(within(shapes.iota(keys), starts, ends), real, fill)


@converts("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
    ready = key is not None and rank(key) == 4  # from an earlier call, so with its bias
    if key is None:
        parts = [shapes.select(query, 3, i) for i in range(3)]
    elif value is None:
        parts = [multihead.split(query, num_heads), *(shapes.select(key, 3, i) for i in range(2))]
    else:
        parts = [
            multihead.split(x, num_heads) if rank(x) == 3 else multihead.swapped(x)
            for x in (query, key, value)
        ]
    if bias is not None:
        widths = [numel(shape(x)[2:]) for x in parts]
        terms = shapes.split(sizes.conform(bias, [sum(widths)], "the bias"), 0, widths)
        for i in range(1 if ready else 3):
            parts[i] = P.add(parts[i], shapes.reshape(terms[i], shape(parts[i])[2:]))
    query, key, value = (
        parts[0],
        multihead.after(past_key, parts[1]),
        multihead.after(past_value, parts[2]),
    )
    masks = [] if mask is None else [_padding_mask(mask, query, shape(key)[1], mask_filter_value)]
    masks += [] if score_bias is None else [score_bias]
    offset = multihead.cached(past_key) if unidirectional else None
    y = multihead.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    return multihead.merge(y), multihead.swapped(key), multihead.swapped(value)


def _self_attention(
    parts: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    **options: Any,
) -> tuple[Value, Value]:
    pasts = [None, None] if past is None else [shapes.select(past, 0, i) for i in (0, 1)]
    query, key, value = parts
    y, *present = multi_head_attention(query, key, value, None, mask, score_bias, *pasts, **options)
    cacheable = sizes.equal(shape(key)[2], shape(value)[2])
    return y, shapes.stack(present if cacheable else present[:1], 0)


@converts("com.microsoft::Attention")
def projected_attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    choice("do_rotary", do_rotary, 0)
    choice("past_present_share_buffer", past_present_share_buffer, 0)
    widths = qkv_hidden_sizes or [sizes.quotient(shape(weight)[1], 3, "the weight's width")] * 3
    y = matmul.matmul(x, sizes.conform(weight, (shape(weight)[0], sum(widths)), "the weight"))
    y = y if bias is None else P.add(y, sizes.conform(bias, [sum(widths)], "the bias"))
    return _self_attention(
        shapes.split(y, 2, widths),
        mask,
        past,
        score_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@converts("com.microsoft::QAttention")
def quantized_attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    y = quantized_gemm.matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = shapes.split(y, 2, [sizes.quotient(shape(y)[2], 3, "the weight's width")] * 3)
    return _self_attention(
        parts,
        mask,
        past,
        None,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
