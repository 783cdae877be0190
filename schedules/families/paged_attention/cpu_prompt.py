"""Paged attention for a sequence with many new tokens, as flash attention that reads pages."""

import math
from collections.abc import Callable

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.register_tile import Tile
from tessera_tvm.schedules.families.attention.cpu_flash import FlashAttention
from tessera_tvm.schedules.families.attention.cpu_staging import Task
from tessera_tvm.schedules.families.paged_attention.cpu_pages import Piece, Sequence
from tessera_tvm.schedules.families.paged_attention.cpu_plans import PagedPlan


class PromptAttention(FlashAttention):
    """A task's head is one of the keys, and its queries are numbered as in `Sequence`."""

    def __init__(self, sequence: Sequence, plan: PagedPlan) -> None:
        self.sequence, self.layer = sequence, sequence.layer
        super().__init__(sequence.kernel, plan)

    def _bind_operands(self) -> None:
        self.query, self.mask, self.keys = self.layer.query, None, self.sequence.keys

    def _place(self, query: Dim) -> tuple[Dim, ...]:
        return self.sequence.place(self.head, query)

    def _blocks_before(self, query: Dim) -> Dim:
        return ix.div(self.layer.first_seen(self.sequence.position(query)), self.plan.keys)

    def _visible(self, end: Dim) -> Dim:
        return self.layer.end_seen(self.sequence.position(end - 1), self.keys)

    def _skip_masked_keys(self, panel: Dim, start: Dim, keys: Dim) -> Dim:
        before = ix.mul(self._blocks_before(self.first + panel * self.width), self.plan.keys)
        return self.e.let(vec.select(ix.expr(start) < ix.expr(before), 0, ix.expr(keys)), "keys")

    def start(self, task: Task) -> None:
        span = self.plan.panels * self.width
        names = "positions", "heads", "first_seen", "end_seen"
        self.by_query = {name: self.e.local(name, "int32", span) for name in names}
        super().start(task)

    def _load_queries(self, panel: Dim, column: Coord, start: Dim) -> None:
        """Also notes which keys each query sees. A sink is a first key, whose value is zero."""
        super()._load_queries(panel, column, start)
        e, layer, sequence = self.e, self.layer, self.sequence
        with e.rolled([self.plan.lanes], "lane") as (lane,):
            query = e.let(ix.min(start + lane, self.end - 1), "query")
            position, head = e.let(sequence.position(query)), sequence.query_head(self.head, query)
            seen = layer.first_seen(position), layer.end_seen(position, self.keys)
            slot = self._slot(panel, 1, 0, ix.first(column) + lane)
            for array, number in zip(self.by_query.values(), (position, head, *seen), strict=True):
                e.put(array, slot, vec.cast(ix.expr(number), "int32"))
            if layer.sinks is not None:
                e.put(self.peaks, slot, sequence.read(layer.sinks, (head,)))
                e.put(self.denominators, slot, vec.number(1, self.kernel.dtype))

    def prefetcher(self, start: Dim, visible: Dim, following: Task) -> Callable[[Dim, Dim], None]:
        """Returns a function with which the first panel's tiles fetch the block at `start`."""
        e, sequence, rows = self.e, self.sequence, self.plan.key_rows
        cached = e.let(ix.min(visible, sequence.length) - start, "cached")

        def prefetch(panel: Dim, tile: Dim) -> None:
            count = vec.select(ix.expr(panel) > 0, 0, ix.min(cached - tile * rows, rows))
            with e.rolled([count], "key") as (n,):
                for is_value in (False, True):
                    address = sequence.address(
                        self.head, start + tile * rows + n, is_value=is_value
                    )
                    sequence.prefetch(address, is_value=is_value)

        return prefetch

    def _load_block(self, start: Dim, count: Dim) -> None:
        e, sequence, rows = self.e, self.sequence, self.plan.key_rows
        blocks = {False: (self.key_block, self.steps), True: (self.value_block, self.value_stride)}

        def copy(row: Dim, is_value: bool, read: Callable[[Piece], Vector]) -> None:
            block, stride = blocks[is_value]
            for piece in sequence.pieces(self.plan.lanes, is_value=is_value):
                e.put(block, piece.at(ix.mul(row, stride)), read(piece))

        def copy_cached(row: Dim, key: Dim, is_value: bool) -> None:
            address = sequence.address(self.head, key, is_value=is_value)
            copy(row, is_value, lambda piece: sequence.cached(address, piece))

        def copy_new(row: Dim, key: Dim, is_value: bool) -> None:
            copy(row, is_value, lambda x: sequence.new(self.head, key, x, is_value=is_value))

        with e.rolled([ix.mul(ix.ceil_div(count, rows), rows)], "key") as (row,):
            key = e.let(start + ix.min(row, count - 1), "key")
            with e.when(key < sequence.length):
                for is_value in blocks:
                    copy_cached(row, key, is_value)
            if self.layer.key is not None:
                with e.otherwise():
                    for is_value in blocks:
                        copy_new(row, key, is_value)

    def _store_scores(self, tile: Tile, panel: Dim, start: Dim, top: Dim, loaded: Dim) -> None:
        e, layer, first = self.e, self.layer, self.e.let(start + top, "first_key")
        for row, column, score in tile.results():
            e.put(self.scores, self._slot(0, 0, top + row, column), score)
        if layer.softcap or layer.bias is not None:
            self._adjust_scores(panel, first, top)
            return
        own = ix.mul(panel, self.width)
        low = e.get(self.by_query["first_seen"], own + (self.width - 1)).astype("int64")
        high = e.get(self.by_query["end_seen"], own).astype("int64")
        with e.when(vec.both(low <= first, first + self.plan.key_rows <= high)):
            for position, column in enumerate(self.columns):
                slot = self._slot(panel, 1, 0, column)
                peak = e.get(self.peaks, slot)
                for accs in tile.accs:
                    peak = e.keep(vec.larger(accs[position].get(), peak))
                e.put(self.peaks, slot, peak)
        with e.otherwise():
            self._adjust_scores(panel, first, top)

    def _adjust_scores(self, panel: Dim, first: Dim, top: Dim) -> None:
        """Caps, biases and masks the stored scores of a tile, and raises the peaks to them."""
        e, lanes = self.e, self.plan.lanes
        with e.rolled([self.plan.vectors], "vector") as (vector,):
            column = ix.Lanes(ix.mul(vector, lanes), lanes)
            slot = self._slot(panel, 1, 0, column)
            position, head, low, high = (e.keep(e.get(x, slot)) for x in self.by_query.values())
            position, head = (vec.cast(x, "int64") for x in (position, head))
            peak = e.register(e.get(self.peaks, slot), "peak")
            with e.rolled([self.plan.key_rows], "key") as (row,):
                at, key = self._slot(0, 0, top + row, column), e.let(first + row, "key")
                score = self.sequence.adjusted(e.keep(e.get(self.scores, at)), head, key, position)
                number = vec.splat(vec.cast(key, "int32"), lanes)
                score = e.keep(vec.select(vec.both(low <= number, number < high), score, -math.inf))
                e.put(self.scores, at, score)
                peak.set(vec.larger(score, peak.get()))
            e.put(self.peaks, slot, peak.get())
