"""Factorizations, inverses and linear systems."""

import torch
from torch import Tensor
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, linalg, shapes, solve
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.frontends.torch.tensors import dtype_name
from tessera_tvm.ir.builder import shape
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


@converts(aten.linalg_lu_factor_ex)
def lu_factor(x: Value, *, check_errors: bool) -> tuple[Value, Value, Value]:
    lu, pivots = linalg.lu_factor(x)
    status = _status(P.eq(linalg.diagonal(lu), 0), "linalg.lu_factor", check_errors)
    return lu, P.cast(P.add(pivots, 1), "int32"), status


@converts(aten.linalg_cholesky_ex)
def cholesky(x: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    factor = solve.cholesky(_transposed(x, upper))
    failed = R.logical_not(P.gt(linalg.diagonal(factor), 0))
    return _transposed(factor, upper), _status(failed, "linalg.cholesky", check_errors)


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


@decomposes(aten.linalg_lu_solve)
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    swaps, divide = torch.lu_unpack(lu, pivots, False)[0], torch.linalg.solve_triangular
    if adjoint:
        return swaps @ divide(lu.mT, divide(lu.mT, b, upper=False), upper=True, unitriangular=True)
    return divide(lu, divide(lu, swaps.mT @ b, upper=False, unitriangular=True), upper=True)


@decomposes(aten._linalg_solve_ex)
def solve_general(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    lu, pivots, status = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    if b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]):
        return lu_solve(lu, pivots, b[..., None], left=left)[..., 0], lu, pivots, status
    return lu_solve(lu, pivots, b, left=left), lu, pivots, status


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype).expand(x.shape)


@decomposes(aten.linalg_inv_ex)
def inverse(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, ...]:
    result, _, _, status = solve_general(x, _identity_like(x), check_errors=check_errors)
    return result, status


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
    lower, divide = factor.mT if upper else factor, torch.linalg.solve_triangular
    return divide(lower.mT, divide(lower, b, upper=False), upper=True)


@decomposes(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(_identity_like(factor), factor, upper)


@decomposes(aten._linalg_slogdet)
def slogdet(x: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(x)
    factors = lu.diagonal(0, -2, -1)
    signed = torch.where(pivots != torch.arange(1, x.shape[-1] + 1), -factors, factors)
    return signed.sign().prod(-1), factors.abs().log().sum(-1), lu, pivots
