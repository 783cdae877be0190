"""The register tile in which every blocked algorithm does nearly all its arithmetic.

A tile holds a few rows of one panel. It subtracts multiples of the finished rows above it, as a
GEMM does, and may then finish its own rows by forward substitution.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.register_tile import Tile
from tessera_tvm.schedules.families.factorization.panels import Panels


@dataclass(frozen=True)
class Multipliers:
    """A lower triangular matrix, whose element (i, k) tells how much of row k leaves row i."""

    panels: Panels
    transposed: bool  # whether the panels hold its transpose

    def square(self, top: Dim, first: Dim) -> Callable[[int, Dim], Vector]:
        """Returns a reader of the elements from (`top`, `first`) on, within one panel."""
        panels, e, width = self.panels, self.panels.e, self.panels.width
        row, column = (first, top) if self.transposed else (top, first)
        base = e.let(panels.at(ix.div(column, width), row, ix.mod(column, width)), "base")
        down, across = (1, width) if self.transposed else (width, 1)
        return lambda i, k: e.get(panels.array, base + ix.add(i * down, ix.mul(k, across)))

    def prefetch(self, top: Dim, first: Dim, height: int) -> None:
        """Fetches a line for the next tile, if the reads jump too often for the hardware to."""
        panels, width = self.panels, self.panels.width
        if not self.transposed:
            ahead = panels.at(ix.div(first, width), top + height, ix.mod(first, width) * height)
            panels.e.prefetch(panels.array, ahead)


class Rows:
    """The `height` rows of a panel from `top`, in registers.

    With `in_turn`, an element takes its updates one at a time, as in plain elimination, so that
    equal rows cancel exactly. Otherwise they are summed first, which rounds a large element less.
    """

    def __init__(self, panels: Panels, panel: Dim, top: Dim, height: int, in_turn: bool) -> None:
        self._panels, self._panel, self._top, self.e = panels, panel, top, panels.e
        vectors = panels.width // panels.lanes
        zero = vec.splat(vec.number(0, str(panels.array.dtype)), panels.lanes)
        start = self._stored if in_turn else lambda row, column: zero
        self._tile, self._in_turn = Tile(self.e, height, vectors, panels.lanes, start), in_turn

    def _stored(self, row: int, column: Coord) -> Vector:
        return self._panels.get(self._panel, self._top + row, column)

    def subtract(self, multipliers: Multipliers, start: Dim, stop: Dim) -> None:
        """Subtracts the rows from `start` to `stop`, which are multiples of the height."""
        e, height, in_turn = self.e, self._tile.rows, self._in_turn
        with e.range(ix.div(stop - start, height), "step") as step:
            first = e.let(ix.add(start, ix.mul(step, height)), "first")
            multipliers.prefetch(self._top, first, height)
            self._tile.accumulate(
                height,
                multipliers.square(self._top, first),
                lambda k, column: self._panels.get(self._panel, first + k, column),
                lambda left, right, acc: acc - right * left if in_turn else acc + right * left,
            )
        for row, accs in enumerate(() if in_turn else self._tile.accs):
            for column, acc in zip(self._tile.columns, accs, strict=True):
                acc.set(self._stored(row, column) - acc.get())

    def store(self) -> None:
        for row, column, value in self._tile.results():
            self._panels.put(self._panel, self._top + row, column, value)

    def substitute(
        self, multipliers: Multipliers, *, unit: bool, takes_roots: bool = False
    ) -> None:
        """Finishes and stores the rows.

        With `takes_roots`, they cross the diagonal of a Cholesky factor, and are the multipliers.
        """
        e, panels, tile = self.e, self._panels, self._tile
        multiplier = multipliers.square(self._top, self._top)
        for k, finished in enumerate(tile.accs):
            row = self._top + k
            if takes_roots:
                for column, acc in zip(tile.columns, finished, strict=True):
                    panels.put(self._panel, row, column, acc.get())
            if not unit:
                diagonal = e.keep(tirx.sqrt(multiplier(k, k)) if takes_roots else multiplier(k, k))
            for column, acc in zip(tile.columns, finished, strict=True):
                if not unit:
                    acc.set(acc.get() / diagonal)
                panels.put(self._panel, row, column, acc.get())
            if takes_roots:
                panels.put(self._panel, row, ix.mod(row, panels.width), diagonal)
            for i in range(k + 1, tile.rows):
                factor = e.keep(multiplier(i, k), "factor")
                for acc, known in zip(tile.accs[i], finished, strict=True):
                    acc.set(acc.get() - known.get() * factor)
