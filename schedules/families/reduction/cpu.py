"""Reductions, pooling, depthwise convolution, and products too thin to be worth packing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_one, numel, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord, Index
from tessera_tvm.schedules.common.kernel import Reader
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, loop_knobs, task_grain
from tessera_tvm.schedules.families.reduction import terms
from tessera_tvm.schedules.families.reduction.terms import Terms
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space

_TILE_ROWS = 4


@dataclass(frozen=True)
class ReductionPlan(LoopPlan):
    along: bool = False  # lanes run along the terms, rather than across results
    rows: int = 1  # results that are accumulated together, across
    unroll: bool = False  # the last axis of the window

    PLAIN: ClassVar = LoopPlan.PLAIN | {"rows": 1, "unroll": False}


def _choose(call: Any, target: CpuTarget) -> ReductionPlan:
    what = terms.of(call)
    lanes, grain = target.lanes(str(call.ty.dtype)), 4 * task_grain(target)
    if what.contiguous and target.strict:
        return ReductionPlan("strict numerics take the terms in order", 1, grain)
    if what.contiguous:
        return ReductionPlan("the terms of a result are contiguous", lanes, grain, along=True)
    _, height, _ = _as_matrices(type_shape(call.ty))
    rows = min(height, _TILE_ROWS) if isinstance(height, int) else _TILE_ROWS
    short = isinstance(what.extents[-1], int) and what.extents[-1] <= 7
    reason = "neighbouring results are contiguous; several rows hide the latency"
    return ReductionPlan(reason, lanes, grain, rows=max(rows, 1), unroll=short)


def _space(default: ReductionPlan, call: ir.Call, target: CpuTarget) -> Space[ReductionPlan]:
    if default.along:
        return Space(default, loop_knobs(call, target), ordering=("lanes",))
    return Space(default, loop_knobs(call, target) | {"rows": range(1, 9), "unroll": [False]})


def _as_matrices(shape: Sequence[Dim]) -> tuple[Dim, Dim, Dim]:
    """A shape as (count, height, width), with trailing axes of one element left out."""
    sizes = [1, 1, *shape]
    while len(sizes) > 2 and is_one(sizes[-1]):
        sizes.pop()
    return numel(sizes[:-2]), sizes[-2], sizes[-1]


def _emit_along(kernel: CpuKernel, plan: ReductionPlan, what: Terms) -> None:
    e, dtype = kernel.e, terms.accumulator(kernel, what, plan.lanes)
    identity = vec.number(what.identity, dtype)
    with e.tasks(numel(kernel.shape), numel(what.extents), plan.grain) as unit:
        at, total = Index(kernel.shape, flat=unit), e.register(identity)
        with terms.window(e, what.extents[:-1]) as outer:

            def term(last: Coord) -> Vector:
                return vec.cast(what.term(Reader(kernel), at.coords, [*outer, last]), dtype)

            part = e.reduce(what.extents[-1], plan.lanes, identity, what.combine, term)
            total.set(what.combine(total.get(), part))
        kernel.write(at, terms.result(kernel, what, total.get()))


def _emit_across(kernel: CpuKernel, plan: ReductionPlan, what: Terms) -> None:
    e, dtype = kernel.e, terms.accumulator(kernel, what, 1)
    count, height, width = _as_matrices(kernel.shape)
    tiles, span = ix.ceil_div(height, plan.rows), 16 * plan.lanes
    pieces = ix.ceil_div(width, span)
    looped = what.extents[:-1] if plan.unroll else what.extents
    unrolled = [[n] for n in range(what.extents[-1])] if plan.unroll else [[]]
    cost = ix.mul(ix.mul(ix.min(width, span), plan.rows), numel(what.extents))

    with e.tasks(numel((count, tiles, pieces)), cost, plan.grain) as unit:
        matrix, tile, piece = (e.let(c) for c in ix.unravel(unit, (count, tiles, pieces)))
        # A tile that overhangs repeats its last row.
        top = ix.mul(tile, plan.rows)
        top = e.let(top, "top")
        even = isinstance(height, int) and height % plan.rows == 0

        def place(row: Dim, column: Coord) -> Index:
            y = ix.add(top, row)
            y = y if even else ix.min(y, height - 1)
            flat = ix.ravel((matrix, y, column), (count, height, width))
            at = Index((count, height, width), (matrix, y, column), flat)
            return at.reshaped(kernel.shape)

        def accumulate(column: Coord) -> None:
            lanes = ix.lane_count(column)
            places = [place(row, column).coords for row in range(plan.rows)]
            totals = [
                e.register(vec.splat(vec.number(what.identity, dtype), lanes)) for _ in places
            ]
            with terms.window(e, looped) as outer:
                for last, (at, total) in itertools.product(
                    unrolled, zip(places, totals, strict=True)
                ):
                    term = vec.cast(what.term(Reader(kernel), at, [*outer, *last]), dtype)
                    total.set(what.combine(total.get(), term))
            spill = e.local("tile", dtype, plan.rows * lanes)
            for row, total in enumerate(totals):
                e.put(spill, ix.lanes_at(row * lanes, lanes), total.get())
            with e.range(plan.rows, "row") as row:
                total = e.get(spill, ix.lanes_at(ix.mul(row, lanes), lanes))
                kernel.write(place(row, column), terms.result(kernel, what, total))

        start = ix.mul(piece, span)
        length = width if is_one(pieces) else ix.min(width - start, span)
        e.for_lanes(length, plan.lanes, accumulate, start)


def _emit(kernel: CpuKernel, plan: ReductionPlan) -> None:
    what = terms.of(kernel.call)
    (_emit_along if plan.along else _emit_across)(kernel, plan, what)


IMPLEMENTATION = Implementation(ReductionPlan, _choose, _emit, _space)
