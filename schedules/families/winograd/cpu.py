"""Emits Winograd's input and output transforms, one tile and one vector of channels at a time.

The transforms mix every input of a tile into every result, and rely on the unwanted terms to
cancel. A NaN or an infinity never cancels, and a huge value leaves its rounding error behind. So
the output transform compares a tile's GEMM results with its outputs, and convolves a bad tile
directly.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan
from tessera_tvm.schedules.families.winograd import operators

# How far a tile's GEMM results may exceed a pixel's outputs. Trained networks stay under about 16.
_MAX_CANCELLATION = 24
_MAX_CONTRAST = 256  # the ratio between two input pixels, each at its largest channel
_MAX_GEMM_RESULT = int(np.float32(1e36).view(np.int32))  # larger ones could overflow
_DIRECT_ROWS = 2  # the accumulators of so many rows fit the registers of any target


def _matrix_times(e: CpuEmitter, matrix: np.ndarray, values: Sequence[Vector]) -> list[Vector]:
    results = []
    for row in matrix:
        # Starting from a factor of one saves a multiplication.
        terms = [(float(factor), x) for factor, x in zip(row, values, strict=True) if factor]
        total = None
        for factor, value in sorted(terms, key=lambda term: term[0] != 1):
            term = value if factor == 1 else value * vec.like(factor, value)
            total = e.keep(term if total is None else term + total)
        results.append(total)
    return results


def _transform(
    e: CpuEmitter,
    matrix: np.ndarray,
    lanes: int,
    read: Callable[[Dim, int], Vector],
    write: Callable[[Dim, list[Vector]], None],
    columns: Dim,
) -> None:
    """Computes `matrix @ tile @ matrix.T`, and passes its first `columns` columns to `write`."""
    outputs, inputs = matrix.shape
    half = e.local("half", "float32", inputs * outputs * lanes)

    def slot(row: Dim, column: Dim) -> Coord:
        return _slot(ix.add(ix.mul(row, outputs), column), lanes)

    with e.range(inputs, "y") as y:
        for x, value in enumerate(_matrix_times(e, matrix, [read(y, x) for x in range(inputs)])):
            e.put(half, slot(y, x), value)
    with e.range(columns, "x") as x:
        write(x, _matrix_times(e, matrix, [e.keep(e.get(half, slot(y, x))) for y in range(inputs)]))


def _transform_input(kernel: CpuKernel, number: Dim, channels: Coord) -> None:
    e, call, lanes = kernel.e, kernel.call, ix.lane_count(channels)
    tile, (batch, height, width, _) = int(call.attrs["tile"]), type_shape(call.args[0].ty)
    item, *corner = ix.unravel(number, (batch, *dims(call.attrs["counts"])))
    before = dims(call.attrs["before"])
    top, left = (e.let(ix.mul(c, tile) - n) for c, n in zip(corner, before, strict=True))

    def read(y: Dim, x: int) -> Vector:
        row, column = ix.add(top, y), ix.add(left, x)
        place = item, ix.clamp(row, height), ix.clamp(column, width), channels
        inside = vec.both(ix.inside(row, height), ix.inside(column, width))
        return e.keep(vec.select(inside, vec.splat(kernel.read(call.args[0], place), lanes), 0))

    def write(x: Dim, values: list[Vector]) -> None:
        for y, value in enumerate(values):
            kernel.write(Index(kernel.shape, (ix.add(x, y * (tile + 2)), number, channels)), value)

    _transform(e, operators.matrices(tile)[0], lanes, read, write, tile + 2)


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
        self.rows = ix.min(height - self.top, size) if height % size else size
        self.columns = ix.min(width - self.left, size) if width % size else size

    def emit(self) -> None:
        e, zero = self.e, vec.splat(vec.number(0, "int32"), self.lanes)
        # The largest magnitudes so far, of all the GEMM results and of each pixel's outputs.
        self.gemm_peak = e.register(zero, "gemm_peak")
        self.pixel_peaks = e.local("pixel_peaks", "int32", self.size**2 * self.lanes)
        for pixel in range(self.size**2):
            e.put(self.pixel_peaks, _slot(pixel, self.lanes), zero)
        e.for_lanes(self.channels, self.lanes, self._transform)
        is_bad = e.register(vec.cast(self._is_inaccurate(), "int32"), "is_bad")
        # In so few pixels one outlier can reach every result, and leave none to compare with.
        with e.when(ix.expr(ix.max(self.rows, self.columns)) <= 3):
            is_bad.set(is_bad.get() | vec.cast(self._has_outlier(), "int32"))
        with e.when(is_bad.get() > 0):
            e.for_lanes(self.channels, self.lanes, self._convolve)

    def _pixel(self, y: Dim, x: Dim) -> Dim:
        return ix.add(ix.mul(y, self.size), x)

    def _write(self, y: Dim, x: Dim, channels: Coord, value: Vector) -> None:
        place = self.item, ix.add(self.top, y), ix.add(self.left, x), channels
        self.kernel.write(Index(self.kernel.shape, place), value)

    def _magnitude(self, value: Vector) -> Vector:
        return self.e.keep(vec.magnitude(vec.pad_lanes(value, self.lanes)))

    def _transform(self, channels: Coord) -> None:
        e, size, lanes = self.e, self.size, ix.lane_count(channels)

        def read(y: Dim, x: int) -> Vector:
            place = ix.add(ix.mul(y, size + 2), x), self.number, channels
            value = self.kernel.read(self.kernel.call.args[0], place)
            self.gemm_peak.set(vec.larger(self._magnitude(value), self.gemm_peak.get()))
            return value

        def write(x: Dim, values: list[Vector]) -> None:
            column = e.local("column", "float32", size * lanes)  # so the epilogue is emitted once
            for y, value in enumerate(values):
                e.put(column, _slot(y, lanes), value)
                at = _slot(self._pixel(y, x), self.lanes)
                peak = e.keep(e.get(self.pixel_peaks, at))
                e.put(self.pixel_peaks, at, vec.larger(self._magnitude(value), peak))
            with e.range(self.rows, "y") as y:
                self._write(y, x, channels, e.get(column, _slot(y, lanes)))

        _transform(e, operators.matrices(size)[2], lanes, read, write, self.columns)

    def _is_inaccurate(self) -> Vector:
        """Tells whether the GEMM results are not finite, or dwarf all the outputs of some pixel.

        Only maxima are compared, so the answer is the same for any number of lanes.
        """
        e = self.e
        largest = e.keep(e.reduce_lanes(self.gemm_peak.get(), vec.larger))
        least = e.keep(vec.splat(_divided(largest, _MAX_CANCELLATION), self.lanes))
        # Each pixel has a bit, which any lane with a large enough result sets.
        wanted, found = e.register(vec.like(0, largest)), e.register(vec.like(0, least))
        with e.range(self.rows, "y") as y, e.range(self.columns, "x") as x:
            pixel = self._pixel(y, x)
            bit = e.keep(vec.like(1, largest) << vec.cast(ix.expr(pixel), "int32"))
            peak = e.keep(e.get(self.pixel_peaks, _slot(pixel, self.lanes)))
            wanted.set(wanted.get() | bit)
            found.set(found.get() | vec.select(peak >= least, bit, 0))
        missing = e.reduce_lanes(found.get(), operator.or_) < wanted.get()
        return vec.either(missing, largest > vec.like(_MAX_GEMM_RESULT, largest))

    def _has_outlier(self) -> Vector:
        """Tells whether one input pixel of the tile dwarfs another that is not all zeros."""
        e, (_, height, width, inputs) = self.e, type_shape(self.image.ty)
        zero, highest = vec.number(0, "int32"), vec.number(0x7FFFFFFF, "int32")
        largest, least = e.register(zero, "largest"), e.register(highest, "least")
        with e.range(self.size + 2, "y") as y, e.range(self.size + 2, "x") as x:
            row = e.let(ix.clamp(ix.add(self.top, y) - self.above, height), "row")
            column = e.let(ix.clamp(ix.add(self.left, x) - self.beside, width), "column")

            def magnitude(channels: Coord) -> Vector:
                at = self.item, row, column, channels
                return vec.magnitude(self.kernel.read(self.image, at))

            peak = e.reduce(inputs, self.lanes, zero, vec.larger, magnitude)
            largest.set(vec.larger(peak, largest.get()))
            least.set(vec.smaller(vec.select(peak > 0, peak, highest), least.get()))
        return least.get() < e.keep(_divided(largest.get(), _MAX_CONTRAST))

    def _convolve(self, channels: Coord) -> None:
        """Computes and writes the tile again, as a direct convolution."""
        e, size, lanes = self.e, self.size, ix.lane_count(channels)
        _, height, width, inputs = type_shape(self.image.ty)
        zero = vec.splat(vec.number(0, "float32"), lanes)
        pixels = [(y, x) for y in range(_DIRECT_ROWS) for x in range(size)]
        outputs = e.local("outputs", "float32", size**2 * lanes)
        with e.range(size**2, "pixel") as pixel:
            e.put(outputs, _slot(pixel, lanes), zero)
        with e.range(9, "tap") as tap, e.range(size // _DIRECT_ROWS, "strip") as strip:
            down, across = (e.let(c) for c in ix.unravel(tap, (3, 3)))
            first = ix.mul(strip, _DIRECT_ROWS)
            top = e.let(ix.add(ix.add(self.top, first), down) - self.above, "top")
            left = e.let(ix.add(self.left, across) - self.beside, "left")
            rows = [e.let(ix.clamp(top + y, height), "row") for y in range(_DIRECT_ROWS)]
            columns = [e.let(ix.clamp(left + x, width), "column") for x in range(size)]
            accs = [e.register(zero) for _ in pixels]
            with e.range(inputs, "k") as k:
                weights = self.kernel.read(self.filters, (down, across, k, channels))
                for (y, x), total in zip(pixels, accs, strict=True):
                    value = self.kernel.read(self.image, (self.item, rows[y], columns[x], k))
                    total.set(weights * vec.splat(value, lanes) + total.get())
            for (y, x), total in zip(pixels, accs, strict=True):
                inside = vec.both(ix.inside(top + y, height), ix.inside(left + x, width))
                at = _slot(self._pixel(ix.add(first, y), x), lanes)
                e.put(outputs, at, e.get(outputs, at) + e.keep(vec.select(inside, total.get(), 0)))
        with e.range(self.rows, "y") as y, e.range(self.columns, "x") as x:
            self._write(y, x, channels, e.get(outputs, _slot(self._pixel(y, x), lanes)))


def _divided(magnitude: Vector, divisor: int) -> Vector:
    """Divides a `vec.magnitude`, which holds a float32's bits, and returns the quotient's bits."""
    quotient = vec.reinterpret(magnitude, "float32") * vec.number(1 / divisor, "float32")
    return vec.reinterpret(quotient, "int32")


def _slot(number: Dim, lanes: int) -> Coord:
    return ix.lanes_at(ix.mul(number, lanes), lanes)


def emit(kernel: CpuKernel, plan: LoopPlan) -> None:
    is_input = op_name(kernel.call) == operators.INPUT.name
    stacked = kernel.call if is_input else kernel.call.args[0]
    positions, tiles, channels = type_shape(stacked.ty)
    with kernel.e.tasks(tiles, positions * channels, plan.grain) as number:
        if is_input:
            kernel.e.for_lanes(channels, plan.lanes, partial(_transform_input, kernel, number))
        else:
            _OutputTile(kernel, number, plan.lanes).emit()
