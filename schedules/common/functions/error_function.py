"""The error function, its complements and its inverses."""

import math

from tessera_tvm.schedules.common.functions.coefficients import (
    ERF,
    ERFCX,
    ERFINV,
    ERFINV_FAR_TAIL,
    ERFINV_TAIL,
    LOG_ERFC,
)
from tessera_tvm.schedules.common.functions.exponential import exp_of_sum, quick_exp
from tessera_tvm.schedules.common.functions.logarithm import log, log1p
from tessera_tvm.schedules.common.functions.real import Real, exact_product, patch, where


def erf(x: Real) -> Real:
    size = abs(x).at_most(6)
    near = ERF(size * size) * size + size
    return where(size < 1, near, 1 - quick_exp(LOG_ERFC(size))).times_sign_of(x)


def _positive_erfcx(x: Real) -> Real:
    clamped = x.at_most(2.0**60)
    u = clamped / (clamped + 3)
    return (u * 0.5 * ERFCX(u * 2 - 1) + 0.5) / (x + 0.5)


def erfc(x: Real) -> Real:
    square, error = exact_product(x, -x)
    tail = _positive_erfcx(abs(x)) * exp_of_sum(square, error)
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Real) -> Real:
    """Returns exp(x^2) erfc(x)."""
    value = _positive_erfcx(abs(x))
    return patch(x < 0, value, lambda: exp_of_sum(*exact_product(x, x)) * 2 - value)


def log_ndtr(x: Real) -> Real:
    """Returns the logarithm of the standard normal distribution function."""
    half_square, error = exact_product(x, x * -0.5)
    scaled_tail = _positive_erfcx(abs(x) * math.sqrt(0.5)) * 0.5
    above = log1p(-(scaled_tail * exp_of_sum(half_square, error)).rounded())
    return where(x < 0, log(scaled_tail) + half_square, above)


def _erfinv(x: Real, one_minus_square: Real) -> Real:
    """Uses polynomials in w = -log(1 - x^2), as Giles proposed."""
    w = -log(one_minus_square)

    def tail() -> Real:
        v = log(w)
        ratio = patch(v > 3.605, ERFINV_TAIL(v), lambda: ERFINV_FAR_TAIL(v))
        return where(w < math.inf, ratio * w.sqrt(), w)

    return patch(w > 6.25, ERFINV(w), tail) * x


def erfinv(x: Real) -> Real:
    return _erfinv(x, (1 - x) * (1 + x))


def ndtri(p: Real) -> Real:
    """Inverts the standard normal distribution function."""
    return _erfinv((p - 0.5) * math.sqrt(8), p * 4 * (1 - p))
