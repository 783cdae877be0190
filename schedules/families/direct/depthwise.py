"""The direct convolution for groups of one or a few channels, with whole groups in each vector.

A tile is a few neighbouring pixels. Each input under it is loaded once, and is multiplied by every
tap that meets it. A plan's `channels` counts the vectors of groups in a task.
"""

import math
from collections.abc import Sequence
from functools import partial

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Register, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.families.direct.block import Block, Phase, blocks
from tessera_tvm.schedules.families.direct.geometry import Axis, Geometry
from tessera_tvm.schedules.families.direct.patch import Patch, copy_cycles, pixels
from tessera_tvm.schedules.families.direct.plan import BlockPlan, Work, last_axis_units

_MAX_HELD_TAPS = 7  # whose weights are in registers at once
_MAX_TILE = 14
_MAX_VECTORS = 12
_GAP_CYCLES = 4  # for each pixel, if a task skips the channels of other tasks


def groups_in_vector(geometry: Geometry, lanes: int) -> int:
    return min(lanes // geometry.outputs, geometry.groups)


def _held_taps(axis: Axis) -> int:
    """Returns how many taps are unrolled. Only a run knows how many a transposed axis has."""
    if axis.phases > 1:
        return 1
    return ix.ceil_div(axis.taps, ix.ceil_div(axis.taps, _MAX_HELD_TAPS))


def options(geometry: Geometry, dtype: str, target: CpuTarget) -> list[Work]:
    lanes, last = target.lanes(dtype), geometry.axes[-1]
    itemsize, groups = target.vector_bytes // lanes, groups_in_vector(geometry, lanes)
    row = geometry.typical_positions[-1]
    tile = min(target.registers - _held_taps(last) - 2, _MAX_TILE)
    tile = ix.ceil_div(row, ix.ceil_div(row, tile))
    steps = geometry.taps * geometry.inputs

    def work(vectors: int) -> Work:
        staged, slices = (
            vectors * groups * geometry.inputs,
            ix.ceil_div(geometry.groups, vectors * groups),
        )
        lines = ix.ceil_div(staged * itemsize, LINE_BYTES)
        pixel_cycles = 4 * lines + _GAP_CYCLES * (slices > 1)

        def cycles(positions: Sequence[int]) -> float:
            arithmetic = math.prod(positions) * (steps / 2 + 3 * geometry.phases) + steps
            return copy_cycles(geometry, positions, pixel_cycles) + vectors * arithmetic

        def nbytes(positions: Sequence[int]) -> int:
            others = (steps + positions[-1]) * vectors * lanes
            return itemsize * (pixels(geometry, positions) * staged + others)

        units = last_axis_units(geometry, tile)
        return Work(tile, vectors, slices, units, cycles, nbytes, 2 * target.l1_bytes)

    return [work(n) for n in range(1, min(geometry.groups // groups, _MAX_VECTORS) + 1)]


class _Task:
    def __init__(self, block: Block, plan: BlockPlan, number: Dim) -> None:
        self.block, self.plan, self.kernel, self.e = block, plan, block.kernel, block.e
        self.geometry = geometry = Geometry.of(self.kernel.call)
        self.groups = groups_in_vector(geometry, plan.lanes)
        self.lanes, self.count = self.groups * geometry.outputs, plan.channels * self.groups
        # The last task moves back to have as many groups as the rest, and writes only its own.
        self.own = ix.mul(number, self.count)
        self.first = self.own
        if geometry.groups % self.count:
            self.first = self.e.let(ix.min(self.own, geometry.groups - self.count), "first")
        staged = self.count * geometry.inputs
        self.patch = Patch(block, staged, plan.lanes, planar=False, slack=geometry.inputs)
        self.stride = plan.channels * self.lanes
        self.steps = geometry.taps * geometry.inputs
        self.weights = self.e.local("weights", self.kernel.dtype, self.steps * self.stride)
        self.sums = self.e.local("sums", self.kernel.dtype, block.sizes[-1] * self.stride)

    def emit(self) -> None:
        e, plan = self.e, self.plan
        self._copy_weights()
        self.patch.fill(ix.mul(self.first, self.geometry.inputs))
        with self.block.phases() as phase, e.ranges(phase.counts[:-1], "row") as row:
            tiles = ix.ceil_div(phase.counts[-1], plan.tile)
            with e.range(tiles, "tile") as tile, e.range(plan.channels, "vector") as vector:
                self._multiply(phase, [*row, ix.mul(tile, plan.tile)], vector)
            rest = self.geometry.groups % self.count
            if not rest:
                self._epilogue(phase, row, 0)
                return
            with e.when(vec.equal(ix.expr(self.first), ix.expr(self.own))):
                self._epilogue(phase, row, 0)
            with e.otherwise():
                self._epilogue(phase, row, (self.count - rest) * self.geometry.outputs)

    def _slot(self, row: Dim, vector: Dim) -> Coord:
        return ix.lanes_at(ix.add(ix.mul(row, self.stride), ix.mul(vector, self.lanes)), self.lanes)

    def _copy_weights(self) -> None:
        e, start = self.e, ix.mul(self.first, self.geometry.outputs)
        with e.range(self.steps, "step") as step, e.range(self.plan.channels, "vector") as vector:
            at = step, ix.add(self._slot(0, vector), start)
            weights = self.kernel.read(self.kernel.call.args[1], at)
            e.put(self.weights, self._slot(step, vector), weights)

    def _inputs(self, at: Dim) -> Vector:
        """Loads one input channel of each group, and repeats it for the group's outputs."""
        inputs, outputs = self.geometry.inputs, self.geometry.outputs
        if self.groups == 1:
            return vec.splat(self.patch.get(at), self.lanes)
        loaded = self.patch.get(ix.Lanes(at, self.groups * inputs))
        if inputs == outputs == 1:
            return loaded
        picks = [lane // outputs * inputs for lane in range(self.lanes)]
        return self.e.keep(vec.shuffle([loaded] * ix.ceil_div(outputs, inputs), picks))

    def _multiply(self, phase: Phase, position: list[Dim], vector: Dim) -> None:
        e, inputs, last = self.e, self.geometry.inputs, self.block.axes[-1]
        start = self.block.window_start(phase, position)
        corner = e.let(self.patch.offset(start, ix.mul(vector, self.groups * inputs)), "corner")
        zero = vec.splat(vec.number(0, self.kernel.dtype), self.lanes)
        totals = [e.register(zero) for _ in range(self.plan.tile)]
        held = _held_taps(last)
        with e.ranges([inputs, *phase.taps[:-1]], "tap") as (channel, *outer):

            def accumulate(first: Dim, count: int) -> None:
                tap = [*outer, first]
                at = ix.add(corner, self.patch.offset(self.block.tap_offset(tap), channel))
                number = ix.add(phase.first_tap, ix.ravel(tap, phase.taps))
                step = e.let(ix.add(ix.mul(number, inputs), channel), "step")
                slots = (self._slot(step + n * inputs, vector) for n in range(count))
                self._slide(totals, e.let(at), [e.keep(e.get(self.weights, x)) for x in slots])

            whole = ix.div(phase.taps[-1], held)
            with e.range(whole, "taps") as n:
                accumulate(ix.mul(n, held), held)
            if last.taps % held:
                accumulate(whole * held, last.taps % held)
        for pixel, total in enumerate(totals):
            e.put(self.sums, self._slot(ix.add(position[-1], pixel), vector), total.get())

    def _slide(self, totals: list[Register], start: Dim, weights: list[Vector]) -> None:
        """Adds the products of some neighbouring taps, walking along the inputs from `start`."""
        last = self.block.axes[-1]
        uses: dict[int, list[tuple[Register, Vector]]] = {}
        for pixel, total in enumerate(totals):
            for tap, weight in enumerate(weights):
                uses.setdefault(pixel * last.stride + tap * last.dilation, []).append(
                    (total, weight)
                )
        for column in sorted(uses):
            value = self._inputs(ix.add(start, column * self.patch.pixel_stride))
            for total, weight in uses[column]:
                total.set(value * weight + total.get())

    def _epilogue(self, phase: Phase, row: list[Dim], skipped: int) -> None:
        e = self.e
        start = e.let(ix.add(ix.mul(self.first, self.geometry.outputs), skipped), "channel")

        def write(column: Dim, channel: Coord) -> None:
            total = e.get(self.sums, ix.add(channel, ix.add(ix.mul(column, self.stride), skipped)))
            self.block.write(phase, [*row, column], ix.add(channel, start), total)

        with e.range(phase.counts[-1], "column") as column:
            self.block.for_channels(self.stride - skipped, self.plan.lanes, partial(write, column))


def emit(kernel: CpuKernel, plan: BlockPlan) -> None:
    geometry = Geometry.of(kernel.call)
    slices = ix.ceil_div(geometry.groups, plan.channels * groups_in_vector(geometry, plan.lanes))
    units = last_axis_units(geometry, plan.tile)
    with blocks(kernel, geometry, plan, units, inner=slices) as (_, block, number):
        _Task(block, plan, number).emit()
