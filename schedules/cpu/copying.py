"""Computes a tensor of elementwise and data movement operators into a kernel's result.

Stores are contiguous. If the loads are not, or if the last axis is short, vectors are loaded along
another axis and rearranged in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeGuard

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_one,
    is_static,
    numel,
    same_shape,
    type_shape,
)
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, elementwise, ix, vec
from tessera_tvm.schedules.common.kernel import Reader
from tessera_tvm.schedules.common.strides import Axis, Nest, Stride, Walk, stride_of, unmerged_shape
from tessera_tvm.schedules.cpu.emitter import MAX_SHUFFLED_STRIDE, CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan
from tessera_tvm.schedules.cpu.row_loops import MAX_INTERLEAVED, for_vectors, store_interleaved

_ALIASING = 512  # rows that are a multiple of this many elements apart share a few cache sets
_MIN_TILE = 4  # a smaller square is not worth transposing in registers
_BLOCK = (256, 32)  # the elements, along the loads and the stores, that are transposed in cache


def _is_near(stride: Stride) -> TypeGuard[int]:
    """Tells whether a vector with this stride is loaded whole, rather than lane by lane."""
    return isinstance(stride, int) and abs(stride) <= MAX_SHUFFLED_STRIDE


class _TileReader(Reader):
    """Takes some values at one index from registers, instead of computing them."""

    def __init__(self, kernel: CpuKernel, at: Index, known: dict[Value, Vector]) -> None:
        super().__init__(kernel)
        self._at, self._known = at, known

    def __call__(self, value: Value, at: Index) -> Vector:
        if at is self._at and value in self._known:
            return self._known[value]
        return super().__call__(value, at)


class Copy:
    """The loops that store `value`. `place` maps an index in it to one in the kernel's result."""

    def __init__(
        self,
        kernel: CpuKernel,
        plan: LoopPlan,
        value: Value,
        place: Callable[[Index], Index] = lambda at: at,
    ) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.value, self.place = value, place
        self.shape = unmerged_shape(kernel.graph, value)
        self.nest = Nest(self.shape, self._walk)

    def _index(self, coords: Sequence[Coord]) -> Index:
        return Index(self.shape, coords).reshaped(type_shape(self.value.ty))

    def _at(self, loops: Sequence[Coord]) -> Index:
        return self._index(self.nest.coords(loops))

    def _walk(self, coords: list[Coord]) -> Walk:
        """Returns the strides of the store, and then those of the loads."""
        at = self._index(coords)
        return Walk(self.kernel.graph, [stride_of(self.place(at).flat)]).visit(self.value, at)

    def emit(self) -> None:
        axes = self.nest.axes
        if self.plan.lanes == 1 or len(axes) < 2:
            return self._emit_rows()
        across, side, staged = self._best_transpose()
        if self._interleaves() and (not staged or across == len(axes) - 2):
            return self._emit_interleaved()
        if not staged:
            return self._emit_rows()
        sides = (axes[across].size, axes[-1].size)
        if is_static(sides):
            return self._emit_tiles(across, side, staged)
        with self.e.when(ix.min(*sides) >= side):
            self._emit_tiles(across, side, staged)
        with self.e.otherwise():
            self._emit_rows()

    def _emit_rows(self) -> None:
        def store(loops: Sequence[Coord]) -> None:
            at = self._at(loops)
            self.kernel.store(self.place(at), self.kernel.read(self.value, at))

        axes = self.nest.axes
        is_dense = axes and all(map(_is_near, axes[-1].walk.strides))
        together = elementwise.interleaving(self.kernel.graph) if is_dense else 1
        for_vectors(self.e, self.plan, axes, store, together)

    def _interleaves(self) -> bool:
        """Tells whether vectors are better run across short rows than along them."""
        rows, columns = self.nest.axes[-2:]
        width, lanes = columns.size, self.plan.lanes
        if not isinstance(width, int) or width >= min(lanes, MAX_INTERLEAVED + 1):
            return False
        stores = rows.walk.strides[0], columns.walk.strides[0]
        few = isinstance(rows.size, int) and rows.size <= width
        if few or not is_static(stores) or stores != (width, 1):
            return False

        def loads(axis: Axis, count: int) -> float:
            each = (max(abs(n), 1) if _is_near(n) else count for n in axis.walk.strides[1:])
            return (sum(each) + len(self.kernel.graph.values)) / count

        return loads(rows, lanes) < loads(columns, width) * width.bit_count()

    def _emit_interleaved(self) -> None:
        *rows, columns = self.nest.axes

        def store(loops: Sequence[Coord]) -> None:
            def compute(column: Dim) -> Vector:
                return self.kernel.read(self.value, self._at([*loops, column]))

            offset = self.place(self._at(loops)).flat
            store_interleaved(self.kernel, offset, [(columns.size, compute)])

        for_vectors(self.e, replace(self.plan, grain=self.plan.grain // columns.size), rows, store)

    def _best_transpose(self) -> tuple[int, int, list[Value]]:
        """Returns an axis to load along, the side of a tile, and the values that are so loaded."""
        *outer, last = self.nest.axes
        far = [n for n, stride in enumerate(last.walk.strides) if n and not _is_near(stride)]
        for across in reversed(range(len(outer))):
            sizes = (outer[across].size, last.size, self.plan.lanes, *_BLOCK)
            side = 1 << min(n for n in sizes if isinstance(n, int)).bit_length() - 1
            if side >= _MIN_TILE and any(is_one(outer[across].walk.strides[n]) for n in far):
                return across, side, self._transposed(self.value, across, set())
        return 0, 0, []

    def _transposed(self, value: Value, across: int, seen: set[Value]) -> list[Value]:
        """Returns the largest parts of an expression whose loads are near only along `across`."""

        def is_near(axis: int) -> bool:
            at = self._at([*[0] * axis, ix.Lanes(0, 2)])
            return all(map(_is_near, Walk(self.kernel.graph).visit(value, at).strides))

        if value in seen or is_near(len(self.nest.axes) - 1):
            return []
        seen.add(value)
        call, shape = self.kernel.graph.values.get(value), type_shape(value.ty)
        if call is None or is_near(across) or op_name(call) not in elementwise.OPERATORS:
            return [value]
        whole = (x for x in call.args if same_shape(type_shape(x.ty), shape))
        return [part for x in whole for part in self._transposed(x, across, seen)]

    def _emit_tiles(self, across: int, side: int, staged: list[Value]) -> None:
        """Transposes square tiles in registers. An axis's last tile overlaps the one before."""
        e, sizes = self.e, [axis.size for axis in self.nest.axes]
        height, width = sizes[across], sizes[-1]
        # Tiles follow the transposed loads, unless other loads run along the stores too, or the
        # stored rows would evict each other from the cache.
        pitch, loads = self.nest.axes[across].walk.strides[0], self.nest.axes[-1].walk.strides[1:]
        aliases = isinstance(pitch, int) and not pitch % _ALIASING
        follows_stores = aliases or any(map(is_one, loads))
        tall, wide = _BLOCK[::-1] if follows_stores else _BLOCK
        grid = [*sizes[:-1], ix.ceil_div(width, wide)]
        grid[across] = ix.ceil_div(height, tall)

        @contextmanager
        def tiles(size: Dim, block: Dim, length: int) -> Iterator[Dim]:
            """Loops over the starts of one block's tiles along an axis."""
            start = ix.mul(block, length)
            with e.range(ix.ceil_div(ix.min(size - start, length), side), "tile") as tile:
                first = ix.add(start, ix.mul(tile, side))
                even = isinstance(size, int) and size % side == 0
                yield e.let(first if even else ix.min(first, size - side), "first")

        cost = ix.mul(ix.min(height, tall), ix.min(width, wide))
        with e.tasks(numel(grid), cost, self.plan.grain) as unit:
            corner = [e.let(coord) for coord in ix.unravel(unit, grid)]
            order = [(-1, wide), (across, tall)]
            with ExitStack() as loops:
                for axis, length in order[::-1] if follows_stores else order:
                    corner[axis] = loops.enter_context(tiles(sizes[axis], corner[axis], length))
                self._emit_tile(corner, across, side, staged)

    def _emit_tile(self, corner: list[Dim], across: int, side: int, staged: list[Value]) -> None:
        e, lanes = self.e, ix.Lanes(0, side)

        def index(down: Coord, right: Coord) -> Index:
            loops: list[Coord] = list(corner)
            loops[across], loops[-1] = ix.add(down, corner[across]), ix.add(right, corner[-1])
            return self._at(loops)

        squares = {}
        for value in staged:
            held = casts.register_dtype(str(value.ty.dtype))
            squares[value] = square = e.local("square", held, side * side)
            with e.range(side, "column") as column:
                loaded = vec.cast(self.kernel.read(value, index(lanes, column)), held)
                e.put(square, ix.Lanes(ix.mul(column, side), side), loaded)
            slots = [ix.Lanes(n * side, side) for n in range(side)]
            rows = e.transpose([e.keep(e.get(square, slot)) for slot in slots])
            for slot, row in zip(slots, rows, strict=True):
                e.put(square, slot, row)
        with e.range(side, "row") as row:
            at, slot = index(row, lanes), ix.Lanes(ix.mul(row, side), side)
            known = {
                value: casts.convert(e.keep(e.get(square, slot)), str(value.ty.dtype))
                for value, square in squares.items()
            }
            self.kernel.store(self.place(at), _TileReader(self.kernel, at, known)(self.value, at))
