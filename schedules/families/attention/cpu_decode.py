"""Attention on a CPU for single queries, as in LLM decoding, or those left over from whole vectors.

Vectors along the queries would be nearly empty, so here they run along the features. Keys and
values are read in place.
"""

import math
import operator
from functools import partial

from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.attention import semantics

_KEYS = 64  # per block


def _read_mask(kernel: CpuKernel, item: Dim, head: Dim, row: Dim, key: Dim) -> Vector:
    """A mask of rank 5 is (batch, head, panel, key, query). One of rank 4 serves all queries."""
    sizes = type_shape(kernel.call.args[3].ty)
    place = (ix.div(row, sizes[4]), key, ix.mod(row, sizes[4])) if len(sizes) == 5 else (0, key)
    return semantics.read_mask(kernel, item, head, *place)


def attend(kernel: CpuKernel, lanes: int, item: Dim, head: Dim, row: Dim) -> None:
    e, attrs, (query, key, value, *masks) = kernel.e, kernel.call.attrs, kernel.call.args
    (_, keys, _, key_size), features = type_shape(key.ty), kernel.shape[3]
    key_head, value_head = (e.let(semantics.kv_head(kernel.call, x, head)) for x in (key, value))
    zero, hidden, scale = (vec.number(x, kernel.dtype) for x in (0, -math.inf, attrs["scale"]))
    scaled, output, scores = (e.local("held", kernel.dtype, n) for n in (key_size, features, _KEYS))
    peak, total = e.register(hidden, "peak"), e.register(zero, "total")

    def load_query(at: Coord) -> None:
        e.put(scaled, at, kernel.read(query, (item, row, head, at)) * scale)

    e.for_lanes(key_size, lanes, load_query)
    e.for_lanes(features, lanes, lambda at: e.put(output, at, zero))

    def score(number: Dim) -> Vector:
        def term(at: Coord) -> Vector:
            return e.get(scaled, at) * kernel.read(key, (item, number, key_head, at))

        result = e.reduce(key_size, lanes, zero, operator.add, term)
        if not masks:
            return result
        mask = _read_mask(kernel, item, head, row, number)
        return semantics.masked(kernel.call, result, mask)

    def weigh(shift: Vector, at: Coord) -> Vector:
        exponential = semantics.shifted_exp(e, e.get(scores, at), shift)
        e.put(scores, at, semantics.factor(kernel.call, exponential))
        return exponential

    def add(number: Dim, factor: Vector, at: Coord) -> None:
        values = kernel.read(value, (item, number, value_head, at))
        e.put(output, at, values * factor + e.get(output, at))

    visible = ix.min(keys, row + 1) if attrs["causal"] else keys
    with e.range(ix.ceil_div(visible, _KEYS), "block") as block:
        start = e.let(ix.mul(block, _KEYS), "first_key")
        count = e.let(ix.min(visible - start, _KEYS), "keys")
        e.for_lanes(_KEYS, lanes, lambda at: e.put(scores, at, hidden))
        with e.range(count, "key") as n:
            e.put(scores, n, score(ix.add(start, n)))
        before = e.keep(peak.get())
        block_peak = e.reduce(_KEYS, lanes, hidden, vec.larger, partial(e.get, scores))
        peak.set(vec.larger(block_peak, before))
        shift = e.keep(semantics.safe_shift(peak.get()))
        decay = semantics.shifted_exp(e, before, shift)
        block_total = e.reduce(_KEYS, lanes, zero, operator.add, partial(weigh, shift))
        total.set(total.get() * decay + block_total)
        decay = e.keep(semantics.factor(kernel.call, decay))
        e.for_lanes(features, lanes, lambda at: e.put(output, at, e.get(output, at) * decay))
        with e.range(count, "key") as n:
            e.for_lanes(features, lanes, partial(add, ix.add(start, n), e.keep(e.get(scores, n))))

    inverse = e.keep(semantics.normalizer(kernel.call, total.get()))

    def store(at: Coord) -> None:
        kernel.write(Index(kernel.shape, (item, row, head, at)), e.get(output, at) * inverse)

    e.for_lanes(features, lanes, store)
