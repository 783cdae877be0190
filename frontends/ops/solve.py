"""Linear systems, inverses, Cholesky factors and pivot permutations, for batches of matrices."""

from tvm import tirx

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr, is_empty, is_static, numel
from tessera_tvm.schedules.families.factorization.operators import CHOLESKY, SOLVE_TRIANGULAR

_SHORT = 16  # rows


def _stacked(x: Value) -> Value:
    """Casts matrices to the dtype to compute in, and merges their batch axes into one."""
    return shapes.reshape(P.to_float(x), (numel(shape(x)[:-2]), *shape(x)[-2:]))


def _substitute(a: Value, b: Value, *, upper: bool, unit: bool, tril: bool) -> Value:
    a, b = emit(a), emit(b)
    batch, (size, columns) = shapes.broadcast_shapes(shape(a)[:-2], shape(b)[:-2]), shape(b)[-2:]
    a, b = (shapes.broadcast_to(x, (*batch, size, n)) for x, n in ((a, size), (b, columns)))
    if is_empty(shape(b)):
        return b
    matrices, right = _stacked(P.cast(a, dtype(b))), _stacked(b)
    x = SOLVE_TRIANGULAR(matrices, right, upper=upper, unit=unit, tril=tril)
    return P.cast(shapes.reshape(x, shape(b)), dtype(b))


def solve_triangular(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solves `a @ x == b`. The other triangle of `a`, and a `unit` diagonal, are not read."""
    return _substitute(a, b, upper=upper, unit=unit, tril=False)


def cholesky(x: Value, *, upper: bool = False) -> Value:
    """Returns the Cholesky factor. If there is none, its diagonal is not all positive."""
    if is_empty(shape(x := emit(x))):
        return x
    return P.cast(shapes.reshape(CHOLESKY(_stacked(x), upper=upper), shape(x)), dtype(x))


def _lower_inverse(lower: Value, *, unit: bool) -> Value:
    size = shape(lower)[-1]
    identity = P.cast(P.eq(shapes.iota(size, 1), shapes.iota(size)), dtype(lower))
    return _substitute(lower, identity, upper=False, unit=unit, tril=True)


def cholesky_inverse(lower: Value) -> Value:
    """Inverts a matrix, given its lower Cholesky factor. Only half of the result is solved for."""
    inverse, size = _lower_inverse(lower, unit=False), shape(lower)[-1]
    half = _substitute(shapes.swap_axes(lower, -1, -2), inverse, upper=True, unit=False, tril=True)
    return P.where(P.le(diagonal_numbers(size, size), 0), half, shapes.swap_axes(half, -1, -2))


def _take_rows(x: Value, order: Value) -> Value:
    """Gathers the rows of each matrix in its own order. The two batches broadcast."""
    *own, size, columns = shape(x)
    starts = shapes.reshape(P.mul(shapes.iota(numel(own)), size), (*own, 1))
    batch = shapes.broadcast_shapes(own, shape(order)[:-1])
    rows = P.add(*(shapes.align(part, (*batch, size)) for part in (starts, order)))
    return indexing.lookup(shapes.reshape(x, (numel(own) * size, columns)), rows, 0)


def lu_solve(lu: Value, pivots: Value, b: Value, *, transposed: bool = False) -> Value:
    """Solves a system or the `transposed` one, given its matrix's `linalg.lu_factor`."""
    order = swapped_order(pivots, shape(lu)[-1], inverse=transposed)
    if transposed:
        lu = shapes.swap_axes(lu, -1, -2)
        x = solve_triangular(lu, solve_triangular(lu, b, upper=False), upper=True, unit=True)
        return _take_rows(x, order)
    y = solve_triangular(lu, _take_rows(b, order), upper=False, unit=True)
    return solve_triangular(lu, y, upper=True)


def lu_inverse(lu: Value, pivots: Value) -> Value:
    """Inverts a matrix, given its `linalg.lu_factor`. Swaps come last, to keep L's zeros."""
    x = solve_triangular(lu, _lower_inverse(lu, unit=True), upper=True)
    order = shapes.unsqueeze(swapped_order(pivots, shape(lu)[-1], inverse=True), -2)
    return indexing.lookup_elements(x, shapes.broadcast_to(order, shape(x)), rank(x) - 1)


def swapped_order(pivots: Value, size: Dim, *, inverse: bool = False) -> Value:
    """Returns `range(size)` after swapping each position i with the in-range `pivots[..., i]`.

    The `inverse` permutation makes the same swaps from last to first.
    """
    *batch, steps = shape(pivots)
    if is_empty(shape(pivots)):
        return shapes.broadcast_to(shapes.iota(size), (*batch, size))

    def write(loops: Loops, swaps: tirx.Buffer, order: tirx.Buffer) -> None:
        with loops.range(numel(batch), "b", parallel=True) as n:
            with loops.range(size) as i:
                loops.store(order, as_expr(i), n, i)
            with loops.range(steps) as step:
                i = steps - 1 - step if inverse else step
                held = Variable(loops, "held", load(order, n, i))
                loops.store(order, load(order, n, load(swaps, n, i)), n, i)
                loops.store(order, held.get(), n, load(swaps, n, i))

    def write_short(loops: Loops, swaps: tirx.Buffer, order: tirx.Buffer) -> None:
        """Follows each position through the swaps, since loads that may hit a store are slow."""
        with loops.range(numel(batch), "b", parallel=True) as n, loops.range(size) as i:
            source = Variable(loops, "source", i)
            for step in range(steps)[:: 1 if inverse else -1]:
                here, other = source.get(), load(swaps, n, step)
                back = tirx.Select(tirx.EQ(here, other), as_expr(step), here)
                source.set(tirx.Select(tirx.EQ(here, as_expr(step)), other, back))
            loops.store(order, source.get(), n, i)

    rows = shapes.reshape(pivots, (numel(batch), steps))
    results = [((numel(batch), size), "int64")]
    is_short = is_static((size, steps)) and size <= _SHORT
    (order,) = custom_kernel("swapped_order", [rows], results, write_short if is_short else write)
    return shapes.reshape(order, (*batch, size))
