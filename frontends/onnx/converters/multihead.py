"""What the attention operators share. Tensors here are (batch, position, head, feature)."""

from __future__ import annotations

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


def split(x: Value, count: int) -> Value:
    """(batch, position, hidden) as heads."""
    batch, length, hidden = shape(x)
    return shapes.reshape(
        x, (batch, length, count, sizes.quotient(hidden, count, "the hidden size"))
    )


def merge(x: Value) -> Value:
    batch, length, count, depth = shape(x)
    return shapes.reshape(x, (batch, length, count * depth))


def swapped(x: Value) -> Value:
    """To or from (batch, head, position, feature), in which caches are kept."""
    return shapes.swap_axes(x, 1, 2)


def cached(past: Value | None) -> Dim:
    """The number of positions in a cache."""
    return 0 if past is None else shape(past)[-2]


def after(past: Value | None, x: Value) -> Value:
    """`x` behind the positions in a cache."""
    if past is None:
        return x
    batch, _, count, depth = shape(x)
    past = sizes.conform(past, (batch, count, shape(past)[2], depth), "the cache")
    return swapped(shapes.concat([past, swapped(x)], 2))


def hiding(visible: Value, of: str, fill: float = -math.inf) -> Value:
    """A term for the scores, from whether each key may be seen."""
    return P.where(visible, P.cast(0, of), fill)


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
    """`masks` are added to the scores, and broadcast to (batch, head, query, key).

    With a `causal_offset`, query i sees the keys up to i plus it. `sinks` has a score for each
    head, which takes a share of the softmax and contributes nothing.
    """
    (batch, queries, count, depth), (_, keys, groups, _) = shape(query), shape(key)
    if not is_static((count, groups, depth)):
        raise Unsupported("with a number or size of heads that is known only at run time")
    sizes.quotient(count, groups, "the number of query heads")
    key = sizes.conform(key, (batch, keys, groups, depth), "the keys")
    value = sizes.conform(value, (batch, keys, groups, shape(value)[3]), "the values")
    of, real, scale = dtype(query), working_dtype(dtype(query)), scale or depth**-0.5
    fused = not softcap and sinks is None
    causal = fused and causal_offset is not None and sizes.equal(causal_offset, 0)
    terms = [P.cast(sizes.onto(m, (batch, count, queries, keys), "a mask"), real) for m in masks]
    if causal_offset is not None and not causal:
        last = P.add(shapes.iota(queries, 1), causal_offset)
        terms.append(hiding(P.le(shapes.iota(keys), last), real))
    mask = functools.reduce(P.add, terms) if terms else None
    mask = mask if mask is None else shapes.reshape(mask, (*[1] * (4 - rank(mask)), *shape(mask)))
    query, key, value = (P.cast(x, real) for x in (query, key, value))
    if fused:
        y = fused_attention(
            query, key, value, mask, scale=scale, causal=causal, zero_empty_rows=True
        )
        return P.cast(y, of)
    owner = P.floor_div(shapes.iota(count), count // groups)
    key, value = (swapped(indexing.lookup(x, owner, 2)) for x in (key, value))
    scores = P.mul(linalg.matmul(swapped(query), shapes.swap_axes(key, 2, 3)), scale)
    scores = P.mul(R.tanh(P.div(scores, softcap)), softcap) if softcap else scores
    scores = scores if mask is None else P.add(scores, mask)
    if sinks is not None:
        sinks = along(sizes.conform(P.cast(sinks, real), [count], "the sinks"), 1, 4)
        scores = shapes.concat([scores, shapes.broadcast_to(sinks, (batch, count, queries, 1))], 3)
    weights = shapes.narrow(R.nn.softmax(scores, 3), 3, 0, keys)
    return P.cast(swapped(linalg.matmul(weights, value)), of)


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool, width: int = 0) -> Value:
    """Rotary embedding of the first `width` features. The tables are (batch, position, angle)."""
    batch, length, count, depth = shape(x)
    width = width or 2 * shape(cos)[-1]
    half = sizes.quotient(width, 2, "the number of rotated features")
    sizes.require_at_most(width, depth, "more features are rotated than a head has")
    cos, sin = (
        shapes.unsqueeze(sizes.onto(P.widen(table), (batch, length, half), "a rotary table"), -2)
        for table in (cos, sin)
    )
    turned, rest = shapes.split(P.widen(x), 3, [width, depth - width])
    if interleaved:
        pairs = shapes.reshape(turned, (batch, length, count, half, 2))
        a, b = (shapes.select(pairs, 4, i) for i in (0, 1))
    else:
        a, b = shapes.split(turned, 3, [half, half])
    parts = [P.sub(P.mul(a, cos), P.mul(b, sin)), P.add(P.mul(a, sin), P.mul(b, cos))]
    if interleaved:
        parts = [shapes.reshape(shapes.stack(parts, 4), shape(turned))]
    return P.cast(shapes.concat([*parts, rest], 3), dtype(x))
