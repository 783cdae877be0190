"""The functions of C's math library that need no approximation."""

import math

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions import library
from tessera_tvm.schedules.common.functions.real import Real, Running, exact_product, patch, where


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


def _binade(x: Real) -> Real:
    """Rounds a normal number's magnitude down to a power of two."""
    return x.from_bits(x.bits & x.like(math.inf).bits)


def hypot(a: Real, b: Real) -> Real:
    """Scales both sides by a power of two, so that their squares stay in range."""
    a, b, of = abs(a), abs(b), a.format
    longer = a.at_least(b).at_least(of.smallest_normal).at_most(2.0 ** (of.bias - 1))
    scale = _binade(longer)
    inverse = a.from_bits(vec.subtract(a.like(2.0**of.bias).bits, scale.bits))
    x, y = a * inverse, b * inverse
    length = (x * x + y * y).sqrt() * scale
    return where(vec.either(a.equals(math.inf), b.equals(math.inf)), math.inf, length)


def _remainder(size: Real, divisor: Real) -> Real:
    """Returns the exact remainder of positive numbers whose quotient has a fraction bit."""
    quotient = (size / divisor).trunc()  # which is one too large if the division rounded up to it
    if size.e.fma:
        rest = size - quotient * divisor
    else:
        product, error = exact_product(quotient, divisor)
        rest = size - product - error
    return where(rest < 0, rest + divisor, rest)


def _long_remainder(size: Real, divisor: Real) -> Real:
    """Takes off the divisor times ever smaller powers of two. A lane that overflows gives NaN."""
    limit, rest = 2.0**size.format.fraction_bits, Running(size)
    quotient = Running(size / divisor)
    with size.e.loop_while(size.e.any_lane(quotient.now() >= limit)):
        scale = _binade((quotient.get() * (2 / limit)).at_least(1))
        rest.set(_remainder(rest.get(), (divisor * scale).rounded()))
        quotient.set(rest.get() / divisor)
    return _remainder(rest.get(), divisor)


def fmod(a: Real, b: Real) -> Real:
    """Returns the exact remainder. Operands at the ends of the range are left to the C library."""
    size, divisor = abs(a), abs(b)

    def long_division() -> Real:
        rest = _long_remainder(size, divisor)
        is_settled = vec.either(abs(rest) < math.inf, divisor.equals(0))
        return patch(tirx.Not(is_settled), rest, lambda: library.call("fmod", size, divisor))

    rest = _remainder(size, divisor)
    is_exact = vec.both(size / divisor < 2.0**a.format.fraction_bits, abs(rest) < math.inf)
    return patch(tirx.Not(is_exact), rest, long_division).times_sign_of(a)
