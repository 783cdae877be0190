"""Triangular solves, Cholesky factors and pivot permutations, for batches of matrices."""

from tvm import tirx

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr, is_empty, numel


def _stacked(x: Value) -> Value:
    """Casts matrices to float64, and merges their batch axes into one."""
    return shapes.reshape(cast(x, "float64"), (numel(shape(x)[:-2]), *shape(x)[-2:]))


def solve_triangular(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solves `a @ x == b`. The other triangle of `a`, and a `unit` diagonal, are not read."""
    batch = shapes.broadcast_shapes(shape(a)[:-2], shape(b)[:-2])
    a, b = (shapes.broadcast_to(x, (*batch, *shape(x)[-2:])) for x in (a, b))
    size, columns = shape(b)[-2:]

    def nth_row(i: Dim) -> Dim:
        return size - 1 - i if upper else i

    def write(loops: Loops, matrix: tirx.Buffer, right: tirx.Buffer, x: tirx.Buffer) -> None:
        with loops.range(numel(batch), "b", parallel=True) as n, loops.range(size) as i:
            row = nth_row(i)
            with loops.range(columns, "j") as j:
                loops.store(x, load(right, n, row, j), n, row, j)
            with loops.range(i, "k") as k, loops.range(columns, "j") as j:
                known = load(matrix, n, row, nth_row(k)) * load(x, n, nth_row(k), j)
                loops.store(x, load(x, n, row, j) - known, n, row, j)
            if not unit:
                with loops.range(columns, "j") as j:
                    loops.store(x, load(x, n, row, j) / load(matrix, n, row, row), n, row, j)

    operands = [_stacked(a), _stacked(b)]
    (x,) = custom_kernel("solve_triangular", operands, [(shape(operands[1]), "float64")], write)
    return cast(shapes.reshape(x, shape(b)), dtype(b))


def cholesky(x: Value) -> Value:
    """Returns the lower Cholesky factor. If there is none, its diagonal is not all positive."""

    def write(loops: Loops, source: tirx.Buffer, factor: tirx.Buffer) -> None:
        count, size, _ = source.shape
        with loops.range(count, "b", parallel=True) as n, loops.range(size) as i:
            with loops.range(size, "j") as j:
                loops.store(factor, tirx.const(0, "float64"), n, i, j)
            with loops.range(i + 1, "j") as j:
                rest = Variable(loops, "rest", load(source, n, i, j))  # from the lower triangle
                with loops.range(j, "k") as k:
                    product = load(factor, n, i, k) * load(factor, n, j, k)
                    rest.set(rest.get() - product)
                with loops.when(as_expr(j) < as_expr(i)):
                    loops.store(factor, rest.get() / load(factor, n, j, j), n, i, j)
                with loops.otherwise():
                    loops.store(factor, tirx.sqrt(rest.get()), n, i, j)

    matrices = _stacked(x)
    (factor,) = custom_kernel("cholesky", [matrices], [(shape(matrices), "float64")], write)
    return cast(shapes.reshape(factor, shape(x)), dtype(x))


def swapped_order(pivots: Value, size: Dim) -> Value:
    """Returns `range(size)` after swapping each position i with the in-range `pivots[..., i]`."""
    *batch, steps = shape(pivots)
    if is_empty(shape(pivots)):
        return shapes.broadcast_to(shapes.iota(size), (*batch, size))

    def write(loops: Loops, swaps: tirx.Buffer, order: tirx.Buffer) -> None:
        with loops.range(numel(batch), "b", parallel=True) as n:
            with loops.range(size) as i:
                loops.store(order, as_expr(i), n, i)
            with loops.range(steps) as i:
                held = Variable(loops, "held", load(order, n, i))
                loops.store(order, load(order, n, load(swaps, n, i)), n, i)
                loops.store(order, held.get(), n, load(swaps, n, i))

    rows = shapes.reshape(pivots, (numel(batch), steps))
    (order,) = custom_kernel("swapped_order", [rows], [((numel(batch), size), "int64")], write)
    return shapes.reshape(order, (*batch, size))
