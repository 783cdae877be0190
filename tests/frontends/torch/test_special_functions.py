"""Special functions against eager PyTorch, and the distributions of random numbers."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import special

import tessera_tvm as tessera


def assert_matches(model, *inputs, **options):
    found = tessera.compile(model, inputs, **options)(*inputs)
    torch.testing.assert_close(found, model(*inputs), rtol=1e-8, atol=1e-12, equal_nan=True)


@pytest.mark.extended
def test_zeta_and_polygamma():
    s = torch.tensor([0.5, 1, 1.001, 2, 2.5, 3, 40, torch.nan]).double()[:, None]
    q = torch.tensor([-7.25, -2, -0.5, 0, 1e-3, 0.4, 1, 2.9, 3, 50, 1e6, torch.nan]).double()

    def model(s, q):
        return special.zeta(s, q), *(special.polygamma(n, q + 0.125) for n in (0, 1, 2))

    assert_matches(model, s, q)


def test_each_element_has_its_own_degree():
    x, degree = torch.linspace(-2, 2, 45).double(), torch.arange(45) % 11 - 1

    def model(x, n):
        return special.laguerre_polynomial_l(x, n), special.shifted_chebyshev_polynomial_u(x, n)

    assert_matches(model, x, degree)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_normal_numbers_fill_both_tails(dtype):
    torch.manual_seed(0)
    x = torch.zeros(1 << 18, dtype=dtype)
    draws = tessera.compile(lambda x: torch.randn_like(x), (x,))(x).numpy()
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.01
    for tail in (draws > 3.5, draws < -3.5):
        assert stats.binomtest(tail.sum(), len(draws), stats.norm.sf(3.5)).pvalue > 1e-3


def test_one_draw_without_replacement_follows_the_weights():
    torch.manual_seed(0)
    weights = torch.tensor([0.0, 1, 0, 3, 0]).repeat(4000, 1)
    draws = tessera.compile(lambda w: torch.multinomial(w, 1), (weights,))(weights)
    assert set(draws.flatten().tolist()) == {1, 3}
    assert abs((draws == 1).float().mean() - 0.25) < 0.03


@pytest.mark.extended
def test_incomplete_gamma_functions():
    values = torch.tensor([-1, 0, 1e-4, 0.5, 1, 2.5, 30, 33, 1e3, 1020, 2e6, 2.001e6, torch.inf])
    a, x = torch.cartesian_prod(values, values).double().unbind(1)
    compiled = tessera.compile(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), (a, x))
    expected = torch.igamma(a, x), torch.igammac(a, x)
    torch.testing.assert_close(compiled(a, x), expected, rtol=1e-8, atol=1e-8, equal_nan=True)
