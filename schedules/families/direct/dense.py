"""The direct convolution for many output channels, in register tiles of pixels by channels.

A plan's `channels` counts the panels of filters that a task multiplies by.
"""

import math
from collections.abc import Sequence
from functools import partial

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, numel, type_shape
from tessera_tvm.schedules.common import Coord, Vector, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.register_tile import UNROLL, Tile, tile_rows, tile_vectors
from tessera_tvm.schedules.families.direct.block import Block, Phase, blocks
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.patch import Patch, copy_cycles, is_planar, pixels
from tessera_tvm.schedules.families.direct.plan import BlockPlan, Work, last_axis_units
from tessera_tvm.schedules.families.direct.prefetch import Prefetcher

_BYTES_PER_CYCLE = 16  # at which filters arrive from beyond L2
_MAX_PANELS = 16
_MAX_PLANES = 16  # a tile reads a cache line of each, and more would crowd the filters out of L1


def panel_width(geometry: Geometry, dtype: str, target: CpuTarget) -> int:
    row = geometry.typical_positions[-1]
    return tile_vectors(target, dtype, row, geometry.outputs) * target.lanes(dtype)


def options(geometry: Geometry, dtype: str, target: CpuTarget) -> list[Work]:
    lanes, width = target.lanes(dtype), panel_width(geometry, dtype, target)
    itemsize, panels = target.vector_bytes // lanes, ix.ceil_div(geometry.outputs, width)
    tile = tile_rows(target, width // lanes, geometry.axes[-1].positions)
    steps = geometry.taps * geometry.inputs

    def work(count: int) -> Work:
        def cycles(positions: Sequence[int]) -> float:
            copy = copy_cycles(geometry, positions, 2 * ix.ceil_div(geometry.inputs, lanes))
            arithmetic = math.prod(positions) / (2 * lanes) + itemsize / _BYTES_PER_CYCLE
            return copy + arithmetic * steps * count * width

        def nbytes(positions: Sequence[int]) -> int:
            patch = (pixels(geometry, positions) + 2 * lanes) * geometry.inputs
            return itemsize * (patch + tile * count * width)

        slices = geometry.groups * ix.ceil_div(panels, count)
        units = last_axis_units(geometry, tile)
        return Work(tile, count, slices, units, cycles, nbytes, target.l2_bytes // 4, prefetch=True)

    # The panels of one phase stay in L2 while the block's tiles pass over them.
    most = target.l2_bytes // 3 // max(steps * width * itemsize // geometry.phases, 1)
    counts = {ix.ceil_div(panels, n) for n in range(1, panels + 1)}
    return [work(count) for count in sorted(counts) if count <= min(max(most, 1), _MAX_PANELS)]


class _Task:
    def __init__(self, block: Block, plan: BlockPlan, group: Dim, first_panel: Dim) -> None:
        self.block, self.plan, self.kernel, self.e = block, plan, block.kernel, block.e
        self.geometry = geometry = Geometry.of(self.kernel.call)
        self.filters = self.kernel.call.args[1]
        _, self.panels, self.steps, self.width = type_shape(self.filters.ty)
        self.group, self.first_panel = group, first_panel
        # The pixels are loaded as scalars, so the patch can keep the image's own layout.
        planar = is_planar(self.kernel) and geometry.inputs <= _MAX_PLANES
        self.patch = Patch(block, geometry.inputs, plan.lanes, planar=planar)
        self.stride = plan.channels * self.width
        self.sums = self.e.local("sums", self.kernel.dtype, plan.tile * self.stride)

    def emit(self) -> None:
        e, plan = self.e, self.plan
        self.patch.fill(ix.mul(self.group, self.geometry.inputs))
        tiles = math.prod(self.block.sizes) * self.geometry.phases // plan.tile
        prefetcher = Prefetcher(self.block, plan.prefetch * tiles)
        with self.block.phases() as phase:
            tiles = ix.ceil_div(phase.counts[-1], plan.tile)
            with e.ranges([*phase.counts[:-1], tiles], "tile") as (*row, tile):
                position = [*row, e.let(ix.mul(tile, plan.tile), "column")]
                count = ix.min(self.panels - self.first_panel, plan.channels)
                # A loop that LLVM cannot remove keeps the loop along K deeper than the epilogue's.
                with e.range(ix.mul(e.opaque_one(), count), "panel") as panel:
                    self._multiply(phase, position, panel, prefetcher.taken.get())
                self._epilogue(phase, position)
                prefetcher.step()

    def _multiply(self, phase: Phase, position: list[Dim], panel: Dim, turn: Dim) -> None:
        e, plan, patch, inputs = self.e, self.plan, self.patch, self.geometry.inputs
        last, dtype = self.block.axes[-1], str(self.filters.ty.dtype)
        memory = self.kernel.memory[self.filters]
        number = ix.add(ix.mul(self.group, self.panels), ix.add(self.first_panel, panel))
        corner = e.let(patch.offset(self.block.window_start(phase, position)), "corner")
        # In a channels-last patch, the taps of the last axis are one contiguous run.
        merged = not patch.planar and last.dilation == 1
        looped = [*phase.taps[:-1], 1 if merged else phase.taps[-1]]
        run = ix.mul(phase.taps[-1], inputs) if merged else inputs

        def left(start: Dim, pixel: int, k: Dim) -> Vector:
            at = ix.add(ix.mul(k, patch.channel_stride), pixel * last.stride * patch.pixel_stride)
            return patch.get(ix.add(start, at))

        def right(start: Dim, k: Dim, column: Coord) -> Vector:
            at = ix.add(column, ix.add(start, ix.mul(k, self.width)))
            return casts.from_storage(e.get(memory, at), dtype)

        # Successive tiles take turns to prefetch the filters that follow this phase's.
        line = LINE_BYTES // (8 if dtype == "float64" else 4)
        share = ix.mul(ix.mod(turn, ix.ceil_div(UNROLL * self.width, line)), line)
        ahead = e.let(ix.add(ix.mul(numel(phase.taps), inputs * self.width), share), "ahead")

        def prefetch(start: Dim, block: Dim) -> None:
            e.prefetch(memory, ix.add(ix.add(start, ahead), ix.mul(block, UNROLL * self.width)))

        zero = vec.splat(vec.number(0, self.kernel.dtype), plan.lanes)
        tile = Tile(e, plan.tile, self.width // plan.lanes, plan.lanes, lambda *_: zero)
        with e.rolled(looped, "tap") as tap:
            window = e.let(ix.add(corner, patch.offset(self.block.tap_offset(tap))), "window")
            step = ix.mul(ix.add(phase.first_tap, ix.ravel(tap, phase.taps)), inputs)
            weights = e.let(ix.mul(ix.add(ix.mul(number, self.steps), step), self.width), "weights")
            tile.accumulate(
                run,
                partial(left, window),
                partial(right, weights),
                FMA.import_into(e, plan.lanes),
                partial(prefetch, weights),
            )
        for pixel, column, total in tile.results():
            at = ix.add(column, ix.add(ix.mul(panel, self.width), pixel * self.stride))
            e.put(self.sums, at, total)

    def _epilogue(self, phase: Phase, position: list[Dim]) -> None:
        e, outputs = self.e, self.geometry.outputs
        first = ix.mul(self.first_panel, self.width)
        start = e.let(ix.add(ix.mul(self.group, outputs), first), "channel")
        even = outputs % self.stride == 0
        count = self.stride if even else ix.min(outputs - first, self.stride)
        with e.range(ix.min(phase.counts[-1] - position[-1], self.plan.tile), "pixel") as pixel:

            def write(channel: Coord) -> None:
                total = e.get(self.sums, ix.add(channel, ix.mul(pixel, self.stride)))
                at = [*position[:-1], ix.add(position[-1], pixel)]
                self.block.write(phase, at, ix.add(channel, start), total)

            self.block.for_channels(count, self.plan.lanes, write)


def emit(kernel: CpuKernel, plan: BlockPlan) -> None:
    geometry = Geometry.of(kernel.call)
    slices = ix.ceil_div(type_shape(kernel.call.args[1].ty)[1], plan.channels)
    units = last_axis_units(geometry, plan.tile)
    tasks = blocks(kernel, geometry, plan, units, outer=slices, inner=geometry.groups)
    with tasks as (number, block, group):
        _Task(block, plan, group, ix.mul(number, plan.channels)).emit()
