"""Copies a group of lines between tensors and a workspace, in which each lane holds one line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tessera_tvm.ir.types import Dim, Value, nbytes, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.families.fft.operators import Layout, Problem
from tessera_tvm.schedules.families.fft.passes import Workspace
from tessera_tvm.schedules.plan import typical

_Coords = tuple[Coord, Coord]  # along the last two axes of a tensor


@dataclass(frozen=True)
class _Stream:
    """The numbers that each line has in one tensor. Number `i` belongs in `slot(i)`."""

    count: Dim
    slot: Callable[[Dim], Dim]


def real_stride(length: Dim) -> Dim:
    """Returns the slots per real sample. Two samples share a point if the length is even."""
    return 1 + ix.mod(length, 2)


def _streams(layout: Layout, count: Dim, is_real: bool) -> list[_Stream]:
    if is_real:
        return [_Stream(count, lambda i: ix.mul(i, real_stride(count)))]
    if layout.interleaved:
        return [_Stream(2 * count, lambda i: i)]
    return [_Stream(count, lambda i: 2 * i), _Stream(count, lambda i: 2 * i + 1)]


class Lines:
    """The lines of one task. The last group overlaps the one before, or repeats its last line."""

    def __init__(self, kernel: CpuKernel, problem: Problem, work: Workspace, unit: Dim) -> None:
        self._kernel, self._problem, self._work, self.e = kernel, problem, work, kernel.e
        self._lanes, inner = work.lanes, problem.inner
        outer, group = ix.unravel(unit, (problem.outer, ix.ceil_div(inner, work.lanes)))
        self._outer = self.e.let(ix.first(outer), "outer")
        first = ix.max(ix.min(ix.mul(group, work.lanes), inner - work.lanes), 0)
        self._first = self.e.let(first, "first")
        self._is_full = isinstance(inner, int) and inner >= work.lanes

    def _line(self, lane: Dim) -> Dim:
        line = ix.add(self._first, lane)
        return line if self._is_full else ix.min(line, self._problem.inner - 1)

    def _span(self, count: Dim) -> int:
        """Returns how much of each row is copied at once: a cache line, if the rows have one."""
        line = max(LINE_BYTES // nbytes((), self._kernel.dtype), self._lanes)
        return line if self._lanes > 1 and typical(count) >= line else self._lanes

    def _blocks(self, count: Dim) -> Iterator[tuple[Dim, list[Workspace]]]:
        """Emits a loop along the rows, and yields a start and squares to transpose in.

        The last block overlaps the one before. Rows that are shorter than a block have none.
        """
        e, lanes, span = self.e, self._lanes, self._span(count)
        if isinstance(count, int) and count < span:
            return
        with e.range(ix.ceil_div(count, span) * ix.min(ix.div(count, span), 1), "block") as block:
            even = isinstance(count, int) and count % span == 0
            start = ix.mul(block, span) if even else ix.min(ix.mul(block, span), count - span)
            arrays = (e.local("square", self._kernel.dtype, lanes**2) for _ in range(span // lanes))
            yield e.let(start, "start"), [Workspace(e, array, lanes) for array in arrays]

    def _columns(self, layout: Layout, count: Dim) -> Iterator[tuple[list[Dim], _Coords]]:
        """Emits a loop over the elements, if the lines fill a vector and lie side by side."""
        width, inner = 1 + layout.interleaved, self._problem.inner
        if self._is_full or not isinstance(inner, int):
            elements = ix.div(count, width) * ix.min(ix.div(inner, self._lanes), 1)
            with self.e.range(elements, "element") as element:
                across = ix.lanes_at(ix.mul(self._first, width), width * self._lanes)
                yield [width * element + part for part in range(width)], (element, across)

    def _scalars(self, layout: Layout, count: Dim) -> Iterator[tuple[Dim, Dim, _Coords]]:
        """Emits a loop for a size too small for vectors. Yields a number, a lane and a place."""
        size, least = (
            (count, self._span(count)) if layout.rows else (self._problem.inner, self._lanes)
        )
        if isinstance(size, int) and size >= least:
            return
        with (
            self.e.range(count * ix.max(1 - ix.div(size, least), 0)) as i,
            self.e.range(self._lanes, "lane") as lane,
        ):
            line = self._line(lane)
            width = 1 + layout.interleaved
            beside = ix.div(i, width), ix.add(ix.mul(line, width), ix.mod(i, width))
            yield i, lane, (line, i) if layout.rows else beside

    def _prefetch(self, source: Value, at: _Coords) -> None:
        """Fetches what a later group reads of a row, since the hardware does not follow columns."""
        index = Index(type_shape(source.ty), (self._outer, at[0], ix.first(at[1])))
        if (found := self._kernel.locate(source, index)) is not None:
            line = LINE_BYTES // nbytes((), str(source.ty.dtype))
            self.e.prefetch(found[0], ix.first(found[1]) + line)

    def load(self) -> None:
        problem, transform = self._problem, self._problem.transform
        streams = _streams(problem.source, transform.inputs, transform.kind == "r2c")
        for part, stream in enumerate(streams):
            self._load(part, stream)

    def _load(self, part: int, stream: _Stream) -> None:
        e, work, lanes, layout = self.e, self._work, self._lanes, self._problem.source
        source = self._problem.parts[part]

        def read(at: _Coords) -> Vector:
            value = self._kernel.read(source, Index(type_shape(source.ty), (self._outer, *at)))
            return vec.splat(value, ix.lane_count(at[1]))

        for start, squares in self._blocks(stream.count) if layout.rows else ():
            with e.range(lanes, "lane") as lane:
                for k, square in enumerate(squares):
                    row = read((self._line(lane), ix.lanes_at(start + k * lanes, lanes)))
                    e.put(square.array, square.slot(lane), row)
            for k, square in enumerate(squares):
                rows = [e.keep(e.get(square.array, square.slot(n))) for n in range(lanes)]
                for n, column in enumerate(e.transpose(rows), k * lanes):
                    e.put(work.array, work.slot(stream.slot(start + n)), column)
        for numbers, at in () if layout.rows else self._columns(layout, stream.count):
            value, width = e.keep(read(at)), len(numbers)
            self._prefetch(source, at)
            for n, i in enumerate(numbers):
                own = list(range(n, width * lanes, width))
                column = vec.shuffle([value], own) if width > 1 else value
                e.put(work.array, work.slot(stream.slot(i)), column)
        for i, lane, at in self._scalars(layout, stream.count):
            e.put(work.array, ix.first(work.slot(stream.slot(i))) + lane, read(at))

    def store(self, position: Callable[[Dim], Dim], scale: Vector | None) -> None:
        """Writes the results times `scale`. Point `k` is at `position(k)` in the workspace."""
        problem, transform = self._problem, self._problem.transform

        def number(slot: Dim, lane: Dim | None) -> Vector:
            at = self._work.slot(2 * position(slot // 2) + slot % 2)
            value = self.e.get(self._work.array, at if lane is None else ix.first(at) + lane)
            return self.e.keep(value if scale is None else value * scale)

        streams = _streams(problem.result, transform.outputs, transform.kind == "c2r")
        for part, stream in enumerate(streams):
            self._store(part, stream, number)

    def _store(
        self, part: int, stream: _Stream, number: Callable[[Dim, Dim | None], Vector]
    ) -> None:
        e, kernel, lanes, layout = self.e, self._kernel, self._lanes, self._problem.result
        leading = (part, self._outer) if self._problem.writes_planes else (self._outer,)

        def write(at: _Coords, value: Vector) -> None:
            kernel.write(Index(kernel.shape, (*leading, *at)), value)

        for start, squares in self._blocks(stream.count) if layout.rows else ():
            for k, square in enumerate(squares):
                columns = [number(stream.slot(start + k * lanes + n), None) for n in range(lanes)]
                for n, row in enumerate(e.transpose(columns)):
                    e.put(square.array, square.slot(n), row)
            with e.range(lanes, "lane") as lane:
                for k, square in enumerate(squares):
                    at = self._line(lane), ix.lanes_at(start + k * lanes, lanes)
                    write(at, e.get(square.array, square.slot(lane)))
        for numbers, at in () if layout.rows else self._columns(layout, stream.count):
            parts = [number(stream.slot(i), None) for i in numbers]
            mixed = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
            write(at, vec.shuffle(parts, mixed) if layout.interleaved else parts[0])
        for i, lane, at in self._scalars(layout, stream.count):
            write(at, number(stream.slot(i), lane))
