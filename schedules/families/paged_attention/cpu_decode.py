"""Paged attention for a sequence with a few new tokens, which is bound by reading the cache.

Vectors run along the features, and pages are read in place, once for a whole tile of queries. The
products for a vector's worth of keys are summed together, by shuffles that leave one in each lane.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Emitter, Vector, ix, vec
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.families.paged_attention.cpu_pages import Piece, Sequence
from tessera_tvm.schedules.families.paged_attention.cpu_plans import PagedPlan
from tessera_tvm.schedules.families.paged_attention.cpu_states import States, most_queries

PAGES = 4  # in a block. They are prefetched side by side, since one stream cannot fill the bus.

_Read = Callable[[Piece], Vector]
_Visit = Callable[[Dim, _Read], None]  # takes a key's slot in its page, and a way to read it


class Decoder:
    """Emits the attention of all the queries for one head of the keys, to a run of pages."""

    def __init__(self, sequence: Sequence, plan: PagedPlan, kv_head: Dim) -> None:
        self.sequence, self.plan, self.kv_head = sequence, plan, kv_head
        self.e, self.layer, self.dtype = sequence.e, sequence.layer, sequence.kernel.dtype
        self.block_keys, group = PAGES * self.layer.slots, self.layer.group
        step = ix.ceil_div(group, ix.ceil_div(group, plan.decode_rows))
        self.heights = range(step, plan.decode_rows + 1, step)  # those that tiles can have
        self.height = self.heights[-1]
        self.capacity = most_queries(self.layer) + self.height  # a tile may have spare rows

    def attend(self, first_page: Dim, end_page: Dim) -> States:
        e, sequence, layer = self.e, self.sequence, self.layer
        self.states = States(sequence, self.plan.lanes, self.capacity)
        self.scaled = e.local("queries", self.dtype, self.capacity * layer.key_size)
        self.products = e.local("products", self.dtype, self.height * layer.slots * self.plan.lanes)
        self.scores = e.local("scores", self.dtype, self.height * self.block_keys)
        self.end = e.let(ix.min(end_page * layer.slots, sequence.keys), "end")
        self._load_queries()
        with e.range(ix.ceil_div(end_page - first_page, PAGES), "block") as block:
            self.start = e.let((first_page + block * PAGES) * layer.slots, "start")
            self.pages = e.let(ix.min(end_page - first_page - block * PAGES, PAGES), "pages")
            self._find_pages()
            with e.range(ix.ceil_div(sequence.queries, self.height), "tile") as tile:
                self.top = e.let(tile * self.height, "top")
                self.rows = e.let(ix.min(sequence.queries - self.top, self.height), "rows")
                self._score()
                self._softmax()
                self._accumulate()
        return self.states

    def _load_queries(self) -> None:
        e, sequence, layer = self.e, self.sequence, self.layer
        step = self.heights.step
        with e.rolled([ix.ceil_div(sequence.queries, step) * step], "row") as (row,):
            place = sequence.place(self.kv_head, ix.min(row, sequence.queries - 1))
            for piece in sequence.pieces(self.plan.lanes, is_value=False):
                features = sequence.read(layer.query, (*place, piece.at()))
                scaled = features * vec.like(layer.scale, features)
                e.put(self.scaled, piece.at(row * layer.key_size), scaled)
            self.states.reset(row)

    def _find_pages(self) -> None:
        """Lists the addresses of the block's keys, of its values, and of the keys after them."""
        e, sequence, slots = self.e, self.sequence, self.layer.slots
        self.addresses = e.local("addresses", "int64", 3 * PAGES)
        following, last = self.start + self.pages * slots, ix.max(sequence.length - 1, 0)
        is_done = following > last
        head = e.let(self.kv_head + vec.cast(is_done, "int64"))
        seen = ix.div(self.layer.first_seen(sequence.length), slots) * slots
        following = e.let(vec.select(is_done, ix.expr(seen), following))
        kinds = (self.kv_head, self.start, False), (self.kv_head, self.start, True)
        with e.when(sequence.length > 0), e.rolled([PAGES], "page") as (page,):
            for n, (own, start, is_value) in enumerate([*kinds, (head, following, False)]):
                key = ix.min(start + page * slots, ix.div(last, slots) * slots)
                address = sequence.address(own, key, is_value=is_value)
                e.put(self.addresses, n * PAGES + page, address)

    @contextmanager
    def _for_pages(self) -> Iterator[tuple[Dim, Dim]]:
        """Yields each page's number in the block, and its first key."""
        with self.e.range(self.pages, "page") as page:
            yield page, self.e.let(self.start + page * self.layer.slots, "first_key")

    def _by_height(self, emit: Callable[[int], None]) -> None:
        """Emits `emit(height)` for each height, of which the lowest that fits the tile runs."""
        for height in self.heights:
            below = height - self.heights.step
            with self.e.when(vec.both(self.rows > below, self.rows <= height)):
                emit(height)

    def _for_cached(self, page: Dim, first: Dim, visit: _Visit, kind: int, fetches: bool) -> None:
        """Visits a page's keys (kind 0) or values (kind 1), and prefetches the next kind."""
        e, sequence, slots, unit = self.e, self.sequence, self.layer.slots, self.layer.unit
        count = e.let(ix.min(sequence.length - first, slots), "cached")
        with e.when(count > 0):
            base = e.let(e.get(self.addresses, kind * PAGES + page), "base")
            with e.rolled([count], "slot") as (slot,):
                if fetches:
                    turn = e.let(page * slots + slot, "turn")
                    ahead = e.get(self.addresses, (kind + 1) * PAGES + (turn & (PAGES - 1)))
                    address = e.let(ahead + (turn >> PAGES.bit_length() - 1) * unit)
                    sequence.prefetch(address, is_value=kind == 0)
                visit(slot, partial(sequence.cached, e.let(base + slot * unit)))

    @contextmanager
    def _for_new(self, first: Dim, *, is_value: bool) -> Iterator[tuple[Dim, Dim, _Read]]:
        """Yields each row of the tile with each new key of a page: its slot, and its reader."""
        e, sequence = self.e, self.sequence
        skipped = e.let(ix.max(sequence.length - first, 0), "skipped")
        count = ix.min(sequence.keys - first, self.layer.slots) - skipped
        with e.rolled([count, self.rows]) as (n, row):
            slot = e.let(skipped + n, "slot")
            yield row, slot, partial(sequence.new, self.kv_head, first + slot, is_value=is_value)

    def _score(self) -> None:
        e, layer, lanes = self.e, self.layer, self.plan.lanes
        pieces = self.sequence.pieces(lanes, is_value=False)

        def query(row: Dim) -> list[Vector]:
            start = (self.top + row) * layer.key_size
            return [e.keep(e.get(self.scaled, piece.at(start))) for piece in pieces]

        def multiply(queries: list[tuple[Dim, list[Vector]]], slot: Dim, read: _Read) -> None:
            key = list(map(read, pieces))
            for row, features in queries:
                terms = (_zero_padded(a * b, lanes) for a, b in zip(features, key, strict=True))
                total = reduce(lambda earlier, term: e.keep(term + earlier), terms)
                e.put(self.products, ix.Lanes((row * layer.slots + slot) * lanes, lanes), total)

        def multiply_cached(page: Dim, first: Dim, height: int) -> None:
            queries: list[tuple[Dim, list[Vector]]] = [(n, query(n)) for n in range(height)]
            self._for_cached(page, first, partial(multiply, queries), kind=0, fetches=True)

        with self._for_pages() as (page, first):
            self._by_height(partial(multiply_cached, page, first))
            if layer.key is not None:
                with self._for_new(first, is_value=False) as (row, slot, read):
                    multiply([(row, query(row))], slot, read)
            with e.rolled([self.rows, layer.slots // lanes]) as (row, vector):
                slot = e.let(ix.mul(vector, lanes), "slot")
                places = ((row * layer.slots + slot + n) * lanes for n in range(lanes))
                sums = _sum_each(e, [e.get(self.products, ix.Lanes(at, lanes)) for at in places])
                e.put(self.scores, self._scores_at(row, page * layer.slots + slot), sums)

    def _scores_at(self, row: Dim, key: Dim) -> Coord:
        return ix.Lanes(row * self.block_keys + key, self.plan.lanes)

    def _softmax(self) -> None:
        """Turns the block's scores into weights. Those of slots without a key may be anything."""
        e, layer, sequence, lanes = self.e, self.layer, self.sequence, self.plan.lanes
        keys = range(0, self.block_keys, lanes)
        with e.rolled([self.rows], "row") as (row,):
            query = e.let(self.top + row, "query")
            position, head = (
                e.let(sequence.position(query)),
                sequence.query_head(self.kv_head, query),
            )
            seen = layer.first_seen(position), layer.end_seen(position, self.end)
            low, high = (e.keep(vec.cast(ix.expr(x) - self.start, "int32")) for x in seen)
            peak = e.register(vec.splat(vec.number(-math.inf, self.dtype), lanes), "peak")
            with e.rolled([len(keys)], "vector") as (vector,):
                key = ix.Lanes(ix.mul(vector, lanes), lanes)
                at, number = self._scores_at(row, key.base), vec.cast(ix.expr(key), "int32")
                score = e.keep(e.get(self.scores, at))
                score = sequence.adjusted(score, head, ix.add(key, self.start), position)
                score = e.keep(vec.select(vec.both(low <= number, number < high), score, -math.inf))
                e.put(self.scores, at, score)
                peak.set(vec.larger(score, peak.get()))
            shift = self.states.raise_peak(query, e.reduce_lanes(peak.get(), vec.larger))
            total = e.register(vec.splat(vec.number(0, self.dtype), lanes), "total")
            with e.rolled([len(keys)], "vector") as (vector,):
                at = self._scores_at(row, ix.mul(vector, lanes))
                weight = semantics.shifted_exp(e, e.get(self.scores, at), shift)
                e.put(self.scores, at, weight)
                total.set(total.get() + weight)
            self.states.add_weight(query, e.reduce_lanes(total.get(), operator.add))

    def _accumulate(self) -> None:
        e, layer, states, width = self.e, self.layer, self.states, self.plan.decode_vectors

        def weight(row: Dim, page: Dim, slot: Dim) -> Vector:
            return e.keep(e.get(self.scores, row * self.block_keys + page * layer.slots + slot))

        def add_cached(pieces: list[Piece], height: int) -> None:
            places = [[states.at(self.top + row, x) for x in pieces] for row in range(height)]
            accs = [[e.register(e.get(states.array, at)) for at in row] for row in places]

            def add(page: Dim, slot: Dim, read: _Read) -> None:
                value = list(map(read, pieces))
                for row, own in enumerate(accs):
                    factor = weight(row, page, slot)
                    for acc, features in zip(own, value, strict=True):
                        acc.set(features * factor + acc.get())

            with self._for_pages() as (page, first):
                self._for_cached(page, first, partial(add, page), 1, not pieces[0].feature)
            for row, own in zip(places, accs, strict=True):
                for at, acc in zip(row, own, strict=True):
                    e.put(states.array, at, acc.get())

        for n in range(0, len(states.pieces), width):
            self._by_height(partial(add_cached, states.pieces[n : n + width]))
        if layer.key is not None:
            with self._for_pages() as (page, first), self._for_new(first, is_value=True) as new:
                row, slot, read = new
                states.add_values(self.top + row, weight(row, page, slot), read)


def _zero_padded(vector: Vector, lanes: int) -> Vector:
    count = ix.lane_count(vector)
    if count == lanes:
        return vector
    return vec.shuffle([vector, vec.like(0, vector)], [min(n, count) for n in range(lanes)])


def _sum_each(e: Emitter, vectors: list[Vector]) -> Vector:
    """Returns the sums of as many vectors as there are lanes, with one sum in each lane.

    The first steps shuffle within 16 bytes, which is cheap on every CPU.
    """
    lanes, block = len(vectors), 1
    while len(vectors) > 1:
        # Alternate blocks of lanes go to each vector of a pair, and add their neighbours.
        pairs = [[e.keep(x) for x in vectors[n : n + 2]] for n in range(0, len(vectors), 2)]
        kept = [n + lanes if n & block else n for n in range(lanes)]
        moved = [n ^ block for n in kept]
        vectors = [vec.shuffle(x, kept) + vec.shuffle(x, moved) for x in pairs]
        block *= 2
    return vectors[0]
