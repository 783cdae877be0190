"""The direct convolution for a few output channels and no stride, with vectors along the pixels.

A plane of the patch is treated as one long row, so narrow images fill their vectors too. The sums
that fall between two rows are dropped. A plan's `tile` counts vectors, and its `channels` the input
channels that are in the patch at once.
"""

import math
from collections.abc import Sequence
from functools import partial

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.families.direct.block import Block, Phase, blocks, loop_nest
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.patch import Patch, copy_cycles, pixels
from tessera_tvm.schedules.families.direct.plan import BlockPlan, Work, last_axis_units

MAX_OUTPUTS = 6  # in a group; the accumulators and weights of more would not fit 16 registers
_MAX_TILE = 8
_MAX_UNROLLED_TAPS = 7


def _sums_per_plane(geometry: Geometry, positions: Sequence[Dim], chunk: int) -> Dim:
    """Counts the sums from a plane's first result to its last, rounded up to whole chunks."""
    pitch = geometry.axes[-1].reach(positions[-1])
    return ix.ceil_div((positions[-2] - 1) * pitch + positions[-1], chunk) * chunk


def options(geometry: Geometry, dtype: str, target: CpuTarget) -> list[Work]:
    lanes, outputs = target.lanes(dtype), geometry.outputs
    itemsize = target.vector_bytes // lanes
    whole = _sums_per_plane(geometry, geometry.typical_positions, lanes) // lanes
    tile = min((target.registers - outputs - 1) // outputs, _MAX_TILE, whole)
    staged = min(geometry.inputs, max(LINE_BYTES // itemsize, lanes))

    def sums(positions: Sequence[int]) -> int:
        return math.prod(positions[:-2]) * _sums_per_plane(geometry, positions, tile * lanes)

    def cycles(positions: Sequence[int]) -> float:
        copy = copy_cycles(geometry, positions, 3 / lanes)
        arithmetic = sums(positions) / lanes * geometry.taps * max(outputs / 2, 0.75)
        return geometry.inputs * (copy + arithmetic)

    def nbytes(positions: Sequence[int]) -> int:
        patch = staged * (pixels(geometry, positions) + 2 * lanes) + tile * lanes
        return itemsize * (patch + sums(positions) * outputs * geometry.phases)

    units = last_axis_units(geometry, lanes)
    return [Work(tile, staged, geometry.groups, units, cycles, nbytes, target.l2_bytes // 4)]


class _Task:
    def __init__(self, block: Block, plan: BlockPlan, group: Dim) -> None:
        self.block, self.plan, self.kernel, self.e = block, plan, block.kernel, block.e
        self.geometry, self.group = Geometry.of(self.kernel.call), group
        self.chunk = plan.tile * plan.lanes
        self.patch = Patch(block, plan.channels, plan.lanes, planar=True, slack=self.chunk)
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
            with self.block.phases() as phase, loop_nest(e, phase.counts[:-2], "plane") as plane:
                length = ix.add(
                    ix.mul(phase.counts[-2] - 1, self.patch.shape[-1]), phase.counts[-1]
                )
                with e.range(ix.ceil_div(ix.max(length, 0), self.chunk), "tile") as tile:
                    self._multiply(phase, plane, ix.mul(tile, self.chunk), first, done)
        with self.block.phases() as phase:
            extents = [*phase.counts[:-1], self.geometry.outputs]
            with loop_nest(e, extents, "row") as (*row, output):
                write = partial(self._write, phase, row, output)
                e.for_lanes(phase.counts[-1], self.plan.lanes, write)

    def _multiply(self, phase: Phase, plane: list[Dim], start: Dim, first: Dim, done: Dim) -> None:
        e, lanes, last = self.e, self.plan.lanes, self.block.axes[-1]
        vectors = [ix.lanes_at(n * lanes, lanes) for n in range(self.plan.tile)]
        slots = [
            [ix.ravel((phase.number, *plane, n, ix.add(x, start)), self.shape) for x in vectors]
            for n in range(self.geometry.outputs)
        ]
        totals = [[e.register(e.get(self.sums, at)) for at in row] for row in slots]
        corner = e.let(self.patch.offset(self.block.window_start(phase, [*plane, 0, start])))
        unrolled = last.taps if last.phases == 1 and last.taps <= _MAX_UNROLLED_TAPS else 1
        looped = [self.plan.channels - done, *phase.taps[:-1], ix.div(phase.taps[-1], unrolled)]
        with loop_nest(e, looped, "tap") as (channel, *outer, column):
            channel = ix.add(channel, done)
            for tap in ([*outer, ix.add(column, n)] for n in range(unrolled)):
                number = ix.add(phase.first_tap, ix.ravel(tap, phase.taps))
                place = self.group, ix.add(first, channel), number
                filters = self.kernel.call.args[1]
                weights = [self.kernel.read(filters, (*place, n)) for n in range(len(totals))]
                at = ix.add(corner, self.patch.offset(self.block.tap_offset(tap), channel))
                for n, vector in enumerate(vectors):
                    value = self.patch.get(ix.add(vector, at))
                    for row, weight in zip(totals, weights, strict=True):
                        row[n].set(value * vec.splat(weight, lanes) + row[n].get())
        for row, places in zip(totals, slots, strict=True):
            for total, at in zip(row, places, strict=True):
                e.put(self.sums, at, total.get())

    def _write(self, phase: Phase, row: list[Dim], output: Dim, column: Coord) -> None:
        place = ix.add(column, ix.mul(row[-1], self.patch.shape[-1]))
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
