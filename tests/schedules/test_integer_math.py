"""Integer division, powers and gcd on random operands of every magnitude."""

import numpy as np
import pytest
from tvm.relax import op as R

from tessera_tvm.ir.ops import GCD
from tests.relax_kit import run
from tests.system_tools import require


def integers(dtype, seed):
    """Returns runs of equally wide values, so that whole vectors take each path."""
    limits = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(limits.min, limits.max, (limits.bits, 67), dtype)
    values = values >> np.arange(limits.bits, dtype=dtype)[:, None]
    values[0, seed : seed + 4] = limits.max, limits.min + 1, limits.max - 1, limits.max // 2
    return values.ravel()


def check(dtype, **options):
    a, b = integers(dtype, 0), integers(dtype, 1)
    divisor, exponent = np.where(b == 0, 1, b), np.abs(b)

    def functions(a, b, divisor, exponent):
        floors = R.floor_divide(a, divisor), R.floor_mod(a, divisor)
        return *floors, R.mod(a, divisor), R.power(a, exponent), GCD(a, b)

    expected = a // divisor, a % divisor, np.fmod(a, divisor), a**exponent, np.gcd(a, b)
    results = run(functions, a, b, divisor, exponent, **options)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_they_match_numpy(dtype):
    check(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "uint64"])
def test_other_dtypes(dtype, target):
    check(dtype, target=target)


@pytest.mark.slow
def test_on_a_gpu():
    require("c++")
    check("int64", target="cuda", emulate=True)
