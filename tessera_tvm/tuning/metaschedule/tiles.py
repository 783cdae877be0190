"""Ranks a reduction's register tiles by their loads and arithmetic, and fits them to caches."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, s_tir, sym, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import nbytes, symbols_in
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES

_HEIGHTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16)  # of a tile, along an axis of scalars
_VECTORS = (1, 2, 3, 4, 6, 8)
_IRREGULAR = 1_000_003  # stands for the stride of an index that is not linear
_LATENCY, _PORTS = 4, 2  # of a typical core's vector arithmetic; it has as many ports for loads
_TASKS_PER_CORE = 2

Tile = tuple[int, ...]  # a size for each spatial axis


class Load(NamedTuple):
    array: tirx.Buffer
    strides: tuple[int, ...]  # in elements, for each spatial axis
    dims: tuple[int | None, ...]  # for each axis, the one dimension that it steps through by 1
    offsets: tuple[int, ...]  # the strides of the reduction axes
    steps: Sequence[dict[int, int]]  # for each axis, reduced ones last: its step in each dimension

    def span_bytes(self, extents: Sequence[int], slack: int) -> int:
        """Returns the size of the part of the array that so many steps of each axis read.

        Each row counts as `slack` bytes longer, since short rows waste lines and prefetches.
        """
        spans = [1] * len(self.array.shape)
        for extent, steps in zip(extents, self.steps, strict=True):
            for dim, step in steps.items():
                spans[dim] = min(spans[dim] + abs(step) * (extent - 1), int(self.array.shape[dim]))
        row = int(nbytes(spans[-1:], str(self.array.dtype)))
        return math.prod(spans[:-1]) * (row + slack)


class Layout(NamedTuple):
    """The choices that change a schedule's structure, rather than only its sizes."""

    axis: int  # the spatial axis along which vectors run
    packed: tuple[tirx.Buffer, ...]  # the operands that are copied, with that axis innermost


@dataclass(frozen=True)
class Reduction:
    """A block that reduces into one array, which it indexes by its spatial axes in order."""

    extents: Tile
    reduced: Sequence[int]  # the extents of the reduction axes
    loads: Sequence[Load]
    lanes: int
    target: CpuTarget

    @staticmethod
    def of(block: s_tir.SBlock, target: CpuTarget) -> Reduction | None:
        axes, store = list(block.iter_vars), block.body
        spatial = [x for x in axes if x.iter_type == tirx.IterVar.DataPar]
        reduced = [x for x in axes if x.iter_type == tirx.IterVar.CommReduce]
        if block.init is None or not isinstance(store, tirx.BufferStore):
            return None
        if not spatial or not reduced or len(spatial) + len(reduced) < len(axes):
            return None
        if [*map(symbols_in, store.indices)] != [[x.var] for x in spatial]:
            return None
        loads = [
            x for x in nodes_in(store.value, ir.TensorLoad) if not x.source.same_as(store.buffer)
        ]
        sizes = [*(x.dom.extent for x in axes), *(n for x in loads for n in x.source.shape)]
        if not all(isinstance(n, tirx.IntImm) and n.value > 0 for n in sizes):
            return None
        variables = [x.var for x in (*spatial, *reduced)]
        return Reduction(
            tuple(x.dom.extent.value for x in spatial),
            [x.dom.extent.value for x in reduced],
            [_describe(x, variables, len(spatial)) for x in loads],
            target.lanes(str(store.buffer.dtype)),
            target,
        )

    def sizes(self, axis: int, layout: Layout) -> list[int]:
        """Returns the sizes that a tile may have along an axis."""
        widths = [1, self.lanes // 2, *(self.lanes * n for n in _VECTORS)]
        sizes = widths if axis == layout.axis else _HEIGHTS
        return sorted({min(size, self.extents[axis]) for size in sizes})

    def layouts(self) -> list[Layout]:
        """Returns the layouts that are worth a search, the most promising first."""
        found: list[Layout] = []
        for axis in reversed(range(len(self.extents))):
            loads = [x for x in self.loads if x.dims[axis] is not None]
            strided = [x for x in loads if x.strides[axis] != 1]
            # A copy of a contiguous operand only pays if several tiles read it.
            reused = [x for x in loads if x.strides[axis] != 1 or 0 in x.strides]
            choices = [tuple(dict.fromkeys(x.array for x in xs)) for xs in ((), strided, reused)]
            found += (Layout(axis, x) for x in {len(x): x for x in choices}.values())
        cycles = [self.cycles(self.tiles(x)[0], x) for x in found]
        order = sorted(range(len(found)), key=cycles.__getitem__)
        return [found[n] for n in order if cycles[n] <= 2 * min(cycles)]

    def tiles(self, layout: Layout) -> list[Tile]:
        """Returns the tiles that fit in registers, the fastest first."""

        def extend(tile: Tile, room: int) -> Iterator[Tile]:
            if (axis := len(tile)) == len(self.extents):
                yield tile
                return
            for size in self.sizes(axis, layout):
                count = vector_count(size, self.lanes) if axis == layout.axis else size
                if count <= room:
                    yield from extend((*tile, size), room // count)

        fitting = extend((), self.target.registers - 4)
        return sorted(fitting, key=lambda tile: self.cycles(tile, layout))

    def cycles(self, tile: Tile, layout: Layout) -> float:
        """Estimates the cycles that all the tiles spend on one step of the reduction."""
        axis, width = layout.axis, tile[layout.axis]
        vectors = vector_count(width, self.lanes)
        accumulators, loads, copies = math.prod(tile) // width * vectors, 0.0, 0.0
        for load in self.loads:
            rows = {0}
            for n, (size, stride) in enumerate(zip(tile, load.strides, strict=True)):
                if n != axis and stride and size > 1:
                    rows = {row + stride * step for row in rows for step in range(size)}
            is_packed = any(load.array.same_as(x) for x in layout.packed)
            if not load.strides[axis]:
                loads += len(rows)
            elif is_packed or load.strides[axis] == 1:
                straddles = any(x % self.lanes for x in (*rows, *load.offsets)) and not is_packed
                loads += len(rows) * vectors * (2 if straddles else 1)
            else:
                loads += len(rows) * width
            if is_packed:
                size = math.prod(n for n, x in zip(self.extents, load.strides, strict=True) if x)
                copies += size / (self.lanes if load.strides[axis] == 1 else 1)
        spills = max(accumulators + vectors + 2 - self.target.registers, 0)
        cycles = max(max(accumulators, loads) / _PORTS, _LATENCY) + loads / 8 + spills
        # A partial tile does less work than the others, but not in proportion, and slows LLVM.
        count = math.prod(
            1.12 * (n / size + 2 * math.ceil(n / size)) / 3 if n % size else n // size
            for n, size in zip(self.extents, tile, strict=True)
        )
        transposes = 1 if axis == len(tile) - 1 else 1.1
        return cycles * count * transposes + copies

    def counts(self, tile: Tile) -> Tile:
        """Returns the number of tiles along each axis."""
        return tuple(math.ceil(n / size) for n, size in zip(self.extents, tile, strict=True))

    def tasks(self, tile: Tile, layout: Layout, by_panel: bool) -> Tile:
        """Returns the parallel tasks along each axis: enough for the cores, and of about L2's size.

        With `by_panel`, a task is one tile wide, and so reuses one panel of an operand.
        """
        counts, cores = self.counts(tile), self.target.cores
        start = [count if by_panel and n == layout.axis else 1 for n, count in enumerate(counts)]
        least = _TASKS_PER_CORE * cores if cores > 1 else 1
        return self._cut(tile, start, self.reduced, 3 * self.target.l2_bytes // 2, least)

    def blocks(self, tile: Tile, tasks: Tile, depth: int) -> tuple[Tile, int]:
        """Cuts tasks into blocks that stay in L1 for some steps of the first reduction axis.

        Returns the number of blocks along each axis, and the number of those steps, which make at
        most `depth` steps of the whole reduction.
        """
        first, *others = self.reduced
        most = max(depth // math.prod(others), 1)
        steps = max(n for n in range(1, most + 1) if first % n == 0)
        return self._cut(tile, tasks, [steps, *others], self.target.l1_bytes, 1), steps

    def _cut(
        self, tile: Tile, start: Sequence[int], reduced: Sequence[int], room: int, least: int
    ) -> Tile:
        """Cuts the tiles into at least `least` equal parts that each fit in `room` bytes.

        Each cut goes along the axis on which it loses the least reuse.
        """
        counts, parts = self.counts(tile), tuple(start)
        slack = LINE_BYTES // 2 if room <= self.target.l1_bytes else 2 * LINE_BYTES

        def size(parts: Tile) -> int:
            extents = [x * count // n for x, count, n in zip(tile, counts, parts, strict=True)]
            results = math.prod(extents) * self.target.vector_bytes // self.lanes
            return results + sum(x.span_bytes([*extents, *reduced], slack) for x in self.loads)

        def gain(finer: Tile) -> float:
            return math.log(size(parts) / size(finer), math.prod(finer) / math.prod(parts))

        while size(parts) > room or math.prod(parts) < least:
            choices = []
            for axis, count in enumerate(counts):
                finer = range(parts[axis] + start[axis], count + 1, start[axis])
                if n := next((n for n in finer if count % n == 0), None):
                    choices.append((*parts[:axis], n, *parts[axis + 1 :]))
            if not choices or (gain(max(choices, key=gain)) < 0.2 and math.prod(parts) >= least):
                break
            parts = max(choices, key=gain)
        return parts


def vector_count(width: int, lanes: int) -> int:
    """Returns the registers that hold `width` elements. A rest is cut into powers of two."""
    return width // lanes + (width % lanes).bit_count()


def _describe(load: ir.TensorLoad, variables: Sequence[ir.Var], spatial: int) -> Load:
    shape = [size.value for size in load.source.shape]
    strides, steps = [0] * len(variables), [dict[int, int]() for _ in variables]
    for dim, index in enumerate(load.indices):
        used = set(symbols_in(index))
        linear = list(sym.detect_linear_equation(index, variables))
        for n in (n for n, var in enumerate(variables) if var in used):
            is_known = linear and isinstance(linear[n], tirx.IntImm)
            steps[n][dim] = linear[n].value if is_known else _IRREGULAR * (n + 1)
            strides[n] += steps[n][dim] * math.prod(shape[dim + 1 :])
    dims = [next(iter(x)) if list(x.values()) == [1] else None for x in steps[:spatial]]
    return Load(load.source, tuple(strides[:spatial]), tuple(dims), tuple(strides[spatial:]), steps)
