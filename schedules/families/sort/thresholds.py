"""Narrows a row down to the few keys around a given rank, so that only those need sorting.

Both steps are passes of vector comparisons. The first bisects the range of the keys, not the row,
so its number of passes is bounded by the keys' width, whatever their order.
"""

import operator
from collections.abc import Callable

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, as_expr, lowest
from tessera_tvm.schedules.common import Vector, ix, vec
from tessera_tvm.schedules.cpu.bits import bit_mask, each_set_bit
from tessera_tvm.schedules.families.sort.team import (
    BLOCK,
    Entries,
    Keys,
    Piece,
    Table,
    Team,
    masked,
)


def _pivots(low: ir.Expr, high: ir.Expr) -> list[ir.Expr]:
    """Returns the three numbers that cut a range into quarters, rounded down without overflow."""

    def halfway(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return (a & b) + ((a ^ b) >> as_expr(1))

    middle = halfway(low, high)
    return [halfway(low, middle), middle, halfway(middle, high)]


def bracket(team: Team, keys: Keys, rank: Callable[[Dim], Dim], slack: Dim) -> Table:
    """Finds a range that holds each row's key of `rank(row)`, and is one value or `slack` keys.

    A row of the result has the range's lowest and highest value, the number of keys below it, and
    the number of keys up to its end.
    """
    e, brackets, counts = team.e, team.table("brackets", 4), team.table("counts", 3)
    is_open = e.register(as_expr(0), "is_open")

    def update(row: Dim, low: Vector, high: Vector, below: Dim, up_to: Dim) -> None:
        brackets.set(row, (low, high, below, up_to))
        is_open.set(is_open.get() | vec.cast((low < high) & (up_to - below > slack), "int64"))

    range_of = team.key_ranges(keys)
    with team.each_row() as row:
        low, high = range_of(row)
        update(row, low, high, as_expr(0), as_expr(keys.length))
    with e.loop_while(is_open.get() > 0):
        with team.each_piece(keys.length) as piece:
            pivots = _pivots(*brackets.get(piece.row)[:2])
            counts.set(piece.number, _count_above(team, keys, piece, pivots))
        is_open.set(as_expr(0))
        with team.each_row() as row:
            low, high, below, up_to = brackets.get(row)
            above, wanted = team.combined(counts, row, [operator.add] * 3), rank(row)
            for pivot, count in zip(list(map(e.keep, _pivots(low, high))), above, strict=True):
                count = e.keep(keys.length - count)
                is_low = (count <= wanted) & (pivot < high)
                is_high = (count > wanted) & (pivot < high)
                low = e.keep(vec.select(is_low, vec.add(pivot, as_expr(1)), low))
                below = e.keep(vec.select(is_low, count, below))
                up_to = e.keep(vec.select(is_high, count, up_to))
                high = e.keep(vec.select(is_high, pivot, high))
            update(row, low, high, below, up_to)
    return brackets


def _count_above(team: Team, keys: Keys, piece: Piece, pivots: list[ir.Expr]) -> list[Vector]:
    e, lanes, dtype = team.e, team.lanes, keys.dtype
    limits = [e.keep(vec.splat(pivot.astype(dtype), lanes)) for pivot in pivots]
    counts = [e.register(vec.like(0, limit)) for limit in limits]

    def count(vector: Vector, _: Dim, is_real: Vector | None) -> None:
        vector = e.keep(masked(vector, is_real, lowest(dtype)))
        for total, limit in zip(counts, limits, strict=True):
            total.set(total.get() + vec.cast(vector > limit, dtype))

    team.scan(keys, piece, lanes, count)
    wide = dtype if isinstance(keys.length, int) and keys.length < 1 << 31 else "int64"
    return [e.reduce_lanes(e.keep(vec.cast(total.get(), wide)), operator.add) for total in counts]


def collect(
    team: Team, entries: Entries, piece: Piece, low: ir.Expr | None, high: ir.Expr, ties: Dim
) -> Dim:
    """Copies a piece's keys from `low` to `high`, with their positions, to its spare half.

    It may leave out keys that equal `high` once it has `ties` of those. Returns how many it copied.
    """
    e, (keys, positions, spare), dtype = team.e, entries, entries.keys.dtype
    lanes, high = min(4 * team.lanes, BLOCK // 2), e.keep(high.astype(dtype))
    target = e.let(keys._replace(start=spare).at(piece.row, piece.start), "target")
    found, tied, ceiling = e.register(as_expr(0)), e.register(as_expr(0)), e.register(high)
    lower = e.keep(tirx.max(high, vec.number(lowest(dtype) + 1, dtype)) - 1)

    def keep(vector: Vector, start: Dim, is_real: Vector | None) -> None:
        wanted = vector <= vec.splat(ceiling.get(), lanes)
        if low is not None:
            wanted &= vector >= vec.splat(low.astype(dtype), lanes)
        with each_set_bit(e, bit_mask(e, wanted if is_real is None else wanted & is_real)) as bit:
            key = e.keep(e.get(keys.array, keys.at(piece.row, ix.add(start, bit))))
            e.put(keys.array, target + found.get(), key)
            e.put(positions, target + found.get(), (bit + start).astype(str(positions.dtype)))
            found.set(found.get() + 1)
            tied.set(tied.get() + vec.cast(vec.equal(key, high), "int64"))
            ceiling.set(vec.select(tied.get() >= ties, lower, high))

    team.scan(keys, piece, lanes, keep)
    return found.get()
