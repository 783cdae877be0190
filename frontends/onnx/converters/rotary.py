"""Rotary embeddings, and the decoder attention that applies them and keeps a cache."""

from __future__ import annotations

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import multihead
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.ops import indexing, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, working_dtype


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
    split = multihead.split(x, num_heads) if rank(x) == 3 else multihead.swapped(x)
    cos, sin = (cos, sin) if positions is None else _angles(positions, cos, sin)
    y = multihead.rotated(
        split, cos, sin, bool(interleaved), rotary_embedding_dim or shape(split)[3]
    )
    return multihead.merge(y) if rank(x) == 3 else multihead.swapped(y)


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
    both = multihead.swapped(multihead.after(past, x))
    batch, count, total, depth = shape(both)
    places, starts = shapes.iota(length), along(starts, 0, 3)
    source = P.where(
        P.lt(places, starts), places, P.add(P.sub(places, starts), multihead.cached(past))
    )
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
        query, key, value = shapes.split(multihead.split(query, sum(counts)), 2, counts)
    else:
        query, key, value = map(multihead.split, (query, key, value), counts)
    batch, length = shape(query)[:2]
    key, value = (
        sizes.conform(x, (batch, length, *shape(x)[2:]), "the keys") for x in (key, value)
    )
    (longest,) = sizes.read(sizes.scalar(total, "total_sequence_length"))
    room, prompt = sizes.at_least(multihead.cached(past_key), longest), P.eq(longest, length)
    ends = P.add(
        P.cast(sizes.conform(shapes.flatten(last_positions), [batch], "seqlens_k"), "int64"), 1
    )
    starts = P.where(prompt, 0, P.sub(ends, length))
    fits = R.logical_and(
        within(starts, 0, multihead.cached(past_key) + 1), within(ends, 1, room + 1)
    )
    sizes.require(fits, "seqlens_k does not fit the cache and total_sequence_length")
    steps = P.add(along(starts, 0, 2), shapes.iota(length))
    if do_rotary:
        tables = _angles(steps if positions is None else positions, cos, sin)
        query, key = (
            multihead.rotated(x, tables[0], tables[1], bool(rotary_interleaved))
            for x in (query, key)
        )
    key, value = _written(past_key, key, starts, room), _written(past_value, value, starts, room)
    stop = shapes.reshape(P.add(steps, 1), (batch, 1, length, 1))
    start = P.sub(stop, local_window_size) if local_window_size >= 0 else 0
    visible = within(shapes.iota(room), start, P.minimum(stop, along(ends, 0, 4)))
    masks = [multihead.hiding(visible, working_dtype(dtype(query)))]
    if score_bias is not None:
        masks.append(padding.pad(score_bias, [(0, room - shape(score_bias)[-1])]))
    if sinks is None and smooth_softmax == 1:
        sinks = shapes.full([num_heads], 0, dtype(query))
    y = multihead.attend(
        query,
        multihead.swapped(key),
        multihead.swapped(value),
        masks,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
    )
    return multihead.merge(y), key, value
