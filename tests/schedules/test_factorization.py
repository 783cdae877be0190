"""The `factorization` family, and the inverses and linear systems that are built on it."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import tessera_tvm as tessera
from tests.family_kit import assert_plans_match_reference


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def definite(*shape, dtype=torch.float32):
    root = noise(*shape, shape[-1], dtype=dtype)
    return root @ root.mT / shape[-1] + torch.eye(shape[-1], dtype=dtype)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_stride=False)


def check(model, *inputs, **options):
    compiled = tessera.compile(model, inputs, **options)
    assert_close(compiled(*inputs), model(*inputs))
    return compiled


def solves(a, b):
    """Reversing the rows makes every step swap two."""
    return linalg.cholesky_ex(a)[0], linalg.solve_ex(a.flip(-2), b)[0]


def relatives(a, b):
    upper, mixed = linalg.cholesky(a, upper=True), a.flip(-2)
    lu, pivots = linalg.lu_factor(mixed)
    return (
        *linalg.lu_factor(b),
        *linalg.lu_factor(b.mT),
        linalg.inv(mixed),
        linalg.slogdet(mixed)[:],
        linalg.lu_solve(lu, pivots, b, adjoint=True),
        linalg.solve(mixed, b.mT, left=False),
        linalg.solve_triangular(upper, b.mT, upper=True, left=False, unitriangular=True),
        torch.cholesky_solve(b, upper, upper=True),
        torch.cholesky_inverse(upper, upper=True),
    )


def test_a_large_matrix_gives_the_same_bits_on_any_number_of_threads():
    inputs = definite(150), noise(150, 37)
    one, many = (check(solves, *inputs, threads=threads) for threads in (1, 3))
    assert "panels that are a register tile wide" in one.inspect("schedule")
    assert all(map(torch.equal, one(*inputs), many(*inputs)))


def test_small_matrices_share_vectors_but_not_failures():
    a, b = definite(11, 5, dtype=torch.float64), noise(11, 5, 2, dtype=torch.float64)
    compiled = check(solves, a, b)
    assert "a small matrix in each lane" in compiled.inspect("schedule")
    wanted, others = solves(a, b), torch.arange(11) != 3
    a[3] = torch.nan
    for found, clean in zip(compiled(a, b), wanted, strict=True):
        assert_close(found[others], clean[others])
        assert found[3, :, 0].isnan().all()


@pytest.mark.extended
def test_the_status_names_the_first_failing_step():
    a = definite(3, 40)
    a[0, 35], a[1, :, 20], a[2, 18, 18] = a[0, 2], 0, -1
    model = tessera.compile(lambda a: (linalg.lu_factor_ex(a)[2], linalg.cholesky_ex(a)[1]), (a,))
    singular, indefinite = model(a)
    assert singular.tolist() == [40, 21, 0]
    assert indefinite[1:].tolist() == [21, 19]


@pytest.mark.extended
def test_matrix_exp_squares_each_matrix_as_often_as_it_needs():
    a = noise(5, 6, 6) * torch.tensor([0, 1e-3, 0.3, 4, torch.inf])[:, None, None]
    found = tessera.compile(lambda a: linalg.matrix_exp(a), (a,))(a)
    wanted = linalg.matrix_exp(a[:4].double())
    assert (linalg.matrix_norm(found[:4] - wanted) < 2e-6 * linalg.matrix_norm(wanted)).all()
    assert found[4].isnan().all()


@pytest.mark.extended
def test_symbolic_sizes():
    sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC},) * 2
    compiled = tessera.compile(solves, (definite(2, 5), noise(2, 5, 3)), dynamic_shapes=sizes)
    for count, size, columns in [(9, 2, 2), (3, 16, 16), (2, 131, 19)]:
        inputs = definite(count, size), noise(count, size, columns)
        assert_close(compiled(*inputs), solves(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"opt_level": 0}, {"target": "cuda", "emulate": True}])
@pytest.mark.parametrize("shape", [(1,), (9, 4), (2, 45)])
def test_relatives(shape, options):
    check(relatives, definite(*shape), noise(*shape, 7), **options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(9, 6), (50,)])
@pytest.mark.parametrize(
    "model",
    [
        lambda a: linalg.cholesky(a),
        lambda a: linalg.lu_factor(a.flip(-2))[0],
        lambda a: linalg.solve_triangular(a, a.mT, upper=True),
    ],
)
def test_every_plan_matches_the_reference(model, shape):
    assert_plans_match_reference("factorization", model, definite(*shape))
