"""Rows on a GPU. A group of threads shares a row, and keeps it in registers if it fits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Combine, Coord, Vector, ix, vec
from tessera_tvm.schedules.families.rows.row import Elements, Row, as_rows
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import (
    Condition,
    GpuKernel,
    dividing_lanes,
    in_bounds,
    max_lanes,
    next_power_of_two,
)
from tessera_tvm.schedules.gpu.threads import ThreadPlan, thread_knobs
from tessera_tvm.schedules.plan import Knobs, Space, powers_of_two, typical

_MAX_PER_THREAD = 16  # the elements of a row that a thread keeps in registers


@dataclass(frozen=True)
class GpuPlan(ThreadPlan):
    group: int = 1  # threads per row
    staged: bool = False  # whether intermediate rows are kept in registers, or recomputed

    PLAIN: ClassVar = {"lanes": 1, "group": 1, "staged": False}


def _choose(call: ir.Call, target: GpuTarget) -> GpuPlan:
    rows, length = as_rows(call)
    lanes = dividing_lanes(max_lanes(str(call.ty.dtype)), length)
    chunks = next_power_of_two(ix.ceil_div(typical(length), lanes))
    busy = next_power_of_two(target.sms * 512 // typical(rows))
    held = next_power_of_two(ix.ceil_div(typical(length), _MAX_PER_THREAD))
    group = min(chunks, max(busy, held, target.warp), 512)
    staged = isinstance(length, int) and length <= group * _MAX_PER_THREAD
    reason = "a row fits its threads' registers" if staged else "each pass reads the row again"
    return GpuPlan(reason, max(group, 128), lanes, group, staged)


def _space(default: GpuPlan, call: ir.Call, target: GpuTarget) -> Space[GpuPlan]:
    length = as_rows(call)[1]

    def fits(plan: GpuPlan) -> bool:
        small = isinstance(length, int) and length <= 32 * plan.group
        return plan.group <= plan.threads and (small or not plan.staged)

    knobs: Knobs = {"group": powers_of_two(1, target.max_threads), "staged": (False, True)}
    return Space(default, thread_knobs(target) | knobs, fits, ordering=("group", "lanes"))


class _GpuRow(Row):
    def __init__(self, kernel: GpuKernel, plan: GpuPlan, row: Dim, is_real: Condition) -> None:
        super().__init__(kernel, row)
        self.plan, self.is_real = plan, is_real
        self.lanes = dividing_lanes(plan.lanes, self.length)
        self.turns = ix.ceil_div(self.length, plan.group * self.lanes)
        self.slot: Coord = 0  # where this turn's elements are in a staged row

    @contextmanager
    def _columns(self) -> Iterator[Coord]:
        e, group, lanes = self.e, self.plan.group, self.lanes
        with (e.unrolled if self.plan.staged else e.range)(self.turns, "turn") as turn:
            chunk = ix.add(ix.mul(turn, group), ix.mod(e.thread, group))
            column = e.let(ix.mul(chunk, lanes), "column")
            self.slot = ix.lanes_at(ix.mul(turn, lanes), lanes)
            with e.when_all(in_bounds(column, self.length, group * lanes)):
                yield ix.lanes_at(column, lanes, aligned=True)

    def stage(self, elements: Elements) -> tuple[Elements, Elements]:
        if not self.plan.staged:
            return elements, elements
        held = self.e.local("row", self.kernel.dtype, self.turns * self.lanes)

        def first(column: Coord) -> Vector:
            self.e.put(held, self.slot, elements(column))
            return self.e.get(held, self.slot)

        return first, lambda _: self.e.get(held, self.slot)

    def reduce(self, identity: Vector, combine: Combine, elements: Elements) -> Vector:
        e = self.e
        total = e.register(vec.splat(identity, self.lanes))
        with self._columns() as column:
            total.set(combine(total.get(), e.keep(vec.splat(elements(column), self.lanes))))
        return e.block_reduce(e.reduce_lanes(total.get(), combine), self.plan.group, combine)

    def write(self, elements: Elements) -> None:
        with self.e.when_all(self.is_real), self._columns() as column:
            self.kernel.write(self.index(column), elements(column))


def _emit(kernel: GpuKernel, plan: GpuPlan) -> None:
    e, (rows, _), per_block = kernel.e, as_rows(kernel.call), plan.threads // plan.group
    with e.launch(ix.ceil_div(rows, per_block), plan.threads) as block:
        row = e.let(block * per_block + ix.div(e.thread, plan.group), "row")
        # Threads past the end repeat the last row, since all must reach the barriers.
        _GpuRow(kernel, plan, e.let(ix.min(row, rows - 1)), in_bounds(row, rows, per_block)).emit()


IMPLEMENTATION = Implementation(GpuPlan, _choose, _emit, _space)
