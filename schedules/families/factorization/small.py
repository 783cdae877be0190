"""LU, Cholesky and triangular solves of many small matrices, with one matrix in each lane."""

from collections.abc import Iterator

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value, is_one, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.strides import Walk
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.factorization.operators import nth_row


class _Matrices:
    """A matrix on the stack, each of whose elements is a vector."""

    def __init__(self, kernel: CpuKernel, like: Value, lanes: int) -> None:
        _, self.rows, self.columns = type_shape(like.ty)
        self.e, self._lanes = kernel.e, lanes
        self.array = self.e.local("matrices", kernel.dtype, self.rows * self.columns * lanes)

    def at(self, row: Dim, column: Dim, lane: Dim | None = None) -> Coord:
        start = ix.mul(ix.add(ix.mul(row, self.columns), column), self._lanes)
        return ix.lanes_at(start, self._lanes) if lane is None else ix.add(start, lane)

    def __getitem__(self, at: tuple[Dim, ...]) -> Vector:
        """Loads an element at a row and a column: of all lanes, or of the one that follows them."""
        return self.e.keep(self.e.get(self.array, self.at(*at)))

    def __setitem__(self, at: tuple[Dim, ...], value: Vector) -> None:
        self.e.put(self.array, self.at(*at), value)


class Small:
    """Emits an algorithm for `lanes` matrices from `first`. Spare lanes repeat the last matrix."""

    def __init__(self, kernel: CpuKernel, lanes: int, first: Dim) -> None:
        self.kernel, self.e, self._lanes, self._first = kernel, kernel.e, lanes, first
        self._count, self.rows, self.columns = kernel.shape

    def _matrix(self, lane: Dim) -> Dim:
        return self.e.let(ix.min(self._first + lane, self._count - 1), "matrix")

    def _squares(self, held: _Matrices) -> Iterator[tuple[Coord, list[Coord]]]:
        """Emits a loop over vectors of a matrix's elements. Yields those, and their slots."""
        lanes, size = self._lanes, held.rows * held.columns
        with self.e.range(ix.ceil_div(size, lanes), "square") as square:
            start = self.e.let(ix.min(square * lanes, size - lanes), "start")  # the last overlaps
            yield ix.lanes_at(start, lanes), [held.at(0, start + n) for n in range(lanes)]

    def _is_contiguous(self, source: Value) -> bool:
        at = Index.in_row(type_shape(source.ty), 0, ix.Lanes(0, 2), axes=2)
        return all(map(is_one, Walk(self.kernel.graph).visit(source, at).strides))

    def _load(self, operand: int) -> _Matrices:
        e, source = self.e, self.kernel.call.args[operand]
        held, shape = _Matrices(self.kernel, source, self._lanes), type_shape(source.ty)
        if held.rows * held.columns < self._lanes or not self._is_contiguous(source):
            with e.range(self._lanes, "lane") as lane:
                matrix = self._matrix(lane)
                with e.range(held.rows) as i, e.range(held.columns, "j") as j:
                    held[i, j, lane] = self.kernel.read(source, (matrix, i, j))
            return held
        for elements, slots in self._squares(held):
            places = (Index.in_row(shape, self._matrix(n), elements, 2) for n in range(self._lanes))
            vectors = e.transpose([self.kernel.read(source, at) for at in places])
            for slot, vector in zip(slots, vectors, strict=True):
                e.put(held.array, slot, vector)
        return held

    def _store(self, held: _Matrices) -> None:
        e, kernel = self.e, self.kernel
        if held.rows * held.columns < self._lanes or not kernel.output.same_as(kernel.anchor):
            with e.range(self._lanes, "lane") as lane:
                matrix = self._matrix(lane)
                with e.range(held.rows) as i, e.range(held.columns, "j") as j:
                    kernel.write(Index(kernel.shape, (matrix, i, j)), held[i, j, lane])
            return
        for elements, slots in self._squares(held):
            vectors = e.transpose([e.keep(e.get(held.array, slot)) for slot in slots])
            for lane, vector in enumerate(vectors):
                kernel.write(Index.in_row(kernel.shape, self._matrix(lane), elements, 2), vector)

    def cholesky(self) -> None:
        e, a, upper = self.e, self._load(0), bool(self.kernel.call.attrs["upper"])

        def at(row: Dim, column: Dim) -> tuple[Dim, Dim]:
            return (column, row) if upper else (row, column)

        with e.range(self.rows, "k") as k:
            a[k, k] = root = e.keep(tirx.sqrt(a[k, k]), "root")
            with e.range(self.rows - 1 - k) as below:
                i = e.let(k + 1 + below, "i")
                a[at(i, k)] = factor = e.keep(a[at(i, k)] / root, "factor")
                a[at(k, i)] = vec.like(0, root)
                with e.range(below + 1, "j") as j:
                    a[at(i, k + 1 + j)] -= factor * a[at(k + 1 + j, k)]
        self._store(a)

    def solve_triangular(self) -> None:
        e, call, a, x = self.e, self.kernel.call, self._load(0), self._load(1)
        with e.range(self.rows, "step") as step, e.range(self.columns, "j") as j:
            row = e.let(nth_row(call, step), "row")
            rest = e.register(x[row, j], "rest")
            with e.range(step, "k") as k:
                rest.set(rest.get() - a[row, nth_row(call, k)] * x[nth_row(call, k), j])
            x[row, j] = rest.get() if call.attrs["unit"] else rest.get() / a[row, row]
        if call.attrs["tril"]:
            with e.range(self.columns, "j") as j, e.range(ix.min(j, self.rows)) as i:
                x[i, j] = vec.number(0, self.kernel.dtype)
        self._store(x)

    def lu(self) -> None:
        e, a = self.e, self._load(0)
        with e.range(min(self.rows, self.columns), "k") as k:
            self._swap_with_pivots(a, k)
            divisor = e.keep(vec.select(vec.equal(a[k, k], 0), 1, a[k, k]), "divisor")
            with e.range(self.rows - 1 - k) as i:
                a[k + 1 + i, k] = factor = e.keep(a[k + 1 + i, k] / divisor, "factor")
                with e.range(self.columns - 1 - k, "j") as j:
                    a[k + 1 + i, k + 1 + j] -= factor * a[k, k + 1 + j]
        self._store(a)

    def _swap_with_pivots(self, a: _Matrices, k: Dim) -> None:
        e, kernel, lanes = self.e, self.kernel, self._lanes

        def number(row: Dim) -> Vector:
            return vec.splat(vec.cast(ix.expr(row), kernel.dtype), lanes)

        best, largest = e.register(number(k), "best"), e.register(tirx.abs(a[k, k]), "largest")
        with e.range(self.rows - 1 - k) as i:
            size = e.keep(tirx.abs(a[k + 1 + i, k]), "size")
            best.set(vec.select(size > largest.get(), number(k + 1 + i), best.get()))
            largest.set(vec.larger(size, largest.get()))
        pivots = e.local("pivots", "int32", lanes)
        e.put(pivots, ix.lanes_at(0, lanes), vec.cast(best.get(), "int32"))
        with e.range(lanes, "lane") as lane:
            row = e.let(vec.cast(e.get(pivots, lane), "int64"), "row")
            kernel.write(Index(kernel.shapes[1], (self._matrix(lane), k)), row, result=1)
            with e.range(self.columns, "j") as j:
                a[k, j, lane], a[row, j, lane] = a[row, j, lane], a[k, j, lane]
