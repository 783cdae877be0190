"""QR, eigenvalues, the SVD and complex systems. Factors that are not unique must multiply back."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import tessera_tvm as tessera
from tessera_tvm.errors import TesseraError
from tests.frontends.torch.kit import check
from tests.marks import with_slow

DTYPES = [torch.float32, torch.complex128, torch.float64, torch.complex64]
EACH_DTYPE = pytest.mark.parametrize("dtype", with_slow(DTYPES, *DTYPES[2:], extended=DTYPES[1:2]))


def hard_matrices(rows, columns, dtype):
    """Returns a batch that is random, of low rank, graded, zero, diagonal, huge and tiny."""
    torch.manual_seed(rows + columns)
    x, limits = torch.randn(rows, columns, dtype=dtype), torch.finfo(dtype)
    low_rank = x[:, :1] @ x[:1] + x[:, -1:] @ x[-1:]
    graded = x * torch.logspace(0, -12, columns, dtype=dtype.to_real())
    special = [x * 0, torch.eye(rows, columns, dtype=dtype), torch.ones_like(x)]
    return torch.stack([x, low_rank, graded, *special, x * limits.max**0.8, x * limits.tiny**0.8])


def assert_near(found, expected, like):
    """Compares relative to the largest element of each matrix of `like`."""
    assert found.shape == expected.shape
    limit = 50 * like.shape[-1] ** 0.5 * torch.finfo(like.dtype).eps * like.abs().amax((1, 2))
    assert ((found - expected).abs().flatten(1).amax(1) <= limit).all()


def assert_orthonormal(q):
    identity = torch.eye(q.shape[-1], dtype=q.dtype).expand(len(q), -1, -1)
    assert_near(q.mH @ q, identity, identity)


@EACH_DTYPE
def test_eigh_at_any_size(dtype):
    def model(x):
        return *linalg.eigh(x), linalg.eigvalsh(x, "U")

    sizes = ({1: Dim("n"), 2: Dim("n")},)
    compiled = tessera.compile(model, (hard_matrices(3, 3, dtype),), dynamic_shapes=sizes)
    for size in (1, 2, 7, 40):
        x = hard_matrices(size, size, dtype)
        values, vectors, upper = compiled(x)
        whole = x.tril(-1) + x.tril(-1).mH + x.diagonal(0, 1, 2).real.diag_embed()
        assert_near(vectors * values[:, None] @ vectors.mH, whole, x)
        assert_orthonormal(vectors)
        assert_near(values, linalg.eigvalsh(x), x)
        assert_near(upper, linalg.eigvalsh(x, "U"), x)


def check_svd(results, x):
    (u, s, vh), (full_u, full_s, full_vh) = results[:3], results[3:]
    count = min(x.shape[1:])
    assert_near(s, linalg.svdvals(x), x)
    assert_near(u * s[:, None] @ vh, x, x)
    assert_near(full_u[..., :count] * full_s[:, None] @ full_vh[:, :count], x, x)
    assert full_u.shape[2] == x.shape[1] and full_vh.shape[1] == x.shape[2]
    for q in (u, vh.mH, full_u, full_vh):
        assert_orthonormal(q)


def both_svds(x):
    return *linalg.svd(x, full_matrices=False), *linalg.svd(x)


@pytest.mark.parametrize("dtype", with_slow(DTYPES, *DTYPES[1::2], extended=DTYPES[2:3]))
@pytest.mark.parametrize("shape", with_slow([(5, 19), (30, 24)], (30, 24)))
def test_svd(shape, dtype):
    x = hard_matrices(*shape, dtype)
    check_svd(tessera.compile(both_svds, (x,))(x), x)


@pytest.mark.slow
def test_svd_of_a_matrix_that_may_be_tall_or_wide():
    sizes = ({1: Dim("m", min=2), 2: Dim("n", min=2)},)
    compiled = tessera.compile(
        both_svds, (hard_matrices(4, 3, torch.float64),), dynamic_shapes=sizes
    )
    for shape in (9, 4), (4, 9), (5, 5):
        check_svd(compiled(x := hard_matrices(*shape, torch.float64)), x)


@pytest.mark.extended
def test_a_matrix_that_is_not_finite_is_refused():
    compiled = tessera.compile(linalg.eigvalsh, (torch.eye(3),))
    with pytest.raises(TesseraError, match="without NaN or infinity"):
        compiled(torch.eye(3).log())


@EACH_DTYPE
def test_qr_has_lapacks_signs(dtype):
    def model(tall, wide):
        packed, taus = torch.geqrf(tall)
        product = torch.ormqr(packed, taus, wide[:, :, :7], left=False, transpose=True)
        return *linalg.qr(tall), *linalg.qr(tall, "complete"), linalg.qr(wide, "r").R, product

    torch.manual_seed(0)
    tall, wide = torch.randn(2, 7, 4, dtype=dtype), torch.randn(2, 3, 8, dtype=dtype)
    tall[1, 1:, 0] = 0
    check(model, (tall, wide))


@pytest.mark.parametrize("dtype", with_slow(DTYPES[:2], DTYPES[1], extended=DTYPES[:1]))
def test_least_squares_and_the_pseudo_inverse(dtype):
    def model(a, b):
        solved = linalg.lstsq(a, b, driver="gelsd")
        least_norm = linalg.lstsq(a[0].mT, b[0, :3, 0]).solution
        return solved.solution, solved.rank, solved.singular_values, least_norm, linalg.pinv(a)

    torch.manual_seed(0)
    a, b = torch.randn(2, 6, 3, dtype=dtype), torch.randn(2, 6, 2, dtype=dtype)
    a[1, :, 2] = 2 * a[1, :, 0]
    check(model, (a, b), rtol=1e-4, atol=1e-5)


@pytest.mark.extended
def test_complex_systems():
    def model(a, b):
        positive = a @ a.mH + torch.eye(4)
        triangular = linalg.solve_triangular(a, b.mT, upper=True, left=False)
        factors = *linalg.lu_factor(a), linalg.cholesky(positive, upper=True)
        return linalg.solve(a, b), linalg.inv(a), linalg.det(a), triangular, *factors

    torch.manual_seed(0)
    check(
        model,
        (torch.randn(2, 4, 4, dtype=torch.cdouble), torch.randn(2, 4, 3, dtype=torch.cdouble)),
    )


@pytest.mark.extended
def test_ldl_has_lapacks_pivots():
    def model(a, b):
        factors, pivots, status = linalg.ldl_factor_ex(a)
        return factors, pivots, status, linalg.ldl_solve(factors[1:], pivots[1:], b)

    torch.manual_seed(0)
    a, b = torch.randn(9, 7, 7).double(), torch.randn(8, 7, 2).double()
    a[0, 3], a[0, :, 3] = 0, 0
    assert (linalg.ldl_factor_ex(a)[1] < 0).any()
    check(model, (a, b))


def test_qr_at_any_size():
    def factors(x):
        return tuple(linalg.qr(x))

    sizes = ({0: Dim("batch"), 1: Dim("rows"), 2: Dim("columns")},)
    model = tessera.compile(factors, (torch.randn(3, 5, 4),), dynamic_shapes=sizes)
    for shape in (2, 6, 3), (1, 2, 7), (4, 3, 3), (2, 1, 1):
        x = torch.randn(shape)
        torch.testing.assert_close(model(x), factors(x), atol=1e-4, rtol=1e-4)
