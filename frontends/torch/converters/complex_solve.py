"""Factorizations and linear systems of complex matrices.

LU has a kernel of its own, since its pivots are results. The others use the real kernels, on the
*embedding* of a matrix: the real one of twice the size, with a 2x2 block for each element.
"""

import torch
from torch import Tensor
from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.matrix_loops import Matrix, between, held, matrix_kernel, real
from tessera_tvm.frontends.torch.complex import TAKES_COMPLEX, Complex, on_complex
from tessera_tvm.frontends.torch.converters import solve, spectral
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import emit, shape
from tessera_tvm.ir.loops import Loops, Variable
from tessera_tvm.ir.types import Value, as_expr

TAKES_COMPLEX.add(aten.linalg_lu_factor_ex.default)


def _eliminate(loops: Loops, source: Matrix, a: Matrix, pivots: Matrix) -> None:
    a.copy(source)
    with loops.range(pivots.columns) as k:
        best = Variable(loops, "best", k)
        with (
            between(loops, k + 1, a.rows) as i,
            loops.when(a[i, k].rough_size() > a[best.get(), k].rough_size()),
        ):
            best.set(i)
        pivots[0, k] = pivots.number(as_expr(best.get()).astype("float64"))
        with loops.range(a.columns) as j:
            above = held(loops, a[k, j])
            a[k, j] = a[best.get(), j]
            a[best.get(), j] = above
        with loops.when(tirx.Not(tirx.EQ(a[k, k].rough_size(), real(0)))):
            inverse = held(loops, a[k, k].reciprocal())
            with between(loops, k + 1, a.rows) as i:
                a[i, k] = factor = held(loops, a[i, k] * inverse)
                with between(loops, k + 1, a.columns) as j:
                    a[i, j] = a[i, j] - a[k, j] * factor


@converts(aten.linalg_lu_factor_ex)
def lu_factor(x: Value | Complex, *, check_errors: bool, call: Call) -> tuple[object, ...]:
    if not isinstance(x, Complex):
        return solve.lu_factor(x, check_errors=check_errors)
    stack = spectral.matrices(x)
    rows, columns = shape(stack)[2:]
    results = [(2, rows, columns), (1, 1, shapes.min_dim(rows, columns))]
    packed, pivots = matrix_kernel("complex_lu", [stack], results, _eliminate)
    lu = spectral.result(packed, call.result[0], call)
    pivots = shapes.reshape(P.cast(pivots, "int64"), call.sizes.shape(call.result[1]))
    sizes = P.add(emit(R.abs(lu.real)), emit(R.abs(lu.imag)))
    return lu, *solve.lu_results(sizes, pivots, check_errors)[1:]


def _interleaved(even: Tensor, odd: Tensor, axis: int) -> Tensor:
    return torch.stack([even, odd], axis).flatten(axis - 1, axis)


def _embedding(x: Tensor) -> Tensor:
    return _interleaved(_interleaved(x.real, -x.imag, -1), _interleaved(x.imag, x.real, -1), -2)


def _from_rows(x: Tensor) -> Tensor:
    """Makes a complex matrix of a real one whose rows hold the two parts in turn."""
    return torch.complex(*x.unflatten(-2, (-1, 2)).unbind(-2))


def _from_embedding(x: Tensor) -> Tensor:
    return _from_rows(x.unflatten(-1, (-1, 2))[..., 0])


@on_complex(aten.linalg_matrix_exp)
def matrix_exp(x: Tensor) -> Tensor:
    return _from_embedding(torch.linalg.matrix_exp(_embedding(x)))


@on_complex(aten.linalg_cholesky_ex)
def cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, ...]:
    lower = x.mH if upper else x
    lower = torch.complex(lower.real, lower.imag.tril(-1))
    factor, status = torch.linalg.cholesky_ex(_embedding(lower), check_errors=check_errors)
    factor = _from_embedding(factor)
    return factor.mH if upper else factor, (status + 1) // 2


@on_complex(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if not unitriangular:  # the embedding is triangular only if the diagonal is real
        diagonal = a.diagonal(0, -2, -1)[..., None]
        a, b = a / diagonal, b / diagonal
    matrix, right = _embedding(a.triu(1) if upper else a.tril(-1)), _interleaved(b.real, b.imag, -2)
    return _from_rows(torch.linalg.solve_triangular(matrix, right, upper=upper, unitriangular=True))


@on_complex(aten.lu_unpack)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, swaps: bool = True) -> list[Tensor]:
    permutation, *reals = torch.lu_unpack(lu.real, pivots, data, swaps)
    _, lower, upper = torch.lu_unpack(lu.imag, pivots, data, False)
    imaginary = lower.tril(-1) if data else lower, upper
    return [permutation.to(lu.dtype), *map(torch.complex, reals, imaginary)]


@on_complex(aten.linalg_lu_solve)
def lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mH, adjoint=not adjoint).mH
    permutation = torch.lu_unpack(lu.real, pivots, False)[0].to(lu.dtype)
    if adjoint:
        y = solve_triangular(lu.mH, b, upper=False)
        return permutation @ solve_triangular(lu.mH, y, upper=True, unitriangular=True)
    y = solve_triangular(lu, permutation.mT @ b, upper=False, unitriangular=True)
    return solve_triangular(lu, y, upper=True)


@on_complex(aten._linalg_solve_ex)
def solve_general(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    lu, pivots, status = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = lu_solve(lu, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, lu, pivots, status


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1]).to(x.dtype).expand(x.shape)


@on_complex(aten.linalg_inv_ex)
def inverse(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    result, _, _, status = solve_general(x, _identity_like(x), check_errors=check_errors)
    return result, status


@on_complex(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return torch.cholesky_solve(_identity_like(factor), factor, upper)


@on_complex(aten._linalg_det)
def determinant(x: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = torch.linalg.lu_factor_ex(x)
    return solve.signed_pivots(lu, pivots).prod(-1), lu, pivots
