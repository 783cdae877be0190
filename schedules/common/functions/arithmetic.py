"""The functions of C's math library that need no approximation."""

import math

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions import library
from tessera_tvm.schedules.common.functions.real import Real, patch, where


def copysign(magnitude: Real, sign: Real) -> Real:
    return abs(magnitude).times_sign_of(sign)


def round_half_away(x: Real) -> Real:
    almost_half = 0.5 - 2.0 ** -(x.format.precision + 1)
    return (abs(x) + almost_half).trunc().times_sign_of(x)


def nextafter(x: Real, toward: Real) -> Real:
    one = vec.like(1, x.bits)
    grows = vec.equal(x < toward, x > 0)
    moved = x.from_bits(vec.select(grows, vec.add(x.bits, one), vec.subtract(x.bits, one)))
    moved = where(x.equals(0), x.from_bits(toward.sign_bit | one), moved)
    unmoved = where(x.equals(toward), toward, math.nan)
    return where(vec.either(x < toward, x > toward), moved, unmoved)


def hypot(a: Real, b: Real) -> Real:
    """Scales both sides by a power of two, so that their squares stay in range."""
    a, b, of = abs(a), abs(b), a.format
    longer = a.at_least(b).at_least(of.smallest_normal).at_most(2.0 ** (of.bias - 1))
    scale = a.from_bits(longer.bits & a.like(math.inf).bits)
    inverse = a.from_bits(vec.subtract(a.like(2.0**of.bias).bits, scale.bits))
    x, y = a * inverse, b * inverse
    length = (x * x + y * y).sqrt() * scale
    return where(vec.either(a.equals(math.inf), b.equals(math.inf)), math.inf, length)


def fmod(a: Real, b: Real) -> Real:
    """Returns the exact remainder. A quotient too large to be exact is left to the C library."""
    size, divisor, of = abs(a), abs(b), a.format
    quotient = (size / divisor).trunc()  # which is one too large if the division rounded up to it
    is_exact = vec.both(quotient < 2.0**of.fraction_bits, divisor < math.inf)
    if a.e.fma:
        rest = size - quotient * divisor
    elif a.dtype == "float32":
        rest = (size.to("float64") - quotient.to("float64") * divisor.to("float64")).to(a.dtype)
    else:
        return library.call("fmod", a, b)
    rest = where(rest < 0, rest + divisor, rest).times_sign_of(a)
    return patch(tirx.Not(is_exact), rest, lambda: library.call("fmod", a, b))
