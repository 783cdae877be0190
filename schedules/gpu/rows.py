"""Softmax and norms: a group of threads for each row, which they hold in registers if it fits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Combine
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.rows import ANCHORS, Elements, Row, as_rows
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.family import Family, typical
from tessera_tvm.schedules.gpu.emitter import GpuKernel, below, fitting, power_of_two, widest
from tessera_tvm.schedules.gpu.pointwise import ThreadPlan

_MOST_HELD = 16  # elements to a thread


@dataclass(frozen=True)
class RowPlan(ThreadPlan):
    group: int = 1  # threads to a row
    staged: bool = False  # keep intermediate rows in registers, rather than compute them again

    PLAIN: ClassVar = {"lanes": 1, "group": 1, "staged": False}


def choose(call: Any, target: GpuTarget) -> RowPlan:
    rows, length = as_rows(call)
    lanes = fitting(widest(str(call.ty.dtype)), length)
    chunks = power_of_two(ix.ceil_div(typical(length), lanes))
    busy = power_of_two(target.processors * 512 // typical(rows))
    held = power_of_two(ix.ceil_div(typical(length), _MOST_HELD))
    group = min(chunks, max(busy, held, target.warp), 512)
    staged = isinstance(length, int) and length <= group * _MOST_HELD
    reason = "a row fits its threads' registers" if staged else "each pass reads the row again"
    return RowPlan(reason, max(group, 128), lanes, group, staged)


class _Row(Row):
    def __init__(self, kernel: GpuKernel, plan: RowPlan, row: Dim, is_real: Any) -> None:
        super().__init__(kernel, row)
        self.plan, self.is_real = plan, is_real
        self.lanes = fitting(plan.lanes, self.length)
        self.turns = ix.ceil_div(self.length, plan.group * self.lanes)
        self.slot: Coord = 0  # where the elements of the current turn are held

    @contextmanager
    def _columns(self) -> Iterator[Coord]:
        e, group, lanes = self.e, self.plan.group, self.lanes
        with (e.unrolled if self.plan.staged else e.range)(self.turns, "turn") as turn:
            chunk = ix.add(ix.mul(turn, group), ix.mod(e.thread, group))
            column = e.let(ix.mul(chunk, lanes), "column")
            self.slot = ix.lanes_at(ix.mul(turn, lanes), lanes)
            with e.provided(below(column, self.length, group * lanes)):
                yield ix.lanes_at(column, lanes, aligned=True)

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        if not self.plan.staged:
            return elements, elements
        held = self.e.local("row", self.kernel.dtype, self.turns * self.lanes)

        def first(column: Coord) -> Vector:
            self.e.put(held, self.slot, elements(column))
            return self.e.get(held, self.slot)

        return first, lambda _: self.e.get(held, self.slot)

    def fold(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        e = self.e
        total = e.register(vec.splat(identity, self.lanes))
        with self._columns() as column:
            total.set(combine(total.get(), e.keep(vec.splat(elements(column), self.lanes))))
        return e.across_threads(e.horizontal(total.get(), combine), self.plan.group, combine)

    def write(self, elements: Elements) -> None:
        with self.e.provided(self.is_real), self._columns() as column:
            self.kernel.write(self.place(column), elements(column))


def emit(kernel: GpuKernel, plan: RowPlan) -> None:
    e, (rows, _), to_a_block = kernel.e, as_rows(kernel.call), plan.threads // plan.group
    with e.launch(ix.ceil_div(rows, to_a_block), plan.threads) as block:
        row = e.let(block * to_a_block + ix.div(e.thread, plan.group), "row")
        # Threads past the end repeat the last row, since all must reach the barriers.
        _Row(kernel, plan, e.let(ix.least(row, rows - 1)), below(row, rows, to_a_block)).emit()


ROWS = Family("rows", ANCHORS, RowPlan, choose, emit, inlined=(0,))
