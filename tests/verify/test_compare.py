import numpy as np
import pytest

import tessera_tvm as tessera
from tessera_tvm.verify.compare import Expected, agrees, compare, relative_error


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, np.nan, np.inf], [2.0, np.nan, np.inf], 0.5),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([np.inf], [-np.inf], np.inf),
        ([2**62 + 1], [2**62], 2.0**-62),
        ([], [], 0.0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == error


def test_a_tolerance_of_zero_asks_for_the_same_bits_except_in_a_nan():
    expected = np.array([0.0, np.nan])
    assert agrees(np.array([0.0, -np.nan]), expected, 0)
    assert not agrees(-expected, expected, 0) and agrees(-expected, expected, 1e-9)
    assert not agrees(np.array([1001]), np.array([1000]), 0.1)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kind", ["float32", "float16"])
def test_a_large_slice_hides_no_other(axis, kind):
    wanted = np.random.default_rng(0).uniform(0.5, 1, (8, 8, 8))
    np.moveaxis(wanted, axis, 0)[:2] *= 4000
    wrong, wanted = np.where(wanted < 2, wanted * 1.05, wanted), wanted.astype(kind)
    expected = Expected("it", {"y": wanted}, lambda: {"y": wanted.astype("f8")})
    assert not compare({"y": np.nextafter(wanted, 0 * wanted)}, expected, None).by_rounding
    for tolerance in (None, 1e-3):
        with pytest.raises(tessera.errors.NumericsError, match="row or column"):
            compare({"y": wrong.astype(kind)}, expected, tolerance)


def test_a_large_slice_hides_no_other_without_further_runs_of_the_reference():
    wanted = np.array([[4000, 0.5]] * 32, "f4")
    with pytest.raises(tessera.errors.NumericsError, match="row or column"):
        compare({"y": wanted * np.array([1, 1.1], "f4")}, Expected("it", {"y": wanted}), None)


def test_one_small_value_shows_among_many_large_ones():
    wanted = np.array([[4000] * 30 + [0.5]], "f4")
    wrong = np.where(wanted < 1, wanted * 1.05, wanted)
    expected = Expected("it", {"y": wanted}, lambda: {"y": wanted.astype("f8") * (1 + 1e-7)})
    with pytest.raises(tessera.errors.NumericsError, match=r"at \[0, 30\]"):
        compare({"y": wrong}, expected, None)
