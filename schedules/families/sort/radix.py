"""A stable radix sort of keys with their positions, from the least significant digit.

It sorts only as many bits as the keys span. If those are far more than it takes to tell typical
keys apart, it sorts the leading ones and finishes by insertion, unless that proves too much work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, as_expr, highest, lowest
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.bits import bit_length
from tessera_tvm.schedules.families.sort.team import Entries, Piece, Team

_SHORT_DIGIT = 8  # bits, for rows too short to repay clearing and summing a larger histogram
_EXTRA_BITS = 7  # to sort beyond those of the row's length, since a float's exponent says little
_FEW_PIECES = 4  # insertion runs on one thread, so with more pieces further digits are cheaper
# Entries whose loads all come before their stores. A store's address depends on the loaded key, and
# a CPU may hold every later load back until it knows that address.
_BATCH = 8


def radix_sort(team: Team, entries: Entries, digit_bits: int) -> Dim:
    """Sorts each row, and returns the half of the workspace in which the result lies."""
    e, keys = team.e, entries.keys
    range_of = team.key_ranges(keys)
    low, high = (e.register(as_expr(end("int64"))) for end in (highest, lowest))
    with team.each_row() as row:
        least, most = range_of(row)
        low.set(vec.smaller(low.get(), least))
        high.set(vec.larger(high.get(), most))
    base, bits = e.let(low.get(), "base"), e.let(bit_length(vec.subtract(high.get(), low.get())))
    is_long = ix.expr(keys.length) >= ix.mul(team.pieces, 1 << digit_bits)
    widest = e.let(vec.select(is_long, as_expr(digit_bits), min(_SHORT_DIGIT, digit_bits)))
    leading = ix.ceil_div(bit_length(as_expr(keys.length)) + _EXTRA_BITS, widest) * widest
    may_insert = (ix.expr(team.pieces) <= _FEW_PIECES) & (leading < bits)
    skipped = e.register(vec.select(may_insert, bits - leading, 0), "skipped")

    source, both = e.register(as_expr(keys.start), "source"), ix.add(keys.start, entries.spare)

    def current() -> Entries:
        start = e.let(source.get(), "start")
        return Entries(keys._replace(start=start), entries.positions, e.let(both - start))

    room = ix.mul(ix.mul(team.rows, team.pieces + 1), 1 << digit_bits)
    with (
        e.scratch("counters", str(entries.positions.dtype), room) as counters,
        e.loop_while(skipped.get() >= 0),
    ):
        first = e.let(skipped.get(), "first_bit")
        passes = e.let(ix.ceil_div(bits - first, widest), "passes")
        width = e.let(ix.ceil_div(bits - first, ix.max(passes, 1)), "width")
        with e.range(passes, "digit") as digit:
            shift, unsorted = e.let(first + digit * width, "shift"), current()
            _DigitPass(team, unsorted, counters, base, shift, width).emit()
            source.set(unsorted.spare)
        skipped.set(as_expr(-1))
        with e.when(first > 0):
            skipped.set(vec.select(_insertion_sort(team, current()), as_expr(-1), 0))
    return e.let(source.get(), "sorted")


def _insertion_sort(team: Team, entries: Entries) -> ir.Expr:
    """Sorts by insertion, but stops after a move per key. Returns whether it sorted every row."""
    e, (keys, positions, _), budgets = team.e, entries, team.table("budgets", 1)
    with team.each_row(parallel=True) as row:
        first, budget = e.let(keys.at(row), "first"), e.register(as_expr(keys.length), "budget")
        with e.range(ix.max(keys.length - 1, 0)) as i:
            key = e.keep(e.get(keys.array, first + i + 1))
            with e.when((key < e.get(keys.array, first + i)) & (budget.get() > 0)):
                position, hole = e.keep(e.get(positions, first + i + 1)), e.register(first + i + 1)
                before = e.get(keys.array, ix.max(hole.get() - 1, first))
                with e.loop_while((hole.get() > first) & (key < before)):
                    for array in (keys.array, positions):
                        e.put(array, hole.get(), e.get(array, hole.get() - 1))
                    hole.set(hole.get() - 1)
                    budget.set(budget.get() - 1)
                e.put(keys.array, hole.get(), key)
                e.put(positions, hole.get(), position)
        budgets.set(row, [budget.get()])
    least = e.register(as_expr(1), "least")
    with team.each_row() as row:
        least.set(vec.smaller(least.get(), *budgets.get(row)))
    return least.get() > 0


def _scalars(vector: Vector) -> list[Vector]:
    count = ix.lane_count(vector)
    return [vec.shuffle([vector], [n]) for n in range(count)] if count > 1 else [vector]


class _DigitPass:
    """Moves entries to the spare half, ordered by `width` bits of their distance from `base`."""

    def __init__(
        self, team: Team, entries: Entries, counters: tirx.Buffer, base: Dim, shift: Dim, width: Dim
    ) -> None:
        self.team, self.entries, self.counters = team, entries, counters
        self.e = team.e
        self.base, self.shift = base, shift
        self.mask = self.e.let((as_expr(1) << width) - 1, "mask")
        self.buckets = self.e.let(ix.max(self.mask + 1, team.lanes), "buckets")

    def emit(self) -> None:
        with self.team.each_piece(self.entries.keys.length) as piece:
            self._count(piece)
        with self.team.each_row(parallel=True) as row:
            self._sum(row)
        with self.team.each_piece(self.entries.keys.length) as piece:
            self._move(piece)

    def _histogram(self, piece: Piece) -> Dim:
        return self.e.let(ix.mul(piece.number, self.buckets), "histogram")

    def _totals(self, row: Dim) -> Dim:
        """Returns where a row's own counters begin, after those of all the pieces."""
        number = ix.add(ix.mul(self.team.rows, self.team.pieces), row)
        return self.e.let(ix.mul(number, self.buckets), "totals")

    def _each_batch(self, piece: Piece, body: Callable[[Coord, list[Dim]], object]) -> None:
        """Calls `body` with the offsets of a few entries at a time, and with their counters."""
        e, keys, own = self.e, self.entries.keys, self._histogram(piece)
        first = e.let(keys.at(piece.row, piece.start), "first")

        def visit(column: Coord) -> None:
            found = e.keep(e.get(keys.array, at := ix.add(column, first)))
            base, shift, mask = (
                vec.splat(as_expr(x).astype(keys.dtype), ix.lane_count(at))
                for x in (self.base, self.shift, self.mask)
            )
            distance = vec.cast(vec.subtract(found, base), f"u{keys.dtype}")
            digits = vec.cast(distance >> vec.cast(shift, f"u{keys.dtype}"), keys.dtype) & mask
            body(at, [e.let(own + x.astype("int64")) for x in _scalars(e.keep(digits))])

        e.for_lanes(piece.length, _BATCH, visit)

    def _take_places(self, counters: list[Dim]) -> list[Vector]:
        """Increments counters in turn, and returns the values that they had."""
        places = []
        for counter in counters:
            places.append(self.e.keep(self.e.get(self.counters, counter)))
            self.e.put(self.counters, counter, places[-1] + 1)
        return places

    @contextmanager
    def _vectors(self, *starts: Dim) -> Iterator[list[ix.Lanes]]:
        """Loops over the same vectors of buckets in several histograms."""
        lanes = self.team.lanes
        with self.e.range(ix.div(self.buckets, lanes), "bucket") as j:
            yield [ix.Lanes(ix.add(start, ix.mul(j, lanes)), lanes) for start in starts]

    def _count(self, piece: Piece) -> None:
        with self._vectors(self._histogram(piece)) as (at,):
            self.e.put(self.counters, at, vec.number(0, str(self.counters.dtype)))
        self._each_batch(piece, lambda _, counters: self._take_places(counters))

    def _sum(self, row: Dim) -> None:
        """Turns the counts into each piece's start in a bucket, and each bucket's in the row."""
        e, counters, totals = self.e, self.counters, self._totals(row)
        zero = vec.number(0, str(counters.dtype))
        with self._vectors(totals) as (total,):
            e.put(counters, total, zero)
        with (
            self.team.pieces_of(row, self.entries.keys.length) as piece,
            self._vectors(self._histogram(piece), totals) as (own, total),
        ):
            count, before = e.keep(e.get(counters, own)), e.keep(e.get(counters, total))
            e.put(counters, own, before)
            e.put(counters, total, before + count)
        start = e.register(zero, "start")
        with e.range(self.buckets, "bucket") as bucket:
            count = e.keep(e.get(counters, totals + bucket))
            e.put(counters, totals + bucket, start.get())
            start.set(start.get() + count)

    def _move(self, piece: Piece) -> None:
        e, counters, own = self.e, self.counters, self._histogram(piece)
        keys, positions, spare = self.entries
        with self._vectors(own, self._totals(piece.row)) as (at, total):
            e.put(counters, at, e.get(counters, at) + e.get(counters, total))
        target = e.let(keys._replace(start=spare).at(piece.row), "target")

        def move(at: Coord, owners: list[Dim]) -> None:
            arrays = keys.array, positions
            loaded = [_scalars(e.keep(e.get(array, at))) for array in arrays]
            for place, *values in zip(self._take_places(owners), *loaded, strict=True):
                for array, value in zip(arrays, values, strict=True):
                    e.put(array, target + place.astype("int64"), value)

        self._each_batch(piece, move)
