"""Blocked LU, Cholesky and triangular solves of one matrix, whose panels are shared by threads.

LU rounds as plain elimination does, so it picks the same pivots and finds the same matrices
singular.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.factorization.elimination import Multipliers, Rows
from tessera_tvm.schedules.families.factorization.panels import Panels, is_column_major
from tessera_tvm.schedules.families.factorization.plans import FactorPlan


def _lower_triangle(row: Coord, column: Coord, value: Vector) -> Vector:
    lanes = ix.lane_count(value)
    return vec.select(vec.splat(ix.expr(row), lanes) >= vec.splat(ix.expr(column), lanes), value, 0)


class Blocked:
    """Emits an algorithm for the matrix numbered `matrix`. A `grain` of 0 uses one thread."""

    def __init__(self, kernel: CpuKernel, plan: FactorPlan, matrix: Dim, grain: int) -> None:
        self.kernel, self.e, self.matrix = kernel, kernel.e, matrix
        self.lanes, self.width, self.height = plan.lanes, plan.lanes * plan.vectors, plan.rows
        self._grain = grain
        _, self.rows, self.columns = kernel.shape

    def _allocate(self, rows: Dim, columns: Dim) -> AbstractContextManager[Panels]:
        return Panels.allocate(self.kernel, rows, columns, self.lanes, self.width)

    def _tasks(self, count: Dim, rows: Dim, depth: Dim = 0) -> AbstractContextManager[Dim]:
        """Loops over pieces of panels, each with `rows` that take `depth` updates."""
        cost = ix.mul(rows, self.width) * (1 + ix.div(depth, 2 * self.lanes))
        return self.e.tasks(count, cost, self._grain)

    def _read(self, operand: int, row: Coord, column: Coord) -> Vector:
        return self.kernel.read(self.kernel.call.args[operand], (self.matrix, row, column))

    def _write(self, row: Coord, column: Coord, value: Vector) -> None:
        self.kernel.write(Index(self.kernel.shape, (self.matrix, row, column)), value)

    @contextmanager
    def _tiles(self, start: Dim, stop: Dim) -> Iterator[Dim]:
        """Loops over the top rows of the tiles from `start` to `stop`, or to the matrix's end."""
        count = ix.ceil_div(ix.min(stop, self.rows) - start, self.height)
        with self.e.range(count, "tile") as tile:
            yield self.e.let(ix.add(start, ix.mul(tile, self.height)), "top")

    def _finish_band(self, factor: Panels, panel: Dim, band: Dim, *, takes_roots: bool) -> None:
        multipliers = Multipliers(factor, transposed=True)
        with self._tiles(band * self.width, (band + 1) * self.width) as top:
            rows = Rows(factor, panel, top, self.height, in_turn=False)
            rows.subtract(multipliers, 0, top)
            rows.substitute(multipliers, unit=False, takes_roots=takes_roots)

    def cholesky(self) -> None:
        """Finds the upper factor in bands of rows, each as high as a panel is wide."""
        e, width, upper = self.e, self.width, bool(self.kernel.call.attrs["upper"])

        def read(row: Coord, column: Coord) -> Vector:
            return self._read(0, row, column) if upper else self._read(0, column, row)

        def write(row: Coord, column: Coord, value: Vector) -> None:
            at = (row, column) if upper else (column, row)
            self._write(*at, _lower_triangle(column, row, value))

        transposes = is_column_major(self.kernel, self.kernel.call.args[0]) == upper
        with self._allocate(self.rows, self.rows) as factor:
            with self._tasks(factor.count, self.rows) as panel:
                factor.load(panel, read, transposes, stop=(panel + 1) * width)
            with e.range(factor.count, "band") as band:
                self._finish_band(factor, band, band, takes_roots=True)
                with self._tasks(factor.count - 1 - band, width, (band + 1) * width) as later:
                    self._finish_band(factor, band + 1 + later, band, takes_roots=False)
            with self._tasks(factor.count, self.rows) as panel:
                factor.store(panel, write, transposes=not upper)

    def solve_triangular(self) -> None:
        """Solves each panel of the right side apart. An upper triangle is read back to front."""
        e, call, width, size = self.e, self.kernel.call, self.width, self.rows
        upper, unit, tril = (bool(call.attrs[name]) for name in ("upper", "unit", "tril"))
        transposed = is_column_major(self.kernel, call.args[0])

        def flipped(at: Coord) -> Coord:
            return ix.add(ix.mul(at, -1), size - 1) if upper else at

        def read_matrix(row: Coord, column: Coord) -> Vector:
            return self._read(0, *map(flipped, (column, row) if transposed else (row, column)))

        def write(step: Coord, column: Coord, value: Vector) -> None:
            row = flipped(step)
            self._write(row, column, _lower_triangle(row, column, value) if tril else value)

        with self._allocate(size, size) as matrix:
            multipliers = Multipliers(matrix, transposed)
            with self._tasks(matrix.count, size) as panel:
                bounds = (0, (panel + 1) * width) if transposed else (panel * width, None)
                matrix.load(panel, read_matrix, False, *bounds)
            with (
                self._tasks(ix.ceil_div(self.columns, width), size, size) as panel,
                self._allocate(size, width) as room,
            ):
                first = e.let(panel * width, "first")
                x = replace(room, first=first, columns=self.columns)
                transposes = is_column_major(self.kernel, call.args[1])
                x.load(0, lambda i, j: self._read(1, flipped(i), j), transposes)
                start = first if tril and not upper else 0
                with self._tiles(start, size - first if tril and upper else size) as top:
                    rows = Rows(x, 0, top, self.height, in_turn=False)
                    rows.subtract(multipliers, start, top)
                    rows.substitute(multipliers, unit=unit)
                x.store(0, write)

    def lu(self) -> None:
        """Applies each factored panel to all later ones, and factors the next in the same step.

        A panel mostly stays with one thread, and the others need not wait while it is factored.
        """
        e, width, steps = self.e, self.width, self.kernel.shapes[1][1]
        transposes = is_column_major(self.kernel, self.kernel.call.args[0])

        def swap_rows(panel: Dim, start: Dim, stop: Dim) -> None:
            with e.range(ix.min(stop, steps) - start, "k") as k:
                lu.swap_rows(panel, start + k, e.let(e.get(pivots, start + k), "pivot"))

        with (
            self._allocate(self.rows, self.columns) as lu,
            e.scratch("pivots", "int64", steps) as pivots,
        ):
            with e.range(ix.ceil_div(steps, width) + 1, "step") as step:
                stop = e.let(step * width, "stop")
                with self._tasks(lu.count - step, self.rows - stop + width, width) as later:
                    panel = e.let(step + later, "panel")
                    with e.when(vec.equal(step, 0)):
                        lu.load(panel, lambda i, j: self._read(0, i, j), transposes)
                    with e.otherwise():
                        swap_rows(panel, stop - width, stop)
                        self._update_panel(lu, panel, stop - width, stop)
                    with e.when(tirx.And(vec.equal(later, 0), stop < steps)):
                        self._factor_panel(lu, panel, ix.min(steps - stop, width), pivots)
            with self._tasks(lu.count, self.rows) as panel:
                swap_rows(panel, (panel + 1) * width, steps)
                lu.store(panel, self._write)

    def _update_panel(self, lu: Panels, panel: Dim, start: Dim, stop: Dim) -> None:
        """Finishes a panel's rows from `start` to `stop`, and subtracts them from those below."""
        multipliers = Multipliers(lu, transposed=False)
        with self._tiles(start, stop) as top:
            rows = Rows(lu, panel, top, self.height, in_turn=True)
            rows.subtract(multipliers, start, top)
            rows.substitute(multipliers, unit=True)
        with self._tiles(stop, self.rows) as top:
            rows = Rows(lu, panel, top, self.height, in_turn=True)
            rows.subtract(multipliers, start, stop)
            rows.store()

    def _factor_panel(self, lu: Panels, panel: Dim, count: Dim, pivots: tirx.Buffer) -> None:
        """Eliminates `count` columns, and searches each next one for its pivot on the way."""
        e, kernel, start = self.e, self.kernel, panel * self.width
        best = e.register(ix.expr(start), "best")
        largest = e.register(tirx.abs(lu.get(panel, start, 0)), "largest")

        def consider(row: Dim, column: Dim) -> None:
            size = e.keep(tirx.abs(lu.get(panel, row, column)), "size")
            with e.when(size > largest.get()):
                best.set(ix.expr(row))
                largest.set(size)

        with e.range(self.rows - start) as i:
            consider(start + i, 0)
        with e.range(count, "k") as k:
            top, pivot_row = e.let(start + k, "top"), e.let(best.get(), "pivot_row")
            e.put(pivots, top, pivot_row)
            kernel.write(Index(kernel.shapes[1], (self.matrix, top)), pivot_row, result=1)
            lu.swap_rows(panel, top, pivot_row)
            pivot = lu.get(panel, top, k)
            divisor = e.keep(vec.select(vec.equal(pivot, 0), 1, pivot), "divisor")
            above = [lu.get(panel, top, column) for column in lu.vectors]
            lanes = [e.keep(vec.cast(ix.expr(column), kernel.dtype)) for column in lu.vectors]
            here = e.keep(vec.splat(vec.cast(ix.expr(k), kernel.dtype), self.lanes))
            following = e.let(ix.min(k + 1, self.width - 1), "following")
            best.set(ix.expr(top + 1))
            largest.set(vec.number(0, kernel.dtype))
            with e.range(self.rows - top - 1) as i:
                row = e.let(top + 1 + i, "row")
                factor = e.keep(lu.get(panel, row, k) / divisor, "factor")
                for column, known, lane in zip(lu.vectors, above, lanes, strict=True):
                    old = lu.get(panel, row, column)
                    left = vec.select(vec.equal(lane, here), factor, old)
                    lu.put(panel, row, column, vec.select(lane > here, old - known * factor, left))
                consider(row, following)
