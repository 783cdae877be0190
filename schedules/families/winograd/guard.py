"""Finds the tiles for which Winograd's method is not accurate, and which are convolved directly.

The transforms mix every input of a tile into every result, and rely on the unwanted terms to
cancel. A NaN or an infinity never cancels, and a huge value leaves its rounding error behind. Only
maxima are compared, so the answers are the same for any number of lanes.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.families.winograd.transforms import slot

# How far a tile's GEMM results may exceed a pixel's outputs. Trained networks stay under about 16.
_MAX_CANCELLATION = 24
_MAX_CONTRAST = 256  # the ratio between two input pixels, each at its largest channel
_MAX_GEMM_RESULT = int(np.float32(1e36).view(np.int32))  # larger ones could overflow


class Peaks:
    """The largest magnitudes so far, of all a tile's GEMM results and of each pixel's outputs."""

    def __init__(self, e: CpuEmitter, rows: int, columns: int, lanes: int) -> None:
        self.e, self.columns, self.lanes = e, columns, lanes
        zero = vec.splat(vec.number(0, "int32"), lanes)
        self.gemm = e.register(zero, "gemm_peak")
        self.pixels = e.local("pixel_peaks", "int32", rows * columns * lanes)
        for pixel in range(rows * columns):
            e.put(self.pixels, slot(pixel, lanes), zero)

    def _magnitude(self, value: Vector) -> Vector:
        return self.e.keep(vec.magnitude(vec.pad_lanes(value, self.lanes)))

    def _pixel(self, y: Dim, x: Dim) -> Dim:
        return ix.add(ix.mul(y, self.columns), x)

    def note_gemm_result(self, value: Vector) -> None:
        self.gemm.set(vec.larger(self._magnitude(value), self.gemm.get()))

    def note_output(self, y: Dim, x: Dim, value: Vector) -> None:
        at = slot(self._pixel(y, x), self.lanes)
        peak = self.e.keep(self.e.get(self.pixels, at))
        self.e.put(self.pixels, at, vec.larger(self._magnitude(value), peak))

    def is_inaccurate(self, rows: Dim, columns: Dim) -> Vector:
        """Tells whether the GEMM results are not finite, or dwarf all the outputs of some pixel."""
        e = self.e
        largest = e.keep(e.reduce_lanes(self.gemm.get(), vec.larger))
        least = e.keep(vec.splat(_divided(largest, _MAX_CANCELLATION), self.lanes))
        # Each pixel has a bit, which any lane with a large enough result sets.
        wanted, found = e.register(vec.like(0, largest)), e.register(vec.like(0, least))
        with e.range(rows, "y") as y, e.range(columns, "x") as x:
            pixel = self._pixel(y, x)
            bit = e.keep(vec.like(1, largest) << vec.cast(ix.expr(pixel), "int32"))
            peak = e.keep(e.get(self.pixels, slot(pixel, self.lanes)))
            wanted.set(wanted.get() | bit)
            found.set(found.get() | vec.select(peak >= least, bit, 0))
        missing = e.reduce_lanes(found.get(), operator.or_) < wanted.get()
        return vec.either(missing, largest > vec.like(_MAX_GEMM_RESULT, largest))


def has_outlier(
    e: CpuEmitter,
    pixels: Sequence[int],
    channels: int,
    lanes: int,
    read: Callable[[list[Dim], Coord], Vector],
) -> Vector:
    """Tells whether one input pixel of a tile dwarfs another that is not all zeros.

    It is needed where one outlier can reach every result, and leave `Peaks` none to compare with.
    """
    zero, highest = vec.number(0, "int32"), vec.number(0x7FFFFFFF, "int32")
    largest, least = e.register(zero, "largest"), e.register(highest, "least")
    with e.rolled(pixels, "pixel") as pixel:

        def magnitude(at: Coord) -> Vector:
            return vec.magnitude(read(pixel, at))

        peak = e.reduce(channels, lanes, zero, vec.larger, magnitude, rolled=True)
        largest.set(vec.larger(peak, largest.get()))
        least.set(vec.smaller(vec.select(peak > 0, peak, highest), least.get()))
    return least.get() < e.keep(_divided(largest.get(), _MAX_CONTRAST))


def _divided(magnitude: Vector, divisor: int) -> Vector:
    """Divides a `vec.magnitude`, which holds a float32's bits, and returns the quotient's bits."""
    quotient = vec.reinterpret(magnitude, "float32") * vec.number(1 / divisor, "float32")
    return vec.reinterpret(quotient, "int32")
