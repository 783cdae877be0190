"""Rows on a CPU, where they stay in L1 between passes.

Vectors run along a row that is contiguous. Otherwise each lane has a row of its own.
"""

import operator
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import Combine, Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.reduced_axes import Axes, is_flat
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, loop_knobs, task_grain
from tessera_tvm.schedules.families.rows.row import Elements, Row, as_rows, axes_of
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space, typical

_MAX_STAGED = 1 << 13  # the elements of an array on the stack
_BLOCK_VECTORS = 512  # those of a row that are summed in float32


@dataclass(frozen=True)
class CpuPlan(LoopPlan):
    staged: bool = False  # whether intermediate rows are kept on the stack

    PLAIN: ClassVar = LoopPlan.PLAIN | {"staged": False}


def _axes(call: ir.Call, merges: bool = True) -> Axes:
    return Axes(type_shape(call.ty), axes_of(call), merges)


def is_strided(call: ir.Call) -> bool:
    return not is_one(numel(type_shape(call.ty)[max(axes_of(call)) + 1 :]))


def _fits(call: ir.Call, lanes: int, elements: int) -> bool:
    """Tells whether the rows that are worked on together have at most so many `elements`."""
    length = as_rows(call)[1]
    return isinstance(length, int) and 0 < length * (lanes if is_strided(call) else 1) <= elements


def choose(call: ir.Call, target: CpuTarget) -> CpuPlan:
    lanes = target.lanes(str(call.ty.dtype))
    if is_strided(call):  # several vectors use whole cache lines, and hide the latency of a sum
        lanes *= min(2 * LINE_BYTES // target.vector_bytes, 4)
    staged = _fits(call, lanes, min(target.l1_bytes // 4, _MAX_STAGED))
    reason = "a row fits L1" if staged else "a row may not fit L1"
    return CpuPlan(reason, lanes, task_grain(target) // 2, staged)


def _space(default: CpuPlan, call: ir.Call, target: CpuTarget) -> Space[CpuPlan]:
    return Space(
        default,
        loop_knobs(call, target) | {"staged": (False, True)},
        lambda plan: not plan.staged or _fits(call, plan.lanes, _MAX_STAGED),
        ordering=() if is_strided(call) else ("lanes",),
    )


class _ContiguousRow(Row):
    def __init__(self, kernel: CpuKernel, plan: CpuPlan, row: Dim) -> None:
        super().__init__(kernel, row)
        self.plan = plan

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        """Keeps a row on the stack or, in a kernel without an epilogue, in the result itself."""
        kernel, start = self.kernel, 0
        if self.plan.staged:
            scratch = self.e.local("row", kernel.dtype, self.length)
        elif kernel.output.same_as(kernel.anchor) and kernel.call.ty.dtype == kernel.dtype:
            scratch, start = kernel.results[0], ix.mul(self.row, self.length)
        else:
            return elements, elements

        def first(column: Coord) -> Vector:
            value = self.e.keep(elements(column))
            self.e.put(scratch, ix.add(column, start), value)
            return value

        return first, lambda column: self.e.get(scratch, ix.add(column, start))

    def source(self) -> tuple[Elements, Elements]:
        stored = self.kernel.call.args[0] in self.kernel.memory
        return (self.operand(0), self.operand(0)) if stored else super().source()

    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        return self.e.reduce(self.length, self.plan.lanes, identity, combine, elements)

    def sum(self, elements: Elements) -> Vector:
        """Sums a long row in blocks, and those in float64, so that rounding errors stay small."""
        e, lanes, zero = self.e, self.plan.lanes, self.number(0)
        block = _BLOCK_VECTORS * lanes
        if isinstance(self.length, int) and self.length <= block:
            return self.reduce(zero, operator.add, elements)
        total = e.register(vec.number(0, "float64"))
        with e.range(ix.ceil_div(self.length, block), "block") as number:
            start = ix.mul(number, block)
            count = e.let(ix.min(self.length - start, block), "count")
            part = e.reduce(count, lanes, zero, operator.add, lambda n: elements(ix.add(n, start)))
            total.set(total.get() + vec.cast(part, "float64"))
        return vec.cast(total.get(), self.kernel.dtype)

    def write(self, elements: Elements) -> None:
        def store(column: Coord) -> None:
            self.kernel.write(self.index(column), elements(column))

        self.e.for_lanes(self.length, self.plan.lanes, store)


class _StridedRows(Row):
    """Neighbouring rows, one for each lane of `lanes`. A column is then a scalar."""

    def __init__(
        self, kernel: CpuKernel, plan: CpuPlan, axes: Axes, group: Dim, lanes: Coord
    ) -> None:
        super().__init__(kernel, group)
        self.plan, self.axes, self.lanes, self.count = plan, axes, lanes, ix.lane_count(lanes)

    def index(self, column: Coord) -> Index:
        return self.axes.index(self.row, ix.first(column), self.lanes)

    def number(self, value: float) -> Vector:
        return vec.splat(super().number(value), self.count)

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        if not self.plan.staged:
            return elements, elements
        scratch = self.e.local("rows", self.kernel.dtype, self.length * self.count)

        def slot(column: Coord) -> Coord:
            return ix.lanes_at(ix.mul(ix.first(column), self.count), self.count)

        def first(column: Coord) -> Vector:
            value = self.e.keep(elements(column))
            self.e.put(scratch, slot(column), value)
            return value

        return first, lambda column: self.e.get(scratch, slot(column))

    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        total = self.e.register(vec.splat(identity, self.count))
        with self.e.range(self.length, "column") as column:
            total.set(combine(total.get(), self.e.keep(vec.splat(elements(column), self.count))))
        return total.get()

    def write(self, elements: Elements) -> None:
        with self.e.range(self.length, "column") as column:
            self.kernel.write(self.index(column), elements(column))


def _emit_strided(kernel: CpuKernel, plan: CpuPlan) -> None:
    call, rank = kernel.call, len(kernel.shape)
    flat = is_flat(kernel.graph, call.args[0], [axis - rank for axis in _axes(call).row_axes])
    axes = _axes(call, flat and kernel.padding is None)
    grain = plan.grain and max(plan.grain // typical(axes.steps), plan.lanes)

    def visit(at: Index) -> None:
        group, lanes = at.coords
        _StridedRows(kernel, plan, axes, ix.first(group), lanes).emit()

    for_elements(kernel.e, replace(plan, grain=grain), (axes.groups, axes.width), visit)


def _emit(kernel: CpuKernel, plan: CpuPlan) -> None:
    if is_strided(kernel.call):
        return _emit_strided(kernel, plan)
    with kernel.e.tasks(*as_rows(kernel.call), plan.grain) as row:
        _ContiguousRow(kernel, plan, row).emit()


IMPLEMENTATION = Implementation(CpuPlan, choose, _emit, _space)
