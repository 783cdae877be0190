"""The `segment_reduce` family: each row of the result combines a run of rows, in their order.

It computes embedding bags, and scatters whose updates were grouped by destination.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import combiners
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, is_one, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, loop_knobs, task_grain
from tessera_tvm.schedules.cpu.prefetch import prefetch_gathered
from tessera_tvm.schedules.families.scatter.operators import combine
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.plan import Space, powers_of_two, typical

_PREFETCH_BYTES = 3072  # of rows in flight, which covers the latency of memory

# `segment_reduce(x, edges, terms, kind=...)` returns x, of shape (outer, segments, inner), after
# combining `terms[o, k]` into `x[o, n]` for each k from `edges[o, n]` up to `edges[o, n + 1]`. The
# int64 edges may broadcast along their first axis, and are clamped into range. The kinds and
# dtypes are those of `scatter`. In Schedule IR a fourth operand may give the order of the terms.
segment_reduce = Operator("segment_reduce", lambda call: call.args[0].ty)


def _reference(call: ir.Call) -> list[Value]:
    sizes, count, lines = shape(call), shape(call.args[2])[1], shape(call.args[1])[0]

    def write(loops: Loops, *buffers: tirx.Buffer) -> None:
        x, edges, terms, result = buffers
        with loops.range(numel(sizes), "element", parallel=True) as element:
            o, n, j = (loops.let(coord) for coord in ix.unravel(element, sizes))
            start, stop = (
                loops.let(ix.clamp(load(edges, 0 if is_one(lines) else o, edge), count + 1))
                for edge in (n, n + 1)
            )
            total = Variable(loops, "total", load(x, o, n, j))
            with loops.range(ix.max(stop - start, 0), "k") as k:
                term = load(terms, o, start + k, j)
                total.set(combiners.combine(str(call.attrs["kind"]), total.get(), term))
            loops.store(result, total.get(), o, n, j)

    return custom_kernel("segment_reduce", call.args, [(sizes, dtype(call))], write)


@dataclass(frozen=True)
class SegmentPlan(LoopPlan):
    vectors: int = 1  # the accumulators that pass over a segment together
    ahead: int = 0  # how many rows ahead to prefetch

    PLAIN: ClassVar = LoopPlan.PLAIN | {"vectors": 1, "ahead": 0}


def _choose(call: ir.Call, target: CpuTarget) -> SegmentPlan:
    lanes, inner = target.lanes(str(call.ty.dtype)), type_shape(call.ty)[2]
    # Symbolic rows may be short, and what is left of one goes a vector at a time.
    vectors = target.registers // 2 if isinstance(inner, int) else 4
    block_bytes = min(vectors, ix.ceil_div(typical(inner), lanes)) * target.vector_bytes
    reason = "part of a row accumulates in registers, while later rows are prefetched"
    # Out-of-order execution looks far enough ahead when a row is only one cache line.
    ahead = _PREFETCH_BYTES // block_bytes if block_bytes > LINE_BYTES else 0
    return SegmentPlan(reason, lanes, task_grain(target), vectors, ahead)


def _space(default: SegmentPlan, call: ir.Call, target: CpuTarget) -> Space[SegmentPlan]:
    knobs = {"vectors": powers_of_two(1, target.registers // 2), "ahead": [0, 4, 8, 16, 32, 64]}
    return Space(default, {"grain": loop_knobs(call, target)["grain"], **knobs})


def _reduce(
    kernel: CpuKernel, plan: SegmentPlan, line: Dim, segment: Dim, columns: Sequence[Coord]
) -> None:
    """Computes some neighbouring vectors of one row of the result."""
    e, (x, edges, terms, *order) = kernel.e, kernel.call.args
    kind, sizes = str(kernel.call.attrs["kind"]), type_shape(terms.ty)
    held, count = casts.register_dtype(kernel.dtype), sizes[1]
    own = 0 if is_one(type_shape(edges.ty)[0]) else line
    start, stop = (
        e.let(ix.clamp(kernel.read(edges, (own, n)), count + 1), "edge")
        for n in (segment, segment + 1)
    )
    start = e.let(ix.max(start, stop - 1), "last") if kind == "last" else start

    def row_of(k: Dim) -> Dim:
        return e.let(ix.clamp(kernel.read(order[0], [k]), count) if order else k, "row")

    def read(tensor: Value, row: Dim, column: Coord) -> ir.Expr:
        value = vec.cast(kernel.read(tensor, (line, row, column)), held)
        return vec.splat(value, ix.lane_count(column))

    totals = [e.register(read(x, segment, column)) for column in columns]
    with e.range(ix.max(stop - start, 0), "k") as k:
        if plan.ahead and ix.lane_count(columns[0]) > 1:
            row = row_of(ix.min(start + k + plan.ahead, count - 1))
            later = Index(sizes, (line, row, columns[0]))
            prefetch_gathered(kernel, terms, later, sum(map(ix.lane_count, columns)), bool(order))
        row = row_of(start + k)
        for total, column in zip(totals, columns, strict=True):
            total.set(combine(kind, total.get(), e.keep(read(terms, row, column))))
    for total, column in zip(totals, columns, strict=True):
        at = Index(kernel.shape, (line, segment, column))
        kernel.write(at, casts.convert(total.get(), kernel.dtype))


def _emit(kernel: CpuKernel, plan: SegmentPlan) -> None:
    e, (outer, segments, inner), lanes = kernel.e, kernel.shape, plan.lanes
    count, span = type_shape(kernel.call.args[2].ty)[1], plan.vectors * lanes
    grid = outer, segments, e.let(ix.ceil_div(inner, span), "blocks")
    whole, rest = e.let(ix.div(inner, span), "whole"), ix.mod(inner, span)
    cost = ix.mul(ix.div(count, ix.max(segments, 1)) + 1, ix.min(inner, span))
    with e.tasks(numel(grid), cost, plan.grain) as unit:
        line, segment, block = (e.let(coord) for coord in ix.unravel(unit, grid))
        start = ix.mul(block, span)

        def reduce(width: int) -> None:
            counts = {n: min(width - n, lanes) for n in range(0, width, lanes)}
            columns = [ix.lanes_at(ix.add(start, n), c, c == lanes) for n, c in counts.items()]
            _reduce(kernel, plan, line, segment, columns)

        if isinstance(inner, int) and not (whole and rest):
            reduce(min(inner, span))
            return
        with e.when(ix.expr(block) < whole):
            reduce(span)
        with e.otherwise():
            if isinstance(rest, int):
                reduce(rest)
            else:
                e.for_lanes(rest, lanes, lambda j: _reduce(kernel, plan, line, segment, [j]), start)


SEGMENT_REDUCE = Family(
    "segment_reduce",
    [segment_reduce.name],
    cpu=Implementation(SegmentPlan, _choose, _emit, _space),
    reference=_reference,
    flops=lambda call, shape_of: numel(shape_of(call.args[2].ty)),
)
