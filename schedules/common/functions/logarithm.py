"""Logarithms and inverse hyperbolic functions.

Each writes x as 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) is
2 atanh(s), where s = f / (2 + f).
"""

import math
from fractions import Fraction

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions.coefficients import LOG
from tessera_tvm.schedules.common.functions.real import (
    LN2,
    Operand,
    Real,
    exponent_pieces,
    patch_all,
    pieces,
    where,
)

_LN10 = Fraction("2.302585092994045684017991454684364207601101488628772")


def _split_normal(x: Real) -> tuple[Real, Real]:
    width = x.format.fraction_bits
    lowest, integer = x.like(math.sqrt(0.5)).bits, x.like(2.0**width)
    moved = x.e.keep(vec.add(x.bits, x.like(1).bits - lowest))
    biased = x.from_bits((moved >> vec.like(width, moved)) | integer.bits)
    mantissa = x.from_bits((moved & vec.like(2**width - 1, moved)) + lowest)
    return biased - (2.0**width + x.format.bias), mantissa - 1


def split(x: Real) -> list[Real]:
    """Returns k and f. If the logarithm of x is not finite, k is that logarithm."""

    def split_unusual() -> tuple[Real, Real]:
        k, f = _split_normal(x * 2.0**x.format.precision)
        k = where(x < math.inf, k - x.format.precision, x)
        return where(x > 0, k, where(x.equals(0), x.like(-math.inf), math.nan)), f

    is_normal = vec.both(x >= x.format.smallest_normal, x < math.inf)
    return patch_all(tirx.Not(is_normal), _split_normal(x), split_unusual)


def _excess(f: Real) -> Real:
    """Returns f - log(1 + f)."""
    s = f / (f + 2)
    square = s * s
    return s * (f - square * LOG(square))


def _natural(k: Real, f: Real, correction: Real | None = None) -> Real:
    high, low = exponent_pieces(LN2, f.format)
    small = k * low if correction is None else k * low + correction
    return k * high + (f + (small - _excess(f)))


def log(x: Real) -> Real:
    return _natural(*split(x))


def _in_base(f: Real, log_of_base: Fraction) -> Real:
    high, low = pieces(1 / log_of_base, f.format.precision, f.format.precision)
    return f * high + (_excess(f) * -high + f * low)


def log2(x: Real) -> Real:
    k, f = split(x)
    return k + _in_base(f, LN2)


def log10(x: Real) -> Real:
    """Adds the exact leading term last, so that powers of ten give integers."""
    k, f = split(x)
    high, low = exponent_pieces(LN2 / _LN10, x.format)
    return k * high + (k * low + _in_base(f, _LN10))


def _log1p(x: Real, doublings: Operand = 0) -> Real:
    """Returns log((1 + x) 2^doublings), in which a zero may have lost its sign."""
    whole = x + 1
    k, f = split(whole)
    lost = (x - (whole - 1)) / whole
    k = k + doublings if isinstance(doublings, Real) else k
    return _natural(k, f, where(lost < 1, lost, 0))


def log1p(x: Real) -> Real:
    return where(x.equals(0), x, _log1p(x))


def _log1p_or_log_of_twice(argument: Real, x: Real) -> Real:
    """Returns log1p(argument), or log(2x) where x is so large that the two are equal."""
    is_large = x > 2.0 ** (x.format.precision + 1)
    return _log1p(where(is_large, x, argument), where(is_large, x.like(1), 0))


def asinh(x: Real) -> Real:
    size, square = abs(x), x * x
    argument = size + square / ((square + 1).sqrt() + 1)
    return _log1p_or_log_of_twice(argument, size).times_sign_of(x)


def acosh(x: Real) -> Real:
    above = where(x < 1, math.nan, x - 1)
    return _log1p_or_log_of_twice(above + (above * above + (above + above)).sqrt(), x)


def atanh(x: Real) -> Real:
    size = abs(x)
    twice = size + size
    ratio = where(size < 0.5, twice * size, twice) / (1 - size)
    return (_log1p(where(size < 0.5, twice + ratio, ratio)) * 0.5).times_sign_of(x)
