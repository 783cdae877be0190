"""Loops along the rows of a `Nest`, and stores short rows from vectors that run across them."""

import itertools
from collections.abc import Callable, Sequence

from tessera_tvm.ir.types import (
    Dim,
    is_empty,
    is_one,
    numel,
    simplify,
)
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, vec
from tessera_tvm.schedules.common.strides import Axis
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements

MAX_INTERLEAVED = 8  # the longest last axis whose columns are computed apart and interleaved


def for_vectors(
    e: CpuEmitter,
    plan: LoopPlan,
    axes: Sequence[Axis],
    body: Callable[[Sequence[Coord]], None],
    interleaving: int = 1,
) -> None:
    """Runs `body` on vectors along the last of some loops, apart from any padding at its ends."""
    sizes = tuple(axis.size for axis in axes)
    if not any(axis.walk.padded for axis in axes) or plan.lanes == 1:
        for_elements(e, plan, sizes, lambda at: body(at.coords), interleaving=interleaving)
        return
    length, span, edges = sizes[-1], plan.grain // plan.lanes * plan.lanes, axes[-1].walk.edges
    pieces = e.let(ix.ceil_div(length, span) if span else 1, "pieces")
    grid = (*sizes[:-1], pieces)
    with e.tasks(numel(grid), ix.min(length, span), span) as unit:
        *outer, piece = (e.let(coord) for coord in ix.unravel(unit, grid))

        def cover(start: Dim, count: Dim) -> None:
            """Covers a stretch. Its last vector overlaps the one before."""
            lanes = ix.min(plan.lanes, count) if isinstance(count, int) else plan.lanes
            with e.range(ix.ceil_div(count, lanes), "j") as j:
                first = ix.add(start, ix.min(ix.mul(j, lanes), count - lanes))
                body([*outer, ix.lanes_at(e.let(first, "first"), lanes)])

        def cover_piece() -> None:
            start = ix.mul(piece, span)
            count = length if is_one(pieces) else ix.min(length - start, span)
            e.for_lanes(count, plan.lanes, lambda column: body([*outer, column]), start)

        if isinstance(length, int):
            cuts = sorted({n for n in edges if isinstance(n, int) and 0 < n < length})
            if not cuts or not is_one(pieces):
                return cover_piece()
            for start, stop in itertools.pairwise((0, *cuts, length)):
                cover(start, stop - start)
            return
        if not edges:
            return cover_piece()
        head = max((0, *(n for n in edges if isinstance(n, int))))
        tail = max((0, *(n for x in edges if isinstance(n := simplify(length - x), int))))
        with e.when(vec.both(length >= head + tail + plan.lanes, ix.expr(pieces) <= 1)):
            for start, count in ((0, head), (head, length - (head + tail)), (length - tail, tail)):
                if not is_empty([count]):
                    cover(start, count)
        with e.otherwise():
            cover_piece()


def store_interleaved(
    kernel: CpuKernel,
    offset: Coord,
    columns: Sequence[tuple[int, Callable[[Dim], Vector]]],
) -> None:
    """Stores whole rows, a lane for each, at the offsets of their first elements.

    `columns` has runs of columns: the length of each, and a function that computes one of them.
    """
    e, lanes, width = kernel.e, ix.lane_count(offset), sum(count for count, _ in columns)
    held = casts.register_dtype(str(kernel.output.ty.dtype))
    block, done = e.local("columns", held, width * lanes), 0
    for count, compute in columns:
        with e.range(count, "column") as column:
            slot = ix.lanes_at(ix.mul(ix.add(column, done), lanes), lanes)
            e.put(block, slot, vec.cast(compute(column), held))
        done += count
    if lanes == 1:
        rows = e.get(block, ix.Lanes(0, width))
    else:
        vectors = [e.keep(e.get(block, ix.Lanes(n * lanes, lanes))) for n in range(width)]
        rows = vec.shuffle(vectors, [n * lanes + row for row in range(lanes) for n in range(width)])
    kernel.store(Index(kernel.shape, flat=ix.Lanes(ix.first(offset), width * lanes)), rows)
