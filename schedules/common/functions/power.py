"""The power function. Its logarithm needs more precision than the result has."""

import math
from fractions import Fraction

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions.coefficients import POW_LOG, POWF_EXP2, POWF_LOG2
from tessera_tvm.schedules.common.functions.exponential import exp_of_sum, nearest_exponent
from tessera_tvm.schedules.common.functions.logarithm import split
from tessera_tvm.schedules.common.functions.real import (
    LN2,
    Real,
    exact_product,
    exact_sum,
    exponent_pieces,
    patch,
    pieces,
    where,
)

_BEYOND_FLOAT32 = 200  # binades


def _single_power(k: Real, f: Real, y: Real) -> Real:
    """Computes a float32 power in float64."""
    k, f, y = (x.to("float64") for x in (k, f, y))
    s = f / (f + 2)
    exponent = (y * (s * POWF_LOG2(s * s) + k)).at_least(-_BEYOND_FLOAT32).at_most(_BEYOND_FLOAT32)
    n, scale = nearest_exponent(exponent)
    r = exponent - n
    return ((r * POWF_EXP2(r) + 1) * scale).to("float32")


def _extended_log(k: Real, f: Real) -> tuple[Real, Real]:
    """Returns k log(2) + log(1 + f) as a sum of two floats, to about 64 bits.

    Of the series 2s + 2s^3 / 3 + ..., the first two terms carry their rounding errors along.
    """
    inverse = 1 / (f + 2)
    s = (f * inverse).rounded()
    product, product_error = exact_product(s, f)
    s_error = (f - (s + s) - product - product_error) * inverse
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    high, low = pieces(Fraction(2, 3), 53, 53)
    cubic, rest = exact_product(cube, f.like(high))
    rest = (square_error * s + cube_error) * high + (cube * low + rest)
    rest = s_error * ((square * square + square) * 2 + 2) + rest
    series, series_error = exact_sum(s + s, cubic)
    high, low = exponent_pieces(LN2, f.format)
    total, total_error = exact_sum(k * high, series)
    rest = k * low + (rest + series_error + total_error)
    return exact_sum(total, cube * square * POW_LOG(square) + rest)


def _double_power(k: Real, f: Real, y: Real) -> Real:
    log, log_error = _extended_log(k, f)
    exponent, error = exact_product(y, where(abs(k) < math.inf, log, k))
    return exp_of_sum(exponent, y * log_error + error)


def _with_special_cases(magnitude: Real, x: Real, y: Real) -> Real:
    """Turns |x| ** y into x ** y, as C defines that for zeros, infinities and negative bases."""
    is_whole, half = y.trunc().equals(y), y * 0.5
    is_odd = vec.both(is_whole, tirx.Not(half.trunc().equals(half)))
    is_one = vec.either(y.equals(0), vec.either(x.equals(1), vec.both(x.equals(-1), is_whole)))
    result = where(is_one, 1, magnitude)
    result = where(is_odd, result.times_sign_of(x), result)
    is_complex = vec.both(vec.both(x < 0, x > -math.inf), tirx.Not(is_whole))
    return where(is_complex, math.nan, result)


def power(x: Real, y: Real) -> Real:
    k, f = split(abs(x))
    magnitude = _single_power(k, f, y) if x.dtype == "float32" else _double_power(k, f, y)
    is_usual = vec.both(vec.both(x > 0, x < math.inf), abs(y) < math.inf)
    return patch(tirx.Not(is_usual), magnitude, lambda: _with_special_cases(magnitude, x, y))


def whole_power(x: Real, exponent: int) -> Real:
    """Squares and multiplies a float32 in float64, where the rounding errors do not show."""
    square, result = x.to("float64"), x.to("float64").like(1)
    for bit in reversed(f"{abs(exponent):b}"):
        result = (result * square).rounded() if bit == "1" else result
        square = (square * square).rounded()
    return (1 / result if exponent < 0 else result).to(x.dtype)
