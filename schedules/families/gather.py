"""The `gather` family: a `take` of single elements on a CPU, which may check its own indices.

Elements are loaded one at a time, which is cheaper than taking each index out of a vector. The
check and the epilogue run in vectors. There is no tuning space, since a check would fail on the
random inputs that tuning uses.
"""

from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, relax

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import (
    Dim,
    as_expr,
    is_one,
    is_static,
    nbytes,
    numel,
    tensor_type,
    type_shape,
)
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.guard import Guard, GuardPlan, choose_guard
from tessera_tvm.schedules.family import Family, Implementation

_CHUNK = 2048  # elements; longer rows are shared between tasks


def _result_type(call: ir.Call) -> relax.TensorType:
    source, indices = (x.ty for x in call.args[:2])
    return tensor_type((*type_shape(source)[:-1], *type_shape(indices)), str(source.dtype))


# `gather(source, indices)` takes along the last axis, at indices that are checked. If the source is
# a vector, the operands and attributes of that `ops.check` may follow, for the kernel to do it.
gather = Operator("gather", _result_type)


@dataclass(frozen=True)
class GatherPlan(GuardPlan):
    prefetches: int = 0  # cache lines of the source, for each vector

    PLAIN: ClassVar = GuardPlan.PLAIN | {"prefetches": 0}


def _choose(call: ir.Call, target: CpuTarget) -> GatherPlan:
    base, shape = choose_guard(call, target), type_shape(call.ty)
    stored, taken = numel(type_shape(call.args[0].ty)), numel(shape)
    if not is_static((stored, taken)):
        stored, taken = 2, 1
    step_bytes = nbytes([base.lanes * stored], str(call.ty.dtype))
    lines = ix.ceil_div(step_bytes, max(taken, 1) * LINE_BYTES)
    reason = "the next row of the source is prefetched if most of its lines will be read"
    prefetches = lines if len(shape) > 1 and lines <= 4 else 0
    return GatherPlan(reason, base.lanes, base.grain, base.tasks, prefetches)


def _load(kernel: CpuKernel, line: Dim, row: Dim, columns: Coord) -> Vector:
    """Loads from one line of the source, at some columns of one row of the indices."""
    e, (source, indices, *_) = kernel.e, kernel.call.args
    sizes, count = type_shape(source.ty), ix.lane_count(columns)
    values = e.local("values", kernel.dtype, count)
    for lane in range(count):
        at = Index.in_row(type_shape(indices.ty), row, ix.add(ix.first(columns), lane))
        place = e.keep(vec.cast(kernel.read(indices, at), "int64"), "place")
        is_valid = vec.cast(place, "uint64") < vec.cast(as_expr(sizes[-1]), "uint64")
        place = e.keep(vec.select(is_valid, place, 0), "place")
        e.put(values, lane, kernel.read(source, Index.in_row(sizes, line, place)))
    return e.get(values, ix.lanes_at(0, count))


def _emit(kernel: CpuKernel, plan: GatherPlan) -> None:
    e, (source, indices, *check) = kernel.e, kernel.call.args
    (*before, size), shape = type_shape(source.ty), type_shape(indices.ty)
    rows, length, step = (
        numel(shape[:-1]),
        shape[-1],
        LINE_BYTES // nbytes([1], str(source.ty.dtype)),
    )
    grid = numel(before), rows, e.let(ix.ceil_div(length, _CHUNK), "chunks")
    guard = Guard(kernel, plan, *check)
    with guard.tasks(numel(grid), numel(kernel.shape)) as (first, units), e.range(units) as unit:
        line, row, chunk = (e.let(coord) for coord in ix.unravel(ix.add(first, unit), grid))
        start, own = ix.mul(chunk, _CHUNK), e.let(ix.add(ix.mul(line, rows), row), "row")
        # Each row of the result is assumed to read its own share of the source.
        share = e.let(ix.div(size, rows), "share")
        ahead, pace = e.let((own + 1) * share, "ahead"), e.let(ix.ceil_div(share, length), "pace")

        def move(offset: Coord) -> Index:
            columns = ix.add(offset, start)
            for n in range(plan.prefetches if ix.lane_count(columns) > 1 else 0):
                e.prefetch(kernel.memory[source], ahead + ix.first(columns) * pace + n * step)
            value = e.register(vec.splat(vec.number(0, kernel.dtype), ix.lane_count(columns)))
            with e.when(as_expr(size) > 0):
                value.set(_load(kernel, line, row, columns))
            kernel.write(Index.in_row(kernel.shape, own, columns), value.get())
            return Index.in_row(shape, row, columns)

        guard.visit(length if is_one(grid[2]) else ix.min(length - start, _CHUNK), move)


GATHER = Family(
    "gather",
    [gather.name],
    cpu=Implementation(GatherPlan, _choose, _emit),
    inlined=(1, 2, 3),
    flops=lambda call, shape_of: 0,
)
