"""The QR factorization, by Householder reflections in LAPACK's form. It works on stacks.

A *reflector* is I - tau v v^H. The first element of v is 1, and the others are stored below it in a
column of the matrix. `matrix_loops.py` describes stacks.
"""

from tvm import tirx

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.matrix_loops import (
    Matrix,
    Scalar,
    between,
    held,
    held_real,
    matrix_kernel,
    real,
    with_sign_of,
)
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.loops import Loops, Variable
from tessera_tvm.ir.types import Dim, Value, is_empty


def make_reflector(a: Matrix, top: Dim, column: Dim, taus: Matrix) -> None:
    """Turns a column, from row `top` down, into a real number above the reflector that gives it."""
    loops, first = a.loops, held(a.loops, a[top, column])
    rest = Variable(loops, "rest", Scalar((real(0), *first.parts[1:])).rough_size())
    with between(loops, top + 1, a.rows) as i:
        rest.set(rest.get() + a[i, column].rough_size())
    with loops.when(tirx.EQ(rest.get(), real(0))):
        taus[0, column] = a.number(0)
    with loops.otherwise():
        scale = held_real(loops, rest.get() + tirx.abs(first.real))  # keeps the squares in range
        squares = Variable(loops, "squares", real(0))
        with between(loops, top, a.rows) as i:
            squares.set(squares.get() + a[i, column].over(scale).squared_size())
        lead = held(loops, first.over(scale))  # and `scale` may be too small to have a reciprocal
        beta = held(loops, a.number(real(0) - with_sign_of(first.real, tirx.sqrt(squares.get()))))
        taus[0, column] = (beta - lead).over(beta.real)
        factor = held(loops, (lead - beta).reciprocal())
        with between(loops, top + 1, a.rows) as i:
            a[i, column] = a[i, column].over(scale) * factor
        a[top, column] = beta * scale


def _reflect(
    target: Matrix, first: Dim, v: Matrix, top: Dim, column: Dim, tau: Scalar, sums: Matrix
) -> None:
    """Applies the reflector at (`top`, `column`) of `v` to the target's columns from `first` on."""
    loops, tau = target.loops, held(target.loops, tau)
    with between(loops, first, target.columns) as j:
        sums[0, j] = target[top, j]
    with between(loops, top + 1, target.rows) as i:
        factor = held(loops, v[i, column].conjugate())
        with between(loops, first, target.columns) as j:
            sums[0, j] = sums[0, j] + target[i, j] * factor
    with between(loops, first, target.columns) as j:
        sums[0, j] = sums[0, j] * tau
        target[top, j] = target[top, j] - sums[0, j]
    with between(loops, top + 1, target.rows) as i:
        factor = held(loops, v[i, column])
        with between(loops, first, target.columns) as j:
            target[i, j] = target[i, j] - sums[0, j] * factor


def factor(stack: Value) -> tuple[Value, Value]:
    """Returns R with the reflectors below its diagonal, and a row of their taus."""
    batch, parts, rows, columns = shape(stack)
    steps = shapes.min_dim(rows, columns)
    if is_empty(shape(stack)):
        return stack, shapes.full((batch, parts, 1, steps), 0, "float64")

    def write(loops: Loops, source: Matrix, a: Matrix, taus: Matrix, sums: Matrix) -> None:
        a.copy(source)
        with loops.range(steps) as k:
            make_reflector(a, k, k, taus)
            _reflect(a, k + 1, a, k, k, taus[0, k].conjugate(), sums)

    results = [(parts, rows, columns), (parts, 1, steps), (parts, 1, columns)]
    packed, taus, _ = matrix_kernel("householder_qr", [stack], results, write)
    return packed, taus


def multiply(
    reflectors: Value, taus: Value, stack: Value, *, adjoint: bool = False, shift: int = 0
) -> Value:
    """Multiplies from the left by Q or its `adjoint`. Reflector k starts in row k + `shift`."""
    (_, parts, rows, columns), steps = shape(stack), shape(taus)[3]
    if is_empty((*shape(stack), steps)):
        return stack

    def write(
        loops: Loops, v: Matrix, tau: Matrix, source: Matrix, y: Matrix, sums: Matrix
    ) -> None:
        y.copy(source)
        with loops.range(steps) as step:
            k = step if adjoint else steps - 1 - step
            _reflect(y, 0, v, k + shift, k, tau[0, k].conjugate() if adjoint else tau[0, k], sums)

    results = [(parts, rows, columns), (parts, 1, columns)]
    return matrix_kernel("apply_reflectors", [reflectors, taus, stack], results, write)[0]


def from_real(matrices: Value, batch: Dim, parts: int) -> Value:
    """Makes a stack of real matrices, with zeros for any imaginary part."""
    sizes = batch, parts, *shape(matrices)[-2:]
    return shapes.broadcast_to(P.where(P.eq(shapes.iota(parts, 2), 0), matrices, 0), sizes)


def columns_of_q(reflectors: Value, taus: Value, count: Dim) -> Value:
    batch, parts, rows, _ = shape(reflectors)
    identity = P.cast(P.eq(diagonal_numbers(rows, count), 0), "float64")
    return multiply(reflectors, taus, from_real(identity, batch, parts))
