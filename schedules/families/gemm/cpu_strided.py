"""The CPU GEMM whose right operand is known only at run time, in either order.

Each pass packs a block of it into panels on the stack, so no packed copy goes through memory. A
row-major left operand is read in place, and a transposed one is copied a tile at a time.
"""

from tessera_tvm.ir.types import Dim, as_expr, is_one
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import (
    Operand,
    Panels,
    Prefetch,
    Rows,
    Sums,
    TileShape,
    sweep,
)
from tessera_tvm.schedules.cpu.register_tile import UNROLL
from tessera_tvm.schedules.families.gemm.cpu_blocked import BlockedGemm
from tessera_tvm.schedules.families.gemm.cpu_plans import GemmPlan, itemsize, pass_length
from tessera_tvm.schedules.families.gemm.strided import StridedGemm


class StridedEmitter(BlockedGemm):
    def __init__(self, kernel: CpuKernel, plan: GemmPlan) -> None:
        self.gemm = StridedGemm(kernel.call)
        self.length = pass_length(kernel.call, plan)
        super().__init__(kernel, plan, self.gemm, ix.max(ix.ceil_div(self.gemm.k, self.length), 1))
        self.panel_size = (self.length + 1) * self.width  # the extra row spreads the cache sets
        self.in_place = self.gemm.left.is_row_major

    def start_task(self) -> None:
        e, dtype = self.e, self.kernel.dtype
        self.left, self.right = self.gemm.matrices(self.kernel, self.item)
        self.terms = e.let(self.gemm.terms(self.item), "terms")
        self.first_column = self.opaque(ix.mul(self.first_panel, self.width), "first_column")
        self.panels = e.local("panels", dtype, self.plan.panels * self.panel_size)
        if not self.in_place:
            self.strip = e.local("strip", dtype, self.plan.rows * self.length)

    def start_pass(self) -> None:
        self.start = self.e.let(ix.mul(self.k_pass, self.length), "start")
        even = isinstance(self.terms, int) and self.terms % self.length == 0
        rest = ix.max(ix.min(self.terms - self.start, self.length), 0)
        self.run = self.length if even else self.opaque(rest, "run")
        if self.gemm.right.is_row_major:
            self._pack_rows()
        else:
            self._pack_columns()

    def _slot(self, p: Dim, k: Dim, column: Coord) -> Coord:
        return ix.add(column, ix.add(ix.mul(p, self.panel_size), ix.mul(k, self.width)))

    def _pack_rows(self) -> None:
        """Packs from a row-major operand. The columns past its end become zeros."""
        e, lanes, width = self.e, self.plan.lanes, self.width
        columns = e.let(self.columns(), "columns")
        whole, rest = e.let(ix.div(columns, width), "whole"), ix.mod(self.gemm.n, width)
        vectors = [ix.lanes_at(at, lanes) for at in range(0, width, lanes)]

        def copy(p: Dim, k: Dim, at: Coord) -> None:
            column = ix.add(at, ix.add(self.first_column, ix.mul(p, width)))
            e.put(self.panels, self._slot(p, k, at), self.right.get(ix.add(self.start, k), column))

        if not isinstance(whole, int) or whole:
            with e.rolled([self.run, whole], "k") as (k, p):
                for at in vectors:
                    copy(p, k, at)
        if not isinstance(rest, int) or rest:
            with e.when(ix.expr(ix.mul(whole, width)) < columns), e.rolled([self.run], "k") as (k,):
                for at in vectors:
                    e.put(self.panels, self._slot(whole, k, at), vec.number(0, self.kernel.dtype))
                e.for_lanes(rest, lanes, lambda at: copy(whole, k, at))

    def _pack_columns(self) -> None:
        """Packs from a transposed operand. The columns past its end repeat the last one."""
        e, lanes, vectors = self.e, self.plan.lanes, self.plan.vectors
        squares = e.let(ix.div(self.run, lanes), "squares")
        with e.range(ix.mul(ix.ceil_div(self.columns(), self.width), vectors), "vector") as v:
            first = e.let(ix.add(self.first_column, ix.mul(v, lanes)), "column")
            target = e.let(self._slot(ix.div(v, vectors), 0, ix.mul(ix.mod(v, vectors), lanes)))

            def get(k: Coord, lane: Dim) -> Vector:
                column = ix.min(ix.add(first, lane), self.gemm.n - 1)
                return e.keep(self.right.get(ix.add(k, self.start), column))

            with e.range(squares, "square") as square:
                k = ix.mul(square, lanes)
                rows = e.transpose([get(ix.lanes_at(k, lanes), n) for n in range(lanes)])
                for n, row in enumerate(rows):
                    e.put(self.panels, self._slot(0, k + n, ix.lanes_at(target, lanes)), row)
            with e.rolled([ix.mod(self.run, lanes)], "k") as (n,), e.range(lanes, "lane") as lane:
                k = ix.add(ix.mul(squares, lanes), n)
                e.put(self.panels, self._slot(0, k, ix.add(target, lane)), get(k, lane))

    def start_tile(self) -> None:
        if self.in_place:
            return
        e, rows, m = self.e, self.plan.rows, self.gemm.m

        def copy(k: Dim, slot: Coord, row: Coord) -> None:
            value = self.left.get(row, ix.add(self.start, k))
            e.put(self.strip, ix.add(slot, ix.mul(k, rows)), value)

        with e.when(ix.expr(ix.add(self.top, rows)) <= m), e.range(self.run, "k") as k:
            copy(k, ix.lanes_at(0, rows), ix.lanes_at(self.top, rows))
        with e.otherwise(), e.rolled([self.run], "k") as (k,):
            for row in range(rows):
                copy(k, row, ix.min(ix.add(self.top, row), m - 1))

    def multiply(self, shape: TileShape, sums: Sums) -> None:
        e, dtype = self.e, self.kernel.dtype
        if self.in_place:
            starts = (self.left.offset(self.row_number(n), self.start) for n in range(shape.rows))
            rows = Rows(self.left.operand, tuple(as_expr(e.let(x, "row")) for x in starts))
        else:
            rows = Rows(Operand(self.strip, dtype), tuple(range(shape.rows)), step=self.plan.rows)
        panels = Panels(Operand(self.panels, dtype), 0, as_expr(self.panel_size))
        sweep(e, shape, sums, rows, panels, self.run, self._prefetches(), self.shortest_call)

    def _prefetches(self) -> tuple[Prefetch, ...]:
        """Returns each panel's successor, and then a part of the next row tile for each panel."""
        left, (down, across) = self.gemm.left.strides[-1], self.gemm.right.strides[-2:]
        streams = [(self.right, self._next_right(), ix.mul(across, self.width), down)]
        if not self.in_place:
            corner = self.left.offset(self.top + 2 * self.plan.rows - 1, self.start)
            streams.append((self.left, corner, left, left))
        return tuple(
            Prefetch(matrix.operand.array, *map(as_expr, (start, stride, ix.mul(step, UNROLL))))
            for matrix, start, stride, step in streams[: self.plan.prefetches]
        )

    def _next_right(self) -> Dim:
        """Returns where the first panel's successor starts. Each tile prefetches another part."""
        k: Dim = 0
        column = self.first_column + ix.mul(self.group, self.width)
        if not is_one(self.passes):
            is_last = self.k_pass + 1 >= self.passes
            k = vec.select(is_last, 0, ix.expr(self.start + self.length))
            column -= vec.select(is_last, 0, ix.expr(ix.mul(self.group, self.width)))
        if not self.gemm.right.is_row_major:
            return self.right.offset(k, column + ix.mod(self.nth, self.width))
        line = LINE_BYTES // itemsize(self.gemm.dtype)
        across = ix.mod(ix.div(self.nth, UNROLL), ix.ceil_div(self.width, line) + 1)
        return self.right.offset(k + ix.mod(self.nth, UNROLL), column + ix.mul(across, line))
