"""Kernels that compute each element alone: chains of elementwise and movement operators,
concatenations, and run-time checks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.graph import dims, op_name, permutation
from tessera_tvm.ir.types import Dim, Shape, is_empty, is_one, numel, type_shape
from tessera_tvm.schedules.common import casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel
from tessera_tvm.schedules.family import Family, Plan


@dataclass(frozen=True)
class LoopPlan(Plan):
    lanes: int = 1
    grain: int = 0  # elements to a parallel task; 0 keeps the kernel on one thread

    PLAIN: ClassVar = {"lanes": 1, "grain": 0}


def task_grain(target: CpuTarget) -> int:
    """Elements that make a task worth handing out: an L1 cache of them."""
    return target.l1_bytes // 4


def choose(call: Any, target: CpuTarget) -> LoopPlan:
    lanes = target.lanes(str(call.ty.dtype))
    return LoopPlan("one register at a time, an L1 cache to a task", lanes, task_grain(target))


def for_elements(
    e: CpuEmitter, plan: LoopPlan, shape: Shape, body: Callable[[Index], None], axes: int = 1
) -> None:
    """Run `body` over a shape, with vectors along its last `axes` axes."""
    while axes < len(shape) and is_one(numel(shape[-axes:])):
        axes += 1
    split = max(len(shape) - axes, 0)
    rows, length = numel(shape[:split]), numel(shape[split:])
    span = plan.grain // plan.lanes * plan.lanes  # long rows are cut into pieces of this size
    whole = not span or (isinstance(length, int) and length <= span)
    pieces = 1 if whole else e.let(ix.ceil_div(length, span), "pieces")
    with e.tasks(ix.mul(rows, pieces), length if whole else ix.least(length, span), span) as unit:
        row, start = e.let(ix.div(unit, pieces), "row"), ix.mul(ix.mod(unit, pieces), span)

        def visit(column: Coord) -> None:
            body(Index.in_row(shape, row, column, axes))

        e.for_lanes(length if whole else ix.least(length - start, span), plan.lanes, visit, start)


def fill_border(kernel: CpuKernel, target: CpuTarget) -> None:
    """Write what surrounds the results of a kernel that ends by padding them."""
    call, whole = kernel.padding, type_shape(kernel.output.ty)
    inner, widths, dtype = (
        type_shape(call.args[0].ty),
        dims(call.attrs.pad_width),
        str(call.ty.dtype),
    )
    plan = LoopPlan("", target.lanes(dtype), 8 * task_grain(target))
    fill = casts.convert(vec.number(call.attrs.pad_value, "float64"), dtype)

    def put(corner: list[Dim], at: Index) -> None:
        kernel.store(Index(whole, list(map(ix.add, at.coords, corner))), fill)

    for axis in range(len(whole)):
        before, after = widths[2 * axis : 2 * axis + 2]
        for start, width in ((0, before), (ix.add(inner[axis], before), after)):
            corner = [*widths[: 2 * axis : 2], start, *[0] * (len(whole) - axis - 1)]
            if width:
                strip = (*inner[:axis], width, *whole[axis + 1 :])
                for_elements(kernel.e, plan, strip, partial(put, corner))


def _transposed_axis(kernel: CpuKernel) -> int | None:
    """If the kernel ends by transposing, the result's axis along which its source is contiguous."""
    call, last = kernel.call, len(kernel.shape) - 1
    if op_name(call) == "permute_dims":
        axis = permutation(call).index(last)
        return axis if axis != last else None
    moved = kernel.graph.values.get(call.args[0]) if op_name(call) == "tessera.pack" else None
    if op_name(moved) == "permute_dims" and permutation(moved)[-2] == last - 1:
        return last - 1
    return None


def _emit_transposed(kernel: CpuKernel, plan: LoopPlan, axis: int) -> None:
    """Squares are read by rows and turned in registers, so no cache line is fetched twice."""
    e, side, shape = kernel.e, plan.lanes, kernel.shape
    grid = [n // side if a in (axis, len(shape) - 1) else n for a, n in enumerate(shape)]
    with e.tasks(numel(grid), side * side, plan.grain) as unit:
        corner = [e.let(coord) for coord in ix.unravel(unit, grid)]

        def place(down: Coord, across: Coord) -> Index:
            coords = list(corner)
            coords[axis] = ix.add(down, ix.mul(corner[axis], side))
            coords[-1] = ix.add(across, ix.mul(corner[-1], side))
            return Index(shape, coords)

        square, lanes = (
            e.local("square", kernel.dtype, side * side),
            ix.Lanes(0, side, aligned=True),
        )
        with e.range(side, "row") as row:
            value = vec.splat(kernel.read(kernel.anchor, place(lanes, row)), side)
            e.put(square, ix.Lanes(ix.mul(row, side), side), value)
        rows = [e.keep(e.get(square, ix.Lanes(row * side, side))) for row in range(side)]
        for number, value in enumerate(e.transpose(rows)):
            kernel.store(place(number, lanes), value)


def _emit_map(kernel: CpuKernel, plan: LoopPlan) -> None:
    axis = _transposed_axis(kernel) if plan.lanes > 1 and kernel.dtype != "bool" else None
    sides = () if axis is None else (kernel.shape[axis], kernel.shape[-1])
    if axis is not None and all(isinstance(n, int) and n % plan.lanes == 0 for n in sides):
        return _emit_transposed(kernel, plan, axis)
    for_elements(kernel.e, plan, kernel.shape, kernel.write, kernel.contiguous_axes())


def _emit_concat(kernel: CpuKernel, plan: LoopPlan) -> None:
    axis = int(kernel.call.attrs.axis or 0) % len(kernel.shape)
    offset: Dim = 0
    for part in kernel.call.args[0].fields:
        shape = type_shape(part.ty)

        def copy(at: Index, part: Any = part, offset: Dim = offset) -> None:
            coords = list(at.coords)
            coords[axis] = ix.add(coords[axis], offset)
            kernel.write(Index(kernel.shape, coords), kernel.read(part, at))

        if not is_empty(shape):
            for_elements(kernel.e, plan, shape, copy)
        offset = ix.add(offset, shape[axis])


def _emit_check(kernel: CpuKernel, plan: LoopPlan) -> None:
    """Copy in vectors while counting failures; only then look for the first."""
    e, (value, ok) = kernel.e, kernel.call.args

    def failed(flat: Coord) -> Any:
        at = Index(kernel.shape, flat=flat)
        kernel.write(at, kernel.read(value, at))
        return vec.select(kernel.read(ok, at), 0, vec.number(1, "int32"))

    count = numel(kernel.shape)
    failures = e.fold(count, plan.lanes, vec.number(0, "int32"), vec.larger, failed)
    with e.when(failures > 0), e.range(count) as flat:
        at = Index(kernel.shape, flat=flat)
        e.fail_unless(kernel.read(ok, at), casts.convert(kernel.read(value, at), "int64"))


def _choose_check(call: Any, target: CpuTarget) -> LoopPlan:
    return LoopPlan("one thread, so that a failure can stop the call", target.lanes("int64"))


MAP = Family("pointwise", (), LoopPlan, choose, _emit_map)
CONCAT = Family("concat", ("concat",), LoopPlan, choose, _emit_concat, epilogue=False)
CHECK = Family("check", ("tessera.check",), LoopPlan, _choose_check, _emit_check, epilogue=False)
