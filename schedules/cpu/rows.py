"""Softmax and norms: a few passes over a row that stays in L1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common.emitter import Combine
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.rows import ANCHORS, Elements, Row, as_rows
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.pointwise import LoopPlan, task_grain
from tessera_tvm.schedules.family import Family


@dataclass(frozen=True)
class RowPlan(LoopPlan):
    staged: bool = False  # keep intermediate rows on the stack, rather than compute them again

    PLAIN: ClassVar = LoopPlan.PLAIN | {"staged": False}


def choose(call: Any, target: CpuTarget) -> RowPlan:
    _, length = as_rows(call)
    staged = isinstance(length, int) and 0 < 4 * length <= target.l1_bytes
    reason = "a row fits L1" if staged else "a row may not fit L1, so each pass recomputes it"
    return RowPlan(reason, target.lanes(str(call.ty.dtype)), task_grain(target) // 2, staged)


class _Row(Row):
    def __init__(self, kernel: CpuKernel, plan: RowPlan, row: Dim) -> None:
        super().__init__(kernel, row)
        self.plan = plan

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        if not self.plan.staged:
            return elements, elements
        scratch = self.e.local("row", self.kernel.dtype, self.length)

        def first(column: Coord) -> Vector:
            value = self.e.keep(elements(column))
            self.e.put(scratch, column, value)
            return value

        return first, lambda column: self.e.get(scratch, column)

    def source(self) -> tuple[Elements, Elements]:
        stored = self.kernel.call.args[0] in self.kernel.memory
        return (self.operand(0), self.operand(0)) if stored else super().source()

    def fold(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        return self.e.fold(self.length, self.plan.lanes, identity, combine, elements)

    def write(self, elements: Elements) -> None:
        def store(column: Coord) -> None:
            self.kernel.write(self.place(column), elements(column))

        self.e.for_lanes(self.length, self.plan.lanes, store)


def emit(kernel: CpuKernel, plan: RowPlan) -> None:
    with kernel.e.tasks(*as_rows(kernel.call), plan.grain) as row:
        _Row(kernel, plan, row).emit()


ROWS = Family("rows", ANCHORS, RowPlan, choose, emit, inlined=(0,))
