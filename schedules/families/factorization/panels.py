"""A matrix in a workspace, cut into panels of columns that are one register tile wide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value, is_one, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.strides import Walk
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel

Read = Callable[[Coord, Coord], Vector]  # takes a row and a column, of which one may be lanes
Write = Callable[[Coord, Coord, Vector], None]


def is_column_major(kernel: CpuKernel, matrices: Value) -> bool:
    """Tells whether an operand's columns are contiguous, as they are in a transposed view."""
    shape = type_shape(matrices.ty)
    walk = Walk(kernel.graph).visit(matrices, Index(shape, (0, ix.Lanes(0, 2), 0)))
    return not is_one(shape[2]) and any(map(is_one, walk.strides))


@dataclass(frozen=True)
class Panels:
    """The rows of a panel are contiguous. Its padding holds numbers that reach no result."""

    e: CpuEmitter
    array: tirx.Buffer
    rows: Dim
    columns: Dim
    lanes: int
    width: int
    first: Dim = 0  # the matrix's column at which the first panel starts

    @staticmethod
    def height(rows: Dim, width: int) -> Dim:
        """Returns the rows from one panel to the next. It is odd, to spread them over the cache."""
        return ix.ceil_div(rows, width) * width + 1

    @staticmethod
    @contextmanager
    def allocate(
        kernel: CpuKernel, rows: Dim, columns: Dim, lanes: int, width: int
    ) -> Iterator[Panels]:
        size = ix.ceil_div(columns, width) * Panels.height(rows, width) * width
        with kernel.e.scratch("panels", kernel.dtype, size) as array:
            yield Panels(kernel.e, array, rows, columns, lanes, width)

    @property
    def count(self) -> Dim:
        return ix.ceil_div(self.columns, self.width)

    @property
    def vectors(self) -> list[Coord]:
        """The columns of each vector in a panel's row."""
        return [ix.lanes_at(start, self.lanes) for start in range(0, self.width, self.lanes)]

    def at(self, panel: Dim, row: Dim, column: Coord) -> Coord:
        first = ix.add(ix.mul(panel, self.height(self.rows, self.width)), row)
        return ix.add(column, ix.mul(first, self.width))

    def get(self, panel: Dim, row: Dim, column: Coord) -> Vector:
        return self.e.keep(self.e.get(self.array, self.at(panel, row, column)))

    def put(self, panel: Dim, row: Dim, column: Coord, value: Vector) -> None:
        self.e.put(self.array, self.at(panel, row, column), value)

    def swap_rows(self, panel: Dim, a: Dim, b: Dim) -> None:
        for column in self.vectors:
            first, second = self.get(panel, a, column), self.get(panel, b, column)
            self.put(panel, a, column, second)
            self.put(panel, b, column, first)

    @contextmanager
    def _squares(self, panel: Dim, start: Dim, stop: Dim) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Loops over a panel's squares. Yields a row, and the panel's and the matrix's column."""
        e, lanes = self.e, self.lanes
        with (
            e.range(ix.ceil_div(stop - start, lanes), "down") as down,
            e.range(self.width // lanes, "across") as across,
        ):
            within = ix.mul(across, lanes)
            column = e.let(ix.add(self.first, ix.add(ix.mul(panel, self.width), within)), "column")
            yield e.let(ix.add(start, ix.mul(down, lanes)), "row"), within, column

    def _is_inside(self, row: Dim, column: Dim) -> Vector:
        """Tells whether a square lies wholly in the matrix. It is a constant if all squares do."""
        rows, columns = self.rows, self.columns
        if isinstance(rows, int) and isinstance(columns, int):
            if rows % self.width == 0 and columns % self.width == 0:
                return tirx.const(True, "bool")
            if min(rows, columns) < self.lanes:
                return tirx.const(False, "bool")
        return tirx.And(ix.expr(row + self.lanes) <= rows, ix.expr(column + self.lanes) <= columns)

    def _transpose(self, panel: Dim, row: Dim, within: Dim) -> None:
        columns = ix.lanes_at(within, self.lanes)
        vectors = [self.get(panel, row + n, columns) for n in range(self.lanes)]
        for n, vector in enumerate(self.e.transpose(vectors)):
            self.put(panel, row + n, columns, vector)

    def load(
        self, panel: Dim, read: Read, transposes: bool, start: Dim = 0, stop: Dim | None = None
    ) -> None:
        """Fills a panel's rows, between multiples of its width. `transposes` reads down columns."""
        e, lanes = self.e, self.lanes
        stop = ix.ceil_div(self.rows, self.width) * self.width if stop is None else stop
        with self._squares(panel, start, stop) as (row, within, column):
            columns = ix.lanes_at(within, lanes)
            with e.when(self._is_inside(row, column)):
                with e.range(lanes, "line") as line:
                    down, across = ix.lanes_at(row, lanes), ix.lanes_at(column, lanes)
                    value = read(down, column + line) if transposes else read(row + line, across)
                    self.put(panel, row + line, columns, value)
                if transposes:
                    self._transpose(panel, row, within)
            with e.otherwise(), e.range(lanes, "i") as i:
                self.put(panel, row + i, columns, vec.number(0, str(self.array.dtype)))
                given = vec.select(ix.expr(row + i) < self.rows, ix.expr(self.columns - column), 0)
                with e.range(ix.min(given, lanes), "j") as j:
                    self.put(panel, row + i, within + j, read(row + i, column + j))

    def store(self, panel: Dim, write: Write, transposes: bool = False) -> None:
        """Writes a panel out. `transposes` writes down the columns, and spoils the panel."""
        e, lanes = self.e, self.lanes
        with self._squares(panel, 0, self.rows) as (row, within, column):
            with e.when(self._is_inside(row, column)):
                if transposes:
                    self._transpose(panel, row, within)
                with e.range(lanes, "line") as line:
                    down, across = ix.lanes_at(row, lanes), ix.lanes_at(column, lanes)
                    at = (down, column + line) if transposes else (row + line, across)
                    write(at[0], at[1], self.get(panel, row + line, ix.lanes_at(within, lanes)))
            with (
                e.otherwise(),
                e.range(ix.min(self.rows - row, lanes), "i") as i,
                e.range(ix.min(self.columns - column, lanes), "j") as j,
            ):
                write(row + i, column + j, self.get(panel, row + i, within + j))
