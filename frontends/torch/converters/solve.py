"""Factorizations, inverses and linear systems."""

import torch
from torch import Tensor
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, linalg, shapes, solve
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.matrix_exp import matrix_exp
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.frontends.torch.tensors import dtype_name
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Value


def _transposed(x: Value, wanted: bool = True) -> Value:
    return shapes.swap_axes(x, -1, -2) if wanted else x


@converts(aten._linalg_check_errors)
def check_status(status: Value, name: str, *, is_matrix: bool = False) -> None:
    indexing.require(
        reduce("min", P.eq(status, 0), None),
        f"{name} was given a matrix that is singular, or not positive definite",
        code="E_ASSERTION_FAILED",
        hint="add a small multiple of the identity to the matrix",
    )


def _status(failed: Value, name: str, check: bool) -> Value:
    """Returns LAPACK's `info`: the 1-based position of the first flag on the last axis, or 0."""
    size = shape(failed)[-1]
    first = reduce("min", P.where(failed, shapes.iota(size), size), [-1])
    status = P.cast(P.where(P.lt(first, size), P.add(first, 1), 0), "int32")
    if check:
        check_status(status, name)
    return status


converts(aten.linalg_det, aten.det)(linalg.determinant)
converts(aten.linalg_matrix_exp, aten.matrix_exp)(matrix_exp)


def lu_results(lu: Value, pivots: Value, check: bool) -> tuple[Value, Value, Value]:
    status = _status(P.eq(linalg.diagonal(lu), 0), "linalg.lu_factor", check)
    return lu, P.cast(P.add(pivots, 1), "int32"), status


def lu_factor(x: Value, *, check_errors: bool) -> tuple[Value, Value, Value]:
    """Serves real matrices for the converter in `complex_solve.py`."""
    return lu_results(*linalg.lu_factor(x), check_errors)


@converts(aten.linalg_cholesky_ex)
def cholesky(x: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    factor = solve.cholesky(x, upper=upper)
    failed = R.logical_not(P.gt(linalg.diagonal(factor), 0))
    return factor, _status(failed, "linalg.cholesky", check_errors)


@converts(aten.linalg_solve_triangular)
def solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    a, b = _transposed(a, not left), _transposed(b, not left)
    x = solve.solve_triangular(a, b, upper=upper == left, unit=unitriangular)
    return _transposed(x, not left)


@converts(aten.lu_unpack)
def lu_unpack(lu: Value, pivots: Value, data: bool, swaps: bool, *, call: Call) -> list[Value]:
    element_dtype, (rows, columns) = dtype_name(call.examples[0].dtype), shape(lu)[-2:]
    permutation = lower = upper = shapes.full([0], 0, element_dtype)
    if swaps:
        order = solve.swapped_order(indexing.checked(P.sub(pivots, 1), rows, wrap=False), rows)
        permutation = P.cast(P.eq(shapes.unsqueeze(order, -2), shapes.iota(rows, 1)), element_dtype)
    if data:
        above = diagonal_numbers(rows, columns)
        steps = shapes.min_dim(rows, columns)
        lower = P.where(P.lt(above, 0), lu, P.cast(P.eq(above, 0), element_dtype))
        lower = shapes.narrow(lower, -1, 0, steps)
        upper = shapes.narrow(P.where(P.ge(above, 0), lu, 0), -2, 0, steps)
    return [permutation, lower, upper]


@decomposes(aten.linalg_lu)
def lu(x: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return torch.lu_unpack(*torch.linalg.lu_factor_ex(x, pivot=pivot)[:2])


@converts(aten.linalg_lu_solve)
def lu_solve(lu: Value, pivots: Value, b: Value, *, left: bool, adjoint: bool) -> Value:
    pivots = indexing.checked(P.sub(pivots, 1), shape(lu)[-1], wrap=False)
    x = solve.lu_solve(lu, pivots, _transposed(b, not left), transposed=adjoint == left)
    return _transposed(x, not left)


@converts(aten._linalg_solve_ex)
def solve_general(
    a: Value, b: Value, *, left: bool, check_errors: bool, call: Call
) -> tuple[Value, ...]:
    lu, pivots = linalg.lu_factor(a)
    is_vector = rank(b) == 1 or len(call.shape) < max(rank(a), rank(b))
    right = shapes.unsqueeze(b, -1) if is_vector else b
    x = solve.lu_solve(lu, pivots, _transposed(right, not left), transposed=not left)
    x = shapes.reshape(_transposed(x, not left), call.shape)
    return x, *lu_results(lu, pivots, check_errors)


@converts(aten.linalg_inv_ex)
def inverse(x: Value, *, check_errors: bool) -> tuple[Value, Value]:
    lu, pivots = linalg.lu_factor(x)
    return solve.lu_inverse(lu, pivots), lu_results(lu, pivots, check_errors)[2]


@decomposes(aten.triangular_solve)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Tensor, ...]:
    matrix = a.mT if transpose else a
    x = torch.linalg.solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@decomposes(aten.cholesky)
def cholesky_factor(x: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.cholesky_ex(x, upper=upper, check_errors=True)[0]


@decomposes(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower, divide = factor.mH if upper else factor, torch.linalg.solve_triangular
    return divide(lower.mH, divide(lower, b, upper=False), upper=True)


@converts(aten.cholesky_inverse)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    return solve.cholesky_inverse(_transposed(factor, upper))


def signed_pivots(lu: Tensor, pivots: Tensor) -> Tensor:
    """Returns the factors of the determinant: U's diagonal, negated where rows were swapped."""
    factors = lu.diagonal(0, -2, -1)
    return torch.where(pivots != torch.arange(1, lu.shape[-1] + 1), -factors, factors)


@decomposes(aten._linalg_slogdet)
def slogdet(x: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(x)
    factors = signed_pivots(lu, pivots)
    return factors.sgn().prod(-1), factors.abs().log().sum(-1), lu, pivots
