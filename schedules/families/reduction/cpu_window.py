"""Windows on a CPU, with vectors along the terms or the results, whichever are contiguous."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.kernel import Reader
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, loop_knobs, task_grain
from tessera_tvm.schedules.families.reduction import terms
from tessera_tvm.schedules.families.reduction.terms import Terms
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space

_TILE_ROWS = 4


@dataclass(frozen=True)
class WindowPlan(LoopPlan):
    along: bool = False  # whether vectors run along the terms, rather than across results
    rows: int = 1  # rows of results that are accumulated together, if not `along`
    unroll: bool = False  # whether to unroll the last axis of the window

    PLAIN: ClassVar = LoopPlan.PLAIN | {"rows": 1, "unroll": False}


def _choose(call: ir.Call, target: CpuTarget) -> WindowPlan:
    spec = terms.of(call)
    lanes, grain = target.lanes(str(call.ty.dtype)), 4 * task_grain(target)
    if spec.contiguous and target.strict:
        return WindowPlan("strict numerics need the terms to be combined in order", 1, grain)
    if spec.contiguous:
        return WindowPlan("the terms of a result are contiguous", lanes, grain, along=True)
    _, height, _ = _as_matrices(type_shape(call.ty))
    rows = min(height, _TILE_ROWS) if isinstance(height, int) else _TILE_ROWS
    short = isinstance(spec.extents[-1], int) and spec.extents[-1] <= 7
    reason = "neighbouring results are contiguous; several rows hide the latency"
    return WindowPlan(reason, lanes, grain, rows=max(rows, 1), unroll=short)


def _space(default: WindowPlan, call: ir.Call, target: CpuTarget) -> Space[WindowPlan]:
    if default.along:
        return Space(default, loop_knobs(call, target), ordering=("lanes",))
    return Space(default, loop_knobs(call, target) | {"rows": range(1, 9), "unroll": [False]})


def _as_matrices(shape: Sequence[Dim]) -> tuple[Dim, Dim, Dim]:
    """Views a shape as (count, height, width), ignoring trailing axes of size 1."""
    sizes = [1, 1, *shape]
    while len(sizes) > 2 and is_one(sizes[-1]):
        sizes.pop()
    return numel(sizes[:-2]), sizes[-2], sizes[-1]


def _emit_along(kernel: CpuKernel, plan: WindowPlan, spec: Terms) -> None:
    e, dtype = kernel.e, terms.accumulator(kernel, spec, plan.lanes)
    identity = vec.number(spec.identity, dtype)
    with e.tasks(numel(kernel.shape), numel(spec.extents), plan.grain) as unit:
        at, total = Index(kernel.shape, flat=unit), e.register(identity)
        with e.ranges(spec.extents[:-1], "step") as outer:

            def term(last: Coord) -> Vector:
                return vec.cast(spec.term(Reader(kernel), at.coords, [*outer, last]), dtype)

            part = e.reduce(spec.extents[-1], plan.lanes, identity, spec.combine, term)
            total.set(spec.combine(total.get(), part))
        kernel.write(at, terms.result(kernel, spec, total.get()))


def _emit_across(kernel: CpuKernel, plan: WindowPlan, spec: Terms) -> None:
    e, dtype = kernel.e, terms.accumulator(kernel, spec, 1)
    count, height, width = _as_matrices(kernel.shape)
    tiles, span = ix.ceil_div(height, plan.rows), 16 * plan.lanes
    pieces = ix.ceil_div(width, span)
    looped = spec.extents[:-1] if plan.unroll else spec.extents
    unrolled = [[n] for n in range(spec.extents[-1])] if plan.unroll else [[]]
    cost = ix.mul(ix.mul(ix.min(width, span), plan.rows), numel(spec.extents))

    with e.tasks(numel((count, tiles, pieces)), cost, plan.grain) as unit:
        matrix, tile, piece = (e.let(c) for c in ix.unravel(unit, (count, tiles, pieces)))
        top = e.let(ix.mul(tile, plan.rows), "top")
        even = isinstance(height, int) and height % plan.rows == 0

        def place(row: Dim, column: Coord) -> Index:
            y = ix.add(top, row)
            y = y if even else ix.min(y, height - 1)  # a tile that overhangs repeats the last row
            return Index((count, height, width), (matrix, y, column)).reshaped(kernel.shape)

        def accumulate(column: Coord) -> None:
            lanes = ix.lane_count(column)
            places = [place(row, column).coords for row in range(plan.rows)]
            identity = vec.splat(vec.number(spec.identity, dtype), lanes)
            totals = [e.register(identity) for _ in places]
            with e.ranges(looped, "step") as outer:
                rows = zip(places, totals, strict=True)
                for last, (at, total) in itertools.product(unrolled, rows):
                    term = vec.cast(spec.term(Reader(kernel), at, [*outer, *last]), dtype)
                    total.set(spec.combine(total.get(), term))
            spill = e.local("tile", dtype, plan.rows * lanes)
            for row, total in enumerate(totals):
                e.put(spill, ix.lanes_at(row * lanes, lanes), total.get())
            with e.range(plan.rows, "row") as row:
                total = e.get(spill, ix.lanes_at(ix.mul(row, lanes), lanes))
                kernel.write(place(row, column), terms.result(kernel, spec, total))

        start = ix.mul(piece, span)
        length = width if is_one(pieces) else ix.min(width - start, span)
        e.for_lanes(length, plan.lanes, accumulate, start)


def _emit(kernel: CpuKernel, plan: WindowPlan) -> None:
    spec = terms.of(kernel.call)
    (_emit_along if plan.along else _emit_across)(kernel, plan, spec)


IMPLEMENTATION = Implementation(WindowPlan, _choose, _emit, _space)
