"""The direct convolution for a few output channels, with vectors along the pixels.

Without strides, a plane of the patch is treated as one long row, so narrow images fill their
vectors too. The sums that fall between two rows are dropped. A plan's `tile` counts vectors, and
its `channels` the input channels that are in the patch at once.
"""

import math
from collections.abc import Sequence
from functools import partial

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, MAX_SHUFFLED_STRIDE, CpuKernel
from tessera_tvm.schedules.families.direct.block import Block, Phase, blocks
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.patch import Patch, copy_cycles, pixels
from tessera_tvm.schedules.families.direct.plan import BlockPlan, Work, last_axis_units

_MAX_OUTPUTS = 6  # in a group; the accumulators and weights of more would not fit 16 registers
_MAX_TILE = 8
_MAX_UNROLLED_TAPS = 7


def _joins_rows(geometry: Geometry) -> bool:
    return all(axis.stride == 1 for axis in geometry.axes[-2:])


def _pitch(geometry: Geometry, width: int, chunk: int) -> int:
    """Returns the distance between two rows of sums, which are computed a chunk at a time."""
    if _joins_rows(geometry):
        return geometry.axes[-1].reach(width)
    return ix.ceil_div(width, chunk) * chunk


def _sums_per_plane(geometry: Geometry, positions: Sequence[int], chunk: int) -> int:
    """Counts the sums from a plane's first result to its last, rounded up to whole chunks."""
    *_, height, width = positions
    return ix.ceil_div((height - 1) * _pitch(geometry, width, chunk) + width, chunk) * chunk


def efficiency(geometry: Geometry, lanes: int) -> float:
    """Estimates the share of the peak rate that this kernel reaches, or is 0 if it cannot run."""
    row, stride = geometry.typical_positions[-1], geometry.axes[-1].stride
    if geometry.outputs > _MAX_OUTPUTS or stride > MAX_SHUFFLED_STRIDE:
        return 0
    loads = min(geometry.outputs / (2 * stride - 1), 0.8) if stride > 1 else 0.8
    return loads * row / max(_pitch(geometry, row, lanes), lanes / 2)


def options(geometry: Geometry, dtype: str, target: CpuTarget) -> list[Work]:
    lanes, outputs, typical = target.lanes(dtype), geometry.outputs, geometry.typical_positions
    itemsize, stride = target.vector_bytes // lanes, geometry.axes[-1].stride
    row = _sums_per_plane(geometry, typical, 1) if _joins_rows(geometry) else typical[-1]
    tile = min((target.registers - outputs - stride) // outputs, _MAX_TILE, ix.ceil_div(row, lanes))
    staged = min(geometry.inputs, max(LINE_BYTES // itemsize, lanes))

    def sums(positions: Sequence[int]) -> int:
        return math.prod(positions[:-2]) * _sums_per_plane(geometry, positions, tile * lanes)

    def cycles(positions: Sequence[int]) -> float:
        copy = copy_cycles(geometry, positions, 3 / lanes)
        arithmetic = sums(positions) / lanes * geometry.taps * max(outputs / 2, 0.75)
        return geometry.inputs * (copy + arithmetic)

    def nbytes(positions: Sequence[int]) -> int:
        patch = staged * (pixels(geometry, positions) + 2 * lanes) + tile * lanes * stride
        return itemsize * (patch + sums(positions) * outputs * geometry.phases)

    units = last_axis_units(geometry, lanes)
    return [Work(tile, staged, geometry.groups, units, cycles, nbytes, target.l2_bytes // 4)]


class _Task:
    def __init__(self, block: Block, plan: BlockPlan, group: Dim) -> None:
        self.block, self.plan, self.kernel, self.e = block, plan, block.kernel, block.e
        self.geometry, self.group = Geometry.of(self.kernel.call), group
        self.chunk = plan.tile * plan.lanes
        slack = self.chunk * block.axes[-1].stride
        self.patch = Patch(block, plan.channels, plan.lanes, planar=True, slack=slack)
        self.pitch = _pitch(self.geometry, block.sizes[-1], self.chunk)
        plane = _sums_per_plane(self.geometry, block.sizes, self.chunk)
        self.shape = (self.geometry.phases, *block.sizes[:-2], self.geometry.outputs, plane)
        self.sums = self.e.local("sums", self.kernel.dtype, math.prod(self.shape))

    def emit(self) -> None:
        e, inputs, staged = self.e, self.geometry.inputs, self.plan.channels
        zero = vec.number(0, self.kernel.dtype)
        e.for_lanes(math.prod(self.shape), self.plan.lanes, lambda at: e.put(self.sums, at, zero))
        with e.range(ix.ceil_div(inputs, staged), "slice") as number:
            # The last slice moves back to be as wide as the rest, and skips what is done.
            first = e.let(ix.min(ix.mul(number, staged), inputs - staged), "first")
            done = e.let(ix.mul(number, staged) - first, "done") if inputs % staged else 0
            self.patch.fill(ix.add(ix.mul(self.group, inputs), first))
            with self.block.phases() as phase:
                *planes, rows, length = phase.counts
                if _joins_rows(self.geometry):
                    rows, length = 1, ix.max(ix.add(ix.mul(rows - 1, self.pitch), length), 0)
                extents = [*planes, rows, ix.ceil_div(length, self.chunk)]
                with e.ranges(extents, "tile") as (*row, tile):
                    self._multiply(phase, [*row, ix.mul(tile, self.chunk)], first, done)
        with self.block.phases() as phase:
            extents = [*phase.counts[:-1], self.geometry.outputs]
            with e.ranges(extents, "row") as (*row, output):
                write = partial(self._write, phase, row, output)
                e.for_lanes(phase.counts[-1], self.plan.lanes, write)

    def _multiply(self, phase: Phase, position: list[Dim], first: Dim, done: Dim) -> None:
        e, lanes, last = self.e, self.plan.lanes, self.block.axes[-1]
        plane, start = position[:-2], ix.add(ix.mul(position[-2], self.pitch), position[-1])
        vectors = [ix.lanes_at(n * lanes, lanes) for n in range(self.plan.tile)]
        slots = [
            [ix.ravel((phase.number, *plane, n, ix.add(x, start)), self.shape) for x in vectors]
            for n in range(self.geometry.outputs)
        ]
        totals = [[e.register(e.get(self.sums, at)) for at in row] for row in slots]
        corner = e.let(self.patch.offset(self.block.window_start(phase, position)))
        unrolled = last.taps if last.phases == 1 and last.taps <= _MAX_UNROLLED_TAPS else 1
        looped = [self.plan.channels - done, *phase.taps[:-1], ix.div(phase.taps[-1], unrolled)]
        with e.ranges(looped, "tap") as (channel, *outer, column):
            channel = ix.add(channel, done)
            for tap in ([*outer, ix.add(column, n)] for n in range(unrolled)):
                number = ix.add(phase.first_tap, ix.ravel(tap, phase.taps))
                place = self.group, ix.add(first, channel), number
                filters = self.kernel.call.args[1]
                weights = [self.kernel.read(filters, (*place, n)) for n in range(len(totals))]
                at = ix.add(corner, self.patch.offset(self.block.tap_offset(tap), channel))
                for n, vector in enumerate(vectors):
                    value = self.patch.get(ix.add(ix.mul(vector, last.stride), at))
                    for row, weight in zip(totals, weights, strict=True):
                        row[n].set(value * vec.splat(weight, lanes) + row[n].get())
        for row, places in zip(totals, slots, strict=True):
            for total, at in zip(row, places, strict=True):
                e.put(self.sums, at, total.get())

    def _write(self, phase: Phase, row: list[Dim], output: Dim, column: Coord) -> None:
        place = ix.add(column, ix.mul(row[-1], self.pitch))
        total = self.e.get(
            self.sums, ix.ravel((phase.number, *row[:-1], output, place), self.shape)
        )
        channel = ix.add(ix.mul(self.group, self.geometry.outputs), output)
        self.block.write(phase, [*row, column], channel, total)


def emit(kernel: CpuKernel, plan: BlockPlan) -> None:
    geometry = Geometry.of(kernel.call)
    units = last_axis_units(geometry, plan.lanes)
    with blocks(kernel, geometry, plan, units, inner=geometry.groups) as (_, block, group):
        _Task(block, plan, group).emit()
