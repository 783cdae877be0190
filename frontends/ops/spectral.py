"""The eigendecomposition of Hermitian matrices, and the SVD. They work on stacks.

A Hermitian matrix is reduced to a real tridiagonal one, which the implicit QL algorithm
diagonalizes. Singular vectors are the eigenvectors of the Gram matrix. Forming that loses half of
float64's digits, which one-sided Jacobi rotations win back if the results need them.
"""

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import householder, indexing, linalg, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.matrix_loops import (
    Matrix,
    Register,
    Scalar,
    between,
    held,
    held_real,
    matrix_kernel,
    real,
    with_sign_of,
)
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.loops import Loops, Variable
from tessera_tvm.ir.types import Dim, Value, as_expr

_EPSILON = 2.0**-53
_QL_STEPS, _SWEEPS = 80, 40  # limits; an eigenvalue takes about two steps, and a matrix two sweeps


def _normalized(stack: Value) -> tuple[Value, Value]:
    """Scales each matrix so that its largest element is 1. Also returns the old sizes."""
    indexing.require(
        reduce("min", emit(R.isfinite(stack)), None),
        "eigenvalues and singular values need a matrix without NaN or infinity",
        code="E_ASSERTION_FAILED",
        hint="check the values that the matrix is computed from",
    )
    largest = reduce("max", emit(R.abs(stack)), [1, 2, 3], True)
    largest = P.where(P.gt(largest, 0), largest, 1)
    return P.div(stack, largest), shapes.reshape(largest, (shape(stack)[0], 1))


def _conjugate(stack: Value) -> Value:
    return P.where(P.eq(shapes.iota(shape(stack)[1], 2), 0), stack, R.negative(stack))


def adjoint(stack: Value) -> Value:
    return shapes.swap_axes(_conjugate(stack), 2, 3)


def _matmul(a: Value, b: Value) -> Value:
    if shape(a)[1] == 1:
        return linalg.matmul(a, b)
    (p, q), (r, s) = (shapes.split(x, 1, [1, 1]) for x in (a, b))
    times = linalg.matmul
    return shapes.concat([P.sub(times(p, r), times(q, s)), P.add(times(p, s), times(q, r))], 1)


def _in_order(stack: Value, order: Value) -> Value:
    """Reorders each matrix's columns by its row of `order`."""
    order = shapes.reshape(order, (shape(stack)[0], 1, 1, shape(stack)[3]))
    return indexing.lookup_elements(stack, shapes.broadcast_to(order, shape(stack)), 3)


def _tridiagonalize(loops: Loops, source: Matrix, a: Matrix, taus: Matrix, work: Matrix) -> None:
    """Reflects from both sides. The reflectors go below the subdiagonal, which becomes real."""
    a.copy(source)
    taus.fill(lambda *_: a.number(0))
    with loops.range(a.rows - 1) as k:
        householder.make_reflector(a, k + 1, k, taus)
        tau, product = held(loops, taus[0, k]), Register(loops, a.number(0))
        with between(loops, k + 1, a.rows) as i:  # the rows of `work` are v, and tau A v
            work[0, i], work[1, i] = a[i, k], a.number(0)
        work[0, k + 1] = a.number(1)
        with between(loops, k + 1, a.rows) as i:
            factor = held(loops, work[0, i] * tau)
            with between(loops, k + 1, a.rows) as j:
                work[1, j] = work[1, j] + a[i, j].conjugate() * factor
        with between(loops, k + 1, a.rows) as i:
            product.set(product.get() + work[1, i].conjugate() * work[0, i])
        half = held(loops, tau * product.get() * real(0.5))
        with between(loops, k + 1, a.rows) as i:
            work[1, i] = work[1, i] - work[0, i] * half
        with between(loops, k + 1, a.rows) as i:
            v, w = (held(loops, work[n, i]) for n in (0, 1))
            with between(loops, k + 1, a.rows) as j:
                a[i, j] = a[i, j] - work[1, j].conjugate() * v - work[0, j].conjugate() * w


def _rotate(a: Matrix, p: Dim, q: Dim, cosine: ir.Expr, sine: Scalar) -> None:
    """Applies a plane rotation to rows p and q."""
    with a.loops.range(a.columns) as j:
        x, y = held(a.loops, a[p, j]), held(a.loops, a[q, j])
        a[p, j], a[q, j] = x * cosine - y * sine.conjugate(), x * sine + y * cosine


def _ql_step(t: Matrix, first: Dim, last: Dim, vectors: Matrix | None) -> None:
    """Chases a bulge up a block, with Wilkinson's shift. `t` holds a diagonal and a subdiagonal."""
    loops = t.loops

    def keep(value: ir.Expr) -> ir.Expr:
        return held_real(loops, value)

    slope = keep((t[0, first + 1] - t[0, first]).real / (t[1, first].real * real(2)))
    root = with_sign_of(slope, tirx.sqrt(slope * slope + real(1)))
    shifted = (t[0, last] - t[0, first]).real + t[1, first].real / (slope + root)
    below, moved = Variable(loops, "below", shifted), Variable(loops, "moved", real(0))
    sine, cosine = (Variable(loops, name, real(1)) for name in ("sine", "cosine"))
    with loops.range(last - first) as step:
        i = loops.let(as_expr(last - 1 - step))
        bulge, beside = keep(sine.get() * t[1, i].real), keep(cosine.get() * t[1, i].real)
        radius = keep(tirx.sqrt(bulge * bulge + below.get() * below.get()))
        t[1, i + 1] = t.number(radius)
        sine.set(tirx.Select(radius > real(0), bulge / radius, real(0)))
        cosine.set(tirx.Select(radius > real(0), below.get() / radius, real(1)))
        lower = keep(t[0, i + 1].real - moved.get())
        mixed = keep((t[0, i].real - lower) * sine.get() + real(2) * cosine.get() * beside)
        moved.set(sine.get() * mixed)
        t[0, i + 1] = t.number(lower + moved.get())
        below.set(cosine.get() * mixed - beside)
        if vectors is not None:
            _rotate(vectors, i, i + 1, cosine.get(), t.number(sine.get()))
    t[0, first] = t.number(t[0, first].real - moved.get())
    t[1, first], t[1, last] = t.number(below.get()), t.number(0)


def _diagonalize(loops: Loops, a: Matrix, t: Matrix, vectors: Matrix | None = None) -> None:
    """Leaves the eigenvalues in the first row of `t`, and an eigenvector in each of `vectors`."""
    size = a.rows
    with loops.range(size) as i:
        t[0, i], t[1, i] = t.number(a[i, i].real), t.number(0)
    with loops.range(size - 1) as i:
        t[1, i] = t.number(a[i + 1, i].real)
    if vectors is not None:
        vectors.fill(lambda i, j: t.number(tirx.EQ(as_expr(i), as_expr(j)).astype("float64")))

    def is_coupled(i: Dim) -> ir.Expr:
        return tirx.abs(t[1, i].real) > real(_EPSILON / 4)

    with loops.range(size) as first:
        steps = Variable(loops, "steps", 0)
        with loops.loop_while(tirx.And(is_coupled(first), steps.get() < _QL_STEPS)):
            last = Variable(loops, "last", first + 1)
            with loops.loop_while(is_coupled(last.get())):
                last.set(last.get() + 1)
            _ql_step(t, first, last.get(), vectors)
            steps.set(steps.get() + 1)
        with loops.when(is_coupled(first)):
            t[0, first] = t.number(float("nan"))


def _eigenpairs(stack: Value, with_vectors: bool) -> tuple[Value, Value | None]:
    """Takes whole Hermitian matrices with elements of up to 1. The results have no order."""
    batch, parts, size, _ = shape(stack)
    results = [(parts, size, size), (parts, 1, size), (parts, 2, size)]
    reduced, taus, _ = matrix_kernel("tridiagonalize", [stack], results, _tridiagonalize)
    results = [(1, 2, size), *[(1, size, size)] * with_vectors]
    diagonals, *vectors = matrix_kernel("tridiagonal_ql", [reduced], results, _diagonalize)
    values = shapes.reshape(shapes.narrow(diagonals, 2, 0, 1), (batch, size))
    if not with_vectors:
        return values, None
    columns = householder.from_real(shapes.swap_axes(vectors[0], 2, 3), batch, parts)
    taus = shapes.narrow(taus, 3, 0, shapes.max_dim(size - 1, 0))
    return values, householder.multiply(reduced, taus, columns, shift=1)


def eigh(stack: Value, with_vectors: bool) -> tuple[Value, Value | None]:
    """Returns rising eigenvalues as (batch, value), and their vectors. It reads the lower half."""
    _, parts, size, _ = shape(stack)
    side, is_real = diagonal_numbers(size, size), P.eq(shapes.iota(parts, 2), 0)
    diagonal = P.where(R.logical_and(P.eq(side, 0), is_real), stack, 0)
    whole = P.where(P.lt(side, 0), stack, P.where(P.gt(side, 0), adjoint(stack), diagonal))
    whole, scale = _normalized(whole)
    values, vectors = _eigenpairs(whole, with_vectors)
    values, order = sorting.sort(values, 1)
    return P.mul(values, scale), None if vectors is None else _in_order(vectors, order)


def _orthogonalize(stack: Value, length: Dim) -> Value:
    """Rotates pairs of rows until their first `length` elements are orthogonal."""

    def write(loops: Loops, source: Matrix, a: Matrix) -> None:
        a.copy(source)
        sweeps, rotations = Variable(loops, "sweeps", 0), Variable(loops, "rotations", 1)
        with loops.loop_while(tirx.And(rotations.get() > 0, sweeps.get() < _SWEEPS)):
            sweeps.set(sweeps.get() + 1)
            rotations.set(0)
            with loops.range(a.rows) as p, between(loops, p + 1, a.rows) as q:
                _orthogonalize_pair(a, p, q, length, rotations)

    return matrix_kernel("jacobi_svd", [stack], [shape(stack)[1:]], write)[0]  # type: ignore[list-item]


def _orthogonalize_pair(a: Matrix, p: Dim, q: Dim, length: Dim, rotations: Variable) -> None:
    loops = a.loops
    first, second = (Variable(loops, "squares", real(0)) for _ in range(2))
    product = Register(loops, a.number(0))
    with loops.range(length) as j:
        first.set(first.get() + a[p, j].squared_size())
        second.set(second.get() + a[q, j].squared_size())
        product.set(product.get() + a[p, j].conjugate() * a[q, j])
    overlap = held_real(loops, product.get().squared_size())
    noise = real(4 * _EPSILON**2) * as_expr(length).astype("float64") * first.get() * second.get()
    matters = tirx.min(first.get(), second.get()) > real(_EPSILON**2 / 64)
    with loops.when(tirx.And(overlap > noise, matters)):
        size = held_real(loops, tirx.sqrt(overlap))
        slope = held_real(loops, (second.get() - first.get()) / (size * real(2)))
        root = with_sign_of(slope, tirx.sqrt(slope * slope + real(1)))
        tangent = held_real(loops, real(1) / (slope + root))
        cosine = held_real(loops, real(1) / tirx.sqrt(tangent * tangent + real(1)))
        _rotate(a, p, q, cosine, held(loops, product.get() * (cosine * tangent / size)))
        rotations.set(1)


def svd(stack: Value, columns_of_u: Dim, is_precise: bool) -> tuple[Value, Value, Value]:
    """Returns U, falling singular values and V, for matrices with at least as many rows as columns.

    Unless it `is_precise`, errors are up to 1e-8 of the largest singular value.
    """
    batch, _, rows, columns = shape(stack)
    stack, scale = _normalized(stack)
    gram = _matmul(adjoint(stack), stack)
    largest = P.maximum(reduce("max", gram, [1, 2, 3], True), 1)
    v = _eigenpairs(P.div(gram, largest), with_vectors=True)[1]
    scaled_u = _matmul(stack, v)
    if is_precise:
        both = shapes.swap_axes(shapes.concat([scaled_u, v], 2), 2, 3)
        both = shapes.swap_axes(_orthogonalize(both, rows), 2, 3)
        scaled_u, v = shapes.split(both, 2, [rows, columns])
    norms = emit(R.sqrt(reduce("sum", P.mul(scaled_u, scaled_u), [1, 2])))
    values, order = sorting.sort(norms, 1, descending=True)
    # Dividing by the norms would fail for those that are zero, and Q is orthogonal in any case.
    packed, taus = householder.factor(_in_order(scaled_u, order))
    diagonal = linalg.diagonal(shapes.narrow(packed, 1, 0, 1))
    extra = shapes.full((batch, 1, shapes.max_dim(columns_of_u - columns, 0)), 1, "float64")
    diagonal = shapes.reshape(shapes.concat([diagonal, extra], 2), (batch, 1, 1, columns_of_u))
    q = householder.columns_of_q(packed, taus, columns_of_u)
    return P.where(P.lt(diagonal, 0), R.negative(q), q), P.mul(values, scale), _in_order(v, order)
