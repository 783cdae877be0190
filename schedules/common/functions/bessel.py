"""Bessel functions of orders 0 and 1, in float64.

Each is a polynomial in x^2 near zero, with a logarithmic term if it is of the second kind. Further
out, it is its asymptotic form times a polynomial in 1 / x.
"""

import math

from tessera_tvm.schedules.common.functions import coefficients as fits
from tessera_tvm.schedules.common.functions.exponential import exp
from tessera_tvm.schedules.common.functions.logarithm import log
from tessera_tvm.schedules.common.functions.real import Polynomial, Real, patch, where
from tessera_tvm.schedules.common.functions.trigonometric import cos, sin

_I_NEAR, _I_FAR = (fits.I0_NEAR, fits.I1_NEAR), (fits.I0_FAR, fits.I1_FAR)
_K_NEAR, _K_FAR = (fits.K0_NEAR, fits.K1_NEAR), (fits.K0_FAR, fits.K1_FAR)
_J_NEAR, _Y_NEAR = (fits.J0_NEAR, fits.J1_NEAR), (fits.Y0_NEAR, fits.Y1_NEAR)
_P, _Q = (fits.HANKEL_P0, fits.HANKEL_P1), (fits.HANKEL_Q0, fits.HANKEL_Q1)


def _near(by_order: tuple[Polynomial, Polynomial], order: int, x: Real) -> Real:
    value = by_order[order](x * x)
    return value * x if order else value


def _far(by_order: tuple[Polynomial, Polynomial], order: int, x: Real) -> Real:
    return by_order[order](1 / x) / x.sqrt()


def modified_first_kind(order: int, x: Real, *, scaled: bool) -> Real:
    """Returns I(x), or if scaled I(x) exp(-|x|)."""
    size = abs(x)

    def far() -> Real:
        return _far(_I_FAR, order, size) if scaled else _far(_I_FAR, order, size) * exp(size)

    near = _near(_I_NEAR, order, size)
    value = patch(size > 8, near * exp(-size) if scaled else near, far)
    return value.times_sign_of(x) if order else value


def modified_second_kind(order: int, x: Real, *, scaled: bool) -> Real:
    """Returns K(x), or if scaled K(x) exp(x)."""
    logarithmic, regular = log(x) * _near(_I_NEAR, order, x), _near(_K_NEAR, order, x)
    near = logarithmic + regular + 1 / x if order else regular - logarithmic
    far = _far(_K_FAR, order, x)
    value = where(x > 1, far, near * exp(x)) if scaled else where(x > 1, far * exp(-x), near)
    return where(x.equals(0), math.inf, value)


def _hankel(order: int, x: Real, *, second_kind: bool) -> Real:
    """Returns J(x) or Y(x) for x above 6."""
    inverse, sine, cosine = 1 / x, sin(x), cos(x)
    p, q = _P[order](inverse * inverse), _Q[order](inverse * inverse) * inverse
    # These are sqrt(2) times the cosine and the sine of x - (2 order + 1) pi / 4.
    real, imaginary = (sine - cosine, -(sine + cosine)) if order else (sine + cosine, sine - cosine)
    wave = p * imaginary + q * real if second_kind else p * real - q * imaginary
    return where(x < math.inf, wave / x.sqrt() * math.pi**-0.5, 0)


def first_kind(order: int, x: Real) -> Real:
    size = abs(x)
    near = _near(_J_NEAR, order, size)
    near = where(size < 2.0**-27, size * 0.5 if order else x.like(1), near)
    value = patch(size > 6, near, lambda: _hankel(order, size, second_kind=False))
    return value.times_sign_of(x) if order else value


def second_kind(order: int, x: Real) -> Real:
    singular = log(x) * _near(_J_NEAR, order, x)
    singular = singular - 1 / x if order else singular
    near = where(x.equals(0), -math.inf, singular * (2 / math.pi) + _near(_Y_NEAR, order, x))
    return patch(x > 6, near, lambda: _hankel(order, x, second_kind=True))
