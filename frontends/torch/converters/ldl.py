"""The LDL factorization of real symmetric matrices, with Bunch and Kaufman's pivots, as in LAPACK.

A diagonal block has one or two rows. Its pivot is the row, counted from 1, that was swapped with
its last row. Both rows of a larger block hold that number negated.
"""

import math
from collections.abc import Callable

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.matrix_loops import (
    Matrix,
    Scalar,
    between,
    held,
    matrix_kernel,
    real,
    stacked,
    unstacked,
)
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.loops import Loops, Variable
from tessera_tvm.ir.types import Dim, Value, as_expr

_THRESHOLD = (1 + math.sqrt(17)) / 8  # which minimizes the bound on the growth of elements


def _swap(a: Matrix, first: tuple[Dim, Dim], second: tuple[Dim, Dim]) -> None:
    a[first], a[second] = held(a.loops, a[second]), held(a.loops, a[first])


def _divided_by_block(a: Matrix, k: Dim, x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Solves the system of the 2x2 block at (k, k)."""
    beside = a[k + 1, k].real
    p, q, x, y = (n.over(beside) for n in (a[k, k], a[k + 1, k + 1], x, y))
    determinant = (p * q).real - real(1)
    first, second = (held(a.loops, n.over(determinant)) for n in (q * x - y, p * y - x))
    return first, second


def _choose_pivot(a: Matrix, k: Dim) -> tuple[ir.Expr, ir.Expr]:
    """Returns the size of the block at (k, k), and the row to swap with its last."""
    loops = a.loops
    best, column, row = (Variable(loops, "largest", x) for x in (k, real(0), real(0)))
    with between(loops, k + 1, a.rows) as i, loops.when(a[i, k].rough_size() > column.get()):
        best.set(i)
        column.set(a[i, k].rough_size())
    with between(loops, k, a.rows) as j, loops.when(tirx.NE(as_expr(j), best.get())):
        row.set(tirx.max(row.get(), a[best.get(), j].rough_size()))
    enough = column.get() * real(_THRESHOLD) * tirx.min(column.get() / row.get(), real(1))
    swaps = tirx.And(column.get() > real(0), a[k, k].rough_size() < enough)
    is_weak = a[best.get(), best.get()].rough_size() < row.get() * real(_THRESHOLD)
    size = Variable(loops, "size", tirx.And(swaps, is_weak).astype("int64") + 1)
    best.set(tirx.Select(swaps, best.get(), as_expr(k)))
    return size.get(), best.get()


def _factor(loops: Loops, source: Matrix, a: Matrix, pivots: Matrix, status: Matrix) -> None:
    a.fill(lambda i, j: source[tirx.max(as_expr(i), as_expr(j)), tirx.min(as_expr(i), as_expr(j))])
    done, status[0, 0] = Variable(loops, "done", 0), a.number(0)
    with loops.loop_while(done.get() < as_expr(a.rows)):
        k = done.get()
        size, other = _choose_pivot(a, k)
        with between(loops, k, a.rows) as j:
            _swap(a, (k + size - 1, j), (other, j))
        with between(loops, k, a.rows) as i:
            _swap(a, (i, k + size - 1), (i, other))
        with loops.when(size > 1):
            pivots[0, k] = pivots[0, k + 1] = a.number((-1 - other).astype("float64"))
            with between(loops, k + 2, a.rows) as i:
                x, y = _divided_by_block(a, k, a[i, k], a[i, k + 1])
                a[i, k], a[i, k + 1] = x, y
                with between(loops, k + 2, a.rows) as j:
                    a[i, j] = a[i, j] - a[k, j] * x - a[k + 1, j] * y
        with loops.otherwise():
            pivots[0, k] = a.number((other + 1).astype("float64"))
            with loops.when(a[k, k].rough_size() > real(0)), between(loops, k + 1, a.rows) as i:
                a[i, k] = x = held(loops, a[i, k].over(a[k, k].real))
                with between(loops, k + 1, a.rows) as j:
                    a[i, j] = a[i, j] - a[k, j] * x
            is_first = tirx.EQ(status[0, 0].real, real(0))
            with loops.when(tirx.And(is_first, tirx.Not(a[k, k].rough_size() > real(0)))):
                status[0, 0] = a.number((k + 1).astype("float64"))
        done.set(k + size)
    with loops.range(a.rows) as i, between(loops, i + 1, a.rows) as j:
        a[i, j] = a.number(0)


@converts(aten.linalg_ldl_factor_ex)
def factor_with_status(x: Value, *, hermitian: bool, check_errors: bool) -> list[Value]:
    *batch, size, _ = shape(x)
    results = matrix_kernel(
        "ldl", [stacked([x])], [(1, size, size), (1, 1, size), (1, 1, 1)], _factor
    )
    kinds = (shape(x), dtype(x)), ((*batch, size), "int32"), (tuple(batch), "int32")
    factors, pivots, status = (
        unstacked(y, *kind)[0] for y, kind in zip(results, kinds, strict=True)
    )
    if check_errors:
        _require(P.eq(status, 0), "the matrix is singular")
    return [factors, pivots, status]


@converts(aten.linalg_ldl_factor)
def factor(x: Value, *, hermitian: bool) -> list[Value]:
    return factor_with_status(x, hermitian=hermitian, check_errors=True)[:2]


def _require(condition: Value, message: str) -> None:
    hint = "check the values that the matrix is computed from"
    indexing.require(reduce("min", condition, None), message, code="E_ASSERTION_FAILED", hint=hint)


def _solve(loops: Loops, a: Matrix, pivots: Matrix, source: Matrix, b: Matrix) -> None:
    def each_block(step: int, write: Callable[[Dim, Dim, Dim], None]) -> None:
        """Calls `write` with a block's first and last row and a column, going down or up."""
        place = Variable(loops, "place", 0 if step > 0 else a.rows - 1)
        with loops.loop_while(tirx.And(place.get() >= 0, place.get() < as_expr(a.rows))):
            end = place.get() + (pivots[0, place.get()].real < real(0)).astype("int64") * step
            end = tirx.max(tirx.min(end, as_expr(a.rows - 1)), as_expr(0))
            with loops.range(b.columns) as j:
                write(tirx.min(place.get(), end), tirx.max(place.get(), end), j)
            place.set(end + step)

    def swap(last: Dim, j: Dim) -> None:
        _swap(b, (last, j), (tirx.abs(pivots[0, last].real).astype("int64") - 1, j))

    def down(first: Dim, last: Dim, j: Dim) -> None:
        swap(last, j)
        with between(loops, first, last + 1) as k, between(loops, last + 1, a.rows) as i:
            b[i, j] = b[i, j] - a[i, k] * b[k, j]
        with loops.when(as_expr(first) < last):
            b[first, j], b[last, j] = _divided_by_block(a, first, b[first, j], b[last, j])
        with loops.otherwise():
            b[last, j] = b[last, j].over(a[last, last].real)

    def up(first: Dim, last: Dim, j: Dim) -> None:
        with between(loops, first, last + 1) as k, between(loops, last + 1, a.rows) as i:
            b[k, j] = b[k, j] - a[i, k] * b[i, j]
        swap(last, j)

    b.copy(source)
    each_block(1, down)
    each_block(-1, up)


@converts(aten.linalg_ldl_solve)
def solve(factors: Value, pivots: Value, b: Value, *, hermitian: bool, call: Call) -> Value:
    *batch, size, columns = call.shape
    rows = emit(R.abs(pivots))
    _require(emit(R.logical_and(P.ge(rows, 1), P.le(rows, size))), "a pivot is out of range")
    pivots = P.where(P.lt(pivots, 0), P.clamp(pivots, -size, -1), P.clamp(pivots, 1, size))
    operands = factors, shapes.unsqueeze(pivots, -2), b
    stacks = [stacked([shapes.broadcast_to(x, (*batch, *shape(x)[-2:]))]) for x in operands]
    (solved,) = matrix_kernel("ldl_solve", stacks, [(1, size, columns)], _solve)
    return unstacked(solved, call.shape, call.dtype)[0]
