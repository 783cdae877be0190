import math

import numpy as np
import pytest
import torch
from tvm.relax import op as R

import tessera_tvm as tessera
from tests.relax_kit import module_of, run

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 88.72, 88.73, -87.4, -103.9, -104.1, 1e-45]


def everywhere():
    """Returns every 2,003rd float32, a fine grid near zero, and the special values."""
    spread = np.arange(0, 2**32, 2003, dtype=np.uint64).astype(np.uint32).view("f4")
    return np.concatenate([spread, np.linspace(-12, 12, 10**6, dtype="f4"), np.float32(SPECIAL)])


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64"], ids=["native", "without-fma"])
@pytest.mark.parametrize("name", ["exp", "erf", "tanh", "sigmoid"])
@np.errstate(all="ignore")
def test_within_four_ulp(name, target):
    x = everywhere()
    model = tessera.compile(module_of(getattr(R, name), x), target=target)
    assert f"@{name}f" not in model.inspect("target")
    actual, exact = model(x), getattr(torch, name)(torch.tensor(x).double()).numpy()
    nearest = exact.astype("f4")
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(actual[~finite], nearest[~finite])
    np.testing.assert_array_equal(np.signbit(actual[finite]), np.signbit(nearest[finite]))
    ulp = np.spacing(np.minimum(np.abs(nearest[finite]), np.float32(3e38)))
    assert (np.abs(actual[finite] - exact[finite]) / ulp).max() <= 4


@np.errstate(all="ignore")
def test_activations():
    x = everywhere()
    exact = torch.tensor(x).double()
    gelu, silu = torch.nn.functional.gelu, torch.nn.functional.silu
    expected = gelu(exact), gelu(exact, approximate="tanh"), silu(exact)
    results = run(lambda x: (R.nn.gelu(x), R.nn.gelu_tanh(x), R.nn.silu(x)), x)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference.numpy(), rtol=1e-6, atol=2e-7)
