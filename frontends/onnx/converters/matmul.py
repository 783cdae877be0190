"""MatMul, Gemm, Einsum and Det."""

from typing import Any

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.ops import linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if min(rank(a), rank(b)) == 0:
        raise sizes.mismatch("a matmul needs operands with at least one axis")
    left, right, inner = shape(a), shape(b), max(rank(b) - 2, 0)
    sizes.require_equal(left[-1], right[inner], "the inner sizes of a matmul")
    k = right[inner] if isinstance(right[inner], int) else left[-1]
    a = shapes.reshape(a, (*left[:-1], k))
    b = shapes.reshape(b, shapes.replaced(right, inner, k))
    batch = sizes.common_shape(left[:-2], right[:-2])
    return linalg.matmul(*(sizes.stretch(x, (*batch, *shape(x)[-2:])) for x in (a, b)))


def add_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else P.add(y, sizes.align(bias, shape(y), "the bias"))


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else P.cast(P.mul(P.to_float(x), factor), dtype(x))


def _alpha_matmul(
    a: Value, b: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    a = shapes.swap_axes(a, -2, -1) if transA and rank(a) > 1 else a
    b = shapes.swap_axes(b, -2, -1) if transB and rank(b) > 1 else b
    return _scaled(matmul(a, b), alpha)


@converts("Gemm", attributes_of=_alpha_matmul)
def gemm(
    a: Value, b: Value, c: Value | None = None, *, beta: float = 1.0, **attributes: Any
) -> Value:
    if rank(b) != 2:
        raise sizes.mismatch(f"Gemm needs a matrix on the right, and has shape {shape(b)}")
    y = _alpha_matmul(a, b, **attributes)
    if c is None or beta == 0:
        return y
    return P.add(y, _scaled(sizes.align(c, shape(y), "the bias"), beta))


@converts(
    "com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul", attributes_of=_alpha_matmul
)
def fused_matmul(
    a: Value, b: Value, *, transBatchA: int = 0, transBatchB: int = 0, **attributes: Any
) -> Value:
    a = shapes.move_axis(a, 0, -2) if transBatchA else a
    b = shapes.move_axis(b, 0, -2) if transBatchB else b
    return _alpha_matmul(a, b, **attributes)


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
    targets = ([common[name] for name in names] for names in labels)
    return linalg.einsum(equation, list(map(sizes.stretch, operands, targets)))


def _labels(term: str, x: Value) -> list[str | int]:
    """Returns an einsum label for each axis. Axes under an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    hidden = rank(x) - len(before + after)
    if hidden < 0 or (hidden and not dots):
        raise sizes.mismatch(f"'{term}' does not describe a tensor of rank {rank(x)}")
    return [*before, *range(-hidden, 0), *after]


@converts("Det")
def determinant(x: Value) -> Value:
    return linalg.determinant(sizes.conform(x, (*shape(x)[:-1], shape(x)[-2]), "a square matrix"))
