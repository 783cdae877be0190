"""Matmuls with a few rows on a CPU, which read each element of the right operand once, in place.

If the right operand is row-major, vectors run along N and its rows are added to sums in L1, a few
at a time. Otherwise vectors run along K, and each result is a dot product.
"""

import itertools
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_static, numel
from tessera_tvm.schedules.common import Coord, Register, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.gemm.cpu_plans import LAUNCH_CYCLES
from tessera_tvm.schedules.families.gemm.strided import StridedGemm
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two, typical

MAX_ROWS = 16
TERMS_PER_ROW = 16  # with a shorter K, adding up the lanes of dot products costs too much
_TILE_ROWS = 4
_CHAINS = 4  # independent accumulators that keep up with memory, despite a multiply-add's latency


@dataclass(frozen=True)
class SkinnyPlan(Plan):
    lanes: int
    streams: int  # the stored rows of the right operand that are read together
    columns: int  # of the result, per task
    parallel: bool

    PLAIN: ClassVar = {"streams": 1, "parallel": False}


def _multiply_add(left: Vector, right: Vector, total: Vector) -> Vector:
    return vec.add(vec.multiply(right, vec.splat(left, ix.lane_count(right))), total)


def _tile_rows(m: int) -> int:
    return ix.ceil_div(m, ix.ceil_div(m, _TILE_ROWS))


def _choose(call: ir.Call, target: CpuTarget) -> SkinnyPlan:
    gemm, lanes = StridedGemm(call), target.lanes(str(call.ty.dtype))
    m, n, k = map(typical, (gemm.m, gemm.n, gemm.k))
    batch = gemm.batch if isinstance(gemm.batch, int) else 1
    if gemm.right.is_row_major:
        reason, streams, unit = "the sums of a task fit L1", 8 if m == 1 else 4, 4 * lanes
        most, pieces = target.l1_bytes // 2 // (m * target.vector_bytes) * lanes, target.cores
    else:
        streams = unit = min((target.registers - 1) // (_tile_rows(m) + 1), 4, n)
        reason, most, pieces = "each result is a dot product", 16 * streams, 4 * target.cores
        if m * streams < _CHAINS:
            lanes *= _CHAINS // (m * streams)
    tasks = max(ix.ceil_div(n, most), ix.ceil_div(pieces, typical(batch)))
    is_short = is_static((gemm.batch, gemm.n, gemm.k)) and batch * m * n * k < LAUNCH_CYCLES * lanes
    return SkinnyPlan(reason, lanes, streams, ix.ceil_div(n, tasks * unit) * unit, not is_short)


def _space(default: SkinnyPlan, call: ir.Call, target: CpuTarget) -> Space[SkinnyPlan]:
    knobs: Knobs = {
        "streams": range(1, 9),
        "columns": powers_of_two(default.lanes, 2048),
        "parallel": (False, True),
    }
    return Space(default, knobs)


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: SkinnyPlan, gemm: StridedGemm) -> None:
        self.kernel, self.e, self.plan, self.gemm = kernel, kernel.e, plan, gemm
        self.zero = vec.number(0, kernel.dtype)
        # The rows of sums have room for an overhanging tile, and lie in different cache sets.
        self.stride = (ix.ceil_div(plan.columns + plan.streams, plan.lanes) + 1) * plan.lanes

    def emit(self) -> None:
        e, plan, gemm = self.e, self.plan, self.gemm
        grid = (gemm.batch, ix.ceil_div(gemm.n, plan.columns))
        with e.range(numel(grid), "task", parallel=plan.parallel) as task:
            item, piece = (e.let(c) for c in ix.unravel(task, grid))
            self.left, self.right = gemm.matrices(self.kernel, item)
            self.terms = e.let(gemm.terms(item), "terms")
            self.first = e.let(ix.mul(piece, plan.columns), "first_column")
            self.columns = e.let(ix.min(gemm.n - self.first, plan.columns), "columns")
            self.sums = e.local("sums", self.kernel.dtype, (gemm.m + _TILE_ROWS) * self.stride)
            if gemm.right.is_row_major:
                self._add_rows()
            else:
                self._dot_products()
            with e.range(gemm.m, "row") as row:

                def store(at: Coord) -> None:
                    place = gemm.result_index(item, row, ix.add(at, self.first))
                    self.kernel.write(place, e.get(self.sums, self._slot(row, at)))

                e.for_lanes(self.columns, plan.lanes, store)

    def _slot(self, row: Dim, column: Coord) -> Coord:
        return ix.add(column, ix.mul(row, self.stride))

    def _add_rows(self) -> None:
        e, plan = self.e, self.plan
        with e.range(self.gemm.m, "row") as row:
            vectors = ix.mul(ix.ceil_div(self.columns, plan.lanes), plan.lanes)
            e.for_lanes(
                vectors, plan.lanes, lambda at: e.put(self.sums, self._slot(row, at), self.zero)
            )
        blocks = e.let(ix.div(self.terms, plan.streams), "blocks")
        with e.range(blocks, "block") as block:
            self._add(ix.mul(block, plan.streams), plan.streams)
        with e.rolled([ix.mod(self.terms, plan.streams)], "k") as (k,):
            self._add(ix.add(ix.mul(blocks, plan.streams), k), 1)

    def _add(self, start: Dim, count: int) -> None:
        """Adds the products with `count` rows of the right operand to the sums, in order."""
        e, steps = self.e, [ix.add(start, n) for n in range(count)]
        rows = [[e.keep(self.left.get(row, k)) for k in steps] for row in range(self.gemm.m)]

        def add(at: Coord) -> None:
            vectors = [e.keep(self.right.get(k, ix.add(at, self.first))) for k in steps]
            for row, factors in enumerate(rows):
                total = e.get(self.sums, self._slot(row, at))
                for factor, vector in zip(factors, vectors, strict=True):
                    total = e.keep(_multiply_add(factor, vector, total))
                e.put(self.sums, self._slot(row, at), total)

        e.for_lanes(self.columns, self.plan.lanes, add, rolled=True)

    def _dot_products(self) -> None:
        """Computes the sums in tiles. One that overhangs repeats the last row or column."""
        e, plan, m = self.e, self.plan, self.gemm.m
        height, whole = _tile_rows(m), e.let(ix.div(self.terms, plan.lanes), "vectors")
        with (
            e.range(ix.ceil_div(self.columns, plan.streams), "strip") as strip,
            e.range(ix.ceil_div(m, height), "tile") as tile,
        ):
            top, start = ix.mul(tile, height), ix.mul(strip, plan.streams)
            rows = [e.let(ix.min(top + n, m - 1)) for n in range(height)]
            columns = [
                e.let(ix.min(self.first + start + n, self.gemm.n - 1)) for n in range(plan.streams)
            ]

            def step(accs: list[Register], k: Coord) -> None:
                rights = [e.keep(self.right.get(k, column)) for column in columns]
                for n, row in enumerate(rows):
                    left = e.keep(self.left.get(row, k))
                    for acc, right in zip(accs[n * len(rights) :], rights, strict=False):
                        acc.set(_multiply_add(left, right, acc.get()))

            places = list(itertools.product(range(height), range(plan.streams)))
            partials = [e.register(vec.splat(self.zero, plan.lanes)) for _ in places]
            with e.range(whole, "k") as k:
                step(partials, ix.lanes_at(ix.mul(k, plan.lanes), plan.lanes))
            totals = [e.register(e.reduce_lanes(x.get(), vec.add)) for x in partials]
            with e.range(ix.mod(self.terms, plan.lanes), "k") as k:
                step(totals, ix.add(ix.mul(whole, plan.lanes), k))
            for (row, column), total in zip(places, totals, strict=True):
                e.put(self.sums, self._slot(top + row, start + column), total.get())


def suits_single_row(kernel: CpuKernel) -> bool:
    """Tells whether a strided matmul should check at run time for a symbolic M that is 1."""
    gemm = StridedGemm(kernel.call)
    is_long = typical(gemm.k) >= 2 * TERMS_PER_ROW and not kernel.e.strict
    streams = gemm.right.is_row_major or (gemm.left.is_row_major and is_long)
    return streams and not isinstance(gemm.m, int) and typical(gemm.n) * typical(gemm.k) >= 1 << 14


def emit_single_row(kernel: CpuKernel, lanes: int, parallel: bool) -> None:
    gemm = StridedGemm(kernel.call)
    gemm.m = 1
    streams, columns = (8, 32 * lanes) if gemm.right.is_row_major else (_CHAINS, 8 * _CHAINS)
    _Emitter(kernel, SkinnyPlan("", lanes, streams, columns, parallel), gemm).emit()


IMPLEMENTATION = Implementation(
    SkinnyPlan,
    _choose,
    lambda kernel, plan: _Emitter(kernel, plan, StridedGemm(kernel.call)).emit(),
    _space,
    key=lambda call, target: StridedGemm(call).key(target, "skinny_matmul"),
)
