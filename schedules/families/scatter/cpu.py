"""Scatters on a CPU that copy the operand, and then apply the updates where they fall.

A task owns a block of the result: a line, or some of its rows or columns. Many updates to one small
line are instead cut into pieces, each of which is reduced into a line of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.combiners import identity
from tessera_tvm.ir.types import Dim, as_expr, is_float, is_one, is_static, type_shape
from tessera_tvm.schedules.common import Coord, Index, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, loop_knobs, task_grain
from tessera_tvm.schedules.cpu.prefetch import prefetch_gathered
from tessera_tvm.schedules.families.scatter.operators import SHORT_ROW, combine
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Space, powers_of_two

_BATCH = 2048  # the updates among which a task looks for its own at a time
_AHEAD = 16  # rows that are prefetched
_LINE = LINE_BYTES // 4  # elements
_PIECE_UPDATES = 4096  # the fewest that are worth a piece


@dataclass(frozen=True)
class ScatterPlan(LoopPlan):
    tasks: int = 1  # with fewer lines than this, each is cut into blocks
    pieces: int = 1  # into which the updates of a small line are cut, at most

    PLAIN: ClassVar = LoopPlan.PLAIN | {"tasks": 1, "pieces": 1}


def _may_reorder(call: ir.Call, target: CpuTarget) -> bool:
    """Tells whether a scatter is a reduction into one line of short rows, such as a histogram."""
    (outer, _, inner), kind = type_shape(call.ty), call.attrs["kind"]
    ordered = kind == "last" or (target.strict and is_float(str(call.ty.dtype)))
    return not ordered and is_one(outer) and isinstance(inner, int) and inner < SHORT_ROW


def _choose(call: ir.Call, target: CpuTarget) -> ScatterPlan:
    reason = "each block of the result is updated while its copy is in the cache"
    lanes, pieces = target.lanes(str(call.ty.dtype)), 32 if _may_reorder(call, target) else 1
    return ScatterPlan(reason, lanes, task_grain(target), target.cores, pieces)


def _space(default: ScatterPlan, call: ir.Call, target: CpuTarget) -> Space[ScatterPlan]:
    knobs = {"tasks": powers_of_two(1, 256), "pieces": powers_of_two(1, default.pieces)}
    return Space(default, loop_knobs(call, target) | knobs, ordering=["pieces"])


class _Range(NamedTuple):
    start: Dim
    length: Dim


class _Line(NamedTuple):
    """Where a line that receives updates is stored."""

    array: tirx.Buffer
    offset: Dim


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: ScatterPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.x, self.positions, self.updates = kernel.call.args
        self.outer, self.size, self.inner = kernel.shape
        self.lines, self.count, columns = type_shape(self.positions.ty)
        self.columns = _Range(0, self.inner)
        self.moves_rows, self.kind = is_one(columns), str(kernel.call.attrs["kind"])

    def emit(self) -> None:
        e, pieces = self.e, 1
        if self.plan.pieces > 1:
            each = ix.max(ix.mul(self.size, 2), _PIECE_UPDATES)
            pieces = e.let(ix.max(ix.min(ix.div(self.count, each), self.plan.pieces), 1), "pieces")
        with e.when(as_expr(self.size) > 0):
            self._either(pieces, partial(self._emit_pieces, pieces), self._emit_blocks)

    def _either(self, parts: Dim, several: Callable[[], None], one: Callable[[], None]) -> None:
        """Emits the code for several parts or that for one, or both if only a run can tell."""
        if isinstance(parts, int):
            return several() if parts > 1 else one()
        with self.e.when(parts > 1):
            several()
        with self.e.otherwise():
            one()

    def _splits_rows(self) -> bool:
        """Tells whether a line's blocks are runs of its rows, rather than of its columns."""
        few = is_static((self.size, self.inner)) and self.size < self.inner // _LINE
        return self.moves_rows and not few

    def _emit_blocks(self) -> None:
        e, plan, by_rows = self.e, self.plan, self._splits_rows()
        cost = e.let(ix.mul(ix.add(self.size, self.count), self.inner), "cost")
        length = self.size if by_rows else self.inner
        # Blocks share no cache line, and their vectors start where a whole line's would.
        step = 1 if by_rows and not is_one(self.inner) else max(plan.lanes, _LINE)
        steps, blocks = ix.ceil_div(length, step), 1
        if plan.grain and plan.tasks > 1:
            wanted = ix.ceil_div(plan.tasks, ix.max(self.outer, 1))
            most = ix.min(steps, ix.div(cost, plan.grain))
            blocks = 1 if is_one(wanted) else e.let(ix.max(ix.min(wanted, most), 1), "blocks")
        with e.tasks(ix.mul(self.outer, blocks), ix.div(cost, blocks), plan.grain) as unit:
            line, own = e.let(ix.div(unit, blocks), "line"), _Range(0, length)
            if not is_one(blocks):
                first, count = e.share(steps, e.let(ix.mod(unit, blocks), "block"), blocks)
                own = _Range(first * step, e.let(ix.min(count * step, length - first * step)))
            rows, columns = (own, self.columns) if by_rows else (_Range(0, self.size), own)
            self._copy(line, rows, columns)
            every = partial(self._apply, line, _Range(0, self.count), columns, self._result(line))
            self._either(blocks if by_rows else 1, partial(self._apply_within, line, rows), every)

    def _emit_pieces(self, pieces: Dim) -> None:
        kernel, e, lanes = self.kernel, self.e, self.plan.lanes
        length = e.let(ix.mul(self.size, self.inner), "length")
        stride = e.let(ix.mul(ix.ceil_div(length, _LINE), _LINE), "stride")
        # Adding -0.0 changes nothing, not even the sign of a zero.
        start = -0.0 if self.kind == "sum" else identity(self.kind, kernel.dtype)
        neutral = e.register(vec.number(start, kernel.dtype)).get()
        with e.scratch("partials", kernel.dtype, ix.mul(pieces, stride)) as partials:
            with e.range(pieces, "piece", parallel=bool(self.plan.grain)) as piece:
                own = _Line(partials, e.let(piece * stride, "own"))
                e.for_lanes(
                    length, lanes, lambda n: e.put(partials, ix.add(n, own.offset), neutral)
                )
                self._apply(0, _Range(*e.share(self.count, piece, pieces)), self.columns, own)

            def merge(offset: Coord) -> None:
                at = Index(kernel.shape, flat=offset)
                total = e.register(vec.splat(kernel.read(self.x, at), ix.lane_count(offset)))
                with e.range(pieces, "piece") as piece:
                    part = e.keep(e.get(partials, ix.add(offset, piece * stride)))
                    total.set(combine(self.kind, total.get(), part))
                kernel.write(at, total.get())

            span = 16 * lanes
            with e.tasks(ix.ceil_div(length, span), ix.mul(pieces, span), self.plan.grain) as unit:
                start = ix.mul(unit, span)
                e.for_lanes(ix.min(length - start, span), lanes, merge, start)

    def _copy(self, line: Dim, rows: _Range, columns: _Range) -> None:
        e, kernel, lanes = self.e, self.kernel, self.plan.lanes

        def copy(row: Coord, column: Coord) -> None:
            at = Index(kernel.shape, (line, ix.add(row, rows.start), column))
            kernel.write(at, kernel.read(self.x, at))

        if is_one(self.inner):
            e.for_lanes(rows.length, lanes, lambda row: copy(row, 0))
            return
        with e.range(rows.length, "row") as row:
            e.for_lanes(columns.length, lanes, partial(copy, row), columns.start)

    def _destination(self, line: Dim, k: Dim, column: Dim = 0) -> Dim:
        position = self.kernel.read(self.positions, (0 if is_one(self.lines) else line, k, column))
        return self.e.let(ix.clamp(position, self.size), "row")

    def _result(self, line: Dim) -> _Line:
        return _Line(self.kernel.results[0], ix.mul(ix.mul(line, self.size), self.inner))

    def _update(self, line: Dim, k: Dim, target: _Line, row: Dim, column: Coord) -> None:
        """Combines some columns of a line's update `k` into a row of `target`."""
        e, at = self.e, ix.add(column, ix.add(target.offset, ix.mul(row, self.inner)))
        value = e.keep(self.kernel.read(self.updates, (line, k, column)))
        if self.kind != "last":
            value = combine(self.kind, e.keep(e.get(target.array, at)), value)
        e.put(target.array, at, casts.to_storage(e, value, str(self.x.ty.dtype)))

    def _update_row(self, line: Dim, k: Dim, columns: _Range, target: _Line) -> None:
        update = partial(self._update, line, k, target, self._destination(line, k))
        self.e.for_lanes(columns.length, self.plan.lanes, update, columns.start)

    def _apply(self, line: Dim, share: _Range, columns: _Range, target: _Line) -> None:
        """Applies a share of a line's updates."""
        with self.e.range(share.length, "k") as n:
            k = ix.add(share.start, n)
            if self.moves_rows:
                return self._update_row(line, k, columns, target)
            with self.e.range(columns.length, "j") as j:
                column = ix.add(columns.start, j)
                self._update(line, k, target, self._destination(line, k, column), column)

    def _apply_within(self, line: Dim, rows: _Range) -> None:
        """Applies the updates that fall within some rows. It picks them out without branches."""
        e = self.e
        picked = e.local("picked", "int64", _BATCH)
        with e.range(ix.ceil_div(self.count, _BATCH), "batch") as batch:
            first, found = ix.mul(batch, _BATCH), e.register(as_expr(0), "found")
            with e.range(ix.min(self.count - first, _BATCH), "k") as n:
                k = as_expr(ix.add(first, n))
                e.put(picked, found.get(), k)
                is_own = ix.inside(self._destination(line, k) - rows.start, rows.length)
                found.set(found.get() + vec.cast(is_own, "int64"))
            total = e.let(found.get(), "total")
            with e.range(total, "n") as n:
                self._prefetch(line, e.get(picked, ix.min(n + _AHEAD, total - 1)))
                k = e.let(e.get(picked, n), "k")
                self._update_row(line, k, self.columns, self._result(line))

    def _prefetch(self, line: Dim, k: Dim) -> None:
        """Prefetches the start of an update's row, from which the hardware can go on."""
        width = min(self.inner, 8 * _LINE) if isinstance(self.inner, int) else 4 * _LINE
        if width >= _LINE:
            first = line, self.e.let(k, "later"), ix.Lanes(0, 2, aligned=True)
            at = Index(type_shape(self.updates.ty), first)
            prefetch_gathered(self.kernel, self.updates, at, width, gathered=True)


IMPLEMENTATION = Implementation(
    ScatterPlan, _choose, lambda kernel, plan: _Emitter(kernel, plan).emit(), _space
)
