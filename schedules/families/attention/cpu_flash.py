"""Flash attention on a CPU. An online softmax keeps the scores of only one block of keys.

Vectors run along the queries, so both GEMMs broadcast single elements of the keys and values as
those are stored. The softmax then needs no reduction across lanes, and no mask for a tail.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import numpy as np
from tvm import tirx

from tessera_tvm.ir.types import Dim, Value, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.register_tile import RowTiles, Tile
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.plan import Plan

_LARGEST_SCORE = 1e38
# Keys whose exponentials are computed as one long vector. That interleaves their instructions,
# which a CPU could not overlap by itself.
KEY_GROUP = 4


@dataclass(frozen=True)
class AttentionPlan(Plan):
    lanes: int
    vectors: int  # of queries per panel
    panels: int  # per task; they share each block of keys and values
    key_rows: int  # the height of the register tile that computes scores
    value_rows: int  # the height of the register tile that accumulates the output
    keys: int  # per block
    dot: str = ""  # the name of the micro-kernel

    PLAIN: ClassVar = dict.fromkeys(("panels", "key_rows", "value_rows", "keys"), 1)


class FlashAttention:
    def __init__(self, kernel: CpuKernel, plan: AttentionPlan) -> None:
        self.kernel, self.e, self.plan, self.attrs = kernel, kernel.e, plan, kernel.call.attrs
        self.query, self.key, self.value, *masks = kernel.call.args
        self.mask = masks[0] if masks else None
        self.features = kernel.shape[3]
        _, self.keys, _, self.key_size = type_shape(self.key.ty)
        self.width = plan.vectors * plan.lanes
        self.columns = [ix.Lanes(v * plan.lanes, plan.lanes) for v in range(plan.vectors)]
        micro = microkernels.BY_NAME[plan.dot]
        self.multiply_add, self.group = micro.import_into(self.e, plan.lanes), micro.k
        self.steps = self.key_size // self.group
        # An odd number of cache lines, so that a column of values spreads over all the cache sets.
        line = LINE_BYTES // (8 if kernel.dtype == "float64" else 4)
        self.value_stride = (ix.ceil_div(self.features, line) | 1) * line
        self.operand_dtype = "int32" if self.group > 1 else kernel.dtype

    def _weights(self) -> tirx.Buffer:
        """Returns the array that receives the exponentials of a block's scores."""
        return self.scores

    def _query_steps(self, features: list[Vector]) -> list[Vector]:
        return [x * self.constant(self.attrs["scale"]) for x in features]

    def _scaled(self, score: Vector) -> Vector:
        return score

    def constant(self, value: float) -> Vector:
        return vec.splat(vec.number(value, self.kernel.dtype), self.plan.lanes)

    def attend(self, item: Dim, head: Dim, first: Dim, count: Dim) -> None:
        """Emits one task, which computes `count` queries of a head, starting at `first`."""
        e, plan, dtype = self.e, self.plan, self.kernel.dtype
        self.item, self.head, self.first, self.end = item, head, first, e.let(first + count, "end")
        span, height = (
            plan.panels * self.width,
            ix.ceil_div(plan.keys, plan.key_rows) * plan.key_rows,
        )
        # `scaled` and `output` are (panel, feature, query); the statistics (panel, query).
        self.scaled = e.local("queries", self.operand_dtype, span * self.steps)
        self.output = e.local("output", dtype, span * self.features)
        self.peaks = e.local("peaks", dtype, span)
        self.denominators = e.local("denominators", dtype, span)
        self.key_block = e.local("keys", self.operand_dtype, height * self.steps)
        self.value_block = e.local("values", self.operand_dtype, height * self.value_stride)
        self.scores = e.local("scores", dtype, (height + KEY_GROUP) * self.width)
        self.weights = self._weights()
        self.largest = e.register(vec.splat(vec.number(0, "int32"), plan.lanes), "largest")

        self._for_vectors(count, self._load_queries, whole_panels=True)
        visible = self._visible(self.end)
        with e.range(ix.ceil_div(visible, plan.keys), "block") as key_block:
            start = e.let(ix.mul(key_block, plan.keys), "first_key")
            loaded = e.let(ix.min(visible - start, plan.keys), "keys")
            self._load_block(start, loaded)
            with e.range(ix.ceil_div(count, self.width), "panel") as panel:
                end = ix.min(ix.mul(panel + 1, self.width), count) + self.first
                keys = e.let(ix.min(self._visible(end) - start, plan.keys), "keys")
                keys = self._skip_masked_keys(panel, start, keys)
                with e.when(ix.expr(keys) > 0):
                    slots = [self._slot(panel, 1, 0, column) for column in self.columns]
                    before = [e.keep(e.get(self.peaks, slot)) for slot in slots]
                    self._score(panel, start, keys, loaded)
                    self._accumulate(panel, keys, self._softmax(slots, keys, before))
        self._for_vectors(count, self._store_results, whole_panels=False)

    def _read(self, tensor: Value, place: tuple[Coord, ...]) -> Vector:
        """Reads a query, key or value. With a mask, it tracks the `largest` magnitude so far."""
        features = self.kernel.read(tensor, place)
        if self.mask is not None:
            whole = vec.pad_lanes(vec.cast(features, "float32"), self.plan.lanes)
            self.largest.set(vec.larger(self.e.keep(vec.magnitude(whole)), self.largest.get()))
        return features

    def _visible(self, end: Dim) -> Dim:
        """Returns how many keys the queries before `end` can see."""
        return ix.min(self.keys, end) if self.attrs["causal"] else self.keys

    def _for_vectors(self, count: Dim, body: Callable[..., None], whole_panels: bool) -> None:
        """Runs `body(panel, column, first_query)` for each vector of the task's queries."""
        e, lanes, vectors = self.e, self.plan.lanes, self.plan.vectors
        total = ix.mul(ix.ceil_div(count, self.width), vectors)
        with e.range(total if whole_panels else ix.ceil_div(count, lanes), "vector") as n:
            start = e.let(ix.add(self.first, ix.mul(n, lanes)), "query")
            column = ix.Lanes(e.let(ix.mul(ix.mod(n, vectors), lanes)), lanes)
            body(e.let(ix.div(n, vectors), "panel"), column, start)

    def _slot(self, panel: Dim, height: int, row: Dim, column: Coord) -> Coord:
        """Returns an offset in an array that is laid out as (panel, `height` rows, query)."""
        return ix.add(column, ix.mul(ix.add(ix.mul(panel, height), row), self.width))

    def _load_queries(self, panel: Dim, column: Coord, start: Dim) -> None:
        e, lanes = self.e, self.plan.lanes
        rows = [e.let(ix.min(ix.add(start, n), self.end - 1), "row") for n in range(lanes)]

        def transpose(at: Coord) -> None:
            count, first = ix.lane_count(at), ix.first(at)
            block = [self._read(self.query, (self.item, row, self.head, at)) for row in rows]
            widened = [vec.pad_lanes(vec.splat(x, count), lanes) for x in block]
            for n, vector in enumerate(self._query_steps(e.transpose(widened)[:count])):
                step = ix.add(ix.div(first, self.group), n)
                e.put(self.scaled, self._slot(panel, self.steps, step, column), vector)

        e.for_lanes(self.key_size, lanes, transpose)
        e.put(self.peaks, self._slot(panel, 1, 0, column), self.constant(-math.inf))
        e.put(self.denominators, self._slot(panel, 1, 0, column), self.constant(0))
        with e.range(self.features, "feature") as feature:
            e.put(self.output, self._slot(panel, self.features, feature, column), self.constant(0))

    def _load_block(self, start: Dim, count: Dim) -> None:
        """Copies keys and values to the stack, and repeats the last to fill a register tile."""
        e, rows = self.e, self.plan.key_rows

        def copy(
            tensor: Value, place: tuple[Dim, ...], block: tirx.Buffer, row: Dim, at: Coord
        ) -> None:
            e.put(block, ix.add(at, row), self._read(tensor, (*place, at)))

        blocks = (
            (self.key, self.key_block, self.steps),
            (self.value, self.value_block, self.value_stride),
        )
        for tensor, block, stride in blocks:
            length = type_shape(tensor.ty)[3]
            head = e.let(semantics.kv_head(self.kernel.call, tensor, self.head), "head")
            with e.range(ix.mul(ix.ceil_div(count, rows), rows), "key") as n:
                place = (self.item, e.let(ix.add(start, ix.min(n, count - 1)), "key"), head)
                copy_row = partial(copy, tensor, place, block, ix.mul(n, stride))
                e.for_lanes(length, self.plan.lanes, copy_row)

    def _score(self, panel: Dim, start: Dim, keys: Dim, loaded: Dim) -> None:
        """Computes a block's masked scores, and raises the panel's peaks to them.

        A tile's rows past `keys` cannot change a peak: they are hidden, or repeat the last key.
        """
        e, plan = self.e, self.plan
        first_query = ix.add(self.first, ix.mul(panel, self.width))
        with e.range(ix.ceil_div(keys, plan.key_rows), "tile") as n:
            top = e.let(ix.mul(n, plan.key_rows), "top")
            tile = Tile(e, plan.key_rows, plan.vectors, plan.lanes, lambda *_: self.constant(0))
            tile.accumulate(
                self.steps,
                lambda row, k: e.get(self.key_block, ix.add(ix.mul(top + row, self.steps), k)),
                lambda k, column: e.get(self.scaled, self._slot(panel, self.steps, k, column)),
                self.multiply_add,
            )

            def store(is_diagonal: bool) -> None:
                for position, column in enumerate(self.columns):
                    slot = self._slot(panel, 1, 0, column)
                    peak = e.get(self.peaks, slot)
                    for row, accs in enumerate(tile.accs):
                        key = start + ix.min(top + row, loaded - 1)
                        score = self._masked(self._scaled(accs[position].get()), panel, key, column)
                        if is_diagonal:
                            lane = vec.cast(ix.expr(column), "int32")
                            is_seen = lane >= vec.cast(ix.expr(key - first_query), "int32")
                            score = e.keep(vec.select(is_seen, score, -math.inf))
                        e.put(self.scores, self._slot(0, 0, top + row, column), score)
                        peak = e.keep(vec.larger(score, peak))
                    e.put(self.peaks, slot, peak)

            if not self.attrs["causal"]:
                store(is_diagonal=False)
                return
            with e.when(ix.expr(start + top + plan.key_rows - 1) > first_query):
                store(is_diagonal=True)
            with e.otherwise():
                store(is_diagonal=False)

    def _mask_at(self, panel: Dim, key: Dim, column: Coord) -> Vector:
        number = ix.add(ix.div(self.first, self.width), panel)
        place = (number, key, column) if self.mask.ty.ndim == 5 else (0, key)
        return semantics.read_mask(self.kernel, self.item, self.head, *place)

    def _skip_masked_keys(self, panel: Dim, start: Dim, keys: Dim) -> Dim:
        """Shortens a block by its last keys, as long as the mask hides them from the whole panel.

        This is exact only if all operands are finite, since minus infinity does not hide a score
        that is NaN, and a weight of zero does not hide an infinite value.
        """
        if self.mask is None:
            return keys
        e, call = self.e, self.kernel.call
        largest = e.keep(e.reduce_lanes(self.largest.get(), vec.larger))
        bound = math.sqrt(_LARGEST_SCORE / self.key_size / max(abs(self.attrs["scale"]), 1))
        is_finite = largest < vec.number(int(np.float32(bound).view(np.int32)), "int32")
        count = e.register(ix.expr(keys), "keys")
        remaining = e.register(vec.select(is_finite, ix.expr(keys), 0), "remaining")
        with e.loop_while(remaining.get() > 0):
            last = e.let(ix.add(start, count.get() - 1), "last")
            hidden = [semantics.hides(call, self._mask_at(panel, last, x)) for x in self.columns]
            seen = vec.select(reduce(vec.both, hidden), 0, vec.number(1, "int32"))
            is_hidden = e.keep(vec.equal(e.reduce_lanes(e.keep(seen), vec.larger), 0))
            count.set(count.get() - vec.cast(is_hidden, "int64"))
            remaining.set(vec.select(is_hidden, count.get(), 0))
        return e.let(count.get(), "keys")

    def _masked(self, score: Vector, panel: Dim, key: Dim, column: Coord) -> Vector:
        if self.mask is not None:
            score = semantics.masked(self.kernel.call, score, self._mask_at(panel, key, column))
        return self.e.keep(score)

    def _softmax(self, slots: list[Coord], keys: Dim, before: list[Vector]) -> list[Vector]:
        """Turns a block's scores into weights, and returns the decay of earlier blocks' output."""
        e, lanes, decays = self.e, self.plan.lanes, []
        for column, slot, old in zip(self.columns, slots, before, strict=True):
            shift = e.keep(semantics.safe_shift(e.keep(e.get(self.peaks, slot))))
            total = e.register(self.constant(0))
            for n in range(KEY_GROUP - 1):  # these complete the last group, with weights of zero
                e.put(self.scores, self._slot(0, 0, keys + n, column), self.constant(-math.inf))
            with e.range(ix.ceil_div(keys, KEY_GROUP), "group") as group:
                first = ix.mul(group, KEY_GROUP)
                places = (self._slot(0, 0, first + n, column) for n in range(KEY_GROUP))
                everything = list(range(KEY_GROUP * lanes))
                scores = vec.shuffle([e.get(self.scores, at) for at in places], everything)
                joined = semantics.shifted_exp(
                    e, scores, vec.shuffle([shift] * KEY_GROUP, everything)
                )
                weights = [
                    vec.shuffle([joined], everything[n : n + lanes]) for n in everything[::lanes]
                ]
                self._store_weights(group, column, [self._factor(x) for x in weights])
                total.set(total.get() + reduce(operator.add, weights))
            decay = semantics.shifted_exp(e, old, shift)
            e.put(self.denominators, slot, e.get(self.denominators, slot) * decay + total.get())
            decays.append(self._factor(decay))
        return decays

    def _factor(self, exponential: Vector) -> Vector:
        return self.e.keep(semantics.factor(self.kernel.call, exponential))

    def _store_weights(self, group: Dim, column: Coord, weights: list[Vector]) -> None:
        for n, weight in enumerate(weights):
            self.e.put(
                self.weights, self._slot(0, 0, ix.mul(group, len(weights)) + n, column), weight
            )

    def _accumulate(self, panel: Dim, keys: Dim, decays: list[Vector]) -> None:
        e, plan = self.e, self.plan
        tiles = RowTiles(self.features, plan.value_rows)
        factors = e.local("decays", self.kernel.dtype, self.width)  # spilled, to free registers
        for column, decay in zip(self.columns, decays, strict=True):
            e.put(factors, column, decay)
        with e.range(tiles.count, "tile") as n:
            top = e.let(tiles.start(n), "top")

            def slot(row: int, column: Coord) -> Coord:
                return self._slot(panel, self.features, top + row, column)

            def decayed(row: int, column: Coord) -> Vector:
                return e.get(self.output, slot(row, column)) * e.get(factors, column)

            def value(row: int, k: Dim) -> Vector:
                return e.get(self.value_block, ix.add(ix.mul(k, self.value_stride), top + row))

            def weights(k: Dim, column: Coord) -> Vector:
                return e.get(self.weights, self._slot(0, 0, k, column))

            def multiply(rows: int) -> None:
                tile = Tile(e, rows, plan.vectors, plan.lanes, decayed)
                tile.accumulate(ix.ceil_div(keys, self.group), value, weights, self.multiply_add)
                for row, column, total in tile.results():
                    e.put(self.output, slot(row, column), total)

            tiles.dispatch(e, n, multiply)

    def _store_results(self, panel: Dim, column: Coord, start: Dim) -> None:
        e, lanes = self.e, self.plan.lanes
        total = e.keep(e.get(self.denominators, self._slot(panel, 1, 0, column)))
        scale = e.keep(semantics.normalizer(self.kernel.call, total))
        staging = e.local("staging", self.kernel.dtype, lanes * lanes)

        def result(feature: Dim) -> Vector:
            at = self._slot(panel, self.features, feature, column)
            return e.keep(e.get(self.output, at) * scale)

        def transpose(at: Coord) -> None:
            count, first = ix.lane_count(at), ix.first(at)
            block = [result(ix.add(first, min(n, count - 1))) for n in range(lanes)]
            for n, vector in enumerate(e.transpose(block)):
                e.put(staging, ix.Lanes(n * lanes, lanes), vector)
            with e.range(ix.min(self.end - start, lanes), "row") as row:
                place = Index(self.kernel.shape, (self.item, ix.add(start, row), self.head, at))
                self.kernel.write(place, e.get(staging, ix.lanes_at(ix.mul(row, lanes), count)))

        e.for_lanes(self.features, lanes, transpose)
