"""Exponentials and hyperbolic functions. Each writes x as n log(2) + r, and approximates exp(r)."""

import math

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions import library
from tessera_tvm.schedules.common.functions.coefficients import EXP, EXP_SHORT, SINH
from tessera_tvm.schedules.common.functions.real import (
    LN2,
    Real,
    exact_sum,
    exponent_pieces,
    polynomial,
    where,
)

SATURATION = 40.0  # beyond this, 1 + exp(-x) rounds to 1 even in float64

_LN2 = float(LN2)
_HEADROOM = 60  # binades by which a factor is raised, so that it is normal where exp(x) is not


def nearest_exponent(x: Real, offset: int = 0) -> tuple[Real, Real]:
    """Returns the integer n that is nearest to x, and 2 ** (n + offset).

    The power is 0 just below the range of normal numbers, and infinite just above it.
    """
    rounder = x.format.rounder + x.format.bias + offset
    biased = x + rounder
    return biased - rounder, x.from_bits(biased.bits << vec.like(x.format.fraction_bits, x.bits))


def _scaled(x: Real, n: Real) -> Real:
    """Returns x 2^n. Two factors let it round into the subnormals and overflow as it should."""
    half, first = nearest_exponent(n * 0.5)
    return (x * first).rounded() * nearest_exponent(n - half)[1]


def _remainder(x: Real, n: Real) -> Real:
    high, low = exponent_pieces(LN2, x.format)
    return n * -low + (n * -high + x)


def _quick_remainder(x: Real, n: Real) -> Real:
    """Takes one step where that costs at most a twentieth of an ULP for each unit of n."""
    return n * -_LN2 + x if x.e.fma and x.dtype == "float32" else _remainder(x, n)


def _series(r: Real, rate: float = 1, factor: float = 1, *, short: bool = False) -> Real:
    """Returns factor exp(rate r). A short series saves a term in float32, and is 1.5 ULP worse."""
    is_short = short and r.dtype == "float32"
    terms = [1, *EXP_SHORT.float32] if is_short else [1, 1, *EXP.coefficients(r.dtype)]
    return polynomial(r, [factor * rate**k * term for k, term in enumerate(terms)])


def _above_underflow(x: Real, unit: float = _LN2) -> Real:
    return x.at_least(-(x.format.bias + x.format.fraction_bits + 0.25) * unit)


def _in_range(x: Real, unit: float = _LN2) -> Real:
    """Clamps an exponent to where its power has just underflowed to 0, or overflowed."""
    return _above_underflow(x, unit).at_most((x.format.bias + 3) * unit)


def exp(x: Real, factor: float = 1) -> Real:
    """Returns exp(x), times a `factor` of 1 or 1/2."""
    x = _in_range(x)
    n, _ = nearest_exponent(x * (1 / _LN2))
    return _scaled(_series(_remainder(x, n), factor=factor), n)


def exp2(x: Real) -> Real:
    x = _in_range(x, 1)
    n, _ = nearest_exponent(x)
    return _scaled(_series(x - n, _LN2), n)


def exp_of_sum(x: Real, error: Real) -> Real:
    """Returns exp(x + error) for a tiny `error`, with little more than the final rounding error."""
    clamped = _in_range(x)
    n, _ = nearest_exponent(clamped * (1 / _LN2))
    high, low = exponent_pieces(LN2, x.format)
    r_high, r_low = n * -high + clamped, n * -low + where(clamped.equals(x), error, 0)
    r = r_high + r_low
    head, tail = exact_sum(x.like(1), r_high)
    return _scaled(head + (r * r * EXP(r) + (r_low + tail)), n)


def bounded_exp(x: Real) -> Real:
    """Returns exp(x) for x up to `SATURATION`. It is as accurate as `exp`, and cheaper."""
    x = _above_underflow(x)
    n, power = nearest_exponent(x * (1 / _LN2), _HEADROOM)
    return _series(_remainder(x, n), factor=2.0**-_HEADROOM) * power


def quick_exp(x: Real, sign: int = 1) -> Real:
    """Returns exp(sign x) within a few ULP, and flushes subnormals to 0.

    The exponent must not be above (bias + 1) log(2), near which the result turns infinite.
    """
    if library.has_hardware_exp2(x):
        return library.hardware_exp2(x * (sign / _LN2))
    limit = x.format.bias * _LN2
    x = x.at_least(-limit) if sign > 0 else x.at_most(limit)
    n, power = nearest_exponent(x * (sign / _LN2))
    return _series(_quick_remainder(x, n if sign > 0 else -n), sign, short=True) * power


def quick_exp2(x: Real) -> Real:
    """Returns 2 ** x for x <= 0 within a few ULP, and flushes subnormals to 0."""
    if library.has_hardware_exp2(x):
        return library.hardware_exp2(x)
    x = x.at_least(-x.format.bias)
    n, power = nearest_exponent(x)
    return _series(x - n, _LN2, short=True) * power


def expm1(x: Real) -> Real:
    clamped = x.at_least(-SATURATION).at_most((x.format.bias + 2) * _LN2)
    n, half_power = nearest_exponent(clamped * (1 / _LN2), -1)
    r = _remainder(clamped, n)
    result = (half_power * (r * r * EXP(r) + r) + (half_power - 0.5)) * 2
    result = where(n > x.format.bias + 1, math.inf, result)
    return where(abs(x) < 2.0**-x.format.precision, x, result)


def sigmoid(x: Real) -> Real:
    """Computes 2^n / (2^n + exp(-r)), whose division rounds into the subnormals."""
    x = _above_underflow(x).at_most(SATURATION)
    n, power = nearest_exponent(x * (1 / _LN2), _HEADROOM)
    return power / (power + _series(_remainder(x, n), -1, 2.0**_HEADROOM))


def tanh(x: Real) -> Real:
    """Computes t / (t + 2), where t = expm1(2 |x|)."""
    size = abs(x).at_most(SATURATION / 2)
    doubled = size + size
    n, power = nearest_exponent(size * (2 / _LN2))
    r = _quick_remainder(doubled, n)
    t = power * (r * r * EXP(r) + r) + (power - 1)
    return (t / (t + 2)).times_sign_of(x)


def sinh(x: Real) -> Real:
    size, square = abs(x), x * x
    half = exp(size, 0.5).rounded()
    near = square * SINH(square) * size + size
    return where(size < 1, near, half - 0.25 / half).times_sign_of(x)


def cosh(x: Real) -> Real:
    half = exp(abs(x), 0.5).rounded()
    return (half + 0.25 / half).at_least(1)
