"""Attention on a CPU for single queries, as in LLM decoding, or those left over from whole vectors.

Vectors along the queries would be nearly empty, so here they run along the features. Keys and
values are read in place.
"""

import math
import operator
from collections.abc import Callable
from functools import partial

from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.attention import semantics

_KEYS = 64  # per block
# Splits order the sums, so they depend on the sizes alone.
_TASKS, _SHORTEST_SPLIT = 32, 128


def _read_mask(kernel: CpuKernel, item: Dim, head: Dim, row: Dim, key: Dim) -> Vector:
    """A mask of rank 5 is (batch, head, panel, key, query). One of rank 4 serves all queries."""
    sizes = type_shape(kernel.call.args[3].ty)
    place = (ix.div(row, sizes[4]), key, ix.mod(row, sizes[4])) if len(sizes) == 5 else (0, key)
    return semantics.read_mask(kernel, item, head, *place)


class Decoder:
    """Computes single queries. If they are too few for the threads, their keys are split.

    The result of each split waits in `partials`, as its output, its peak and its denominator.
    """

    def __init__(self, kernel: CpuKernel, lanes: int, together: Dim) -> None:
        self.kernel, self.e, self.lanes = kernel, kernel.e, lanes
        self.keys, self.features = type_shape(kernel.call.args[1].ty)[1], kernel.shape[3]
        self.zero, self.hidden = (vec.number(x, kernel.dtype) for x in (0, -math.inf))
        self.splits: Dim = 1
        if not isinstance(together, int) or not together:
            # Any queries that are computed `together` give the threads work already.
            rows = ix.max(numel(kernel.shape[:3]) + together * _TASKS, 1)
            splits = ix.min(ix.div(self.keys, _SHORTEST_SPLIT), ix.ceil_div(_TASKS, rows))
            self.splits = self.e.let(ix.max(splits, 1), "splits")
        if not is_one(self.splits):
            self.stride = self.features + 16  # no two threads write to one cache line
            self.partials = self.e.local("partials", kernel.dtype, 2 * _TASKS * self.stride)

    def attend(self, item: Dim, head: Dim, row: Dim, split: Dim) -> None:
        e, (_, queries, heads, _) = self.e, self.kernel.shape
        length = e.let(ix.ceil_div(self.keys, self.splits), "length")
        visible = ix.min(self.keys, row + 1) if self.kernel.call.attrs["causal"] else self.keys
        self._reset()
        first = e.let(ix.mul(split, length), "first_key")
        self._add_keys((item, head, row), first, e.let(ix.min(first + length, visible), "end"))
        if is_one(self.splits):
            self._store(item, head, row)
            return
        with e.when(ix.expr(self.splits) > 1):
            slot = e.let(self._slot(ix.ravel((item, head, row), (0, heads, queries)), split))
            self._for_features(lambda at: e.put(self.partials, ix.add(at, slot), self._output(at)))
            e.put(self.partials, slot + self.features, self.peak.get())
            e.put(self.partials, slot + self.features + 1, self.total.get())
        if not isinstance(self.splits, int):
            with e.otherwise():
                self._store(item, head, row)

    def merge(self) -> None:
        """Combines the splits of each query, in order. It is emitted after the parallel loop."""
        e, (batch, queries, heads, _) = self.e, self.kernel.shape
        if is_one(self.splits):
            return
        with e.when(ix.expr(self.splits) > 1), e.range(batch * heads * queries, "query") as query:
            self._reset()
            with e.rolled([self.splits], "split") as (split,):
                slot = e.let(self._slot(query, split))
                peak, total = (
                    e.keep(e.get(self.partials, slot + self.features + n)) for n in (0, 1)
                )
                weight = semantics.shifted_exp(e, peak, self._raise_peak(peak))
                self.total.set(self.total.get() + total * weight)
                self._add(self._factor(weight), lambda at: e.get(self.partials, ix.add(at, slot)))
            self._store(*ix.unravel(query, (batch, heads, queries)))

    def _slot(self, query: Dim, split: Dim) -> Dim:
        return ix.mul(ix.add(ix.mul(query, self.splits), split), self.stride)

    def _for_features(self, body: Callable[[Coord], None]) -> None:
        self.e.for_lanes(self.features, self.lanes, body)

    def _output(self, at: Coord) -> Vector:
        return self.e.get(self.output, at)

    def _factor(self, exponential: Vector) -> Vector:
        return self.e.keep(semantics.factor(self.kernel.call, exponential))

    def _reset(self) -> None:
        e = self.e
        self.output = e.local("output", self.kernel.dtype, self.features)
        self.peak, self.total = e.register(self.hidden, "peak"), e.register(self.zero, "total")
        self._for_features(lambda at: e.put(self.output, at, self.zero))

    def _raise_peak(self, peak: Vector) -> Vector:
        """Rescales the sums so far for a new peak, and returns what to subtract from scores."""
        e, before = self.e, self.e.keep(self.peak.get())
        self.peak.set(vec.larger(peak, before))
        shift = e.keep(semantics.safe_shift(self.peak.get()))
        decay = semantics.shifted_exp(e, before, shift)
        self.total.set(self.total.get() * decay)
        factor = self._factor(decay)
        self._for_features(lambda at: e.put(self.output, at, self._output(at) * factor))
        return shift

    def _add(self, factor: Vector, values: Callable[[Coord], Vector]) -> None:
        self._for_features(
            lambda at: self.e.put(self.output, at, values(at) * factor + self._output(at))
        )

    def _add_keys(self, place: tuple[Dim, Dim, Dim], first: Dim, end: Dim) -> None:
        e, kernel, lanes, (item, head, row) = self.e, self.kernel, self.lanes, place
        query, key, value, *masks = kernel.call.args
        key_size, scale = (
            type_shape(key.ty)[3],
            vec.number(kernel.call.attrs["scale"], kernel.dtype),
        )
        key_head, value_head = (
            e.let(semantics.kv_head(kernel.call, x, head)) for x in (key, value)
        )
        scaled, scores = (e.local("held", kernel.dtype, n) for n in (key_size, _KEYS))

        def load_query(at: Coord) -> None:
            e.put(scaled, at, kernel.read(query, (item, row, head, at)) * scale)

        def score(number: Dim) -> Vector:
            def term(at: Coord) -> Vector:
                return e.get(scaled, at) * kernel.read(key, (item, number, key_head, at))

            result = e.reduce(key_size, lanes, self.zero, operator.add, term)
            if not masks:
                return result
            return semantics.masked(kernel.call, result, _read_mask(kernel, *place, number))

        def weigh(shift: Vector, at: Coord) -> Vector:
            exponential = semantics.shifted_exp(e, e.get(scores, at), shift)
            e.put(scores, at, self._factor(exponential))
            return exponential

        e.for_lanes(key_size, lanes, load_query)
        with e.range(ix.ceil_div(ix.max(end - first, 0), _KEYS), "block") as block:
            start = e.let(first + ix.mul(block, _KEYS), "start")
            count = e.let(ix.min(end - start, _KEYS), "keys")
            e.for_lanes(_KEYS, lanes, lambda at: e.put(scores, at, self.hidden))
            with e.rolled([count], "key") as (n,):
                e.put(scores, n, score(ix.add(start, n)))
            peak = e.reduce(_KEYS, lanes, self.hidden, vec.larger, partial(e.get, scores))
            shift = self._raise_peak(peak)
            total = e.reduce(
                _KEYS, lanes, self.zero, operator.add, partial(weigh, shift), rolled=True
            )
            self.total.set(self.total.get() + total)
            with e.rolled([count], "key") as (n,):
                weight = e.keep(e.get(scores, n))
                self._add(weight, lambda at: kernel.read(value, (item, start + n, value_head, at)))

    def _store(self, item: Dim, head: Dim, row: Dim) -> None:
        kernel = self.kernel
        inverse = self.e.keep(semantics.normalizer(kernel.call, self.total.get()))

        def store(at: Coord) -> None:
            kernel.write(Index(kernel.shape, (item, row, head, at)), self._output(at) * inverse)

        self._for_features(store)
