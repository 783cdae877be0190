"""The plans of the cache-blocked CPU GEMMs, and the cost model that chooses among them."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, is_one, is_static, working_dtype
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES
from tessera_tvm.schedules.cpu.microkernels import FMA, MicroKernel
from tessera_tvm.schedules.cpu.register_tile import (
    MAX_STACK_BYTES,
    MAX_VECTORS,
    UNROLL,
    tile_rows,
    tile_vectors,
)
from tessera_tvm.schedules.families.gemm.operators import group_of, is_strided
from tessera_tvm.schedules.families.gemm.problem import PackedGemm
from tessera_tvm.schedules.families.gemm.strided import StridedGemm
from tessera_tvm.schedules.plan import Knobs, Plan, Space, typical

CpuGemm = PackedGemm | StridedGemm

FEW_TILES = 4  # with up to this many row tiles, a GEMM is bound by loading its weights
NEAR_BYTES = 8 << 10  # the prefetch distance of such a GEMM
PAGE_BYTES = 4 << 10  # a hardware prefetcher follows one stream in each page
_L2_PER_STREAM = 256 << 10  # cores with a larger L2 keep more loads in flight
LAUNCH_CYCLES = 4000  # a shorter GEMM is not worth waking the thread pool for
_L3_SHARE = 8  # a core can count on about this many times its L2 in the last-level cache
_FEW_ROWS = 16  # a symbolic M may well be this small, and should still occupy every thread


@dataclass(frozen=True)
class GemmPlan(Plan):
    rows: int  # the height of the register tile
    vectors: int  # its width, and that of the packed panels
    lanes: int
    tiles: int  # row tiles per task, at most
    panels: int  # per task, at most
    passes: int  # along K; between passes, the accumulators wait on the stack
    prefetches: int  # cache lines per iteration of the unrolled K loop
    parallel: bool
    dot: str = ""  # the name of the micro-kernel
    tasks: int = 0  # with symbolic sizes, the fewest tasks to aim for at run time
    streams: int = 0  # with a symbolic M, the parts of the next weights to prefetch side by side

    PLAIN: ClassVar = dict.fromkeys(("rows", "tiles", "panels", "passes"), 1)
    PLAIN |= {"prefetches": 0, "parallel": False, "tasks": 0, "streams": 0}


def gemm_of(call: ir.Call) -> CpuGemm:
    return StridedGemm(call) if is_strided(call) else PackedGemm(call)


def itemsize(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def step_bytes(call: ir.Call) -> int:
    """Returns the bytes of packed weights for one column and one step along K."""
    return group_of(call) * itemsize(str(call.args[1].ty.dtype))


def pass_length(call: ir.Call, plan: GemmPlan) -> int:
    """Returns the steps along K in one pass of a strided matmul, whose panels are on the stack."""
    k, width = typical(StridedGemm(call).k), plan.panels * plan.vectors * plan.lanes
    step = (width + plan.rows) * itemsize(working_dtype(str(call.ty.dtype)))
    passes = max(plan.passes, ix.ceil_div(k * step, 2 * MAX_STACK_BYTES))
    return min(ix.ceil_div(k, passes * plan.lanes) * plan.lanes, k)


def panel_vectors(
    target: CpuTarget, dtype: str, batch: Dim, m: Dim, n: Dim, micro: MicroKernel = FMA
) -> int:
    """Returns the fastest tile width, or a narrower one if that would leave threads idle."""
    vectors = tile_vectors(target, dtype, m, n, micro)
    rows, narrowest = (m, 1) if isinstance(m, int) else (_FEW_ROWS, 2)

    def tasks(vectors: int) -> int:
        tiles = ix.ceil_div(typical(rows), tile_rows(target, vectors, rows, micro))
        panels = ix.ceil_div(typical(n), vectors * target.lanes(dtype))
        return tiles * panels * (batch if isinstance(batch, int) else 1)

    def rounds(vectors: int) -> float:
        """Estimates the time, given that a narrower tile loads more for each multiply-add."""
        height = tile_rows(target, vectors, rows, micro)
        return ix.ceil_div(tasks(vectors), target.cores) * (height * vectors + height / 2 + 2)

    if target.cores == 1 or tasks(vectors) >= 4 * target.cores:
        return vectors
    widths = range(vectors, min(narrowest, vectors) - 1, -1)
    return min(widths, key=lambda x: (max(target.cores - tasks(x), 0), rounds(x)))


class _Cost:
    """The cost model of a GEMM, for one shape of register tile."""

    def __init__(self, call: ir.Call, target: CpuTarget, rows: int, vectors: int) -> None:
        gemm, dtype = gemm_of(call), str(call.ty.dtype)
        width, k = vectors * target.lanes(dtype), typical(gemm.k)
        self.cores, self.packs = target.cores, is_strided(call)
        self.batch = gemm.batch if isinstance(gemm.batch, int) else 1
        self.tiles = ix.ceil_div(typical(gemm.m), rows)
        self.panels = ix.ceil_div(typical(gemm.n), width)
        self.tile_bytes = rows * k * itemsize(dtype)
        step = itemsize(working_dtype(dtype)) if self.packs else step_bytes(call)
        self.panel_bytes = math.ceil(width * k * step)
        self.tile_cycles = k * max(rows * vectors / 2, 4)
        self.arithmetic = self.batch * self.tiles * self.panels * self.tile_cycles

    def _tasks(self, block: int, group: int) -> int:
        return self.batch * ix.ceil_div(self.tiles, block) * ix.ceil_div(self.panels, group)

    def idle_threads(self, block: int, group: int) -> int:
        """Counts the threads without a task. Each would also lend its share of the bandwidth."""
        return max(self.cores - self._tasks(block, group), 0)

    def cycles(self, block: int, group: int, passes: int) -> float:
        """Estimates the time taken if each task has `block` tiles and `group` panels."""
        # Whatever a task fetches from beyond L2 costs about a cycle for every 32 bytes, and what
        # it packs three times as much.
        panel_bytes = group * self.panel_bytes
        overhead = (block * self.tile_bytes + panel_bytes * (3 if self.packs else 1)) / 32 + 200
        task = block * group * self.tile_cycles + overhead
        count = self._tasks(block, group)
        idle = (-count % self.cores) / self.cores + 0.25  # the last round, and uneven threads
        exposed = 0 if self.packs else panel_bytes / passes / 3  # nothing hides the first fetch
        work = self.arithmetic + count * overhead
        return work / self.cores + idle * task * (self.cores > 1) + exposed


def _packed_passes(gemm: PackedGemm, cost: _Cost, budget: int) -> int:
    passes = ix.ceil_div(cost.panel_bytes, budget) if cost.tiles > 1 else 1
    if 1 < cost.tiles <= FEW_TILES:  # short passes keep the prefetches close ahead
        passes = max(passes, min(cost.panel_bytes // NEAR_BYTES, 8))
    if is_one(gemm.segments):
        return passes
    return gemm.segments if passes > 1 and isinstance(gemm.segments, int) else 1


def _strided_passes(gemm: StridedGemm, cost: _Cost, budget: int, target: CpuTarget) -> int:
    """Takes the longest passes in which the left operand is still used for several panels."""
    passes = ix.ceil_div(cost.panel_bytes * min(cost.panels, 3), budget)
    if not gemm.left.is_row_major:  # a copied tile stays in L1, and serves more panels
        passes = max(passes, ix.ceil_div(cost.tile_bytes, target.l1_bytes // 8))
    elif cost.tiles * cost.tile_bytes > _L3_SHARE * target.l2_bytes:  # wider groups reread it less
        passes = max(passes, ix.ceil_div(cost.tile_bytes, target.l1_bytes // 5))
    if gemm.right.is_row_major and cost.tiles <= 2 * FEW_TILES and cost.panels > 8:
        return max(passes, typical(gemm.k) // 64)  # packing dominates, and likes long rows
    return passes


def _most_tiles(cost: _Cost, result_bytes: int, target: CpuTarget) -> int:
    """Limits a block of rows if the activations are large, as every group of panels rereads it.

    The panels are then read again for each block. That takes more rows to repay if they come from
    memory, or must be packed again.
    """
    cached = _L3_SHARE * target.l2_bytes
    if cost.tiles * cost.tile_bytes + result_bytes <= cached:
        return cost.tiles
    least = 16 if cost.panels * cost.panel_bytes <= cached and not cost.packs else 56
    return max(target.l2_bytes // 2 // cost.tile_bytes, least)


def _streams(call: ir.Call, target: CpuTarget, cost: _Cost, lines: int) -> int:
    """Returns how many streams load the weights, or 0 if these are too small to gain by that."""
    gemm, most = PackedGemm(call), min(target.l2_bytes // _L2_PER_STREAM, 8)
    if isinstance(gemm.m, int) or not is_static((gemm.k,)) or not is_one(gemm.segments):
        return 0
    # Two streams repay the branches between prefetches only where two lines need none.
    fewest = 2 if lines == 2 and group_of(call) == 1 else 3
    streams = max((n for n in range(fewest, most + 1) if lines % n == 0), default=0)
    is_large = cost.panels * cost.panel_bytes >= target.l2_bytes // 4
    is_long = cost.panel_bytes >= 2 * streams * PAGE_BYTES
    return streams if is_large and is_long and step_bytes(call) >= 2 else 0


def choose(call: ir.Call, target: CpuTarget) -> GemmPlan:
    gemm, dtype = gemm_of(call), str(call.ty.dtype)
    lanes, micro = target.lanes(dtype), FMA
    if isinstance(gemm, PackedGemm):
        micro = microkernels.BY_NAME[str(call.attrs.get("dot", ""))]
        vectors = gemm.right[-1] // group_of(call) // lanes
    else:
        vectors = panel_vectors(target, dtype, gemm.batch, gemm.m, gemm.n)
    rows, width = tile_rows(target, vectors, gemm.m, micro), vectors * lanes
    cost = _Cost(call, target, rows, vectors)
    tiles, panels, panel_bytes = cost.tiles, cost.panels, cost.panel_bytes

    budget = target.l2_bytes * 2 // 5  # leaves room for the next group and the left rows
    if isinstance(gemm, PackedGemm):
        passes = _packed_passes(gemm, cost, budget)
    else:
        budget = min(budget, MAX_STACK_BYTES)
        passes = _strided_passes(gemm, cost, budget, target)
    widest = min(max(budget * passes // panel_bytes, 1), panels, 64)
    waits = passes > 1 or (cost.packs and not isinstance(gemm.k, int))

    def fits(block: int, group: int) -> bool:
        return not waits or block * rows * group * width * 8 <= MAX_STACK_BYTES or block == 1

    most = _most_tiles(cost, tiles * rows * panels * width * itemsize(dtype), target)
    fewest = ix.ceil_div(tiles, most)
    blocks = {ix.ceil_div(tiles, n) for n in range(fewest, min(tiles, fewest + 255) + 1)}
    blocks |= {n for n in (1, 8, 16, 32) if n < min(blocks)}  # these fit the stack for any M
    choices = itertools.product(sorted(blocks), range(1, widest + 1))
    fitting = (choice for choice in choices if fits(*choice))
    block, group = min(
        fitting, key=lambda x: (cost.idle_threads(*x), cost.cycles(x[0], x[1], passes))
    )

    static, streams = is_static((gemm.batch, gemm.m, gemm.n, gemm.k)), 0
    if isinstance(gemm, StridedGemm):
        prefetches = (2 - gemm.left.is_row_major) * (typical(gemm.k) >= 16 * UNROLL)
    else:
        sharing = block if isinstance(gemm.m, int) else min(block, 2)
        # Weights come from memory unless they all fit L2 and several tasks reuse them.
        from_memory = panels * panel_bytes > budget or tiles == block
        lines = UNROLL * width * step_bytes(call) / LINE_BYTES
        streams = _streams(call, target, cost, math.ceil(lines))
        prefetches = math.ceil(lines / (1 if streams else sharing)) if from_memory or streams else 0
    return GemmPlan(
        f"{rows * vectors} accumulators of {target.registers} registers; "
        f"{group * panel_bytes // passes >> 10} KB of panels in a {target.l2_bytes >> 10} KB L2",
        rows,
        vectors,
        lanes,
        tiles=block,
        panels=group,
        passes=passes,
        prefetches=prefetches,
        parallel=not static or cost.arithmetic > LAUNCH_CYCLES,
        dot=micro.name,
        tasks=0 if is_static((gemm.m, gemm.n)) or target.cores == 1 else 3 * target.cores,
        streams=streams,
    )


def space(default: GemmPlan, call: ir.Call, target: CpuTarget) -> Space[GemmPlan]:
    gemm = gemm_of(call)
    m = gemm.m if isinstance(gemm.m, int) else 1 << 12
    knobs: Knobs = {
        "rows": range(1, min(m, 14) + 1),
        "vectors": range(1, MAX_VECTORS + 1),
        "tiles": range(1, min(m, 1024) + 1),
        "panels": range(1, 65),
        "passes": range(1, 9),
        "prefetches": range(9),
        "parallel": (False, True),
    }
    if isinstance(gemm, StridedGemm):
        knobs |= {"passes": range(1, max(2 * default.passes, 8) + 1), "prefetches": range(3)}
    elif not is_one(gemm.segments):
        knobs["passes"] = [1, gemm.segments] if isinstance(gemm.segments, int) else [1]

    def fits(plan: GemmPlan) -> bool:
        spare = microkernels.BY_NAME[plan.dot].spare_registers(plan.vectors)
        waits = plan.passes > 1
        if isinstance(gemm, StridedGemm):
            waits = not isinstance(gemm.k, int) or pass_length(call, plan) < gemm.k
        spilled = plan.rows * (plan.tiles if waits else 1) * plan.panels * plan.vectors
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
