"""Lets one emitter of a sorting algorithm serve both a single thread and several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, as_expr, highest, is_one, lowest
from tessera_tvm.schedules.common import Combine, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter

BLOCK = 64  # pieces start at multiples of this, and a vector may read this far past a row's end


class Piece(NamedTuple):
    row: Dim  # among the team's
    number: Dim  # among all of the team's pieces
    start: Dim  # in its row
    length: Dim


class Keys(NamedTuple):
    """Rows of `length` keys in an array, which begin `stride` apart from `start`."""

    array: tirx.Buffer
    start: Dim
    length: Dim
    stride: Dim = 0

    @property
    def dtype(self) -> str:
        return str(self.array.dtype)

    def at(self, row: Dim, column: Dim = 0) -> Dim:
        return ix.add(ix.add(self.start, ix.mul(row, self.stride)), column)


class Entries(NamedTuple):
    """Keys, and their positions at the same offsets. Both arrays have as much room at `spare`."""

    keys: Keys
    positions: tirx.Buffer
    spare: Dim


class Table:
    """A few int64 columns on the stack, which carry values from one parallel loop to the next."""

    def __init__(self, e: CpuEmitter, name: str, rows: int, columns: int) -> None:
        self._e, self._columns, self._array = e, columns, e.local(name, "int64", rows * columns)

    def get(self, row: Dim) -> list[ir.Expr]:
        places = (ix.add(ix.mul(row, self._columns), n) for n in range(self._columns))
        return [self._e.let(self._e.get(self._array, place)) for place in places]

    def set(self, row: Dim, values: Sequence[Dim]) -> None:
        for n, value in enumerate([self._e.keep(as_expr(x).astype("int64")) for x in values]):
            self._e.put(self._array, ix.add(ix.mul(row, self._columns), n), value)


@dataclass(frozen=True)
class Team:
    """The threads that work on `rows` rows in lockstep, with a task for each of a row's `pieces`.

    The default is one thread on one row, for which no loop below is emitted at all.
    """

    e: CpuEmitter
    lanes: int
    rows: Dim = 1
    pieces: Dim = 1
    most: int = 1  # bounds rows x pieces

    def alone(self) -> "Team":
        return Team(self.e, self.lanes)

    def table(self, name: str, columns: int) -> Table:
        """Returns a table with room for every row, or for every piece."""
        return Table(self.e, name, self.most, columns)

    @contextmanager
    def each_row(self, parallel: bool = False) -> Iterator[Dim]:
        with self.e.range(self.rows, "row", parallel=parallel) as row:
            yield row

    @contextmanager
    def pieces_of(self, row: Dim, count: Dim) -> Iterator[Piece]:
        """Loops in order over the pieces of one row of `count` elements."""
        with self.e.range(self.pieces, "piece") as nth:
            yield self._piece(row, nth, count)

    @contextmanager
    def each_piece(self, count: Dim) -> Iterator[Piece]:
        """Loops in parallel over the pieces of all rows."""
        with self.e.range(ix.mul(self.rows, self.pieces), "task", parallel=True) as task:
            row, nth = map(self.e.let, ix.unravel(task, (self.rows, self.pieces)))
            yield self._piece(row, nth, count)

    def _piece(self, row: Dim, nth: Dim, count: Dim) -> Piece:
        number = ix.add(ix.mul(row, self.pieces), nth)
        if is_one(self.pieces):
            return Piece(row, number, 0, count)
        first, blocks = self.e.share(ix.ceil_div(count, BLOCK), nth, self.pieces)
        start = ix.mul(first, BLOCK)
        length = ix.max(ix.min(blocks * BLOCK, count - start), 0)
        return Piece(row, number, start, self.e.let(length, "length"))

    def combined(self, table: Table, row: Dim, combines: Sequence[Combine]) -> list[Vector]:
        """Reduces each column of a table over one row's pieces."""
        e, first = self.e, ix.mul(row, self.pieces)
        totals = [e.register(value) for value in table.get(first)]
        with e.range(self.pieces - 1, "piece") as nth:
            values = table.get(ix.add(first, nth) + 1)
            for total, combine, value in zip(totals, combines, values, strict=True):
                total.set(combine(total.get(), value))
        return [total.get() for total in totals]

    def scan(
        self,
        keys: Keys,
        piece: Piece,
        lanes: int,
        body: Callable[[Vector, Dim, Vector | None], None],
    ) -> None:
        """Calls `body(keys, column, is_real)` on each vector of a piece.

        `is_real` marks the lanes that lie inside the piece, and is None if all of them do.
        """
        e, start = self.e, self.e.let(keys.at(piece.row), "row_start")

        def visit(column: Dim, is_real: Vector | None) -> None:
            body(e.keep(e.get(keys.array, ix.Lanes(ix.add(start, column), lanes))), column, is_real)

        whole, rest = ix.div(piece.length, lanes), e.let(ix.mod(piece.length, lanes), "rest")
        with e.range(whole, "j") as j:
            visit(ix.add(piece.start, ix.mul(j, lanes)), None)
        with e.when(ix.expr(rest) > 0):
            limit = vec.splat(as_expr(rest).astype(keys.dtype), lanes)
            visit(
                ix.add(piece.start, ix.mul(whole, lanes)), lane_numbers(keys.dtype, lanes) < limit
            )

    def key_ranges(self, keys: Keys) -> Callable[[Dim], list[Vector]]:
        """Scans the keys, and returns a function that gives a row's lowest and highest one."""
        e, ranges, lanes = self.e, self.table("ranges", 2), 2 * self.lanes
        combines = vec.smaller, vec.larger
        with self.each_piece(keys.length) as piece:
            ends = highest(keys.dtype), lowest(keys.dtype)
            held = [e.register(vec.splat(vec.number(end, keys.dtype), lanes)) for end in ends]

            def widen(vector: Vector, _: Dim, is_real: Vector | None) -> None:
                for bound, combine, end in zip(held, combines, ends, strict=True):
                    bound.set(combine(bound.get(), masked(vector, is_real, end)))

            self.scan(keys, piece, lanes, widen)
            bounds = [e.reduce_lanes(x.get(), f) for x, f in zip(held, combines, strict=True)]
            ranges.set(piece.number, bounds)
        return lambda row: self.combined(ranges, row, combines)


def lane_numbers(dtype: str, lanes: int) -> Vector:
    return tirx.Ramp(vec.number(0, dtype), vec.number(1, dtype), lanes)


def masked(vector: Vector, is_real: Vector | None, fill: float) -> Vector:
    return vector if is_real is None else vec.select(is_real, vector, fill)
