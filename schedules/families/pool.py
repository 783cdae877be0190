"""The `pool` family: max and average pooling on a CPU, in either layout.

For each row of results, the input rows under its windows are combined into a line on the stack.
The windows then slide along that line, which has its padding in place, so no tap tests its bounds.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from tvm import ir, tirx

from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_float,
    is_one,
    lowest,
    numel,
    tensor_type,
    type_shape,
)
from tessera_tvm.ir.windows import Window
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.family import Family

_LINE = 4096  # elements
_FEWEST_CHANNELS = 16  # in a line, if the image has as many
_GEOMETRY = ("size", "strides", "dilation", "before")

_OPERATOR = ops.Operator(
    "pool", lambda call: tensor_type(dims(call.args[1].values), str(call.args[0].ty.dtype))
)


def pool_by_lines(call: ir.Call, is_max: bool) -> Value | None:
    """Returns a Relax pool as this family's operator, unless a window is too long for a line."""
    window, sizes = Window.of(call), type_shape(call.ty)
    first, reach = window.spatial_axes[0], (window.size[-1] - 1) * window.dilation[-1] + 1
    if window.spatial_axes != list(range(first, first + len(window.size))):
        return None
    planar = is_one(numel(sizes[first + len(window.size) :]))
    if max(reach * (1 if planar else _FEWEST_CHANNELS), numel(window.size[:-1])) > _LINE // 2:
        return None
    geometry = {name: getattr(window, name) for name in _GEOMETRY}
    return _OPERATOR(call.args[0], ops.shape_operand(sizes), axis=first, is_max=is_max, **geometry)


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: LoopPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        attrs, source = kernel.call.attrs, type_shape(kernel.call.args[0].ty)
        self.size, self.strides, self.dilation, self.before = (dims(attrs[x]) for x in _GEOMETRY)
        first, end = int(attrs["axis"]), int(attrs["axis"]) + len(self.size)
        self.planes, self.channels = numel(source[:first]), numel(source[end:])
        self.lengths, self.counts = source[first:end], kernel.shape[first:end]
        self.is_max = bool(attrs["is_max"])
        self.identity = vec.number(lowest(kernel.dtype) if self.is_max else 0, kernel.dtype)

        # A line has `depth` channels of the pixels under `width` windows.
        few = min(3 * (self._reach(1) + self.strides[-1]), _LINE // _FEWEST_CHANNELS)
        self.depth = 1 << (_LINE // few).bit_length() - 1
        if isinstance(self.channels, int) and self.channels <= _LINE // few:
            self.depth = self.channels
        self.width = (_LINE // self.depth - self._reach(1)) // self.strides[-1] + 1
        if is_one(self.channels) and self.width > plan.lanes:
            self.width -= self.width % plan.lanes

    def _reach(self, windows: Dim) -> Dim:
        """Counts the pixels under so many windows along the last axis."""
        return (windows - 1) * self.strides[-1] + (self.size[-1] - 1) * self.dilation[-1] + 1

    def emit(self) -> None:
        e, (*rows, columns) = self.e, self.counts
        pieces = ix.ceil_div(columns, self.width), ix.ceil_div(self.channels, self.depth)
        grid = (self.planes, *rows, *pieces)
        cost = numel((self._reach(ix.min(columns, self.width)), self.depth, *self.size[:-1]))
        with e.tasks(numel(grid), cost, self.plan.grain) as unit:
            plane, *row, across, down = (e.let(coord) for coord in ix.unravel(unit, grid))
            self.left, self.channel = ix.mul(across, self.width), ix.mul(down, self.depth)
            self.windows = e.let(ix.min(columns - self.left, self.width), "windows")
            even = isinstance(self.channels, int) and self.channels % self.depth == 0
            self.taken = self.depth if even else ix.min(self.channels - self.channel, self.depth)
            self.line = e.local("line", self.kernel.dtype, _LINE + self.plan.lanes)
            self._fill_line(plane, row)
            self._slide(plane, row)

    def _combine(self, total: Vector, value: Vector) -> Vector:
        if not self.is_max:
            return vec.add(total, value)
        if not is_float(self.kernel.dtype):
            return vec.larger(value, total)
        # A NaN sets every bit, which is a NaN that stays. That is cheaper than `vec.maximum`.
        bits = vec.reinterpret(vec.larger(value, total), self.kernel.dtype.replace("float", "int"))
        mask = vec.select(tirx.isnan(value), vec.like(-1, bits), 0)
        return vec.reinterpret(bits | mask, self.kernel.dtype)

    def _rows_inside(self, plane: Dim, row: list[Dim]) -> tuple[tirx.Buffer, Dim]:
        """Lists the offsets of the input rows under a row of results, and counts them."""
        e = self.e
        offsets, count = e.local("rows", "int64", numel(self.size[:-1])), e.register(ix.expr(0))
        with ExitStack() as loops:
            coords = [plane]
            for n, window in enumerate(row):
                tap = loops.enter_context(e.range(self.size[n], "tap"))
                coords.append(window * self.strides[n] + tap * self.dilation[n] - self.before[n])
                loops.enter_context(e.when(ix.inside(coords[-1], self.lengths[n])))
            offset = ix.ravel((*coords, 0, 0), (self.planes, *self.lengths, self.channels))
            e.put(offsets, count.get(), ix.expr(offset))
            count.set(count.get() + 1)
        return offsets, e.let(count.get(), "rows")

    def _fill_line(self, plane: Dim, row: list[Dim]) -> None:
        e, x, lanes = self.e, self.kernel.call.args[0], self.plan.lanes
        reach, first = self._reach(self.windows), self.left * self.strides[-1] - self.before[-1]
        start = e.let(ix.min(ix.max(0 - first, 0), reach), "start")
        count = e.let(ix.max(ix.min(self.lengths[-1] - first, reach) - start, 0), "count")
        for left, columns in ((0, start), (start + count, reach - start - count)):
            with e.range(ix.ceil_div(columns * self.depth, lanes), "j") as j:
                e.put(self.line, ix.lanes_at(left * self.depth + j * lanes, lanes), self.identity)
        offsets, rows = self._rows_inside(plane, row)

        def combine_rows(column: Dim, at: Coord) -> None:
            total = e.register(vec.splat(self.identity, ix.lane_count(at)))
            within = ix.add(at, (first + column) * self.channels + self.channel)
            with e.range(rows, "row") as n:
                place = Index(type_shape(x.ty), flat=ix.add(within, e.get(offsets, n)))
                total.set(self._combine(total.get(), self.kernel.read(x, place)))
            e.put(self.line, ix.add(at, column * self.depth), total.get())

        if isinstance(self.channels, int) and self.channels == self.depth:
            return self._cover(count * self.depth, 4 * lanes, partial(combine_rows, start))
        with e.range(count, "column") as n:
            self._cover(self.taken, 4 * lanes, partial(combine_rows, start + n))

    def _cover(self, count: Dim, widest: int, body: Callable[[Coord], None]) -> None:
        """Runs `body` on `count` elements. Where a tail would be scalar, vectors overlap."""
        e = self.e
        if isinstance(count := e.let(count, "count"), int):
            return e.for_lanes(count, widest, body)
        with ExitStack() as branches:
            for width in dict.fromkeys((widest, self.plan.lanes)):
                with e.when(count >= width), e.range(ix.ceil_div(count, width), "j") as j:
                    body(ix.lanes_at(e.let(ix.min(j * width, count - width), "first"), width))
                branches.enter_context(e.otherwise())
            with e.range(count, "j") as j:
                body(j)

    def _slide(self, plane: Dim, row: list[Dim]) -> None:
        e, kernel = self.e, self.kernel
        sizes = (self.planes, *self.counts, self.channels)

        def store(window: Coord, channel: Coord) -> None:
            start = ix.add(ix.mul(window, self.strides[-1] * self.depth), channel)

            def tap(number: Dim) -> Vector:
                return e.keep(
                    e.get(self.line, ix.add(start, number * self.dilation[-1] * self.depth))
                )

            total = e.register(tap(0))
            with e.range(self.size[-1] - 1, "tap") as number:
                total.set(self._combine(total.get(), tap(number + 1)))
            value = total.get()
            if not self.is_max:
                value = value / e.register(vec.like(numel(self.size), value)).get()
            coords = (plane, *row, ix.add(window, self.left), ix.add(channel, self.channel))
            kernel.write(Index(sizes, coords).reshaped(kernel.shape), value)

        lanes = self.plan.lanes * (2 if self.size[-1] > 4 else 1)  # to hide the taps' latency
        if is_one(self.channels):
            return self._cover(self.windows, lanes, lambda window: store(window, 0))
        with e.range(self.windows, "window") as window:
            self._cover(self.taken, lanes, lambda channel: store(window, channel))


POOL = Family(
    "pool",
    [_OPERATOR.name],
    cpu=with_loop_plan(lambda kernel, plan: _Emitter(kernel, plan).emit()),
    inlined=(),
    flops=lambda call, shape_of: numel((*shape_of(call.ty), *dims(call.attrs["size"]))),
)
