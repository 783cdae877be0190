"""The tiled GPU GEMM behind matmul and implicit-GEMM convolution.

A block steps along K, with a ring of operand tiles in shared memory that is filled ahead of the
arithmetic. Each warp keeps its part of the block's accumulators in registers.

With split-K, several blocks share a tile, each with its own stretch of K. A second launch adds
their sums in a fixed order and runs the epilogue, so results repeat exactly.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.base.tuning_records import Fields, Key
from tessera_tvm.ir.types import Dim, Shape, numel
from tessera_tvm.schedules.common import Coord, Index, Vector, ix
from tessera_tvm.schedules.families.gemm.problem import TiledGemm, elements_read
from tessera_tvm.schedules.family import Implementation, Tiling
from tessera_tvm.schedules.gpu import atoms
from tessera_tvm.schedules.gpu.emitter import GpuKernel, dividing_lanes, in_bounds, max_lanes
from tessera_tvm.schedules.gpu.splits import (
    combining_cycles,
    own_length,
    split_counts,
    split_length,
)
from tessera_tvm.schedules.gpu.staging import Located, TileLoader, pipeline
from tessera_tvm.schedules.gpu.threads import Chunks
from tessera_tvm.schedules.gpu.warp import WarpTile, blocks_per_sm
from tessera_tvm.schedules.plan import Plan, Space, typical

_SIZES = (16, 32, 64, 128, 256)
_WARPS = ((2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
_LATENCY = 800  # of global memory, in cycles
_BAND = 8  # rows of blocks that run together, and so share the right operand in L2
_SPLIT_UNIT = 128  # a split is a multiple of every `depth`, so that the tile cannot change the bits


@dataclass(frozen=True)
class GemmPlan(Plan):
    rows: int  # M of a block's tile
    columns: int  # its N
    depth: int  # its K, per step of the main loop
    warps_down: int
    warps_across: int
    stages: int  # pipeline stages; 1 fetches nothing ahead
    padding: int  # elements after each row in shared memory, to avoid bank conflicts
    mma: str  # the matrix instruction's shape, or "fma"
    splits: int = 1  # blocks that share a tile's K

    PLAIN: ClassVar = dict.fromkeys(("rows", "columns", "depth"), 16)
    PLAIN |= {"warps_down": 1, "warps_across": 1, "stages": 1, "mma": atoms.FMA, "splits": 1}
    ABSENT: ClassVar = {"splits": 1}


def _right_padding(plan: GemmPlan, gemm: TiledGemm) -> int:
    """A warp gathers 8 columns of a row-major TF32 operand at once, so rows lie 8 banks apart."""
    is_gathered = not gemm.transposed and gemm.dtype == "float32" and plan.mma != atoms.FMA
    return plan.padding * (2 if is_gathered else 1)


def _shared_bytes(plan: GemmPlan, gemm: TiledGemm) -> int:
    right = (plan.columns, plan.depth) if gemm.transposed else (plan.depth, plan.columns)
    elements = plan.rows * (plan.depth + plan.padding)
    elements += right[0] * (right[1] + _right_padding(plan, gemm))
    return plan.stages * elements * numpy_dtype(gemm.dtype).itemsize


def _splits(gemm: TiledGemm, target: GpuTarget) -> list[int]:
    """Returns the split counts worth trying: only a small result leaves SMs without a tile."""
    results, k = numel((gemm.batch, gemm.m, gemm.n)), gemm.k
    if target.strict or not isinstance(results, int) or not isinstance(k, int):
        return [1]
    most = min(k // _SPLIT_UNIT, target.sms * 128 * 128 // max(results, 1))
    return [
        n for n in split_counts(most) if n == 1 or (n - 1) * split_length(k, n, _SPLIT_UNIT) < k
    ]


def _candidates(gemm: TiledGemm, target: GpuTarget) -> Iterator[GemmPlan]:
    """Yields every plan that fits the registers and the shared memory."""
    mma, most = atoms.best_shape(target, gemm.dtype), max_lanes(gemm.dtype)
    itemsize = numpy_dtype(gemm.dtype).itemsize
    atom = atoms.atom_for(target, gemm.dtype, mma)
    lanes = dividing_lanes(most, gemm.run)
    right_lanes = lanes if gemm.transposed else dividing_lanes(most, gemm.n)
    direct = target.async_copy and target.pipeline and min(lanes, right_lanes) * itemsize >= 4
    stages = (1,) if not target.pipeline else (2, 3, 4) if direct else (2,)
    splits = _splits(gemm, target)
    for rows, columns, (down, across), step_bytes, slots in itertools.product(
        _SIZES, _SIZES, _WARPS, (64, 128, 256), stages
    ):
        k, threads = step_bytes // itemsize, down * across * target.warp
        if rows % (down * atom.m) or columns % (across * atom.n):
            continue
        accumulators = rows * columns // threads * max(itemsize // 4, 1)
        # A copy takes registers for its address and, unless it is asynchronous, for its data.
        copies = (rows / lanes + columns / right_lanes) * k / threads
        roomy = mma != atoms.FMA and direct and not gemm.is_convolution
        if accumulators > (128 if roomy else 64) or copies > (16 if direct or lanes < most else 8):
            continue
        plan = GemmPlan("", rows, columns, k, down, across, slots, most, mma)
        if _shared_bytes(plan, gemm) <= target.shared_bytes:
            yield from (replace(plan, splits=n) for n in splits)


def _cycles(gemm: TiledGemm, target: GpuTarget, plan: GemmPlan) -> float:
    """Estimates one SM's time from typical rates. It is good only for ranking plans."""
    itemsize = numpy_dtype(gemm.dtype).itemsize
    batch = gemm.batch if isinstance(gemm.batch, int) else 4
    tiles = ix.ceil_div(typical(gemm.m), plan.rows)
    tiles *= ix.ceil_div(typical(gemm.n), plan.columns)
    blocks = ix.ceil_div(batch * tiles * plan.splits, target.sms)
    shared_bytes = _shared_bytes(plan, gemm)
    threads = plan.warps_down * plan.warps_across * target.warp
    together = min(blocks, blocks_per_sm(target, shared_bytes, threads, plan.rows * plan.columns))
    arithmetic = plan.rows * plan.columns / (128 if plan.mma == atoms.FMA else 3072 / itemsize)
    shared = (plan.rows * plan.warps_across + plan.columns * plan.warps_down) * itemsize / 128
    fetched = (plan.rows + plan.columns) * itemsize / 40
    busy = plan.depth * (max(arithmetic, shared, fetched) + 0.2 * (shared + fetched))
    # Other blocks, and tiles that are fetched ahead, hide the memory's latency and the barrier.
    waiting = _LATENCY / max(plan.stages - 1, 0.5) / together
    step = max(busy + 150 / together, waiting) + 0.2 * waiting
    ends = (_LATENCY + plan.rows * plan.columns / 8) / together
    steps = ix.ceil_div(split_length(typical(gemm.k), plan.splits, _SPLIT_UNIT), plan.depth)
    combining = combining_cycles(target, plan.splits, batch * typical(gemm.m) * typical(gemm.n))
    return blocks * (steps * step + ends) + combining


def _choose(call: ir.Call, target: GpuTarget) -> GemmPlan:
    gemm = TiledGemm(call)
    best = min(_candidates(gemm, target), key=partial(_cycles, gemm, target))
    reason = (
        f"the fewest estimated cycles on {target.sms} SMs, "
        f"in {_shared_bytes(best, gemm) >> 10} of {target.shared_bytes >> 10} KB of shared memory"
    )
    return replace(best, reason=reason)


def _space(default: GemmPlan, call: ir.Call, target: GpuTarget) -> Space[GemmPlan]:
    gemm = TiledGemm(call)
    cycles = partial(_cycles, gemm, target)
    return Space.listing(default, _candidates(gemm, target), cycles, ordering=("splits",))


def _key(call: ir.Call, target: GpuTarget) -> Key:
    gemm = TiledGemm(call)
    return gemm.key(target, "matmul" if gemm.transposed else "matmul(row-major)")


def _fit_tile(tile: Sequence[int], space: Space[GemmPlan], call: ir.Call) -> Fields | None:
    fixed = dict(zip(("rows", "columns", "depth"), tile, strict=True))
    return space.best([fixed], "warps_down", "warps_across", "stages")


def _tile_of(kernel: GpuKernel, block: Dim, down: Dim, across: Dim) -> tuple[Dim, Dim, Dim]:
    """Maps a block index to (batch item, tile row, tile column), in bands of rows."""
    e, tiles = kernel.e, ix.mul(down, across)
    item, number = e.let(ix.div(block, tiles), "item"), e.let(ix.mod(block, tiles), "tile")
    first = e.let(ix.div(number, ix.mul(across, _BAND)) * _BAND, "band")
    height = e.let(ix.max(ix.min(down - first, _BAND), 1), "height")
    number = e.let(ix.mod(number, ix.mul(across, _BAND)), "tile")
    return item, first + ix.mod(number, height), ix.div(number, height)


def _emit(kernel: GpuKernel, plan: GemmPlan) -> None:
    e, gemm, warp = kernel.e, TiledGemm(kernel.call), kernel.e.target.warp
    atom = atoms.atom_for(e.target, gemm.dtype, plan.mma)
    down, across = ix.ceil_div(gemm.m, plan.rows), ix.ceil_div(gemm.n, plan.columns)
    threads = plan.warps_down * plan.warps_across * warp
    tiles = numel((gemm.batch, down, across))
    length = split_length(gemm.k, plan.splits, _SPLIT_UNIT)
    shape = plan.splits, gemm.batch, gemm.m, gemm.n
    sums = e.scratch("sums", kernel.dtype, (numel(shape),)) if plan.splits > 1 else None
    with e.launch(ix.mul(tiles, plan.splits), threads) as block:
        split = 0 if sums is None else e.let(ix.div(block, tiles), "split")
        begin = e.let(ix.mul(split, length), "begin")
        number = block if sums is None else ix.mod(block, tiles)
        item, tile_row, tile_column = _tile_of(kernel, number, down, across)
        top, first = e.let(tile_row * plan.rows, "top"), e.let(tile_column * plan.columns, "first")

        def shifted(at: Coord, start: Dim) -> Coord:
            return ix.lanes_at(e.let(start + ix.first(at)), ix.lane_count(at), aligned=True)

        def locate_left(step: Dim, row: Dim, k: Coord) -> Located:
            row, k = shifted(row, top), shifted(k, ix.add(begin, step * plan.depth))
            at, conditions = gemm.left_index(item, row, k)
            within = in_bounds(row, gemm.m, plan.rows), in_bounds(k, gemm.k, plan.depth)
            return at, [*within, *conditions]

        def locate_right(step: Dim, row: Dim, column: Coord) -> Located:
            n, k = (row, column) if gemm.transposed else (column, row)
            n, k = shifted(n, first), shifted(k, ix.add(begin, step * plan.depth))
            at = gemm.right_index(item, *((n, k) if gemm.transposed else (k, n)))
            return at, [in_bounds(n, gemm.n, plan.columns), in_bounds(k, gemm.k, plan.depth)]

        a, b = kernel.call.args[:2]
        ring = plan.stages, plan.padding
        left = TileLoader(kernel, a, locate_left, (plan.rows, plan.depth), gemm.run, *ring)
        ring = plan.stages, _right_padding(plan, gemm)
        if gemm.transposed:
            right = TileLoader(kernel, b, locate_right, (plan.columns, plan.depth), gemm.k, *ring)
        else:
            right = TileLoader(kernel, b, locate_right, (plan.depth, plan.columns), gemm.n, *ring)

        rows, columns = plan.rows / plan.warps_down, plan.columns / plan.warps_across
        if rows % 1 or columns % 1:
            raise atoms.no_such_shape(e.target, atom.dtype, f"{rows}x{columns}x{plan.depth}")
        tile = WarpTile(e, atom, int(rows), int(columns), plan.depth)
        own_row = e.let(ix.div(e.thread, warp * plan.warps_across) * int(rows), "own_row")
        own_column = e.let(ix.mod(ix.div(e.thread, warp), plan.warps_across) * int(columns), "own")
        own_k = length if sums is None else own_length(gemm.k, begin, length)
        steps = e.let(ix.ceil_div(own_k, plan.depth), "steps")
        with pipeline(e, (left, right), steps, plan.stages) as (_, slot):
            operand = right.tile(slot, gemm.transposed).shifted(own_column)
            tile.accumulate(left.tile(slot).shifted(own_row), operand)

        def write(row: Dim, column: Coord, values: Vector) -> None:
            row, column = shifted(row, top + own_row), shifted(column, first + own_column)
            within = in_bounds(row, gemm.m, plan.rows), in_bounds(column, gemm.n, plan.columns)
            with e.when_all(*within):
                if sums is None:
                    kernel.write(gemm.result_index(item, row, column), values)
                else:
                    e.put(sums, Index(shape, (split, item, row, column)).flat, values)

        tile.epilogue(gemm.n, write)
    if sums is not None:
        _combine(kernel, gemm, sums, shape)


def _combine(kernel: GpuKernel, gemm: TiledGemm, sums: tirx.Buffer, shape: Shape) -> None:
    """Emits the launch that adds the splits' sums, whose shape is (split, item, M, N)."""
    e, chunks = kernel.e, Chunks(shape[1:], max_lanes(kernel.dtype))
    with e.for_each(chunks.count) as number:
        item, row, column = chunks.index(e, number).coords
        total = e.register(e.get(sums, Index(shape, (0, item, row, column)).flat), "total")
        with e.unrolled(shape[0] - 1, "split") as split:
            total.set(total.get() + e.get(sums, Index(shape, (split + 1, item, row, column)).flat))
        kernel.write(gemm.result_index(item, row, column), total.get())


IMPLEMENTATION = Implementation(
    GemmPlan,
    _choose,
    _emit,
    _space,
    key=_key,
    tiling=Tiling(_fit_tile, lambda plan, call: elements_read(call, plan.rows, plan.columns)),
)
