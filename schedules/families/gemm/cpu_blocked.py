"""The loop nest of the cache-blocked CPU GEMMs, behind matmul and convolution.

A task multiplies a block of row tiles by a group of packed panels, in one or more passes along K.
The group stays in L2 while the tiles pass over it. Subclasses say where the operands come from.
"""

import math
from abc import ABC, abstractmethod
from typing import Protocol

from tessera_tvm.ir.types import Dim, as_expr, is_one, is_static, numel
from tessera_tvm.schedules.common import Coord, Index, elementwise, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import Results, Sums, TileShape, epilogue_results
from tessera_tvm.schedules.cpu.register_tile import RowTiles
from tessera_tvm.schedules.families.gemm.cpu_plans import GemmPlan

_CALL_STEPS = 192  # a routine repays its many arguments with so many steps, over all its panels


class Sizes(Protocol):
    batch: Dim
    m: Dim
    n: Dim

    def result_index(self, item: Dim, row: Dim, column: Coord) -> Index: ...


class BlockedGemm(ABC):
    item: Dim  # the task's position in the batch
    first_panel: Dim
    count: Dim  # of the task's row tiles
    k_pass: Dim
    nth: Dim  # the current row tile's position in the task
    top: Dim  # its first row

    def __init__(self, kernel: CpuKernel, plan: GemmPlan, gemm: Sizes, passes: Dim) -> None:
        self.kernel, self.e, self.plan, self.sizes, self.passes = (
            kernel,
            kernel.e,
            plan,
            gemm,
            passes,
        )
        self.width = plan.vectors * plan.lanes
        self.stride = plan.panels * self.width  # of a row of accumulators on the stack
        self.shortest_call = _CALL_STEPS // plan.panels
        self.tiles = RowTiles(gemm.m, plan.rows)
        self.panel_count = ix.ceil_div(gemm.n, self.width)
        self.blocks, self.group = self._partition()

    def start_task(self) -> None:  # noqa: B027
        """Emits what a task does before its first pass."""

    def start_pass(self) -> None:  # noqa: B027
        """Emits what a pass does before its first row tile."""

    def start_tile(self) -> None:  # noqa: B027
        """Emits what a row tile does before its first panel."""

    @abstractmethod
    def multiply(self, shape: TileShape, sums: Sums) -> None:
        """Accumulates the current pass of the current row tile, for each of the task's panels."""

    def row_number(self, row: Dim) -> Dim:
        """Returns a row of the current tile. One that overhangs repeats the last row."""
        number = ix.add(self.top, row)
        return ix.min(number, self.sizes.m - 1) if self.tiles.overhangs else number

    def columns(self) -> Dim:
        """Returns how many of the result's columns the task computes."""
        start, most = (ix.mul(n, self.width) for n in (self.first_panel, self.group))
        return _clipped(self.sizes.n, start, most)

    def _partition(self) -> tuple[Dim, Dim]:
        """Returns the number of blocks of row tiles, and the panels per task.

        If symbolic sizes turn out small, tasks shrink until there are `plan.tasks` of them.
        """
        e, plan, batch, tiles = self.e, self.plan, self.sizes.batch, self.tiles.count
        blocks, group = e.let(ix.ceil_div(tiles, plan.tiles), "blocks"), plan.panels
        if is_static((tiles, self.panel_count)):
            return blocks, group
        if group > 1 and plan.tasks > 1:
            share = ix.div(numel((batch, blocks, self.panel_count)), plan.tasks)
            group = ix.max(ix.min(share, group), 1)
        group = self.opaque(self.narrowed(group), "group")
        if plan.tasks > 1:
            others = ix.max(ix.mul(batch, ix.ceil_div(self.panel_count, group)), 1)
            wanted = ix.min(ix.ceil_div(plan.tasks, others), tiles)
            blocks = self.opaque(ix.max(wanted, blocks), "blocks")
        return blocks, group

    def opaque(self, value: Dim, name: str) -> Dim:
        """Binds a size that TVM's simplifier would take seconds to substitute into every index."""
        return value if isinstance(value, int) else self.e.let(self.e.keep(value), name)

    def narrowed(self, group: Dim) -> Dim:
        """Returns the panels per task, given how many the plan and the threads allow."""
        return group

    def waiting_tiles(self) -> int:
        """Returns the most row tiles whose accumulators are on the stack at once."""
        return 1 if is_one(self.passes) else self.plan.tiles

    def emit(self) -> None:
        e, plan, tiles, blocks = self.e, self.plan, self.tiles, self.blocks
        grid = (self.sizes.batch, blocks, ix.ceil_div(self.panel_count, self.group))
        with e.range(numel(grid), "task", parallel=plan.parallel) as task:
            self.item, block, group = (e.let(c) for c in ix.unravel(task, grid))
            first = e.let(ix.div(ix.mul(block, tiles.count), blocks), "first_tile")
            self.count = e.let(ix.div(ix.mul(block + 1, tiles.count), blocks) - first, "tiles")
            self.first_panel = e.let(ix.mul(group, self.group), "first_panel")
            height = plan.rows * self.waiting_tiles()
            self.acc = e.local("acc", self.kernel.dtype, height * self.stride)
            self.start_task()
            with e.range(self.passes, "k_pass") as self.k_pass:
                self.start_pass()
                with e.range(self.count, "tile") as self.nth:
                    self._row_tile(e.let(ix.add(first, self.nth), "tile"))

    def _row_tile(self, tile: Dim) -> None:
        e, plan, tiles = self.e, self.plan, self.tiles
        self.top = e.let(tiles.start(tile), "top")
        base = 0 if is_one(self.passes) else ix.mul(self.nth, self.plan.rows * self.stride)
        if not isinstance(self.passes, int):
            base = e.let(vec.select(self.passes > 1, as_expr(base), as_expr(0)), "base")
        self.start_tile()
        sums, shape = self._sums(base), TileShape(0, plan.vectors, plan.lanes, plan.dot)
        tiles.dispatch(e, tile, lambda rows: self.multiply(shape._replace(rows=rows), sums))
        if is_one(self.passes):
            self._epilogue(tiles.size(tile), base)
        else:
            with e.when(self.k_pass + 1 >= self.passes):
                self._epilogue(tiles.size(tile), base)

    def _sums(self, base: Dim) -> Sums:
        count = _clipped(self.panel_count, self.first_panel, self.group)
        if is_one(count):
            # LLVM gives registers to the deepest loop, which would otherwise be the epilogue's. Its
            # constants would then evict the accumulators, so keep this loop with an opaque count.
            count = self.e.opaque_one()
        start, stride, panels = map(as_expr, (base, self.stride, self.e.let(count, "panels")))
        return Sums(self.acc, start, stride, panels, as_expr(self.k_pass), self._results())

    def _results(self) -> tuple[Results, ...]:
        corner = self.sizes.result_index(self.item, self.top, ix.mul(self.first_panel, self.width))
        is_last = vec.cast(ix.expr(self.k_pass) + 1 >= self.passes, "int64")
        return epilogue_results(self.kernel, corner, is_last)

    def _epilogue(self, rows: Dim, base: Dim) -> None:
        """Runs the epilogue on a tile's finished accumulators, and stores the results."""
        e, start, n = self.e, ix.mul(self.first_panel, self.width), self.sizes.n
        columns, lanes = self.columns(), self.plan.lanes
        if isinstance(n, int) and n % lanes == 0:  # longer vectors, as long as they leave no tail
            lanes = math.gcd(
                n, self.width, lanes * max(elementwise.interleaving(self.kernel.graph), 2)
            )
        with e.rolled([rows], "row") as (row,):
            acc = e.let(ix.add(base, ix.mul(row, self.stride)) - start, "acc")

            def store(column: Coord) -> None:
                at = self.sizes.result_index(self.item, ix.add(self.top, row), column)
                self.kernel.write(at, e.get(self.acc, ix.add(column, acc)))

            e.for_lanes(columns, lanes, store, start, rolled=True)


def _clipped(total: Dim, start: Dim, size: Dim) -> Dim:
    """Returns how many of the `size` elements from `start` lie within `total`."""
    if is_static((total, size)) and (total % size == 0 or total < size):
        return min(total, size)
    return ix.min(total - start, size)
