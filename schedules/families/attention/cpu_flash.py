"""Flash attention on a CPU. An online softmax keeps the scores of only one block of keys.

Vectors run along the queries, so both GEMMs broadcast single elements of the keys and values as
those are stored. The softmax then needs no reduction across lanes, and no mask for a tail.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.register_tile import RowTiles, Tile
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.families.attention.cpu_staging import Staging, Task

_LARGEST_SCORE = 1e38
# Keys whose exponentials are computed as one long vector. That interleaves their instructions,
# which a CPU could not overlap by itself.
KEY_GROUP = 4


class FlashAttention(Staging):
    def _weights(self) -> tirx.Buffer:
        """Returns the array that receives the exponentials of a block's scores."""
        return self.scores

    def _scaled(self, score: Vector) -> Vector:
        return score

    def attend(self, task: Task, following: Task) -> None:
        """Emits a task. It prefetches the first operands of the one that is likely to follow it."""
        e, plan, count = self.e, self.plan, self.e.let(task.end - task.first, "queries")
        self.start(task)
        self.scores = e.local("scores", self.kernel.dtype, (self.height + KEY_GROUP) * self.width)
        self.weights = self._weights()
        visible, skipped = self._visible(self.end), e.let(self._blocks_before(self.first))
        with e.range(ix.add(ix.ceil_div(visible, plan.keys), -skipped), "block") as key_block:
            start = e.let(ix.mul(ix.add(key_block, skipped), plan.keys), "first_key")
            loaded = e.let(ix.min(visible - start, plan.keys), "keys")
            self._load_block(start, loaded)
            prefetch = self.prefetcher(start + plan.keys, visible, following)
            with e.range(ix.ceil_div(count, self.width), "panel") as panel:
                end = ix.min(ix.mul(panel + 1, self.width), count) + self.first
                keys = e.let(ix.min(self._visible(end) - start, plan.keys), "keys")
                keys = self._skip_masked_keys(panel, start, keys)
                with e.when(ix.expr(keys) > 0):
                    slots = [self._slot(panel, 1, 0, column) for column in self.columns]
                    before = [e.keep(e.get(self.peaks, slot)) for slot in slots]
                    self._score(panel, start, keys, loaded, partial(prefetch, panel))
                    self._accumulate(panel, keys, self._softmax(slots, keys, before))
        self.finish()

    def _blocks_before(self, query: Dim) -> Dim:
        """Returns how many first blocks of keys are hidden from this query and all later ones."""
        return 0

    def _visible(self, end: Dim) -> Dim:
        """Returns how many keys are computed for the queries before `end`."""
        if not self.attrs["causal"]:
            return self.keys
        step = self.plan.horizon
        return ix.min(self.keys, ix.mul(ix.ceil_div(end, step), step))

    def _score(
        self, panel: Dim, start: Dim, keys: Dim, loaded: Dim, prefetch: Callable[[Dim], None]
    ) -> None:
        """Computes a block's masked scores, and raises the panel's peaks to them.

        A tile's rows past `keys` cannot change a peak: they are hidden, or repeat the last key.
        """
        e, plan = self.e, self.plan
        with e.range(ix.ceil_div(keys, plan.key_rows), "tile") as n:
            prefetch(n)
            top = e.let(ix.mul(n, plan.key_rows), "top")
            tile = Tile(e, plan.key_rows, plan.vectors, plan.lanes, lambda *_: self.constant(0))
            tile.accumulate(
                self.steps,
                lambda row, k: e.get(self.key_block, ix.add(ix.mul(top + row, self.steps), k)),
                lambda k, column: e.get(self.scaled, self._slot(panel, self.steps, k, column)),
                self.multiply_add,
            )
            self._store_scores(tile, panel, start, top, loaded)

    def _store_scores(self, tile: Tile, panel: Dim, start: Dim, top: Dim, loaded: Dim) -> None:
        """Masks and stores a tile, whose first key is number `top` of the block at `start`."""
        e, plan, first_query = self.e, self.plan, ix.add(self.first, ix.mul(panel, self.width))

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
        place = (number, key, column) if self.kernel.call.args[3].ty.ndim == 5 else (0, key)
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
