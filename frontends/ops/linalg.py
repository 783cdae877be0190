"""Matmul, einsum and the LU factorization."""

from collections import Counter
from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops.promotion import add, cast, eq, mul, where, widen
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, is_one, numel
from tessera_tvm.schedules.families.factorization.operators import LU

Term = tuple[Value, list[str]]  # a tensor, and a label for each of its axes


def matmul(a: Value, b: Value) -> Value:
    """Multiplies operands of one dtype, with the rules of `numpy.matmul`."""
    a, b = emit(a), emit(b)
    batch = shapes.broadcast_shapes(shape(a)[:-2], shape(b)[:-2])
    rows, k, columns = shape(a)[-2:-1], shape(a)[-1], shape(b)[1:][-1:]
    sizes = (*batch, *rows, *columns)
    if is_empty((*sizes, k)):
        return shapes.full(sizes, 0, dtype(a))
    a = shapes.align(a, (*batch, *rows, k)) if rows else shapes.unsqueeze(a, 0)
    b = shapes.align(b, (*batch, k, *columns)) if columns else shapes.reshape(b, (k, 1))
    return shapes.reshape(R.matmul(a, b), sizes)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """Computes `x @ weight^T + bias`."""
    y = matmul(x, shapes.swap_axes(weight, 0, -1))
    return y if bias is None else add(y, shapes.align(bias, shape(y)))


def diagonal(x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    """Extracts the diagonal of two axes, as a new last axis."""
    x = emit(x)
    first, second = first % rank(x), second % rank(x)
    x = shapes.permute(x, [a for a in range(rank(x)) if a not in (first, second)] + [first, second])
    *batch, rows, columns = shape(x)
    row, column = max(-offset, 0), max(offset, 0)
    length = shapes.min_dim(rows - row, columns - column)
    length = shapes.max_dim(length, 0) if offset else length
    positions = add(mul(shapes.iota(length), columns + 1), row * columns + column)
    return indexing.lookup(shapes.reshape(x, (*batch, rows * columns)), positions, -1)


def _labels(subscripts: str, dots: int) -> list[str]:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *(f".{i}" for i in reversed(range(dots if ellipsis else 0))), *after]


def _reduce_term(term: Term, needed: Sequence[str]) -> Term:
    """Takes the diagonal of each repeated label, and sums over the labels that are not `needed`."""
    x, labels = term
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = diagonal(x, 0, *pair)
        labels = [label for axis, label in enumerate(labels) if axis not in pair] + repeated[:1]
    x = reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in needed])
    return x, [label for label in labels if label in needed]


def _contract(left: Term, right: Term, needed: Sequence[str]) -> Term:
    """Contracts two einsum terms with one batched matmul."""
    left, right = _reduce_term(left, [*needed, *right[1]]), _reduce_term(right, [*needed, *left[1]])
    sizes: dict[str, Dim] = {}
    for x, labels in (left, right):
        sizes |= {k: n for k, n in zip(labels, shape(x), strict=True) if is_one(sizes.get(k, 1))}
    shared = [label for label in left[1] if label in right[1]]
    batch, contracted = [k for k in shared if k in needed], [k for k in shared if k not in needed]
    rows, columns = ([k for k in labels if k not in shared] for _, labels in (left, right))

    def matrices(term: Term, *groups: list[str]) -> Value:
        order = [label for group in groups for label in group]
        x = shapes.permute(term[0], [term[1].index(label) for label in order])
        x = shapes.broadcast_to(x, [sizes[label] for label in order])
        return shapes.reshape(x, [numel(sizes[label] for label in group) for group in groups])

    axes = [[label] for label in batch]  # these stay apart, since merging them may need a copy
    y = matmul(matrices(left, *axes, rows, contracted), matrices(right, *axes, contracted, columns))
    labels = batch + rows + columns
    return shapes.reshape(y, [sizes[label] for label in labels]), labels


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """Lowers NumPy's einsum to matmuls, contracting the operands from left to right."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    pairs = zip(map(emit, operands), inputs.split(","), strict=True)
    terms = [(x, _labels(text, rank(x) - len(text) + 3)) for x, text in pairs]
    counts = Counter(label for _, labels in terms for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    wanted = _labels(output, sum(label.startswith(".") for label in counts))
    result = terms.pop(0)
    while terms:
        term = terms.pop(0)
        result = _contract(result, term, wanted + [k for _, labels in terms for k in labels])
    x, labels = _reduce_term(result, wanted)
    return shapes.permute(x, [labels.index(label) for label in wanted])


def lu_factor(x: Value) -> tuple[Value, Value]:
    """Returns L and U in one matrix as LAPACK does, and the 0-based pivot row of each step."""
    wide = widen(x)
    *batch, rows, columns = shape(wide)
    stacked, steps = (numel(batch), rows, columns), shapes.min_dim(rows, columns)
    if is_empty(stacked):
        return x, shapes.full((*batch, steps), 0, "int64")
    results = emit(LU(shapes.reshape(wide, stacked)))
    lu, pivots = results[0], results[1]
    return cast(shapes.reshape(lu, shape(wide)), dtype(x)), shapes.reshape(pivots, (*batch, steps))


def determinant(x: Value) -> Value:
    lu, pivots = lu_factor(widen(x))
    factors = diagonal(lu)
    signed = where(eq(pivots, shapes.iota(shape(pivots)[-1])), factors, R.negative(factors))
    return cast(reduce("prod", signed, [-1]), dtype(x))
