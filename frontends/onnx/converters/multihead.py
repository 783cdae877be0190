"""Helpers for the attention operators, on tensors of shape (batch, position, head, feature)."""

import functools
import math
from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.ops import indexing, linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_static, working_dtype
from tessera_tvm.schedules.families.attention import fused_attention


def split(x: Value, heads: int) -> Value:
    """Splits the last axis of (batch, position, hidden) into heads."""
    batch, length, hidden = shape(x)
    features = sizes.quotient(hidden, heads, "the hidden size")
    return shapes.reshape(x, (batch, length, heads, features))


def merge(x: Value) -> Value:
    batch, length, heads, features = shape(x)
    return shapes.reshape(x, (batch, length, heads * features))


def transpose(x: Value) -> Value:
    """Converts to or from the layout of a key-value cache, (batch, head, position, feature)."""
    return shapes.swap_axes(x, 1, 2)


def from_input(x: Value, heads: int) -> Value:
    """Converts an operator's input, which is (batch, position, hidden) or laid out as a cache."""
    return split(x, heads) if rank(x) == 3 else transpose(x)


def cache_length(past: Value | None) -> Dim:
    return 0 if past is None else shape(past)[-2]


def after_cache(past: Value | None, x: Value) -> Value:
    """Concatenates the cache `past`, if there is one, and `x` along the position axis."""
    if past is None:
        return x
    batch, _, heads, features = shape(x)
    past = sizes.conform(past, (batch, heads, shape(past)[2], features), "the cache")
    return transpose(shapes.concat([past, transpose(x)], 2))


def additive_mask(visible: Value, score_dtype: str, fill: float = -math.inf) -> Value:
    """Turns a boolean mask into a term for the scores: 0 where `visible`, and else `fill`."""
    return P.where(visible, P.cast(0, score_dtype), fill)


def attend(
    query: Value,
    key: Value,
    value: Value,
    masks: Sequence[Value] = (),
    *,
    scale: float | None = None,
    causal_offset: Dim | None = None,
    softcap: float = 0.0,
    sinks: Value | None = None,
) -> Value:
    """Computes attention, as one flash attention operator unless it has a `softcap` or `sinks`.

    `masks` are added to the scores, and broadcast to (batch, head, query, key). With a
    `causal_offset`, query i sees the keys up to i + `causal_offset`. `sinks` has one score for each
    head, which takes a share of the softmax but contributes no value.
    """
    (batch, queries, heads, features), (_, keys, groups, _) = shape(query), shape(key)
    if not is_static((heads, groups, features)):
        raise Unsupported("with a number or size of heads that is known only at run time")
    sizes.quotient(heads, groups, "the number of query heads")
    key = sizes.conform(key, (batch, keys, groups, features), "the keys")
    value = sizes.conform(value, (batch, keys, groups, shape(value)[3]), "the values")
    result_dtype, working = dtype(query), working_dtype(dtype(query))
    scale, scores_shape = scale or features**-0.5, (batch, heads, queries, keys)
    fused = not softcap and sinks is None
    causal = fused and causal_offset is not None and sizes.equal(causal_offset, 0)
    terms = [P.cast(sizes.align(m, scores_shape, "a mask"), working) for m in masks]
    if causal_offset is not None and not causal:
        last = P.add(shapes.iota(queries, 1), causal_offset)
        terms.append(additive_mask(P.le(shapes.iota(keys), last), working))
    mask = functools.reduce(P.add, terms) if terms else None
    mask = mask if mask is None else shapes.reshape(mask, (*[1] * (4 - rank(mask)), *shape(mask)))
    query, key, value = (P.cast(x, working) for x in (query, key, value))
    if fused:
        qkv = query, key, value
        y = fused_attention(*qkv, mask, scale=scale, causal=causal, zero_empty_rows=True)
        return P.cast(y, result_dtype)
    kv_head = P.floor_div(shapes.iota(heads), heads // groups)
    key, value = (transpose(indexing.lookup(x, kv_head, 2)) for x in (key, value))
    scores = P.mul(linalg.matmul(transpose(query), shapes.swap_axes(key, 2, 3)), scale)
    scores = P.mul(R.tanh(P.div(scores, softcap)), softcap) if softcap else scores
    scores = scores if mask is None else P.add(scores, mask)
    if sinks is not None:
        sinks = along(sizes.conform(P.cast(sinks, working), [heads], "the sinks"), 1, 4)
        scores = shapes.concat([scores, shapes.broadcast_to(sinks, (batch, heads, queries, 1))], 3)
    weights = shapes.narrow(R.nn.softmax(scores, 3), 3, 0, keys)
    return P.cast(transpose(linalg.matmul(weights, value)), result_dtype)
