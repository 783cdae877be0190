"""Stable sorts for short rows, whose work is quadratic but has no branch and fills whole vectors.

Each writes the sorted positions to the spare half of its workspace, and returns where they begin.
"""

from tessera_tvm.ir.types import Dim, as_expr, highest, lowest
from tessera_tvm.schedules.common import Vector, ix, vec
from tessera_tvm.schedules.families.sort.team import Entries, Piece, Team, lane_numbers, masked


def extraction_sort(team: Team, entries: Entries, count: Dim) -> Dim:
    """Finds the first `count` keys of one whole row, with a pass over the row for each."""
    e, keys, lanes, dtype = team.e, entries.keys, team.lanes, entries.keys.dtype

    def vector(number: float) -> Vector:
        return vec.splat(vec.number(number, dtype), lanes)

    last_key, last_place = e.register(vector(lowest(dtype))), e.register(vector(-1))
    with e.range(count, "rank") as rank:
        best, place = e.register(vector(highest(dtype))), e.register(vector(highest(dtype)))

        def compare(found: Vector, column: Dim, is_real: Vector | None) -> None:
            found, last = e.keep(masked(found, is_real, highest(dtype))), last_key.get()
            own = lane_numbers(dtype, lanes) + vec.splat(as_expr(column).astype(dtype), lanes)
            is_left = (found > last) | (vec.equal(found, last) & (own > last_place.get()))
            is_better = (found < best.get()) | vec.equal(place.get(), highest(dtype))
            place.set(vec.select(is_left & is_better, own, place.get()))
            best.set(vec.smaller(vec.select(is_left, found, highest(dtype)), best.get()))

        team.scan(keys, Piece(0, 0, 0, keys.length), lanes, compare)
        last_key.set(e.reduce_lanes(best.get(), vec.smaller))
        places = vec.select(vec.equal(best.get(), last_key.get()), place.get(), highest(dtype))
        first = e.reduce_lanes(e.keep(places), vec.smaller)
        last_place.set(first)
        position = vec.cast(first, str(entries.positions.dtype))
        e.put(entries.positions, ix.add(entries.spare, rank), position)
    return entries.spare


def counting_sort(team: Team, entries: Entries) -> Dim:
    """Sorts one short row by counting, for a vector of keys at a time, the keys that precede it."""
    e, keys, lanes, dtype = team.e, entries.keys, team.lanes, entries.keys.dtype
    ranks = e.local("ranks", dtype, lanes)
    with e.range(ix.ceil_div(keys.length, lanes), "block") as block:
        start = ix.mul(block, lanes)
        own = e.keep(e.get(keys.array, ix.Lanes(keys.at(0, start), lanes)))
        size = e.let(ix.min(keys.length - start, lanes), "size")
        rank = e.register(vec.splat(as_expr(start).astype(dtype), lanes), "rank")

        def key(column: Dim) -> Vector:
            return e.keep(vec.splat(e.get(keys.array, keys.at(0, column)), lanes))

        with e.range(start, "j") as j:
            rank.set(rank.get() - vec.cast(key(j) > own, dtype))
        with e.range(size, "j") as j:
            other = key(start + j)
            is_earlier = vec.splat(as_expr(j).astype(dtype), lanes) < lane_numbers(dtype, lanes)
            precedes = (other < own) | (vec.equal(other, own) & is_earlier)
            rank.set(rank.get() + vec.cast(precedes, dtype))
        with e.range(keys.length - start - size, "j") as j:
            rank.set(rank.get() + vec.cast(key(start + size + j) < own, dtype))
        e.put(ranks, ix.Lanes(0, lanes), rank.get())
        with e.range(size, "lane") as lane:
            place = ix.add(entries.spare, vec.cast(e.get(ranks, lane), "int64"))
            e.put(entries.positions, place, e.get(entries.positions, keys.at(0, start + lane)))
    return entries.spare
