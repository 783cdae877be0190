"""Copies the part of an image that one block reads into a small array, which stays in cache.

The copy pads with zeros, computes the image's fused producers, and transposes in registers if the
image is stored the other way round. The loops that multiply then read at constant offsets.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import tirx

from tessera_tvm.ir.graph import op_name, permutation
from tessera_tvm.ir.types import Dim, is_one, same_shape, type_shape
from tessera_tvm.schedules.common import Coord, Vector, elementwise, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.direct.block import Block
from tessera_tvm.schedules.families.direct.geometry import Geometry

_NARROWEST_SQUARE = 4  # fewer channels are gathered, rather than transposed
_ROW_CYCLES = 150  # to find a row's bounds, and to start its stream from memory

_Read = Callable[[Coord, Coord], Vector]  # reads a row of the image at a column and a channel


def is_planar(kernel: CpuKernel) -> bool:
    """Tells whether the tensor behind a convolution's image is contiguous along the width."""
    value = kernel.call.args[0]
    axis = value.ty.ndim - 2
    while (call := kernel.graph.values.get(value)) is not None:
        name, shape = op_name(call), type_shape(value.ty)
        if name == "permute_dims":
            value, axis = call.args[0], permutation(call)[axis]
        elif name in elementwise.OPERATORS:
            whole = [x for x in call.args if same_shape(type_shape(x.ty), shape)]
            if not whole:
                break
            value = whole[0]
        elif name in ("strided_slice", "nn.pad", "take", "flip"):
            if call.args[0].ty.ndim != len(shape):
                break
            value = call.args[0]
        else:
            break
    return all(map(is_one, type_shape(value.ty)[axis + 1 :]))


def pixels(geometry: Geometry, positions: Sequence[int]) -> int:
    """Counts the pixels in the patch of a block that has so many positions on each axis."""
    return math.prod(axis.reach(n) for axis, n in zip(geometry.axes, positions, strict=True))


def copy_cycles(geometry: Geometry, positions: Sequence[int], pixel_cycles: float) -> float:
    count = pixels(geometry, positions)
    return count * (pixel_cycles + _ROW_CYCLES / geometry.axes[-1].reach(positions[-1]))


class Patch:
    """Some channels of a block's inputs. A `planar` patch has its channels first, and else last.

    `slack` elements follow it, for loads that run past its end. By default it is on the stack.
    """

    def __init__(
        self,
        block: Block,
        channels: int,
        lanes: int,
        *,
        planar: bool,
        slack: int = 0,
        allocate: Callable[[str, str, int], tirx.Buffer] | None = None,
    ) -> None:
        self.block, self.kernel, self.e = block, block.kernel, block.e
        self.channels, self.lanes, self.planar = channels, lanes, planar
        self.shape = [axis.reach(n) for axis, n in zip(block.axes, block.sizes, strict=True)]
        # Planes that lie an odd number of vectors apart spread over the sets of a cache.
        plane = (ix.ceil_div(math.prod(self.shape), lanes) | 1) * lanes
        self.pixel_stride, self.channel_stride = (1, plane) if planar else (channels, 1)
        size = channels * (plane if planar else math.prod(self.shape)) + slack
        self.array = (allocate or self.e.local)("patch", self.kernel.dtype, size)
        self._zero = vec.number(0, self.kernel.dtype)
        if planar:  # its border is too narrow to clear with vectors
            self.e.for_lanes(size, lanes, lambda at: self.e.put(self.array, at, self._zero))

    def offset(self, coords: Sequence[Coord], channel: Coord = 0) -> Coord:
        pixel = ix.mul(ix.ravel(coords, self.shape), self.pixel_stride)
        return ix.add(pixel, ix.mul(channel, self.channel_stride))

    def get(self, at: Coord) -> Vector:
        return self.e.keep(self.e.get(self.array, at), "pixel")

    def fill(self, first_channel: Dim) -> None:
        """Copies the image's channels from `first_channel` on."""
        e, block = self.e, self.block
        firsts = block.first_inputs()
        *rows, columns = (
            e.let(axis.reach(count), "reach")
            for axis, count in zip(block.axes, block.padded_counts(), strict=True)
        )
        left = e.let(firsts.pop(), "left")
        start = e.let(ix.min(ix.max(0 - left, 0), columns), "start")
        within = e.let(ix.max(ix.min(block.axes[-1].size - left, columns) - start, 0), "within")
        with e.ranges(rows, "row") as row:
            outer = list(zip(block.axes, firsts, row, strict=False))
            place = [e.let(ix.add(first, ix.mul(n, axis.residues))) for axis, first, n in outer]
            inside = reduce(vec.both, map(ix.inside, place, (axis.size for axis in block.axes)))
            count = e.let(vec.select(inside, ix.expr(within), 0), "count")
            base = e.let(self.offset([*row, 0]), "base")

            def read(column: Coord, channel: Coord) -> Vector:
                at = (*place, ix.add(column, left), ix.add(channel, first_channel))
                return self.kernel.read(self.kernel.call.args[0], at)

            if not self.planar:
                with e.rolled([columns - count], "column") as (n,):
                    column = e.let(vec.select(ix.expr(n) < ix.expr(start), ix.expr(n), n + count))
                    self._copy_pixel(lambda *_: self._zero, base, column)
            self._copy_row(read, base, start, count)

    def _put(self, base: Dim, column: Coord, channel: Coord, value: Vector) -> None:
        at = ix.add(ix.mul(column, self.pixel_stride), ix.mul(channel, self.channel_stride))
        self.e.put(self.array, ix.add(at, base), value)

    def _copy(self, read: _Read, base: Dim, column: Coord, channel: Coord) -> None:
        self._put(base, column, channel, read(column, channel))

    def _copy_pixel(self, read: _Read, base: Dim, column: Dim) -> None:
        self.e.for_lanes(self.channels, self.lanes, partial(self._copy, read, base, column))

    def _copy_row(self, read: _Read, base: Dim, start: Dim, count: Dim) -> None:
        e, side = self.e, min(self.lanes, 1 << self.channels.bit_length() - 1)
        transposes = is_planar(self.kernel) != self.planar and side >= _NARROWEST_SQUARE
        if not transposes and not self.planar:
            with e.rolled([count], "column") as (n,):
                self._copy_pixel(read, base, ix.add(start, n))
            return
        # Vectors run along the row, and the last one overlaps its neighbour.
        width, step = (side, side) if transposes else (self.lanes, 1)
        with e.when(count >= width), e.range(ix.ceil_div(self.channels, step), "channel") as c:
            channel = e.let(ix.min(ix.mul(c, step), self.channels - step), "channel")
            with e.range(ix.ceil_div(count, width), "column") as n:
                column = e.let(ix.add(start, ix.min(ix.mul(n, width), count - width)), "column")
                if transposes:
                    self._copy_square(read, base, column, channel, side)
                else:
                    self._copy(read, base, ix.Lanes(column, width), channel)
        with e.otherwise(), e.rolled([count, self.channels], "element") as (n, c):
            self._copy(read, base, ix.add(start, n), c)

    def _copy_square(self, read: _Read, base: Dim, column: Dim, channel: Dim, side: int) -> None:
        def line(number: Dim, of_columns: bool) -> tuple[Coord, Coord]:
            if of_columns:
                return ix.Lanes(column, side), ix.add(channel, number)
            return ix.add(column, number), ix.Lanes(channel, side)

        e = self.e
        square = e.local("square", self.kernel.dtype, side * side)
        with e.range(side, "line") as n:
            e.put(square, ix.Lanes(ix.mul(n, side), side), read(*line(n, not self.planar)))
        lines = [e.keep(e.get(square, ix.Lanes(n * side, side))) for n in range(side)]
        for number, value in enumerate(e.transpose(lines)):
            self._put(base, *line(number, self.planar), value)
