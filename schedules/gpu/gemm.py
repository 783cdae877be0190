"""The tiled product behind matmul and implicit-GEMM convolution.

A block walks along the depth, with a ring of operand tiles in shared memory that is filled ahead
of the arithmetic. Each warp keeps a part of the block's sums in registers.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.family import Family, Plan, typical
from tessera_tvm.schedules.gpu import atoms, products
from tessera_tvm.schedules.gpu.emitter import GpuKernel, below, fitting, widest
from tessera_tvm.schedules.gpu.staging import Stage, inside, pipeline
from tessera_tvm.schedules.gpu.warp import WarpTile, moved, resident

_SIZES = (16, 32, 64, 128, 256)
_WARPS = ((2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
_LATENCY = 800  # cycles, of global memory
_BAND = 8  # rows of blocks that run together, and so share the right operand in L2


@dataclass(frozen=True)
class GemmPlan(Plan):
    rows: int  # of a block's tile
    columns: int
    depth: int  # of a step
    warps_down: int
    warps_across: int
    stages: int  # slots in the ring; 1 fetches nothing ahead
    padding: int  # elements after each row in shared memory, which spread rows over the banks
    mma: str  # the matrix instruction's shape, or "fma"

    PLAIN: ClassVar = dict.fromkeys(("rows", "columns", "depth"), 16) | {
        "warps_down": 1,
        "warps_across": 1,
        "stages": 1,
        "mma": atoms.PLAIN,
    }


def _dtype(call: Any) -> str:
    """Of the operands."""
    return str(call.args[1].ty.dtype)


def _shared_bytes(plan: GemmPlan, transposed: bool, itemsize: int) -> int:
    right = (plan.columns, plan.depth) if transposed else (plan.depth, plan.columns)
    tiles = (plan.rows, plan.depth), right
    return plan.stages * itemsize * sum(rows * (length + plan.padding) for rows, length in tiles)


def candidates(call: Any, target: GpuTarget) -> Iterator[GemmPlan]:
    """Every plan that fits the registers and the shared memory."""
    product, dtype = products.describe(call), _dtype(call)
    mma, itemsize, most = (
        atoms.best_shape(target, dtype),
        numpy_dtype(dtype).itemsize,
        widest(dtype),
    )
    atom = atoms.atom_for(target, dtype, mma)
    lanes = fitting(most, product.run)
    right_lanes = lanes if product.transposed else fitting(most, product.columns)
    direct = target.async_copy and target.pipeline and min(lanes, right_lanes) * itemsize >= 4
    stages = (1,) if not target.pipeline else (2, 3, 4) if direct else (2,)
    for rows, columns, (down, across), step_bytes, slots in itertools.product(
        _SIZES, _SIZES, _WARPS, (64, 128, 256), stages
    ):
        depth, threads = step_bytes // itemsize, down * across * target.warp
        if rows % (down * atom.m) or columns % (across * atom.n):
            continue
        sums = rows * columns // threads * max(itemsize // 4, 1)
        # A copy takes registers for its address and, unless it is direct, for its data.
        copies = (rows / lanes + columns / right_lanes) * depth / threads
        roomy = mma != atoms.PLAIN and direct and op_name(call) == "tessera.tiled_matmul"
        if sums > (128 if roomy else 64) or copies > (16 if direct or lanes < most else 8):
            continue
        plan = GemmPlan("", rows, columns, depth, down, across, slots, most, mma)
        if _shared_bytes(plan, product.transposed, itemsize) <= target.shared_bytes:
            yield plan


def cycles(call: Any, target: GpuTarget, plan: GemmPlan) -> float:
    """A processor's time, from rates that are typical of one. It ranks plans, and no more."""
    product, itemsize = products.describe(call), numpy_dtype(_dtype(call)).itemsize
    batch = product.batch if isinstance(product.batch, int) else 4
    tiles = ix.ceil_div(typical(product.rows), plan.rows)
    tiles *= ix.ceil_div(typical(product.columns), plan.columns)
    blocks = ix.ceil_div(batch * tiles, target.processors)
    shared_bytes = _shared_bytes(plan, product.transposed, itemsize)
    threads = plan.warps_down * plan.warps_across * target.warp
    together = min(blocks, resident(target, shared_bytes, threads, plan.rows * plan.columns))
    arithmetic = plan.rows * plan.columns / (128 if plan.mma == atoms.PLAIN else 3072 / itemsize)
    shared = (plan.rows * plan.warps_across + plan.columns * plan.warps_down) * itemsize / 128
    fetched = (plan.rows + plan.columns) * itemsize / 40
    busy = plan.depth * (max(arithmetic, shared, fetched) + 0.2 * (shared + fetched))
    # Other blocks, and tiles that are fetched ahead, hide the memory's latency and the barrier.
    waiting = _LATENCY / max(plan.stages - 1, 0.5) / together
    step = max(busy + 150 / together, waiting) + 0.2 * waiting
    ends = (_LATENCY + plan.rows * plan.columns / 8) / together
    return blocks * (ix.ceil_div(typical(product.depth), plan.depth) * step + ends)


def choose(call: Any, target: GpuTarget) -> GemmPlan:
    best = min(candidates(call, target), key=lambda plan: cycles(call, target, plan))
    product, itemsize = products.describe(call), numpy_dtype(_dtype(call)).itemsize
    used = _shared_bytes(best, product.transposed, itemsize)
    reason = (
        f"the fewest estimated cycles on {target.processors} processors, "
        f"in {used >> 10} of {target.shared_bytes >> 10} KB of shared memory"
    )
    return replace(best, reason=reason)


def _tile_of(kernel: GpuKernel, block: Dim, down: Dim, across: Dim) -> tuple[Dim, Dim, Dim]:
    """The number in the batch, the row and the column of a block, in bands of rows."""
    e, tiles = kernel.e, ix.mul(down, across)
    item, number = e.let(ix.div(block, tiles), "item"), e.let(ix.mod(block, tiles), "tile")
    first = e.let(ix.div(number, ix.mul(across, _BAND)) * _BAND, "band")
    height = e.let(ix.most(ix.least(down - first, _BAND), 1), "height")
    number = e.let(ix.mod(number, ix.mul(across, _BAND)), "tile")
    return item, first + ix.mod(number, height), ix.div(number, height)


def emit(kernel: GpuKernel, plan: GemmPlan) -> None:
    e, product, warp = kernel.e, products.describe(kernel.call), kernel.e.target.warp
    atom = atoms.atom_for(e.target, _dtype(kernel.call), plan.mma)
    down, across = ix.ceil_div(product.rows, plan.rows), ix.ceil_div(product.columns, plan.columns)
    threads = plan.warps_down * plan.warps_across * warp
    with e.launch(numel((product.batch, down, across)), threads) as block:
        item, tile_row, tile_column = _tile_of(kernel, block, down, across)
        top, first = e.let(tile_row * plan.rows, "top"), e.let(tile_column * plan.columns, "first")

        def shifted(at: Coord, start: Dim) -> Coord:
            base = at.base if hasattr(at, "base") else at
            return ix.lanes_at(e.let(start + base), ix.lane_count(at), aligned=True)

        def left_place(step: Dim, row: Dim, k: Coord) -> Any:
            row, k = shifted(row, top), shifted(k, step * plan.depth)
            at, conditions = product.left(item, row, k)
            within = inside(row, product.rows, plan.rows), inside(k, product.depth, plan.depth)
            return at, [*within, *conditions]

        def right_place(step: Dim, row: Dim, column: Coord) -> Any:
            n, k = (row, column) if product.transposed else (column, row)
            n, k = shifted(n, first), shifted(k, step * plan.depth)
            at = product.right(item, *((n, k) if product.transposed else (k, n)))
            return at, [
                inside(n, product.columns, plan.columns),
                inside(k, product.depth, plan.depth),
            ]

        a, b = kernel.call.args[:2]
        ring = plan.stages, plan.padding
        left = Stage(kernel, a, left_place, (plan.rows, plan.depth), product.run, *ring)
        if product.transposed:
            right = Stage(kernel, b, right_place, (plan.columns, plan.depth), product.depth, *ring)
        else:
            right = Stage(
                kernel, b, right_place, (plan.depth, plan.columns), product.columns, *ring
            )

        rows, columns = plan.rows / plan.warps_down, plan.columns / plan.warps_across
        if rows % 1 or columns % 1:
            raise atoms.no_such_shape(e.target, atom.dtype, f"{rows}x{columns}x{plan.depth}")
        tile = WarpTile(e, atom, int(rows), int(columns), plan.depth)
        own_row = e.let(ix.div(e.thread, warp * plan.warps_across) * int(rows), "own_row")
        own_column = e.let(ix.mod(ix.div(e.thread, warp), plan.warps_across) * int(columns), "own")
        steps = ix.ceil_div(product.depth, plan.depth)
        with pipeline(e, (left, right), steps, plan.stages) as (_, slot):
            operand = moved(right.tile(slot, product.transposed), own_column)
            tile.accumulate(moved(left.tile(slot), own_row), operand)

        def write(row: Dim, column: Coord, values: Vector) -> None:
            row, column = shifted(row, top + own_row), shifted(column, first + own_column)
            within = (
                below(row, product.rows, plan.rows),
                inside(column, product.columns, plan.columns),
            )
            with e.provided(*within):
                kernel.write(product.place(item, row, column), values)

        tile.drain(product.columns, write)


MATMUL = Family("matmul", ("tessera.tiled_matmul",), GemmPlan, choose, emit, inlined=())
CONVOLUTION = Family("convolution", ("tessera.tiled_conv",), GemmPlan, choose, emit, inlined=())
