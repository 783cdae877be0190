"""Matrix products."""

from __future__ import annotations

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_float


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if min(rank(a), rank(b)) == 0:
        raise sizes.mismatch("a matrix product needs operands with at least one axis")
    left, right, inner = shape(a), shape(b), max(rank(b) - 2, 0)
    sizes.require_equal(left[-1], right[inner], "the inner sizes of a matrix product")
    depth = right[inner] if isinstance(right[inner], int) else left[-1]
    a = shapes.reshape(a, (*left[:-1], depth))
    b = shapes.reshape(b, shapes.replaced(right, inner, depth))
    batch = sizes.common_shape(left[:-2], right[:-2])
    return linalg.matmul(*(sizes.stretch(x, (*batch, *shape(x)[-2:])) for x in (a, b)))


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    return P.cast(
        P.mul(P.widen(x) if is_float(dtype(x)) else P.cast(x, "float64"), factor), dtype(x)
    )


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if rank(b) != 2:
        raise sizes.mismatch(f"Gemm needs a matrix on the right, and has shape {shape(b)}")
    y = fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)
    if c is None or beta == 0:
        return y
    return P.add(y, _scaled(sizes.onto(c, shape(y), "the bias"), beta))


@converts("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        x = shapes.move_axis(x, 0, -2) if rows_first else x
        return shapes.swap_axes(x, -2, -1) if transposed and rank(x) > 1 else x

    return _scaled(
        matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)), alpha
    )


@converts("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    if len(terms) != len(operands):
        raise sizes.mismatch(f"'{equation}' does not describe {len(operands)} operands")
    labels = [_labels(term, x) for term, x in zip(terms, operands, strict=True)]
    common: dict[str | int, Dim] = {}
    for x, names in zip(operands, labels, strict=True):
        for name, size in zip(names, shape(x), strict=True):
            (common[name],) = sizes.common_shape([common.get(name, 1)], [size])
    pairs = zip(operands, labels, strict=True)
    return linalg.einsum(
        equation, [sizes.stretch(x, [common[n] for n in names]) for x, names in pairs]
    )


def _labels(term: str, x: Value) -> list[str | int]:
    """A label for each axis. Those under an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    hidden = rank(x) - len(before + after)
    if hidden < 0 or (hidden and not dots):
        raise sizes.mismatch(f"'{term}' does not describe a tensor of rank {rank(x)}")
    return [*before, *range(-hidden, 0), *after]


@converts("Det")
def determinant(x: Value) -> Value:
    return linalg.determinant(sizes.conform(x, (*shape(x)[:-1], shape(x)[-2]), "a square matrix"))
