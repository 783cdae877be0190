"""Attention for one or two queries, as when text is generated a token at a time.

Queries along the lanes would leave nearly all of those idle, so here the features lie along them,
and keys and values are read where they are.
"""

from __future__ import annotations

import math
import operator
from functools import partial

from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import functions
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.attention import semantics

FEW_QUERIES = 2
_KEYS = 64  # to a block


def read_mask(kernel: CpuKernel, item: Dim, head: Dim, place: tuple[Dim, Dim, Coord]) -> Vector:
    """At a (panel, key, query). One of rank 5 is packed in that order; rank 4 is one for all."""
    mask = kernel.call.args[3]
    shape = type_shape(mask.ty)
    coords = zip((item, head, *(place if len(shape) == 5 else (0, place[1]))), shape, strict=True)
    return kernel.read(mask, [0 if is_one(n) else c for c, n in coords])


def _attend(kernel: CpuKernel, lanes: int, item: Dim, head: Dim, row: Dim) -> None:
    e, attrs, (query, key, value, *masks) = kernel.e, kernel.call.attrs, kernel.call.args
    (_, keys, _, depth), (_, _, heads, features) = type_shape(key.ty), kernel.shape
    key_head, value_head = (
        e.let(ix.div(head, ix.div(heads, type_shape(x.ty)[2]))) for x in (key, value)
    )
    zero, hidden, scale = (vec.number(x, kernel.dtype) for x in (0, -math.inf, attrs["scale"]))
    scaled, totals, scores = (e.local("held", kernel.dtype, n) for n in (depth, features, _KEYS))
    peak, total = e.register(hidden, "peak"), e.register(zero, "total")
    e.for_lanes(
        depth,
        lanes,
        lambda at: e.put(scaled, at, kernel.read(query, (item, row, head, at)) * scale),
    )
    e.for_lanes(features, lanes, lambda at: e.put(totals, at, zero))

    def score(number: Dim) -> Vector:
        def term(at: Coord) -> Vector:
            return e.get(scaled, at) * kernel.read(key, (item, number, key_head, at))

        result = e.reduce(depth, lanes, zero, operator.add, term)
        if not masks:
            return result
        mask = read_mask(kernel, item, head, (0, number, row))
        return semantics.masked(kernel.call, result, mask)

    def weight(shift: Vector, at: Coord) -> Vector:
        exponential = e.keep(functions.exp_of_negative(e, e.keep(e.get(scores, at) - shift)))
        e.put(scores, at, semantics.factor(kernel.call, exponential))
        return exponential

    def add(number: Dim, factor: Vector, at: Coord) -> None:
        e.put(
            totals,
            at,
            kernel.read(value, (item, number, value_head, at)) * factor + e.get(totals, at),
        )

    visible = ix.min(keys, row + 1) if attrs["causal"] else keys
    with e.range(ix.ceil_div(visible, _KEYS), "block") as block:
        start = e.let(ix.mul(block, _KEYS), "first_key")
        count = e.let(ix.min(visible - start, _KEYS), "keys")
        e.for_lanes(_KEYS, lanes, lambda at: e.put(scores, at, hidden))
        with e.range(count, "key") as n:
            e.put(scores, n, score(ix.add(start, n)))
        before = e.keep(peak.get())
        peak.set(
            vec.larger(e.reduce(_KEYS, lanes, hidden, vec.larger, partial(e.get, scores)), before)
        )
        # A query that has seen only minus infinity so far must not subtract it from itself.
        shift = e.keep(vec.select(vec.equal(peak.get(), -math.inf), 0, peak.get()))
        decay = e.keep(functions.exp_of_negative(e, e.keep(before - shift)), "decay")
        total.set(
            total.get() * decay + e.reduce(_KEYS, lanes, zero, operator.add, partial(weight, shift))
        )
        decay = e.keep(semantics.factor(kernel.call, decay))
        e.for_lanes(features, lanes, lambda at: e.put(totals, at, e.get(totals, at) * decay))
        with e.range(count, "key") as n:
            e.for_lanes(features, lanes, partial(add, ix.add(start, n), e.keep(e.get(scores, n))))

    inverse = e.keep(semantics.normalizer(kernel.call, total.get()))

    def store(at: Coord) -> None:
        kernel.write(Index(kernel.shape, (item, row, head, at)), e.get(totals, at) * inverse)

    e.for_lanes(features, lanes, store)


def emit(kernel: CpuKernel, lanes: int) -> None:
    batch, queries, heads, _ = kernel.shape
    with kernel.e.range(numel((batch, heads, queries)), "task", parallel=True) as task:
        _attend(
            kernel, lanes, *(kernel.e.let(c) for c in ix.unravel(task, (batch, heads, queries)))
        )
