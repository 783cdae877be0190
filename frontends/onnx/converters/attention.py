"""ONNX's Attention operator, and the attention operators of ONNX Runtime's com.microsoft domain."""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import matmul, multihead, quantized_gemm, rotary
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import indexing, padding, shapes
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
) -> tuple[Value, Value, Value] | NotImplementedType:
    windowed = max(left_window_size, right_window_size) >= 0
    precise = softmax_precision == onnx.TensorProto.DOUBLE
    if node.wants(3) or softcap or scale == 0 or windowed or precise or lengths is not None:
        return NotImplemented
    flat = rank(query) == 3
    pairs = ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    query, key, value = (multihead.from_input(x, count) for x, count in pairs)
    key, value = multihead.after_cache(past_key, key), multihead.after_cache(past_value, value)
    masks = []
    if mask is not None:
        working = working_dtype(dtype(query))
        mask = multihead.additive_mask(mask, working) if dtype(mask) == "bool" else mask
        mask = P.cast(mask, working)
        if node.opset >= 24 and rank(mask):  # the keys beyond a short mask are hidden
            missing = sizes.at_least(0, shape(key)[1] - shape(mask)[-1])
            mask = padding.pad(mask, [(0, missing)], value=-math.inf)
        masks.append(mask)
    offset = multihead.cache_length(past_key) if is_causal else None
    y = multihead.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    y = multihead.merge(y) if flat else multihead.transpose(y)
    return y, multihead.transpose(key), multihead.transpose(value)


def _padding_mask(mask: Value, query: Value, keys: Dim, fill: float) -> Value:
    """Converts ONNX Runtime's padding mask to an additive one.

    The mask holds a flag for each key, or each sequence's length, or all the ends and then all the
    starts.
    """
    batch, working = shape(query)[0], working_dtype(dtype(query))
    if rank(mask) > 3:
        raise Unsupported(f"with a mask of rank {rank(mask)}")
    if rank(mask) > 1:
        visible = shapes.unsqueeze(P.gt(mask, 0), 1)
        visible = shapes.unsqueeze(visible, 1) if rank(mask) == 2 else visible
        return multihead.additive_mask(visible, working, fill)
    mask = P.cast(mask, "int64")
    if sizes.equal(shape(mask)[0], 2 * batch):
        ends, starts = (along(x, 0, 4) for x in shapes.split(mask, 0, [batch, batch]))
    else:
        ends, starts = along(sizes.conform(mask, [batch], "the mask"), 0, 4), 0
    return multihead.additive_mask(within(shapes.iota(keys), starts, ends), working, fill)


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
    is_cached = key is not None and rank(key) == 4  # a cached key already includes its bias
    if key is None:
        parts = [shapes.select(query, 3, i) for i in range(3)]
    elif value is None:
        parts = [multihead.split(query, num_heads), *(shapes.select(key, 3, i) for i in range(2))]
    else:
        parts = [multihead.from_input(x, num_heads) for x in (query, key, value)]
    if bias is not None:
        widths = [numel(shape(x)[2:]) for x in parts]
        terms = shapes.split(sizes.conform(bias, [sum(widths)], "the bias"), 0, widths)
        for i in range(1 if is_cached else 3):
            parts[i] = P.add(parts[i], shapes.reshape(terms[i], shape(parts[i])[2:]))
    query, key, value = parts
    key, value = multihead.after_cache(past_key, key), multihead.after_cache(past_value, value)
    masks = [] if mask is None else [_padding_mask(mask, query, shape(key)[1], mask_filter_value)]
    masks += [] if score_bias is None else [score_bias]
    offset = multihead.cache_length(past_key) if unidirectional else None
    y = multihead.attend(query, key, value, masks, scale=scale, causal_offset=offset)
    return multihead.merge(y), multihead.transpose(key), multihead.transpose(value)


def _self_attention(
    parts: Sequence[Value],
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    **attributes: Any,
) -> tuple[Value, Value]:
    pasts = [None, None] if past is None else [shapes.select(past, 0, i) for i in (0, 1)]
    query, key, value = parts
    inputs = query, key, value, None, mask, score_bias, pasts[0], pasts[1]
    y, *present = multi_head_attention(*inputs, **attributes)
    cacheable = sizes.equal(shape(key)[2], shape(value)[2])
    return y, shapes.stack(present if cacheable else present[:1], 0)


@converts("com.microsoft::Attention", attributes_of=multi_head_attention)
def projected_attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Value, Value]:
    choice("do_rotary", do_rotary, 0)
    choice("past_present_share_buffer", past_present_share_buffer, 0)
    widths = qkv_hidden_sizes or [sizes.quotient(shape(weight)[1], 3, "the weight's width")] * 3
    y = matmul.matmul(x, sizes.conform(weight, (shape(weight)[0], sum(widths)), "the weight"))
    y = y if bias is None else P.add(y, sizes.conform(bias, [sum(widths)], "the bias"))
    return _self_attention(shapes.split(y, 2, widths), mask, past, score_bias, **attributes)


@converts("com.microsoft::QAttention", attributes_of=multi_head_attention)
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
    **attributes: Any,
) -> tuple[Value, Value]:
    y = quantized_gemm.matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = shapes.split(y, 2, [sizes.quotient(shape(y)[2], 3, "the weight's width")] * 3)
    return _self_attention(parts, mask, past, None, **attributes)


def _updated_cache(past: Value | None, x: Value, starts: Value, length: Dim) -> Value:
    """Returns a cache of `length` positions: each sequence's first `starts`, `x`, then zeros."""
    both = multihead.transpose(multihead.after_cache(past, x))
    batch, count, total, features = shape(both)
    positions, starts = shapes.iota(length), along(starts, 0, 3)
    is_old, cached = P.lt(positions, starts), multihead.cache_length(past)
    source = P.where(is_old, positions, P.add(P.sub(positions, starts), cached))
    planes = P.mul(shapes.reshape(shapes.iota(batch * count), (batch, count, 1)), total)
    rows = shapes.reshape(both, (batch * count * total, features))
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
        query, key, value = shapes.split(multihead.split(query, sum(counts)), 2, counts)
    else:
        query, key, value = map(multihead.split, (query, key, value), counts)
    batch, length = shape(query)[:2]
    key = sizes.conform(key, (batch, length, *shape(key)[2:]), "the keys")
    value = sizes.conform(value, (batch, length, *shape(value)[2:]), "the values")
    (longest,) = sizes.read(sizes.scalar(total, "total_sequence_length"))
    cached = multihead.cache_length(past_key)
    capacity, is_prompt = sizes.at_least(cached, longest), P.eq(longest, length)
    last_positions = sizes.conform(shapes.flatten(last_positions), [batch], "seqlens_k")
    ends = P.add(P.cast(last_positions, "int64"), 1)
    starts = P.where(is_prompt, 0, P.sub(ends, length))
    fits = R.logical_and(within(starts, 0, cached + 1), within(ends, 1, capacity + 1))
    sizes.require(fits, "seqlens_k does not fit the cache and total_sequence_length")
    steps = P.add(along(starts, 0, 2), shapes.iota(length))
    if do_rotary:
        cos, sin = rotary.lookup_angles(steps if positions is None else positions, cos, sin)
        query, key = (rotary.rotate(x, cos, sin, bool(rotary_interleaved)) for x in (query, key))
    key = _updated_cache(past_key, key, starts, capacity)
    value = _updated_cache(past_value, value, starts, capacity)
    stop = shapes.reshape(P.add(steps, 1), (batch, 1, length, 1))
    start = P.sub(stop, local_window_size) if local_window_size >= 0 else 0
    visible = within(shapes.iota(capacity), start, P.minimum(stop, along(ends, 0, 4)))
    masks = [multihead.additive_mask(visible, working_dtype(dtype(query)))]
    if score_bias is not None:
        masks.append(padding.pad(score_bias, [(0, capacity - shape(score_bias)[-1])]))
    if sinks is None and smooth_softmax == 1:
        sinks = shapes.full([num_heads], 0, dtype(query))
    keys, values = multihead.transpose(key), multihead.transpose(value)
    y = multihead.attend(query, keys, values, masks, scale=scale, softcap=softcap, sinks=sinks)
    return multihead.merge(y), key, value
