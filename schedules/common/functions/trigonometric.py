"""Trigonometric functions and their inverses."""

import math
from collections.abc import Callable

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions import library
from tessera_tvm.schedules.common.functions.coefficients import ASIN, ATAN, COS, SIN
from tessera_tvm.schedules.common.functions.real import (
    HALF_PI,
    Operand,
    Real,
    patch,
    pieces,
    polynomial,
    where,
)
from tessera_tvm.schedules.common.vector import Vector

_LARGEST_ANGLE = 2.0**29  # that can be reduced in float64
_LARGEST_SINGLE_ANGLE = 2.0**20  # that can be reduced in float32, with FMA


class _Angle:
    """An angle, reduced to a count of quarter turns and the sine and cosine of the remainder."""

    def __init__(self, quarters: Vector, rest: Real) -> None:
        self._quarters, square = vec.cast(quarters, rest.format.unsigned), rest * rest
        self._sine = rest * square * SIN(square) + rest
        self._cosine = polynomial(square, [1, -0.5, *COS.coefficients(rest.dtype)])

    def _has(self, bit: int) -> Vector:
        """Moves one bit of the count into the place of a sign."""
        of = self._sine.format
        return self._quarters << vec.like(of.fraction_bits + of.exponent_bits - bit, self._quarters)

    def _if_odd(self, a: Real, b: Real) -> Real:
        signed = vec.reinterpret(self._has(0), a.format.unsigned.removeprefix("u"))
        return where(signed < vec.like(0, signed), a, b)

    def sine(self) -> Real:
        value = self._if_odd(self._cosine, self._sine)
        return value.times_sign_of(value.from_bits(self._has(1)))

    def cosine(self) -> Real:
        value = self._if_odd(self._sine, self._cosine)
        return value.times_sign_of(value.from_bits(self._has(1) ^ self._has(0)))

    def tangent(self) -> Real:
        return self._if_odd(-self._cosine, self._sine) / self._if_odd(self._sine, self._cosine)


def _reduced(x: Real) -> _Angle:
    """Reduces an angle by Cody and Waite's method.

    Without FMA it works in float64, with pieces of pi / 2 whose products with the count are exact.
    """
    rest = x if x.e.fma else x.to("float64")
    widths = [x.format.precision] * 3 if x.e.fma else [24, 24, 24, 53]
    shifted = rest * (2 / math.pi) + rest.format.rounder
    count = shifted - rest.format.rounder
    for piece in pieces(HALF_PI, *widths):
        rest = count * -piece + rest
    return _Angle(shifted.bits, rest.to(x.dtype))


def _periodic(name: str, x: Real, function: Callable[[_Angle], Real], *, odd: bool) -> Real:
    """Leaves huge angles to the C library. Under strict numerics, they give NaN."""
    size = abs(x)
    result = function(_reduced(size))
    result = result.times_sign_of(x) if odd else result
    is_single = x.e.fma and x.dtype == "float32"
    is_huge = size >= (_LARGEST_SINGLE_ANGLE if is_single else _LARGEST_ANGLE)
    if x.e.strict:
        return where(is_huge, math.nan, result)
    return patch(is_huge, result, lambda: library.call(name, x))


def sin(x: Real) -> Real:
    return _periodic("sin", x, _Angle.sine, odd=True)


def cos(x: Real) -> Real:
    return _periodic("cos", x, _Angle.cosine, odd=False)


def tan(x: Real) -> Real:
    return _periodic("tan", x, _Angle.tangent, odd=True)


def sin_and_cos_of_half_turns(x: Real) -> tuple[Real, Real]:
    """Returns the sine and cosine of pi x, for any x."""
    doubled = (x - (x * 0.5).trunc() * 2) * 2
    shifted = doubled + x.format.rounder
    angle = _Angle(shifted.bits, (doubled - (shifted - x.format.rounder)) * (math.pi / 2))
    return angle.sine(), angle.cosine()


def _plus_quarter_turns(angle: Real, count: Operand) -> Real:
    high, low = pieces(HALF_PI, angle.format.precision, angle.format.precision)
    return angle.like(count) * high + (angle.like(count) * low + angle)


def _small_atan(x: Real) -> Real:
    square = x * x
    return x * square * ATAN(square) + x


def atan(x: Real) -> Real:
    size = abs(x)
    angle = _small_atan(size.at_most(1) / size.at_least(1))
    return where(size > 1, _plus_quarter_turns(-angle, 1), angle).times_sign_of(x)


def atan2(y: Real, x: Real) -> Real:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = rise.at_most(run) / run.at_least(rise)
    ratio = where(rise.equals(run), where(run > 0, x.like(1), 0), ratio)  # for 0 / 0 and inf / inf
    angle = _small_atan(ratio).times_sign_of(x)
    quarters = where(is_steep, 1, 1 - x.like(1).times_sign_of(x))
    return _plus_quarter_turns(where(is_steep, -angle, angle), quarters).times_sign_of(y)


def _small_asin(size: Real) -> Real:
    """Returns asin(size) up to 1/2, and beyond that half of acos(size)."""
    is_small = size < 0.5
    square = where(is_small, size * size, size * -0.5 + 0.5)
    root = where(is_small, size, square.sqrt())
    return root * square * ASIN(square) + root


def asin(x: Real) -> Real:
    size = abs(x)
    angle = _small_asin(size)
    return where(size < 0.5, angle, _plus_quarter_turns(angle * -2, 1)).times_sign_of(x)


def acos(x: Real) -> Real:
    size = abs(x)
    angle = _small_asin(size).times_sign_of(x)
    quarters = where(size < 0.5, 1, 1 - x.like(1).times_sign_of(x))
    return _plus_quarter_turns(where(size < 0.5, -angle, angle + angle), quarters)
