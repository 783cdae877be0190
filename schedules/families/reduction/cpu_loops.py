"""The loops of reductions on a CPU. They read the operand once, in the order that it is stored.

Terms are added in bundles, which hides the latency of the accumulator. If there are too few results
to occupy the threads, each result's terms are cut into pieces whose states are merged afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, as_expr, is_one, numel
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.reduced_axes import Axes
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements
from tessera_tvm.schedules.cpu.pieces import cut, in_last, share_of
from tessera_tvm.schedules.families.reduction.accumulators import (
    Accumulator,
    State,
    StateArray,
    StateRegisters,
)

# These decide the order of a sum, so they are the same for every target and plan.
_PIECE_ELEMENTS, _PIECE_STEPS = 1 << 13, 32  # the least that is worth a piece, and its merging
_STRIP = 512  # the columns whose states a task keeps in L1
_SHORT = 256  # results of at most this many terms are finished a vector of them at a time

_PREFETCH_LINES = 64  # the least distance at which to prefetch
_STREAMS = 4
_MAX_TILE = 16  # the short rows that are finished together


@dataclass(frozen=True)
class ReductionPlan(LoopPlan):
    bundle: int = 1  # terms, or vectors of them, that are combined before they are accumulated
    split: bool = False  # whether threads may share the terms of one result

    PLAIN: ClassVar = LoopPlan.PLAIN | {"bundle": 1, "split": False}


def has_short_rows(axes: Axes) -> bool:
    return axes.along and isinstance(axes.terms, int) and axes.terms <= _SHORT


def _is_zero(count: Dim) -> bool:
    return isinstance(count, int) and count == 0


class _Loops:
    """The parts that the loops along and across rows have in common."""

    def __init__(
        self, kernel: CpuKernel, plan: ReductionPlan, axes: Axes, accumulator: Accumulator
    ) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.axes, self.accumulator = axes, accumulator

    def read(self, group: Dim, step: Dim, column: Coord) -> Vector:
        term = self.kernel.read(self.kernel.call.args[0], self.axes.index(group, step, column))
        return self.e.keep(vec.splat(term, ix.lane_count(column)))

    def write(self, at: Index, state: State) -> None:
        for result, value in enumerate(self.accumulator.results(state)):
            self.kernel.write(at, value, result)

    def local(self, size: int) -> StateArray:
        dtypes = self.accumulator.dtypes
        return StateArray(self.e, [self.e.local("states", dtype, size) for dtype in dtypes])

    @contextmanager
    def partials(self, pieces: Dim) -> Iterator[StateArray]:
        """Allocates a state for each piece of each result, if there are several pieces."""
        count = ix.mul(pieces, numel(self.kernel.shape))
        dtypes = () if is_one(pieces) else self.accumulator.dtypes
        with ExitStack() as stack:
            buffers = [stack.enter_context(self.e.scratch("partials", x, count)) for x in dtypes]
            yield StateArray(self.e, buffers)

    def merged(self, partials: StateArray, first: Coord, pieces: Dim, stride: Dim) -> State:
        total = StateRegisters(self.e, partials.get(first))
        with self.e.range(pieces - 1, "piece") as piece:
            part = partials.get(ix.add(first, ix.mul(piece + 1, stride)))
            total.set(self.accumulator.merge(total.get(), part))
        return total.get()


class Along(_Loops):
    """Vectors run along the terms of a result, and their lanes are merged at the end."""

    def emit(self) -> None:
        if has_short_rows(self.axes) and self.kernel.padding is None:
            return self._short_rows()
        most = ix.div(self.axes.terms, _PIECE_ELEMENTS) if self.plan.split else 1
        cut(self.e, self.axes.groups, most, self._long_rows)

    def _short_rows(self) -> None:
        """Merges the lanes of several results at once, which gives the epilogue a whole vector."""
        e, axes, tile = self.e, self.axes, min(self.plan.lanes, _MAX_TILE)
        lanes = self.plan.lanes
        while isinstance(axes.width, int) and lanes >= 2 * max(axes.width, 1):
            lanes //= 2

        def finish(at: Index) -> None:
            count = ix.lane_count(at.flat)
            states = self.local(count * lanes)
            with e.range(count, "row") as row:
                state = self._accumulate(e.let(ix.add(ix.first(at.flat), row)), lanes, 0, 1)
                states.put(ix.lanes_at(ix.mul(row, lanes), lanes), state)
            state = self._merge_lanes(states.get(ix.lanes_at(0, count * lanes)), count)
            self.write(Index(self.kernel.shape, flat=at.flat), state)

        grain = self.plan.grain and max(self.plan.grain // max(axes.terms, 1), tile)
        for_elements(e, replace(self.plan, lanes=tile, grain=grain), (axes.groups,), finish)

    def _long_rows(self, pieces: Dim) -> None:
        e, groups = self.e, self.axes.groups
        with self.partials(pieces) as partials:
            cost = ix.div(self.axes.terms, pieces)
            with e.tasks(ix.mul(groups, pieces), cost, self.plan.grain) as unit:
                group, piece = e.let(ix.div(unit, pieces)), e.let(ix.mod(unit, pieces))
                state = self._merge_lanes(
                    self._accumulate(group, self.plan.lanes, piece, pieces), 1
                )
                if is_one(pieces):
                    self.write(Index(self.kernel.shape, flat=group), state)
                else:
                    partials.put(unit, state)
            if not is_one(pieces):
                with e.range(groups, "group") as group:
                    state = self.merged(partials, ix.mul(group, pieces), pieces, 1)
                    self.write(Index(self.kernel.shape, flat=group), state)

    def _accumulate(self, group: Dim, lanes: int, piece: Dim, pieces: Dim) -> State:
        """Accumulates one piece of a group: some of its rows, or a part of each of them."""
        e, axes, accumulator = self.e, self.axes, self.accumulator
        total = StateRegisters(e, accumulator.start(lanes, partial(self.read, group, 0, 0)))
        span = self.plan.bundle * lanes
        bundles = e.let(ix.div(axes.width, span), "bundles")

        def add_rest(step: Dim, column: Coord) -> None:
            before, count = total.get(), ix.lane_count(column)
            after = accumulator.add(before, [vec.pad_lanes(self.read(group, step, column), lanes)])
            if count < lanes:
                real = ix.expr(ix.Lanes(0, lanes)) < as_expr(count)
                after = [vec.select(real, *pair) for pair in zip(after, before, strict=True)]
            total.set(after)

        # The rows are cut into as many parts as there are pieces, which then get whole parts.
        parts = 1 if is_one(pieces) else e.let(ix.ceil_div(pieces, ix.max(axes.steps, 1)), "parts")
        with share_of(e, ix.mul(axes.steps, parts), piece, pieces) as number:
            step, part = e.let(ix.div(number, parts), "step"), e.let(ix.mod(number, parts), "part")
            if not _is_zero(bundles):
                first, count = e.share(bundles, part, parts)
                with e.range(count, "bundle") as bundle:
                    columns = self._bundle(ix.mul(first, span), count, bundle, lanes, pieces)
                    total.set(
                        accumulator.add(total.get(), [self.read(group, step, n) for n in columns])
                    )
            with in_last(e, part, parts):
                rest = ix.mod(axes.width, span)
                e.for_lanes(rest, lanes, partial(add_rest, step), ix.mul(bundles, span))
        return total.get()

    def _bundle(self, start: Dim, count: Dim, number: Dim, lanes: int, pieces: Dim) -> list[Coord]:
        """Returns the columns of one of the `count` bundles that cover a row from `start`.

        A long row is read at several places at once, since each has its own requests to memory.
        """
        width, bundle = self.axes.width, self.plan.bundle
        is_cut = is_one(self.axes.steps) and not is_one(pieces)
        is_long = width >= _PIECE_ELEMENTS if isinstance(width, int) else is_cut
        streams = min(_STREAMS, bundle) if is_long else 1
        run = bundle // streams * lanes
        firsts = (
            ix.add(start, ix.mul(ix.add(ix.mul(count, n), number), run)) for n in range(streams)
        )
        return [
            ix.lanes_at(ix.add(x, n), lanes, True) for x in firsts for n in range(0, run, lanes)
        ]

    def _merge_lanes(self, state: State, count: int) -> State:
        """Merges neighbouring lanes until `count` are left."""
        while (lanes := ix.lane_count(state[0])) > count:
            halves = ([vec.shuffle([x], [*range(n, lanes, 2)]) for x in state] for n in (0, 1))
            state = self.accumulator.merge(*([self.e.keep(x) for x in half] for half in halves))
        return state


class Across(_Loops):
    """Vectors run across neighbouring results. A task adds rows to a strip of their states."""

    def emit(self) -> None:
        axes = self.axes
        self.strips = self.e.let(ix.ceil_div(axes.width, _STRIP), "strips")
        self.strip = ix.min(axes.width, _STRIP)
        worthwhile = ix.div(ix.mul(axes.steps, self.strip), _PIECE_ELEMENTS)
        most = ix.min(ix.div(axes.steps, _PIECE_STEPS), worthwhile)
        cut(self.e, ix.mul(axes.groups, self.strips), most if self.plan.split else 1, self._columns)

    @contextmanager
    def _tasks(self, pieces: Dim, steps: Dim) -> Iterator[list[Dim]]:
        """Loops in parallel over groups, pieces and strips."""
        grid = self.axes.groups, pieces, self.strips
        with self.e.tasks(numel(grid), ix.mul(steps, self.strip), self.plan.grain) as unit:
            yield [self.e.let(coord) for coord in ix.unravel(unit, grid)]

    def _for_strip(self, strip: Dim, body: Callable[[Coord, Coord], None]) -> None:
        """Runs `body` on each vector of a strip, given its place in the strip and in the row."""
        e, width, lanes = self.e, self.axes.width, self.plan.lanes
        start = ix.mul(strip, _STRIP)

        def visit(slot: Coord) -> None:
            body(slot, ix.add(slot, start))

        if is_one(self.strips) or not isinstance(width, int):
            return e.for_lanes(ix.min(width - start, _STRIP), lanes, visit)
        whole = width // lanes * lanes
        with e.range(ix.div(ix.min(whole - start, _STRIP), lanes), "j") as j:
            visit(ix.lanes_at(ix.mul(j, lanes), lanes, aligned=True))
        if width > whole:
            with in_last(e, strip, self.strips):
                visit(ix.lanes_at(whole % _STRIP, width - whole))

    def _columns(self, pieces: Dim) -> None:
        axes, shape = self.axes, self.kernel.shape
        with self.partials(pieces) as partials:
            with self._tasks(pieces, ix.div(axes.steps, pieces)) as (group, piece, strip):
                states = self._accumulate(group, strip, piece, pieces)
                row = ix.mul(ix.add(ix.mul(group, pieces), piece), axes.width)

                def finish(slot: Coord, column: Coord) -> None:
                    if is_one(pieces):
                        self.write(axes.result_index(shape, group, column), states.get(slot))
                    else:
                        partials.put(ix.add(column, row), states.get(slot))

                self._for_strip(strip, finish)
            if is_one(pieces):
                return
            with self._tasks(1, pieces) as (group, _, strip):

                def merge(slot: Coord, column: Coord) -> None:
                    first = ix.add(column, ix.mul(ix.mul(group, pieces), axes.width))
                    state = self.merged(partials, first, pieces, axes.width)
                    self.write(axes.result_index(shape, group, column), state)

                self._for_strip(strip, merge)

    def _prefetch(self, group: Dim, step: Dim, count: int, column: Coord) -> None:
        """Prefetches as much as a bundle reads, but further on and in the order of memory.

        A bundle hops between narrow rows, which a hardware prefetcher does not follow.
        """
        source = self.kernel.call.args[0]
        if found := self.kernel.locate(source, self.axes.index(group, step, 0)):
            line = LINE_BYTES // numpy_dtype(str(source.ty.dtype)).itemsize
            ahead = ix.max(ix.mul(self.axes.width, count), _PREFETCH_LINES * line)
            start = ix.add(ix.add(ix.first(found[1]), ahead), ix.mul(ix.first(column), count))
            for offset in range(0, count * ix.lane_count(column), line):
                self.e.prefetch(found[0], ix.add(start, offset))

    def _accumulate(self, group: Dim, strip: Dim, piece: Dim, pieces: Dim) -> StateArray:
        e, steps, accumulator = self.e, self.axes.steps, self.accumulator
        states = self.local(self.strip if isinstance(self.strip, int) else _STRIP)
        bundle = (
            min(self.plan.bundle, max(steps, 1)) if isinstance(steps, int) else self.plan.bundle
        )

        def start(slot: Coord, column: Coord) -> None:
            first = partial(self.read, group, 0, column)
            states.put(slot, accumulator.start(ix.lane_count(slot), first))

        def add(first: Dim, count: int, slot: Coord, column: Coord) -> None:
            if count > 1 and is_one(self.strips):
                self._prefetch(group, first, count, column)
            terms = [self.read(group, ix.add(first, n), column) for n in range(count)]
            states.put(slot, accumulator.add(states.get(slot), terms))

        self._for_strip(strip, start)
        with share_of(e, ix.div(steps, bundle), piece, pieces) as number:
            self._for_strip(strip, partial(add, ix.mul(number, bundle), bundle))
        if not _is_zero(rest := ix.mod(steps, bundle)):
            with in_last(e, piece, pieces), e.range(rest, "step") as step:
                self._for_strip(strip, partial(add, e.let(ix.add(steps - rest, step)), 1))
        return states
