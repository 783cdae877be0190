"""The cache-tiled product behind matmul, batched matmul, GEMV and convolution.

A task multiplies a block of row tiles by a group of panels. The group stays in L2 while the tiles
pass over it, and meanwhile each tile prefetches its share of the panels that come next, so weights
arrive from memory behind the arithmetic. The left operand is read where it lies.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.packed import group_of
from tessera_tvm.ir.types import Dim, is_one, is_static, numel, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.cpu import dots, products
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.operands import operands_of, step_bytes
from tessera_tvm.schedules.cpu.tile import UNROLL, RowTiles, Tile, tile_rows
from tessera_tvm.schedules.family import Family, Plan, typical

_STACK_BYTES = 128 << 10  # for partial sums
_FEW_TILES = 4  # up to this many, a product waits for its weights rather than for arithmetic
_NEAR_BYTES = 8 << 10
_LAUNCH_CYCLES = 4000  # below this, a product is not worth waking the pool for


@dataclass(frozen=True)
class GemmPlan(Plan):
    rows: int  # of the register tile
    vectors: int  # per row; the panels were packed this wide
    lanes: int
    tiles: int  # to a task, at most
    panels: int  # to a task
    passes: int  # over the depth; more than one keeps partial sums on the stack
    prefetches: int  # cache lines for each unrolled block of the depth
    parallel: bool
    dot: str = ""  # the dot product that takes a step, if it has several terms

    PLAIN: ClassVar = dict.fromkeys(("rows", "tiles", "panels", "passes"), 1) | {
        "prefetches": 0,
        "parallel": False,
    }


class _Cost:
    """The cycles that a product takes with one register tile."""

    def __init__(self, call: Any, target: CpuTarget, rows: int, vectors: int) -> None:
        product, dtype = products.describe(call), str(call.ty.dtype)
        width, depth = vectors * target.lanes(dtype), typical(product.depth)
        self.cores, self.itemsize = target.cores, numpy_dtype(dtype).itemsize
        self.batch = product.batch if isinstance(product.batch, int) else 1
        self.tiles = ix.ceil_div(typical(product.rows), rows)
        self.panels = ix.ceil_div(typical(product.columns), width)
        self.tile_bytes = rows * depth * self.itemsize
        self.panel_bytes = math.ceil(width * depth * step_bytes(call))
        self.tile_cycles = depth * max(rows * vectors / 2, 4)
        self.arithmetic = self.batch * self.tiles * self.panels * self.tile_cycles

    def cycles(self, block: int, group: int, passes: int) -> float:
        """With tasks of `block` tiles by `group` panels."""
        # Whatever a task fetches from beyond L2 costs about a cycle for every 32 bytes.
        overhead = (block * self.tile_bytes + group * self.panel_bytes) / 32 + 200
        task = block * group * self.tile_cycles + overhead
        count = self.batch * ix.ceil_div(self.tiles, block) * ix.ceil_div(self.panels, group)
        idle = (-count % self.cores) / self.cores + 0.25  # the last round, and uneven threads
        exposed = group * self.panel_bytes / passes / 3  # nothing hides a thread's first fetch
        work = self.arithmetic + count * overhead
        return work / self.cores + idle * task * (self.cores > 1) + exposed


def cycles(call: Any, target: CpuTarget, plan: GemmPlan) -> float:
    shared = _Cost(call, target, plan.rows, plan.vectors).cycles(
        plan.tiles, plan.panels, plan.passes
    )
    return shared if plan.parallel else shared * target.cores


def choose(call: Any, target: CpuTarget) -> GemmPlan:
    product, lanes = products.describe(call), target.lanes(str(call.ty.dtype))
    width = type_shape(call.args[1].ty)[-1] // group_of(call)
    dot = dots.best_dot(target, str(call.args[1].ty.dtype)) if group_of(call) > 1 else ""
    vectors = width // lanes
    rows = tile_rows(target, vectors, product.rows, dot)
    cost = _Cost(call, target, rows, vectors)
    tiles, panels, panel_bytes = cost.tiles, cost.panels, cost.panel_bytes

    budget = target.l2_bytes * 2 // 5  # beside the next group, and the rows passing through
    passes = ix.ceil_div(panel_bytes, budget) if tiles > 1 else 1
    if 1 < tiles <= _FEW_TILES:  # short passes keep the prefetches close ahead
        passes = max(passes, min(panel_bytes // _NEAR_BYTES, 8))
    if not is_one(product.segments):
        passes = product.segments if passes > 1 and isinstance(product.segments, int) else 1
    widest = min(max(budget * passes // panel_bytes, 1), panels, 64)

    def fits(block: int, group: int) -> bool:
        return passes == 1 or block * rows * group * width * 8 <= 2 * _STACK_BYTES or block == 1

    blocks = sorted({ix.ceil_div(tiles, n) for n in range(1, min(tiles, 256) + 1)})
    choices = itertools.product(blocks, range(1, widest + 1))
    block, group = min(
        (c for c in choices if fits(*c)), key=lambda c: cost.cycles(c[0], c[1], passes)
    )

    static = all(isinstance(n, int) for n in (product.batch, product.rows, product.columns))
    sharing = block if isinstance(product.rows, int) else min(block, 2)
    streams = panels * panel_bytes > budget or tiles == block
    return GemmPlan(
        f"{rows * vectors} accumulators of {target.registers} registers; "
        f"{group * panel_bytes // passes >> 10} KB of panels in a {target.l2_bytes >> 10} KB L2",
        rows,
        vectors,
        lanes,
        tiles=block,
        panels=group,
        passes=passes,
        prefetches=math.ceil(UNROLL * width * step_bytes(call) / LINE_BYTES / sharing)
        if streams
        else 0,
        parallel=not static or cost.arithmetic > _LAUNCH_CYCLES,
        dot=dot,
    )


class _Schedule:
    def __init__(self, kernel: CpuKernel, plan: GemmPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.product = products.describe(kernel.call)
        self.width = plan.vectors * plan.lanes
        self.operands = operands_of(kernel, self.width, plan.dot, plan.lanes)
        self.stride = plan.panels * self.width  # of the sums on the stack
        self.tiles = RowTiles(self.product.rows, plan.rows)
        self.panel_count = ix.ceil_div(self.product.columns, self.width)
        self.panel_size = ix.mul(self.product.depth, self.width)
        self.group: Dim = plan.panels
        if not isinstance(self.tiles.count, int) and plan.panels > 1:
            sizes = ix.expr(1), ix.expr(plan.panels)
            self.group = self.e.let(vec.select(self.tiles.count <= _FEW_TILES, *sizes), "group")

    def emit(self) -> None:
        e, plan, tiles = self.e, self.plan, self.tiles
        blocks = e.let(ix.ceil_div(tiles.count, plan.tiles), "blocks")
        grid = (self.product.batch, blocks, ix.ceil_div(self.panel_count, self.group))
        with e.range(numel(grid), "task", parallel=plan.parallel) as task:
            self.item, block, group = (e.let(c) for c in ix.unravel(task, grid))
            first = e.let(ix.div(ix.mul(block, tiles.count), blocks), "first_tile")
            self.count = e.let(ix.div(ix.mul(block + 1, tiles.count), blocks) - first, "tiles")
            self.first_panel = e.let(ix.mul(group, self.group), "first_panel")
            height = plan.rows * (plan.tiles if plan.passes > 1 else 1)
            self.sums = e.local("sums", self.kernel.dtype, height * self.stride)
            with e.range(plan.passes, "depth") as depth_pass, e.range(self.count, "tile") as nth:
                tile = e.let(ix.add(first, nth), "tile")
                top = e.let(tiles.start(tile), "top")
                base = ix.mul(nth, plan.rows * self.stride) if plan.passes > 1 else 0
                tiles.dispatch(
                    e, tile, lambda rows: self._multiply(rows, top, base, nth, depth_pass)
                )
                if plan.passes == 1:
                    self._finish(top, tiles.size(tile), base)
                else:
                    with e.when(depth_pass + 1 >= plan.passes):
                        self._finish(top, tiles.size(tile), base)

    def _clipped(self, total: Dim, start: Dim, size: Dim) -> Dim:
        """How many of `size` from `start` lie within `total`."""
        if is_static((total, size)) and (total % size == 0 or total < size):
            return min(total, size)
        return ix.least(total - start, size)

    def _finished_columns(self) -> Dim:
        start, most = (ix.mul(n, self.width) for n in (self.first_panel, self.group))
        return self._clipped(self.product.columns, start, most)

    def _multiply(self, rows: int, top: Dim, base: Dim, nth: Dim, depth_pass: Dim) -> None:
        e, plan, product = self.e, self.plan, self.product
        numbers = [ix.add(top, row) for row in range(rows)]
        if self.tiles.overhangs:
            numbers = [ix.least(number, product.rows - 1) for number in numbers]
        offsets = [e.let(product.row_offset(self.item, number), "row") for number in numbers]

        count = self._clipped(self.panel_count, self.first_panel, self.group)
        if is_one(count) and not is_static([self._finished_columns()]):
            # LLVM gives registers to the deepest loop, which would now be the epilogue's: its
            # constants would push the sums out. So keep this loop, with a 1 that it cannot see.
            count = e.unknown_one()
        with e.range(count, "p") as p:

            def slot(row: int, column: Coord) -> Coord:
                return ix.add(
                    column, ix.add(ix.add(base, row * self.stride), ix.mul(p, self.width))
                )

            zero = vec.splat(vec.number(0, self.kernel.dtype), plan.lanes)
            tile = Tile(e, rows, plan.vectors, plan.lanes, lambda *_: zero)
            if plan.passes > 1:
                with e.when(depth_pass > 0):
                    tile.set(lambda row, column: e.get(self.sums, slot(row, column)))
            number = ix.add(ix.mul(product.matrix(self.item), self.panel_count), self.first_panel)
            panel = e.let(ix.mul(ix.add(number, p), self.panel_size), "panel")
            self._sweep(tile, offsets, panel, nth, depth_pass)
            for row, column, total in tile.results():
                e.put(self.sums, slot(row, column), total)

    def _sweep(self, tile: Tile, offsets: list[Dim], panel: Dim, nth: Dim, depth_pass: Dim) -> None:
        """Accumulate one pass over the depth of one panel."""
        e, plan, product = self.e, self.plan, self.product
        run, cut = product.run, plan.passes > 1 and is_one(product.segments)
        if cut:
            run = ix.mul(ix.ceil_div(product.run, plan.passes * UNROLL), UNROLL)
        with e.range(product.segments if plan.passes == 1 else 1, "segment") as inner:
            segment = ix.add(depth_pass, inner)
            start = e.let(ix.mul(segment, run), "start")
            shift = start if cut else e.let(product.segment_offset(segment), "shift")
            source = e.let(ix.add(panel, ix.mul(start, self.width)), "source")

            # What this panel's place in the cache holds next: its next pass, or the next group.
            ahead = ix.add(source, ix.mul(self.panel_size, self.group))
            if plan.passes > 1:
                later = ix.expr(ix.add(source, ix.mul(run, self.width)))
                next_group = ix.expr(ix.add(panel, ix.mul(self.panel_size, self.group)))
                ahead = vec.select(depth_pass + 1 < plan.passes, later, next_group)
            if not isinstance(self.tiles.count, int) or self.tiles.count == 1:
                near = ix.add(source, int(_NEAR_BYTES / step_bytes(self.kernel.call)))
                ahead = vec.select(ix.expr(self.tiles.count) <= 1, ix.expr(near), ix.expr(ahead))
            pace = e.let(ix.ceil_div(UNROLL * self.width, self.count), "pace")
            ahead = e.let(ix.add(ahead, ix.mul(ix.mul(nth, pace), ix.div(run, UNROLL))), "ahead")
            gap = e.let(ix.div(pace, max(plan.prefetches, 1)), "gap")

            line, operands = int(LINE_BYTES / step_bytes(self.kernel.call)), self.operands

            def prefetch(block: Dim) -> None:
                first = ix.add(ahead, ix.mul(block, pace))
                if plan.prefetches:
                    operands.prefetch(first)
                if plan.prefetches > 1:
                    with e.when(ix.expr(pace) > line):  # with many tiles, a line each is enough
                        for n in range(1, plan.prefetches):
                            operands.prefetch(ix.add(first, ix.mul(n, gap)))

            tile.accumulate(
                e.let(ix.most(ix.least(run, product.run - start), 0), "run") if cut else run,
                lambda row, k: operands.left(ix.add(ix.add(offsets[row], shift), k)),
                partial(operands.right, source),
                prefetch,
                operands.multiply_add,
            )

    def _finish(self, top: Dim, rows: Dim, base: Dim) -> None:
        """Run the fused consumers over finished sums, and store them."""
        e, product = self.e, self.product
        start = ix.mul(self.first_panel, self.width)
        with e.range(rows, "row") as row:
            sums = e.let(ix.add(base, ix.mul(row, self.stride)) - start, "sums")

            def store(column: Coord) -> None:
                at = product.place(self.item, ix.add(top, row), column)
                self.kernel.write(at, e.get(self.sums, ix.add(column, sums)))

            e.for_lanes(self._finished_columns(), self.plan.lanes, store, start)


def emit(kernel: CpuKernel, plan: GemmPlan) -> None:
    _Schedule(kernel, plan).emit()


MATMUL = Family("matmul", ("tessera.packed_matmul",), GemmPlan, choose, emit, inlined=())
CONVOLUTION = Family("convolution", ("tessera.packed_conv",), GemmPlan, choose, emit, inlined=())
