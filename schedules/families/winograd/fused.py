"""Emits Winograd's whole convolution for one block of tiles at a time.

The block's inputs are transformed, multiplied and transformed back while they are in cache.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr, numel, type_shape
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import (
    Operand,
    Panels,
    Prefetch,
    Rows,
    Sums,
    TileShape,
    sweep,
)
from tessera_tvm.schedules.cpu.register_tile import UNROLL, RowTiles
from tessera_tvm.schedules.families.direct.block import Block, Phase, blocks
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.patch import Patch
from tessera_tvm.schedules.families.direct.plan import BlockPlan, with_block_plan
from tessera_tvm.schedules.families.direct.prefetch import Prefetcher
from tessera_tvm.schedules.families.winograd import guard, operators
from tessera_tvm.schedules.families.winograd.tiling import TILE, Tiling, options
from tessera_tvm.schedules.families.winograd.transforms import slot, transform

_LINE = LINE_BYTES // 4
_PREFETCHING_TILES = 2  # so many register tiles share the prefetching of the next filters


def _odd_lines(size: int) -> int:
    """Rounds a stride up to an odd number of cache lines, which spreads over the cache's sets."""
    return (ix.ceil_div(size, _LINE) | 1) * _LINE


class _Task:
    """One block. Its transformed inputs and its products are both (position, tile, channel)."""

    def __init__(self, block: Block, plan: BlockPlan, tiling: Tiling, stack: ExitStack) -> None:
        self.block, self.plan, self.tiling = block, plan, tiling
        self.kernel, self.e, self.inputs = block.kernel, block.e, tiling.geometry.inputs
        _, phases, self.panels, _, self.width = type_shape(self.kernel.call.args[1].ty)
        self.all_panels = phases * self.panels  # of one position
        self.band = tiling.band_width(self.width)

        def allocate(name: str, dtype: str, size: int) -> tirx.Buffer:
            return stack.enter_context(self.e.scratch(name, dtype, size))

        self.patch = Patch(block, self.inputs, plan.lanes, planar=False, allocate=allocate)
        # The last register tile may overhang the rows.
        self.tiles_stride = _odd_lines(
            (numel(tiling.input_grid(block.sizes)) + plan.tile) * self.inputs
        )
        self.products_stride = _odd_lines((tiling.gemm_rows(block.sizes) + plan.tile) * self.band)
        self.tiles = allocate("tiles", "float32", tiling.positions * self.tiles_stride)
        self.products = allocate("products", "float32", tiling.positions * self.products_stride)
        self.grid = [self.e.let(count, "tiles") for count in tiling.input_grid(block.counts)]
        tiles = ix.ceil_div(tiling.gemm_rows(block.sizes), plan.tile)
        self.prefetcher = Prefetcher(
            block, plan.prefetch * tiling.positions * self.all_panels * tiles
        )

    def emit(self, first_band: Dim) -> None:
        e, tiling = self.e, self.tiling
        self.patch.fill(0)
        with e.ranges(self.grid, "tile") as tile:
            e.for_lanes(
                self.inputs, self.plan.lanes, partial(self._transform_input, tile), rolled=True
            )
        bands = ix.min(tiling.bands - first_band, self.plan.channels)
        with e.range(bands, "band") as band, self.block.phases() as phase:
            first, count = e.share(self.panels, ix.add(first_band, band), tiling.bands)
            count = count if self.panels % tiling.bands else self.panels // tiling.bands
            self._multiply(ix.add(ix.mul(phase.number, self.panels), first), count)
            with e.ranges(tiling.result_grid(phase.counts), "tile") as tile:
                _ResultTile(self, phase, tile, first, count).emit()

    def pixel(self, y: Dim, x: Dim) -> list[Dim]:
        """Returns the position of a tile's pixel, relative to its corner."""
        return [*[0] * (len(self.block.axes) - 2), y, ix.mul(x, self.tiling.dilation)]

    def _transform_input(self, tile: list[Dim], channels: Coord) -> None:
        e, tiling, patch = self.e, self.tiling, self.patch
        corner = ix.add(channels, e.let(patch.offset(tiling.corner(tile)), "corner"))
        row = ix.add(channels, e.let(ix.mul(ix.ravel(tile, self.grid), self.inputs), "row"))

        def read(y: Dim, x: int) -> Vector:
            return patch.get(ix.add(corner, patch.offset(self.pixel(y, x))))

        def write(y: int, x: Dim, value: Vector) -> None:
            position = ix.add(x, y * tiling.side)
            e.put(self.tiles, ix.add(row, ix.mul(position, self.tiles_stride)), value)

        matrix = operators.matrices(TILE, tiling.piece)[0]
        transform(e, matrix, tiling.axes, ix.lane_count(channels), read, write)

    def _multiply(self, first: Dim, count: Dim) -> None:
        """Computes the GEMM of each position, for `count` panels of filters from `first`."""
        e, tiling = self.e, self.tiling
        rows = RowTiles(e.let(tiling.gemm_rows(self.block.counts), "rows"), self.plan.tile)
        panel_size = tiling.steps * self.width
        with e.ranges((tiling.positions, count), "gemm") as (position, panel):
            number = ix.add(ix.mul(position, self.all_panels), ix.add(first, panel))
            right = e.let(ix.mul(number, panel_size), "right")
            following = vec.select(
                ix.expr(panel) + 1 < count, ix.expr(1), ix.expr(self.all_panels - panel)
            )
            ahead = e.let(following * panel_size, "ahead")
            with e.range(rows.count, "tile") as tile:
                self.prefetcher.step()
                top = e.let(rows.start(tile), "top")
                left = ix.add(ix.mul(position, self.tiles_stride), ix.mul(top, self.inputs))
                result = ix.add(ix.mul(position, self.products_stride), ix.mul(top, self.band))
                result = e.let(ix.add(result, ix.mul(panel, self.width)), "result")
                share = ix.mod(tile, _PREFETCHING_TILES) * (
                    UNROLL * self.width // _PREFETCHING_TILES
                )
                body = partial(self._register_tile, left, right, result, e.let(ahead + share))
                rows.dispatch(e, tile, body)

    def _register_tile(self, left: Dim, right: Dim, result: Dim, ahead: Dim, height: int) -> None:
        lanes, filters = self.plan.lanes, self.kernel.memory[self.kernel.call.args[1]]
        axes = [n for n, count in enumerate(self.tiling.taps) if count > 1]
        rows = Rows(
            Operand(self.tiles, "float32"),
            tuple(as_expr(ix.add(left, row * self.inputs)) for row in range(height)),
            tuple(as_expr(self.tiling.taps[n]) for n in axes),
            tuple(as_expr(ix.mul(numel(self.grid[n + 1 :]), self.inputs)) for n in axes),
        )
        pace = UNROLL * self.width
        lines = ix.ceil_div(pace // _PREFETCHING_TILES, _LINE)
        sweep(
            self.e,
            TileShape(height, self.width // lanes, lanes),
            Sums(self.products, as_expr(result), as_expr(self.band)),
            rows,
            Panels(Operand(filters, "float32"), as_expr(right)),
            self.inputs,
            (Prefetch(filters, as_expr(ix.add(right, ahead)), 0, pace, lines, _LINE),),
        )


class _ResultTile:
    """One tile of results, across the channels of a band."""

    def __init__(self, task: _Task, phase: Phase, tile: list[Dim], first: Dim, count: Dim) -> None:
        self.task, self.phase, self.e, self.tiling = task, phase, task.e, task.tiling
        e, tiling, self.lanes = task.e, task.tiling, task.plan.lanes
        self.corner = [e.let(position, "corner") for position in tiling.corner(tile)]
        self.row = e.let(ix.mul(ix.ravel(tile, task.grid), task.band), "row")
        self.first = ix.mul(first, task.width)
        self.channels = ix.mul(count, task.width)
        if tiling.geometry.outputs % task.width:
            self.channels = e.let(ix.min(tiling.geometry.outputs - self.first, self.channels))
        down, across = (phase.counts[n] - self.corner[n] for n in (-2, -1))
        self.rows = self._within(down, -2, 1) if tiling.axes == 2 else 1
        self.columns = self._within(across, -1, tiling.dilation)
        self.outputs = e.local("outputs", "float32", tiling.height * TILE * task.band)

    def _within(self, remaining: Dim, axis: int, spacing: int) -> Dim:
        """Counts the tile's pixels on an axis that have a result."""
        own = self.task.block.axes[axis]
        if isinstance(own.extent, int) and own.extent % (self.tiling.units[axis] * own.step) == 0:
            return TILE
        return self.e.let(ix.min(ix.ceil_div(ix.max(remaining, 0), spacing), TILE), "within")

    def emit(self) -> None:
        e, tiling = self.e, self.tiling
        peaks = guard.Peaks(e, tiling.height, TILE, self.lanes)
        with e.rolled([ix.ceil_div(self.channels, self.lanes)], "vector") as (vector,):
            self._transform(peaks, slot(vector, self.lanes))
        is_bad = e.register(vec.cast(peaks.is_inaccurate(self.rows, self.columns), "int32"))
        with e.when(ix.expr(ix.max(self.rows, self.columns)) <= tiling.piece):
            is_bad.set(is_bad.get() | vec.cast(self._has_outlier(), "int32"))
        with e.when(is_bad.get() > 0):
            e.for_lanes(self.channels, self.lanes, self._convolve)
        with e.rolled([self.rows, self.columns], "pixel") as (y, x):
            self.task.block.for_channels(self.channels, self.lanes, partial(self._write, y, x))

    def _slot(self, y: Dim, x: Dim, channels: Coord) -> Coord:
        return ix.add(channels, ix.mul(ix.add(ix.mul(y, TILE), x), self.task.band))

    def _transform(self, peaks: guard.Peaks, channels: Coord) -> None:
        e, task, tiling = self.e, self.task, self.tiling

        def read(y: Dim, x: int) -> Vector:
            position = ix.mul(ix.add(ix.mul(y, tiling.side), x), task.products_stride)
            value = e.keep(e.get(task.products, ix.add(channels, ix.add(self.row, position))))
            peaks.note_gemm_result(value)
            return value

        def write(y: int, x: Dim, value: Vector) -> None:
            peaks.note_output(y, x, value)
            e.put(self.outputs, self._slot(y, x, channels), value)

        matrix = operators.matrices(TILE, tiling.piece)[2]
        transform(e, matrix, tiling.axes, self.lanes, read, write)

    def _input(self, offset: Sequence[Dim], channels: Coord) -> Vector:
        """Loads from the patch, so many taps from the tile's corner."""
        place = list(map(ix.add, self.corner, self.task.block.tap_offset(offset)))
        return self.task.patch.get(self.task.patch.offset(place, channels))

    def _has_outlier(self) -> Vector:
        *outer, down, across = (axis.span for axis in self.task.block.axes)
        pixels = [*outer, down + self.tiling.height - 1, across + TILE - 1]
        return guard.has_outlier(self.e, pixels, self.task.inputs, self.lanes, self._input)

    def _convolve(self, channels: Coord) -> None:
        """Computes the tile again, as a direct convolution."""
        e, kernel, lanes = self.e, self.task.kernel, ix.lane_count(channels)
        _, *window, inputs, _ = type_shape((filters := kernel.call.args[3]).ty)
        # The zeros that pad the filters are left out, since an input may be infinite.
        extents = [*map(ix.min, window, self.phase.taps[1:]), inputs]
        with e.range(self.rows, "y") as y:
            totals = [e.register(vec.splat(vec.number(0, "float32"), lanes)) for _ in range(TILE)]
            with e.rolled(extents, "tap") as (*steps, k):
                tap = list(map(ix.add, steps, self.phase.corner[1:]))
                at = self.phase.number, *tap, k, ix.add(channels, self.first)
                weights = kernel.read(filters, at)
                *outer, down, across = 0, *tap
                for x, total in enumerate(totals):
                    value = self._input([*outer, ix.add(down, y), ix.add(across, x)], k)
                    total.set(weights * vec.splat(value, lanes) + total.get())
            for x, total in enumerate(totals):
                e.put(self.outputs, self._slot(y, x, channels), total.get())

    def _write(self, y: Dim, x: Dim, channels: Coord) -> None:
        position = list(map(ix.add, self.corner, self.task.pixel(y, x)))
        value = self.e.get(self.outputs, self._slot(y, x, channels))
        self.task.block.write(self.phase, position, ix.add(channels, self.first), value)


def emit(kernel: CpuKernel, plan: BlockPlan) -> None:
    tiling = Tiling(Geometry.of(kernel.call))
    slices = math.ceil(tiling.bands / plan.channels)
    tasks = blocks(kernel, tiling.geometry, plan, tiling.units, outer=slices)
    with tasks as (number, block, _), ExitStack() as stack:
        _Task(block, plan, tiling, stack).emit(ix.mul(number, plan.channels))


IMPLEMENTATION = with_block_plan(options, emit)
