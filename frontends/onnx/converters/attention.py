"""Attention and rotary embeddings, in ONNX's own forms and in ONNX Runtime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import heads, sizes
from tessera_tvm.frontends.onnx.converters import products, quantized
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import indexing, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, numel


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
    query, key, value = (heads.split(x, count) if flat else heads.swapped(x) for x, count in pairs)
    key, value = heads.after(past_key, key), heads.after(past_value, value)
    masks = []
    if mask is not None:
        real = P.accumulator(dtype(query))
        mask = heads.hiding(mask, real) if dtype(mask) == "bool" else P.cast(mask, real)
        if node.opset >= 24 and rank(mask):  # the keys beyond a short mask are hidden
            missing = sizes.at_least(0, shape(key)[1] - shape(mask)[-1])
            mask = padding.pad(mask, [(0, missing)], value=-math.inf)
        masks.append(mask)
    offset = _cached(past_key) if is_causal else None
    y = heads.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    return heads.merge(y) if flat else heads.swapped(y), heads.swapped(key), heads.swapped(value)


def _cached(past: Value | None) -> Dim:
    return 0 if past is None else shape(past)[-2]


def _padding_mask(mask: Value, query: Value, keys: Dim, fill: float) -> Value:
    """From flags for each key, or from each sequence's length, or its end and then its start."""
    batch, real = shape(query)[0], P.accumulator(dtype(query))
    if rank(mask) > 3:
        raise Unsupported(f"with a mask of rank {rank(mask)}")
    if rank(mask) > 1:
        visible = shapes.unsqueeze(P.gt(mask, 0), 1)
        return heads.hiding(
            shapes.unsqueeze(visible, 1) if rank(mask) == 2 else visible, real, fill
        )
    mask = P.cast(mask, "int64")
    if sizes.equal(shape(mask)[0], 2 * batch):
        ends, starts = (along(x, 0, 4) for x in shapes.split(mask, 0, [batch, batch]))
    else:
        ends, starts = along(sizes.conform(mask, [batch], "the mask"), 0, 4), 0
    return heads.hiding(within(shapes.iota(keys), starts, ends), real, fill)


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
        parts = [heads.split(query, num_heads), *(shapes.select(key, 3, i) for i in range(2))]
    else:
        parts = [
            heads.split(x, num_heads) if rank(x) == 3 else heads.swapped(x)
            for x in (query, key, value)
        ]
    if bias is not None:
        widths = [numel(shape(x)[2:]) for x in parts]
        terms = shapes.split(sizes.conform(bias, [sum(widths)], "the bias"), 0, widths)
        for i in range(1 if ready else 3):
            parts[i] = P.add(parts[i], shapes.reshape(terms[i], shape(parts[i])[2:]))
    query, key, value = parts[0], heads.after(past_key, parts[1]), heads.after(past_value, parts[2])
    masks = [] if mask is None else [_padding_mask(mask, query, shape(key)[1], mask_filter_value)]
    masks += [] if score_bias is None else [score_bias]
    offset = _cached(past_key) if unidirectional else None
    y = heads.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    return heads.merge(y), heads.swapped(key), heads.swapped(value)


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
    y = products.matmul(x, sizes.conform(weight, (shape(weight)[0], sum(widths)), "the weight"))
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
    y = quantized.matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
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


def _angles(positions: Value, *tables: Value) -> list[Value]:
    return [indexing.take(table, positions, 0, wrap=False) for table in tables]


@converts("RotaryEmbedding")
def rotary(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    split = heads.split(x, num_heads) if rank(x) == 3 else heads.swapped(x)
    cos, sin = (cos, sin) if positions is None else _angles(positions, cos, sin)
    y = heads.rotated(split, cos, sin, bool(interleaved), rotary_embedding_dim or shape(split)[3])
    return heads.merge(y) if rank(x) == 3 else heads.swapped(y)


@converts("com.microsoft::RotaryEmbedding")
def rotary_from_offset(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    choice("is_packed_batching", is_packed_batching, 0)
    choice("scale", scale, 1.0)
    if rank(positions) < 2:
        positions = P.add(sizes.scalar(positions, "the first position"), shapes.iota(shape(x)[-2]))
    width = rotary_embedding_dim or 2 * shape(cos)[1]
    sizes.require_at_most(width // 2, shape(cos)[1], "the rotary tables are too narrow")
    cos, sin = (shapes.narrow(table, 1, 0, width // 2) for table in (cos, sin))
    count = num_heads or shape(x)[-1] // width
    return rotary(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=count,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def _written(past: Value | None, x: Value, starts: Value, length: Dim) -> Value:
    """A cache of `length` positions: each sequence's first `starts` old ones, `x`, then zeros."""
    both = heads.swapped(heads.after(past, x))
    batch, count, total, depth = shape(both)
    places, starts = shapes.iota(length), along(starts, 0, 3)
    source = P.where(P.lt(places, starts), places, P.add(P.sub(places, starts), _cached(past)))
    planes = P.mul(shapes.reshape(shapes.iota(batch * count), (batch, count, 1)), total)
    rows = shapes.reshape(both, (batch * count * total, depth))
    cache = indexing.lookup(rows, P.add(planes, P.minimum(source, total - 1)), 0)
    return P.where(shapes.unsqueeze(P.lt(source, total), 3), cache, 0)


@converts("com.microsoft::GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    choice("causal", causal, 1)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None:
        query, key, value = shapes.split(heads.split(query, sum(counts)), 2, counts)
    else:
        query, key, value = map(heads.split, (query, key, value), counts)
    batch, length = shape(query)[:2]
    key, value = (
        sizes.conform(x, (batch, length, *shape(x)[2:]), "the keys") for x in (key, value)
    )
    (longest,) = sizes.read(sizes.scalar(total, "total_sequence_length"))
    room, prompt = sizes.at_least(_cached(past_key), longest), P.eq(longest, length)
    ends = P.add(
        P.cast(sizes.conform(shapes.flatten(last_positions), [batch], "seqlens_k"), "int64"), 1
    )
    starts = P.where(prompt, 0, P.sub(ends, length))
    fits = R.logical_and(within(starts, 0, _cached(past_key) + 1), within(ends, 1, room + 1))
    sizes.require(fits, "seqlens_k does not fit the cache and total_sequence_length")
    steps = P.add(along(starts, 0, 2), shapes.iota(length))
    if do_rotary:
        tables = _angles(steps if positions is None else positions, cos, sin)
        query, key = (
            heads.rotated(x, tables[0], tables[1], bool(rotary_interleaved)) for x in (query, key)
        )
    key, value = _written(past_key, key, starts, room), _written(past_value, value, starts, room)
    stop = shapes.reshape(P.add(steps, 1), (batch, 1, length, 1))
    start = P.sub(stop, local_window_size) if local_window_size >= 0 else 0
    visible = within(shapes.iota(room), start, P.minimum(stop, along(ends, 0, 4)))
    masks = [heads.hiding(visible, P.accumulator(dtype(query)))]
    if score_bias is not None:
        masks.append(padding.pad(score_bias, [(0, room - shape(score_bias)[-1])]))
    if sinks is None and smooth_softmax == 1:
        sinks = shapes.full([num_heads], 0, dtype(query))
    y = heads.attend(
        query,
        heads.swapped(key),
        heads.swapped(value),
        masks,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
    )
    return heads.merge(y), key, value
