"""The cache-blocked CPU GEMM behind matmul, batched matmul, GEMV and convolution.

A task multiplies a block of row tiles by a group of packed panels. The group stays in L2 while the
tiles pass over it. Meanwhile each tile prefetches its share of the next panels, so that loading the
weights overlaps with arithmetic. The left operand is read in place.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import Dim, is_one, is_static, numel
from tessera_tvm.schedules.common import Coord, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.register_tile import (
    MAX_STACK_BYTES,
    MAX_VECTORS,
    UNROLL,
    RowTiles,
    Tile,
    tile_rows,
)
from tessera_tvm.schedules.families.gemm.cpu_operands import operands_of, step_bytes
from tessera_tvm.schedules.families.gemm.operators import group_of
from tessera_tvm.schedules.families.gemm.problem import PackedGemm, elements_read, typical_sizes
from tessera_tvm.schedules.family import Implementation, PackedOperand, Tiling
from tessera_tvm.schedules.plan import Knobs, Plan, Space, fields_of, typical

_FEW_TILES = 4  # with up to this many row tiles, a GEMM is bound by loading its weights
_NEAR_BYTES = 8 << 10  # the prefetch distance of such a GEMM
_LAUNCH_CYCLES = 4000  # a shorter GEMM is not worth waking the thread pool for


@dataclass(frozen=True)
class GemmPlan(Plan):
    rows: int  # the height of the register tile
    vectors: int  # its width, and that of the packed panels
    lanes: int
    tiles: int  # row tiles per task, at most
    panels: int  # per task
    passes: int  # along K; between passes, the accumulators wait on the stack
    prefetches: int  # cache lines per iteration of the unrolled K loop
    parallel: bool
    dot: str = ""  # the name of the micro-kernel

    PLAIN: ClassVar = dict.fromkeys(("rows", "tiles", "panels", "passes"), 1)
    PLAIN |= {"prefetches": 0, "parallel": False}


class _Cost:
    """The cost model of a GEMM, for one shape of register tile."""

    def __init__(self, call: ir.Call, target: CpuTarget, rows: int, vectors: int) -> None:
        gemm, dtype = PackedGemm(call), str(call.ty.dtype)
        width, k = vectors * target.lanes(dtype), typical(gemm.k)
        self.cores, self.itemsize = target.cores, numpy_dtype(dtype).itemsize
        self.batch = gemm.batch if isinstance(gemm.batch, int) else 1
        self.tiles = ix.ceil_div(typical(gemm.m), rows)
        self.panels = ix.ceil_div(typical(gemm.n), width)
        self.tile_bytes = rows * k * self.itemsize
        self.panel_bytes = math.ceil(width * k * step_bytes(call))
        self.tile_cycles = k * max(rows * vectors / 2, 4)
        self.arithmetic = self.batch * self.tiles * self.panels * self.tile_cycles

    def cycles(self, block: int, group: int, passes: int) -> float:
        """Estimates the time taken if each task has `block` tiles and `group` panels."""
        # Whatever a task fetches from beyond L2 costs about a cycle for every 32 bytes.
        overhead = (block * self.tile_bytes + group * self.panel_bytes) / 32 + 200
        task = block * group * self.tile_cycles + overhead
        count = self.batch * ix.ceil_div(self.tiles, block) * ix.ceil_div(self.panels, group)
        idle = (-count % self.cores) / self.cores + 0.25  # the last round, and uneven threads
        exposed = group * self.panel_bytes / passes / 3  # nothing hides a thread's first fetch
        work = self.arithmetic + count * overhead
        return work / self.cores + idle * task * (self.cores > 1) + exposed


def _choose(call: ir.Call, target: CpuTarget) -> GemmPlan:
    gemm, lanes = PackedGemm(call), target.lanes(str(call.ty.dtype))
    width = gemm.right[-1] // group_of(call)
    micro = microkernels.best(target, str(call.args[0].ty.dtype), gemm.dtype)
    vectors = width // lanes
    rows = tile_rows(target, vectors, gemm.m, micro)
    cost = _Cost(call, target, rows, vectors)
    tiles, panels, panel_bytes = cost.tiles, cost.panels, cost.panel_bytes

    budget = target.l2_bytes * 2 // 5  # leaves room for the next group and the left rows
    passes = ix.ceil_div(panel_bytes, budget) if tiles > 1 else 1
    if 1 < tiles <= _FEW_TILES:  # short passes keep the prefetches close ahead
        passes = max(passes, min(panel_bytes // _NEAR_BYTES, 8))
    if not is_one(gemm.segments):
        passes = gemm.segments if passes > 1 and isinstance(gemm.segments, int) else 1
    widest = min(max(budget * passes // panel_bytes, 1), panels, 64)

    def fits(block: int, group: int) -> bool:
        return passes == 1 or block * rows * group * width * 8 <= MAX_STACK_BYTES or block == 1

    blocks = sorted({ix.ceil_div(tiles, n) for n in range(1, min(tiles, 256) + 1)})
    choices = itertools.product(blocks, range(1, widest + 1))
    fitting = (choice for choice in choices if fits(*choice))
    block, group = min(fitting, key=lambda choice: cost.cycles(choice[0], choice[1], passes))

    static = is_static((gemm.batch, gemm.m, gemm.n))
    sharing = block if isinstance(gemm.m, int) else min(block, 2)
    # Weights come from memory unless they all fit L2 and several tasks reuse them.
    streams = panels * panel_bytes > budget or tiles == block
    lines = UNROLL * width * step_bytes(call) / LINE_BYTES
    return GemmPlan(
        f"{rows * vectors} accumulators of {target.registers} registers; "
        f"{group * panel_bytes // passes >> 10} KB of panels in a {target.l2_bytes >> 10} KB L2",
        rows,
        vectors,
        lanes,
        tiles=block,
        panels=group,
        passes=passes,
        prefetches=math.ceil(lines / sharing) if streams else 0,
        parallel=not static or cost.arithmetic > _LAUNCH_CYCLES,
        dot=micro.name,
    )


def _space(default: GemmPlan, call: ir.Call, target: CpuTarget) -> Space[GemmPlan]:
    gemm = PackedGemm(call)
    m = gemm.m if isinstance(gemm.m, int) else 1 << 12
    segments = [gemm.segments] if isinstance(gemm.segments, int) else []
    knobs: Knobs = {
        "rows": range(1, min(m, 14) + 1),
        "vectors": range(1, MAX_VECTORS + 1),
        "tiles": range(1, min(m, 1024) + 1),
        "panels": range(1, 65),
        "passes": range(1, 9) if is_one(gemm.segments) else [1, *segments],
        "prefetches": range(9),
        "parallel": (False, True),
    }
    if _packed_operand(call, target) is None:
        del knobs["vectors"]

    def fits(plan: GemmPlan) -> bool:
        spare = microkernels.BY_NAME[plan.dot].spare_registers(plan.vectors)
        spilled = plan.rows * (plan.tiles if plan.passes > 1 else 1) * plan.panels * plan.vectors
        return (
            (plan.rows + 1) * plan.vectors + spare < target.registers
            and spilled * target.vector_bytes <= MAX_STACK_BYTES
            and plan.tiles <= ix.ceil_div(m, plan.rows)
            and plan.panels <= ix.ceil_div(typical(gemm.n), plan.vectors * plan.lanes)
        )

    def cycles(plan: GemmPlan) -> float:
        cost = _Cost(call, target, plan.rows, plan.vectors)
        shared = cost.cycles(plan.tiles, plan.panels, plan.passes)
        return shared if plan.parallel else shared * target.cores

    return Space(default, knobs, fits, cycles=cycles)


def _packed_operand(call: ir.Call, target: CpuTarget) -> PackedOperand | None:
    if call.args[3:]:  # 4-bit weights keep their width, since their scales are packed too
        return None
    gemm, group = PackedGemm(call), group_of(call)
    matrix = (*gemm.right_batch, gemm.right[-2], gemm.n * group)
    return PackedOperand(call.args[1], matrix, target.lanes(str(call.ty.dtype)) * group)


def _fit_tile(tile: Sequence[int], space: Space[GemmPlan], call: ir.Call) -> Fields | None:
    """Rounds M and N up to whole register tiles, and takes as many passes as K needs or fewer."""
    (m, n, k), default = typical_sizes(call), space.default
    fields = fields_of(default) | {
        "tiles": ix.ceil_div(min(tile[0], m), default.rows),
        "panels": ix.ceil_div(min(tile[1], n), default.vectors * default.lanes),
    }
    counts = [n for n in range(ix.ceil_div(k, tile[2]), 0, -1) if n in space.knobs["passes"]]
    return next(filter(space.plan, (fields | {"passes": n} for n in counts)), None)


def _elements_read(plan: GemmPlan, call: ir.Call) -> int:
    return elements_read(call, plan.tiles * plan.rows, plan.panels * plan.vectors * plan.lanes)


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: GemmPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.gemm = PackedGemm(kernel.call)
        self.width = plan.vectors * plan.lanes
        self.operands = operands_of(kernel, self.width)
        self.multiply_add = microkernels.BY_NAME[plan.dot].import_into(self.e, plan.lanes)
        self.stride = plan.panels * self.width  # of a row of accumulators on the stack
        self.tiles = RowTiles(self.gemm.m, plan.rows)
        self.panel_count = ix.ceil_div(self.gemm.n, self.width)
        self.panel_size = ix.mul(self.gemm.k, self.width)
        self.group: Dim = plan.panels
        if not isinstance(self.tiles.count, int) and plan.panels > 1:
            sizes = ix.expr(1), ix.expr(plan.panels)
            self.group = self.e.let(vec.select(self.tiles.count <= _FEW_TILES, *sizes), "group")

    def emit(self) -> None:
        e, plan, tiles = self.e, self.plan, self.tiles
        blocks = e.let(ix.ceil_div(tiles.count, plan.tiles), "blocks")
        grid = (self.gemm.batch, blocks, ix.ceil_div(self.panel_count, self.group))
        with e.range(numel(grid), "task", parallel=plan.parallel) as task:
            self.item, block, group = (e.let(c) for c in ix.unravel(task, grid))
            first = e.let(ix.div(ix.mul(block, tiles.count), blocks), "first_tile")
            self.count = e.let(ix.div(ix.mul(block + 1, tiles.count), blocks) - first, "tiles")
            self.first_panel = e.let(ix.mul(group, self.group), "first_panel")
            height = plan.rows * (plan.tiles if plan.passes > 1 else 1)
            self.acc = e.local("acc", self.kernel.dtype, height * self.stride)
            with e.range(plan.passes, "k_pass") as k_pass, e.range(self.count, "tile") as nth:
                tile = e.let(ix.add(first, nth), "tile")
                top = e.let(tiles.start(tile), "top")
                base = ix.mul(nth, plan.rows * self.stride) if plan.passes > 1 else 0
                tiles.dispatch(e, tile, lambda rows: self._multiply(rows, top, base, nth, k_pass))
                if plan.passes == 1:
                    self._epilogue(top, tiles.size(tile), base)
                else:
                    with e.when(k_pass + 1 >= plan.passes):
                        self._epilogue(top, tiles.size(tile), base)

    def _clipped(self, total: Dim, start: Dim, size: Dim) -> Dim:
        """Returns how many of the `size` elements from `start` lie within `total`."""
        if is_static((total, size)) and (total % size == 0 or total < size):
            return min(total, size)
        return ix.min(total - start, size)

    def _finished_columns(self) -> Dim:
        start, most = (ix.mul(n, self.width) for n in (self.first_panel, self.group))
        return self._clipped(self.gemm.n, start, most)

    def _multiply(self, rows: int, top: Dim, base: Dim, nth: Dim, k_pass: Dim) -> None:
        """Multiplies one row tile by each of the task's panels, and spills the accumulators."""
        e, plan, gemm = self.e, self.plan, self.gemm
        numbers = [ix.add(top, row) for row in range(rows)]
        if self.tiles.overhangs:
            numbers = [ix.min(number, gemm.m - 1) for number in numbers]
        offsets = [e.let(gemm.row_offset(self.item, number), "row") for number in numbers]

        count = self._clipped(self.panel_count, self.first_panel, self.group)
        if is_one(count) and not is_static([self._finished_columns()]):
            # LLVM gives registers to the deepest loop, which would otherwise be the epilogue's. Its
            # constants would then evict the accumulators, so keep this loop with an opaque count.
            count = e.opaque_one()
        with e.range(count, "p") as p:

            def slot(row: int, column: Coord) -> Coord:
                start = ix.add(base, row * self.stride)
                return ix.add(column, ix.add(start, ix.mul(p, self.width)))

            zero = vec.splat(vec.number(0, self.kernel.dtype), plan.lanes)
            tile = Tile(e, rows, plan.vectors, plan.lanes, lambda *_: zero)
            if plan.passes > 1:
                with e.when(k_pass > 0):
                    tile.set(lambda row, column: e.get(self.acc, slot(row, column)))
            before = ix.mul(gemm.right_matrix(self.item), self.panel_count)
            number = ix.add(before, self.first_panel)
            panel = e.let(ix.mul(ix.add(number, p), self.panel_size), "panel")
            self._sweep(tile, offsets, panel, nth, k_pass)
            for row, column, total in tile.results():
                e.put(self.acc, slot(row, column), total)

    def _sweep(self, tile: Tile, offsets: list[Dim], panel: Dim, nth: Dim, k_pass: Dim) -> None:
        """Accumulates one pass along K over one panel."""
        e, plan, gemm = self.e, self.plan, self.gemm
        run, cut = gemm.run, plan.passes > 1 and is_one(gemm.segments)
        if cut:
            run = ix.mul(ix.ceil_div(gemm.run, plan.passes * UNROLL), UNROLL)
        with e.range(gemm.segments if plan.passes == 1 else 1, "segment") as inner:
            segment = ix.add(k_pass, inner)
            start = e.let(ix.mul(segment, run), "start")
            shift = start if cut else e.let(gemm.segment_offset(segment), "shift")
            source = e.let(ix.add(panel, ix.mul(start, self.width)), "source")

            # Prefetch what is read after this: the panel's next pass, or else the next group.
            ahead = ix.add(source, ix.mul(self.panel_size, self.group))
            if plan.passes > 1:
                later = ix.expr(ix.add(source, ix.mul(run, self.width)))
                next_group = ix.expr(ix.add(panel, ix.mul(self.panel_size, self.group)))
                ahead = vec.select(k_pass + 1 < plan.passes, later, next_group)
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
                e.let(ix.max(ix.min(run, gemm.run - start), 0), "run") if cut else run,
                lambda row, k: operands.left(ix.add(ix.add(offsets[row], shift), k)),
                partial(operands.right, source),
                self.multiply_add,
                prefetch,
            )

    def _epilogue(self, top: Dim, rows: Dim, base: Dim) -> None:
        """Runs the epilogue on a tile's finished accumulators, and stores the results."""
        e, gemm = self.e, self.gemm
        start = ix.mul(self.first_panel, self.width)
        with e.range(rows, "row") as row:
            acc = e.let(ix.add(base, ix.mul(row, self.stride)) - start, "acc")

            def store(column: Coord) -> None:
                at = gemm.result_index(self.item, ix.add(top, row), column)
                self.kernel.write(at, e.get(self.acc, ix.add(column, acc)))

            e.for_lanes(self._finished_columns(), self.plan.lanes, store, start)


IMPLEMENTATION = Implementation(
    GemmPlan,
    _choose,
    lambda kernel, plan: _Emitter(kernel, plan).emit(),
    _space,
    key=lambda call, target: PackedGemm(call).key(target),
    tiling=Tiling(_fit_tile, _elements_read),
    packed_operand=_packed_operand,
)
