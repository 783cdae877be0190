"""Scatters on a CPU that copy the operand, and then apply the updates where they fall.

A task owns some columns of some lines, so no two tasks write the same element.
"""

from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, as_expr, is_one, type_shape
from tessera_tvm.schedules.common import Coord, Index, ix
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, loop_knobs, task_grain
from tessera_tvm.schedules.families.scatter.operators import combine
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space, powers_of_two


@dataclass(frozen=True)
class ScatterPlan(LoopPlan):
    tasks: int = 1  # with fewer lines than this, each is cut into blocks of columns
    copy_first: bool = True  # whether the whole operand is copied before the first update

    PLAIN: ClassVar = LoopPlan.PLAIN | {"tasks": 1, "copy_first": True}


def _choose(call: ir.Call, target: CpuTarget) -> ScatterPlan:
    outer, lanes = type_shape(call.ty)[0], target.lanes(str(call.ty.dtype))
    if isinstance(outer, int) and outer >= 4 * target.cores:
        reason = "each line is updated while its copy is in the cache"
        return ScatterPlan(reason, lanes, task_grain(target), copy_first=False)
    reason = "threads share the copy, and then the columns of the updates"
    return ScatterPlan(reason, lanes, task_grain(target), target.cores)


def _space(default: ScatterPlan, call: ir.Call, target: CpuTarget) -> Space[ScatterPlan]:
    knobs = {"tasks": powers_of_two(1, 256), "copy_first": (False, True)}
    return Space(default, loop_knobs(call, target) | knobs)


def _copy(kernel: CpuKernel, at: Index) -> None:
    kernel.write(at, kernel.read(kernel.call.args[0], at))


def _copy_block(kernel: CpuKernel, lanes: int, line: Dim, start: Dim, width: Dim) -> None:
    e, shape = kernel.e, kernel.shape
    if is_one(shape[2]):
        e.for_lanes(shape[1], lanes, lambda row: _copy(kernel, Index(shape, (line, row, 0))))
        return
    with e.range(shape[1], "row") as row:
        e.for_lanes(width, lanes, lambda j: _copy(kernel, Index(shape, (line, row, j))), start)


def _update_block(kernel: CpuKernel, lanes: int, line: Dim, start: Dim, width: Dim) -> None:
    e, (_, positions, updates) = kernel.e, kernel.call.args
    kind, (lines, count, columns) = str(kernel.call.attrs["kind"]), type_shape(positions.ty)
    with e.range(count, "k") as k:

        def destination(column: Dim) -> Dim:
            position = kernel.read(positions, (0 if is_one(lines) else line, k, column))
            return e.let(ix.clamp(position, kernel.shape[1]), "row")

        def update(row: Dim, column: Coord) -> None:
            at = Index(kernel.shape, (line, row, column))
            value = e.keep(kernel.read(updates, (line, k, column)))
            if kind != "last":
                value = combine(kind, e.keep(e.get(kernel.results[0], at.flat)), value)
            kernel.write(at, value)

        if is_one(columns):
            row = destination(0)
            e.for_lanes(width, lanes, lambda column: update(row, column), start)
        else:
            with e.range(width, "j") as j:
                update(destination(ix.add(start, j)), ix.add(start, j))


def _emit(kernel: CpuKernel, plan: ScatterPlan) -> None:
    e, (outer, size, inner) = kernel.e, kernel.shape
    rows = type_shape(kernel.call.args[1].ty)[1]
    if plan.copy_first:
        for_elements(e, plan, kernel.shape, lambda at: _copy(kernel, at))
    else:
        rows = ix.add(rows, size)

    step = max(plan.lanes, LINE_BYTES // 4)  # tasks should not share a cache line
    wanted = 1 if plan.tasks == 1 else ix.ceil_div(plan.tasks, ix.max(outer, 1))
    whole = is_one(wanted) or (isinstance(inner, int) and inner <= step)
    steps = ix.max(ix.div(inner, ix.mul(wanted, step)), 1)
    span = inner if whole else e.let(ix.mul(steps, step), "span")
    blocks = 1 if whole else e.let(ix.ceil_div(inner, span), "blocks")
    with (
        e.when(as_expr(size) > 0),
        e.tasks(ix.mul(outer, blocks), ix.mul(rows, span), plan.grain) as unit,
    ):
        line, start = e.let(ix.div(unit, blocks), "line"), ix.mul(ix.mod(unit, blocks), span)
        width = inner if whole else e.let(ix.min(inner - start, span), "width")
        if not plan.copy_first:
            _copy_block(kernel, plan.lanes, line, start, width)
        _update_block(kernel, plan.lanes, line, start, width)


IMPLEMENTATION = Implementation(ScatterPlan, _choose, _emit, _space)
