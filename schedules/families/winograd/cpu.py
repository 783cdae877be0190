"""Emits Winograd's input and output transforms as kernels of their own, one tile at a time."""

from functools import partial

from tvm import tirx

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.families.winograd import guard, operators
from tessera_tvm.schedules.families.winograd.transforms import slot, transform

_DIRECT_ROWS = 2  # the accumulators of so many rows fit the registers of any target


def _transform_input(kernel: CpuKernel, number: Dim, channels: Coord) -> None:
    e, call, lanes = kernel.e, kernel.call, ix.lane_count(channels)
    tile, (_, height, width, _) = int(call.attrs["tile"]), type_shape(call.args[0].ty)
    item, *corner = ix.unravel(number, dims(call.args[2].values))
    before = dims(call.attrs["before"])
    top, left = (e.let(ix.mul(c, tile) - n) for c, n in zip(corner, before, strict=True))

    def read(y: Dim, x: int) -> Vector:
        row, column = ix.add(top, y), ix.add(left, x)
        place = item, ix.clamp(row, height), ix.clamp(column, width), channels
        inside = vec.both(ix.inside(row, height), ix.inside(column, width))
        return e.keep(vec.select(inside, vec.splat(kernel.read(call.args[0], place), lanes), 0))

    def write(y: int, x: Dim, value: Vector) -> None:
        kernel.write(Index(kernel.shape, (ix.add(x, y * (tile + 2)), number, channels)), value)

    transform(e, operators.matrices(tile)[0], 2, lanes, read, write)


class _OutputTile:
    """One tile of results, across all of its channels."""

    def __init__(self, kernel: CpuKernel, number: Dim, lanes: int) -> None:
        self.kernel, self.e, self.number, self.lanes = kernel, kernel.e, number, lanes
        self.size = size = int(kernel.call.attrs["tile"])
        batch, height, width, self.channels = kernel.shape
        counts = ix.ceil_div(height, size), ix.ceil_div(width, size)
        self.item, *corner = ix.unravel(number, (batch, *counts))
        self.top, self.left = (self.e.let(ix.mul(c, size)) for c in corner)
        self.image, self.filters = kernel.call.args[2:]
        self.above, self.beside = dims(kernel.call.attrs["before"])
        self.rows, self.columns = self._within(height, self.top), self._within(width, self.left)

    def emit(self) -> None:
        e, peaks = self.e, guard.Peaks(self.e, self.size, self.size, self.lanes)
        e.for_lanes(self.channels, self.lanes, partial(self._transform, peaks))
        is_bad = e.register(vec.cast(peaks.is_inaccurate(self.rows, self.columns), "int32"))
        with e.when(ix.expr(ix.max(self.rows, self.columns)) <= 3):
            is_bad.set(is_bad.get() | vec.cast(self._has_outlier(), "int32"))
        with e.when(is_bad.get() > 0):
            e.for_lanes(self.channels, self.lanes, self._convolve)

    def _within(self, extent: Dim, start: Dim) -> Dim:
        even = isinstance(extent, int) and extent % self.size == 0
        return self.size if even else ix.min(extent - start, self.size)

    def _pixel(self, y: Dim, x: Dim) -> Dim:
        return ix.add(ix.mul(y, self.size), x)

    def _write(self, y: Dim, x: Dim, channels: Coord, value: Vector) -> None:
        place = self.item, ix.add(self.top, y), ix.add(self.left, x), channels
        self.kernel.write(Index(self.kernel.shape, place), value)

    def _write_all(self, outputs: tirx.Buffer, channels: Coord) -> None:
        e, lanes = self.e, ix.lane_count(channels)
        with e.range(self.rows, "y") as y, e.range(self.columns, "x") as x:
            self._write(y, x, channels, e.get(outputs, slot(self._pixel(y, x), lanes)))

    def _transform(self, peaks: guard.Peaks, channels: Coord) -> None:
        e, size, lanes = self.e, self.size, ix.lane_count(channels)
        outputs = e.local("outputs", "float32", size**2 * lanes)

        def read(y: Dim, x: int) -> Vector:
            place = ix.add(ix.mul(y, size + 2), x), self.number, channels
            value = self.kernel.read(self.kernel.call.args[0], place)
            peaks.note_gemm_result(value)
            return value

        def write(y: int, x: Dim, value: Vector) -> None:
            peaks.note_output(y, x, value)
            e.put(outputs, slot(self._pixel(y, x), lanes), value)

        transform(e, operators.matrices(size)[2], 2, lanes, read, write)
        self._write_all(outputs, channels)

    def _has_outlier(self) -> Vector:
        _, height, width, inputs = type_shape(self.image.ty)

        def read(pixel: list[Dim], channels: Coord) -> Vector:
            row = ix.clamp(ix.add(self.top, pixel[0]) - self.above, height)
            column = ix.clamp(ix.add(self.left, pixel[1]) - self.beside, width)
            return self.kernel.read(self.image, (self.item, row, column, channels))

        return guard.has_outlier(self.e, [self.size + 2] * 2, inputs, self.lanes, read)

    def _convolve(self, channels: Coord) -> None:
        """Computes and writes the tile again, as a direct convolution."""
        e, size, lanes = self.e, self.size, ix.lane_count(channels)
        _, height, width, inputs = type_shape(self.image.ty)
        zero = vec.splat(vec.number(0, "float32"), lanes)
        pixels = [(y, x) for y in range(_DIRECT_ROWS) for x in range(size)]
        outputs = e.local("outputs", "float32", size**2 * lanes)
        with e.range(size**2, "pixel") as pixel:
            e.put(outputs, slot(pixel, lanes), zero)
        with e.range(9, "tap") as tap, e.range(size // _DIRECT_ROWS, "strip") as strip:
            down, across = (e.let(c) for c in ix.unravel(tap, (3, 3)))
            first = ix.mul(strip, _DIRECT_ROWS)
            top = e.let(ix.add(ix.add(self.top, first), down) - self.above, "top")
            left = e.let(ix.add(self.left, across) - self.beside, "left")
            rows = [e.let(ix.clamp(top + y, height), "row") for y in range(_DIRECT_ROWS)]
            columns = [e.let(ix.clamp(left + x, width), "column") for x in range(size)]
            accs = [e.register(zero) for _ in pixels]
            with e.rolled([inputs], "k") as (k,):
                weights = self.kernel.read(self.filters, (down, across, k, channels))
                for (y, x), total in zip(pixels, accs, strict=True):
                    value = self.kernel.read(self.image, (self.item, rows[y], columns[x], k))
                    total.set(weights * vec.splat(value, lanes) + total.get())
            for (y, x), total in zip(pixels, accs, strict=True):
                inside = vec.both(ix.inside(top + y, height), ix.inside(left + x, width))
                at = slot(self._pixel(ix.add(first, y), x), lanes)
                e.put(outputs, at, e.get(outputs, at) + e.keep(vec.select(inside, total.get(), 0)))
        self._write_all(outputs, channels)


def emit(kernel: CpuKernel, plan: LoopPlan) -> None:
    is_input = op_name(kernel.call) == operators.INPUT.name
    stacked = kernel.call if is_input else kernel.call.args[0]
    positions, tiles, channels = type_shape(stacked.ty)
    with kernel.e.tasks(tiles, positions * channels, plan.grain) as number:
        if is_input:
            kernel.e.for_lanes(channels, plan.lanes, partial(_transform_input, kernel, number))
        else:
            _OutputTile(kernel, number, plan.lanes).emit()


IMPLEMENTATION = with_loop_plan(emit)
