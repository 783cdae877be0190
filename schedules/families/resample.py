"""The `resample` family: each position along an axis combines a few taps that a table names.

It is one axis of a resize or of an adaptive pool. Vectors run along the later axes. On the last
axis they run across rows instead, which are transposed in a small buffer, so no load is a gather.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import ir, relax, tirx
from tvm.relax import op as R

from tessera_tvm.base.target import Target
from tessera_tvm.ir.builder import dtype, emit, rank, scalar, shape
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import (
    WIDE_FLOATS,
    Dim,
    Value,
    is_empty,
    is_one,
    lowest,
    numel,
    tensor_type,
    type_shape,
)
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.plan import typical

_DTYPES = (*WIDE_FLOATS, "int32")
_FEW_TAPS = 4  # up to this many are written out as elementwise operators, which fuse
_CHAINS = 4  # the vectors that share each tap's index and weight
_TASKS = 64  # across rows, fewer vectors share them unless that leaves this many blocks
_BUFFER_COLUMNS = 256
_PIECE = 256  # results of each row in one unit of work


def _result_type(call: ir.Call) -> relax.TensorType:
    sizes = list(type_shape(call.args[0].ty))
    sizes[int(call.attrs["axis"])] = type_shape(call.args[1].ty)[0]
    return tensor_type(sizes, str(call.args[0].ty.dtype))


# `OPERATOR(x, taps, weights, axis=, skips=)` sums the weighted elements of `x` at `taps`, which is
# (result, tap) and is clamped to the axis. Without `weights` it takes their maximum. If `skips` is
# set, negative taps are left out, so a NaN there has no effect.
OPERATOR = Operator("resample", _result_type)


def _has_few_taps(call: ir.Call) -> bool:
    count = type_shape(call.args[1].ty)[1]
    return isinstance(count, int) and 0 < count <= _FEW_TAPS


def _reference(call: ir.Call) -> Value:
    (x, *tables), axis = call.args, int(call.attrs["axis"])
    ones, sums = (1,) * (rank(x) - 1 - axis), len(tables) > 1

    def term(taps: Value, weights: Value | None = None) -> Value:
        pixels = emit(R.take(x, taps, axis, "clip"))
        if call.attrs["skips"]:
            is_read = R.greater_equal(R.reshape(taps, (*shape(taps), *ones)), scalar(0, "int64"))
            pixels = R.where(is_read, pixels, scalar(0 if sums else lowest(dtype(x)), dtype(x)))
        if weights is None:
            return pixels
        return R.multiply(pixels, R.reshape(weights, (*shape(weights), *ones)))

    def column(table: Value, tap: int) -> Value:
        cut = R.strided_slice(table, [1], [tap], [tap + 1], assume_inbound=True)
        return emit(R.reshape(cut, shape(table)[:1]))

    if not _has_few_taps(call):
        return (R.sum if sums else R.max)(term(*tables), [axis + 1])
    columns = ([column(table, tap) for table in tables] for tap in range(shape(tables[0])[1]))
    return reduce(R.add if sums else R.maximum, (term(*x) for x in columns))


def _accepts(call: ir.Call, target: Target) -> bool:
    sizes, axis = type_shape(call.args[0].ty), int(call.attrs["axis"])
    if target.strict or is_empty(sizes) or str(call.ty.dtype) not in _DTYPES:
        return False
    rows = numel(sizes[:axis])
    across_rows = is_one(numel(sizes[axis + 1 :])) and not (isinstance(rows, int) and rows < 4)
    return across_rows or not _has_few_taps(call)


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: LoopPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        x, self.taps, *self.weights = kernel.call.args
        sizes, axis = type_shape(x.ty), int(kernel.call.attrs["axis"])
        self.source, self.later = kernel.memory[x], len(sizes) - 1 - axis
        self.rows, self.length, self.inner = (
            numel(sizes[:axis]),
            sizes[axis],
            numel(sizes[axis + 1 :]),
        )
        self.size, self.count = type_shape(self.taps.ty)

    def emit(self) -> None:
        e, many_rows = self.e, not isinstance(self.rows, int) or self.rows >= 4
        across = is_one(self.inner) and self.plan.lanes > 1 and many_rows
        body = self._emit_across_rows if across else self._emit_along_later_axes
        if isinstance(self.length, int):
            return body()
        with e.when(self.length > 0):
            body()
        with e.otherwise():
            zero = vec.number(0, self.kernel.dtype)
            for_elements(e, LoopPlan(""), self.kernel.shape, lambda at: self.kernel.write(at, zero))

    def _combine(
        self, result: Dim, lanes: Sequence[int], load: Callable[[Dim], Sequence[Vector]]
    ) -> list[Vector]:
        """Combines one result's taps. `load` gives a vector of each of `lanes` for a position."""
        e, kernel, skips = self.e, self.kernel, bool(self.kernel.call.attrs["skips"])
        identity = (0.0 if skips else -0.0) if self.weights else lowest(kernel.dtype)
        totals = [e.register(vec.splat(vec.number(identity, kernel.dtype), n)) for n in lanes]
        with e.range(self.count, "tap") as tap:
            position = e.let(kernel.read(self.taps, (result, tap)), "position")
            with e.when(position >= 0 if skips else tirx.const(True)):
                pixels = load(e.let(ix.clamp(position, self.length), "position"))
                weight = kernel.read(self.weights[0], (result, tap)) if self.weights else None
                for total, pixel in zip(totals, pixels, strict=True):
                    if weight is None:
                        total.set(vec.maximum(total.get(), e.keep(pixel)))
                    else:
                        term = vec.multiply(pixel, vec.splat(weight, ix.lane_count(pixel)))
                        total.set(vec.add(total.get(), term))
        return [total.get() for total in totals]

    def _emit_along_later_axes(self) -> None:
        e, kernel, lanes = self.e, self.kernel, self.plan.lanes
        step, span = _CHAINS * lanes, _PIECE * lanes
        grid = (self.rows, self.size, ix.ceil_div(self.inner, span))
        cost = ix.mul(ix.min(self.inner, span), self.count)
        with e.tasks(numel(grid), cost, self.plan.grain) as unit:
            row, result, piece = (e.let(coord) for coord in ix.unravel(unit, grid))

            def store(*columns: Coord) -> None:
                def load(position: Dim) -> list[Vector]:
                    start = ix.mul(ix.add(ix.mul(row, self.length), position), self.inner)
                    return [e.get(self.source, ix.add(column, start)) for column in columns]

                totals = self._combine(result, list(map(ix.lane_count, columns)), load)
                number = ix.add(ix.mul(row, self.size), result)
                for column, total in zip(columns, totals, strict=True):
                    kernel.write(Index.in_row(kernel.shape, number, column, self.later), total)

            start = ix.mul(piece, span)
            length = e.let(self.inner if is_one(grid[2]) else ix.min(self.inner - start, span))
            with e.range(ix.div(length, step), "j") as j:
                first = ix.add(start, ix.mul(j, step))
                store(*(ix.lanes_at(ix.add(first, n), lanes, True) for n in range(0, step, lanes)))
            done = ix.mul(ix.div(length, step), step)
            e.for_lanes(length - done, lanes, store, ix.add(start, done))

    def _emit_across_rows(self) -> None:
        e, kernel, side = self.e, self.kernel, self.plan.lanes
        blocks = typical(self.rows) * ix.ceil_div(typical(self.size), _PIECE) // side
        height = side * min(
            _CHAINS if blocks >= _CHAINS * _TASKS else 2, ix.ceil_div(typical(self.rows), side)
        )
        groups = range(0, height, side)
        grid = (ix.ceil_div(self.rows, height), ix.ceil_div(self.size, _PIECE))
        cost = ix.mul(ix.mul(ix.min(self.size, _PIECE), height), self.count)
        with e.tasks(numel(grid), cost, self.plan.grain) as unit:
            block, piece = (e.let(coord) for coord in ix.unravel(unit, grid))
            top, start = ix.mul(block, height), ix.mul(piece, _PIECE)
            columns = e.local("columns", kernel.dtype, _BUFFER_COLUMNS * height)
            held = e.register(ix.expr(-_BUFFER_COLUMNS), "held")  # the first column in `columns`

            spanned = ix.div(ix.mul(self.length, _PIECE), self.size) + self.count
            wanted = ix.min(ix.mul(ix.div(spanned + self.count, side) + 2, side), _BUFFER_COLUMNS)
            capacity = e.let(ix.min(wanted, self.length), "capacity")

            def load(position: Dim) -> list[Vector]:
                slot = position - held.get()
                with e.when(slot.astype("uint64") >= ix.expr(capacity).astype("uint64")):
                    # The next result's taps may start before this one.
                    behind = ix.min(ix.max(self.count, side // 2), ix.div(capacity, 4))
                    first = ix.min(position - behind, self.length - capacity)
                    held.set(first := e.let(ix.expr(ix.max(first, 0)), "first"))
                    self._fill(columns, top, height, first, capacity)
                offset = e.let(slot * height, "offset")
                return [e.get(columns, ix.Lanes(offset + n, side)) for n in groups]

            results = e.local("results", kernel.dtype, side * height)
            with e.range(ix.ceil_div(ix.min(self.size - start, _PIECE), side), "j") as j:
                left = e.let(ix.add(start, ix.mul(j, side)), "left")
                width = e.let(ix.min(self.size - left, side), "width")
                with e.range(side, "column") as column:
                    result = e.let(ix.add(left, ix.min(column, width - 1)), "result")
                    totals = self._combine(result, [side] * len(groups), load)
                    for n, total in zip(groups, totals, strict=True):
                        e.put(results, ix.Lanes((column + n) * side, side), total)
                with e.range(len(groups), "group") as group:
                    slots = [ix.Lanes((group * side + n) * side, side) for n in range(side)]
                    rows = e.transpose([e.keep(e.get(results, slot)) for slot in slots])
                    for slot, vector in zip(slots, rows, strict=True):
                        e.put(results, slot, vector)
                with e.range(ix.min(self.rows - top, height), "row") as row:

                    def store(column: Coord) -> None:
                        at = Index.in_row(kernel.shape, top + row, column, self.later + 1)
                        kernel.write(at, e.get(results, ix.add(column, row * side - left)))

                    e.for_lanes(width, side, store, left)

    def _fill(self, columns: tirx.Buffer, top: Dim, height: int, first: Dim, count: Dim) -> None:
        """Transposes `count` columns from `first` of a block of rows into `columns`."""
        e, side = self.e, self.plan.lanes

        def start(row: Dim) -> Dim:
            return ix.add(ix.mul(ix.min(top + row, self.rows - 1), self.length), first)

        with e.range(height // side, "group") as group:
            starts = [e.let(start(group * side + n), "row") for n in range(side)]
            with e.range(ix.div(count, side), "j") as j:
                rows = [e.keep(e.get(self.source, ix.Lanes(x + j * side, side))) for x in starts]
                for n, vector in enumerate(e.transpose(rows)):
                    e.put(columns, ix.Lanes((j * side + n) * height + group * side, side), vector)
        with e.range(ix.mod(count, side), "j") as j, e.range(height, "row") as row:
            column = count - 1 - j
            e.put(columns, column * height + row, e.get(self.source, start(row) + column))


RESAMPLE = Family(
    "resample",
    [OPERATOR.name],
    cpu=with_loop_plan(lambda kernel, plan: _Emitter(kernel, plan).emit()),
    accepts=_accepts,
    reference=_reference,
    inlined=(),
    flops=lambda call, shape_of: 2 * numel(shape_of(call.ty)) * shape_of(call.args[1].ty)[1],
)
