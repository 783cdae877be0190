"""The factorizations and the triangular solve, on stacks of float32 or float64 matrices.

Their references are plain loops with a thread for each matrix.
"""

from functools import partial

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.ops import Operator, result_types
from tessera_tvm.ir.types import Dim, Value, as_expr, simplify, tensor_type, type_shape


def _lu_types(call: ir.Call) -> ir.TupleType:
    count, rows, columns = type_shape(call.args[0].ty)
    steps = simplify(tirx.min(as_expr(rows), as_expr(columns)))
    return ir.TupleType([call.args[0].ty, tensor_type((count, steps), "int64")])


# Gives L and U in one matrix as LAPACK does, and the 0-based pivot row of each step.
LU = Operator("lu_factor", _lu_types)
# Gives the lower or `upper` factor, from that triangle of its operand. If there is no factor, the
# result's diagonal is not all positive.
CHOLESKY = Operator("cholesky", lambda call: call.args[0].ty)
# Solves `a @ x == b`, given the lower or `upper` triangle of `a`, whose diagonal may be a `unit`
# one. With `tril`, `b` must be lower triangular, and the result is the lower triangle of `x`.
SOLVE_TRIANGULAR = Operator("solve_triangular", lambda call: call.args[1].ty)


def nth_row(call: ir.Call, i: Dim) -> Dim:
    """Returns the row that a triangular solve finds in step `i`. It is its own inverse."""
    return type_shape(call.ty)[1] - 1 - i if call.attrs["upper"] else i


def _write_lu(loops: Loops, source: tirx.Buffer, lu: tirx.Buffer, pivots: tirx.Buffer) -> None:
    """Writes the loops of Gaussian elimination with partial pivoting."""
    count, rows, columns = source.shape
    with loops.range(count, "b", parallel=True) as b:
        with loops.range(rows) as i, loops.range(columns, "j") as j:
            loops.store(lu, load(source, b, i, j), b, i, j)
        with loops.range(pivots.shape[1], "k") as k:
            loops.store(pivots, as_expr(k), b, k)
            with loops.range(rows - k) as i:
                best = tirx.abs(load(lu, b, load(pivots, b, k), k))
                with loops.when(tirx.abs(load(lu, b, k + i, k)) > best):
                    loops.store(pivots, as_expr(k + i), b, k)
            held = loops.local("held", str(source.dtype))
            with loops.range(columns, "j") as j:
                loops.store(held, load(lu, b, k, j), 0)
                loops.store(lu, load(lu, b, load(pivots, b, k), j), b, k, j)
                loops.store(lu, load(held, 0), b, load(pivots, b, k), j)
            with loops.when(tirx.abs(load(lu, b, k, k)) > 0), loops.range(rows - k - 1) as i:
                row = k + 1 + i
                loops.store(lu, load(lu, b, row, k) / load(lu, b, k, k), b, row, k)
                with loops.range(columns - k - 1, "j") as j:
                    change = load(lu, b, row, k) * load(lu, b, k, k + 1 + j)
                    loops.store(lu, load(lu, b, row, k + 1 + j) - change, b, row, k + 1 + j)


def _write_cholesky(upper: bool, loops: Loops, source: tirx.Buffer, factor: tirx.Buffer) -> None:
    count, size, _ = source.shape
    with loops.range(count, "b", parallel=True) as n, loops.range(size) as i:

        def at(row: Dim, column: Dim) -> tuple[Dim, ...]:
            return (n, column, row) if upper else (n, row, column)

        with loops.range(size, "j") as j:
            loops.store(factor, tirx.const(0, "float64"), *at(i, j))
        with loops.range(i + 1, "j") as j:
            rest = Variable(loops, "rest", load(source, *at(i, j)))
            with loops.range(j, "k") as k:
                rest.set(rest.get() - load(factor, *at(i, k)) * load(factor, *at(j, k)))
            with loops.when(as_expr(j) < as_expr(i)):
                loops.store(factor, rest.get() / load(factor, *at(j, j)), *at(i, j))
            with loops.otherwise():
                loops.store(factor, tirx.sqrt(rest.get()), *at(i, j))


def _write_solve(
    call: ir.Call, loops: Loops, matrix: tirx.Buffer, right: tirx.Buffer, x: tirx.Buffer
) -> None:
    count, size, columns = right.shape
    with loops.range(count, "b", parallel=True) as n, loops.range(size) as i:
        row = nth_row(call, i)
        with loops.range(columns, "j") as j:
            loops.store(x, load(right, n, row, j), n, row, j)
        with loops.range(i, "k") as k, loops.range(columns, "j") as j:
            known = load(matrix, n, row, nth_row(call, k)) * load(x, n, nth_row(call, k), j)
            loops.store(x, load(x, n, row, j) - known, n, row, j)
        if not call.attrs["unit"]:
            with loops.range(columns, "j") as j:
                loops.store(x, load(x, n, row, j) / load(matrix, n, row, row), n, row, j)


def reference(call: ir.Call) -> Value | list[Value]:
    if op_name(call) == LU.name:
        results = [(type_shape(ty), str(ty.dtype)) for ty in result_types(call)]
        return custom_kernel("lu_factor", call.args, results, _write_lu)
    operands = [emit(R.astype(x, "float64")) for x in call.args]
    results = [(shape(call), "float64")]
    if op_name(call) == CHOLESKY.name:
        write = partial(_write_cholesky, bool(call.attrs["upper"]))
        return R.astype(custom_kernel("cholesky", operands, results, write)[0], dtype(call))
    (x,) = custom_kernel("solve_triangular", operands, results, partial(_write_solve, call))
    return R.astype(R.tril(x) if call.attrs["tril"] else x, dtype(call))
