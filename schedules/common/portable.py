"""float64 math functions that give the same bits on every machine.

They use only operations that IEEE 754 defines, and replace libm under strict numerics.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector, like, select

_LN2 = (0.6931471803691238, 1.9082149292705877e-10)  # a sum, whose first term has 32 bits
# A sum whose first three terms have 24 bits each, so multiplying them by a quadrant count is exact.
_HALF_PI = (1.570796251296997, 7.549789415861596e-08, 5.390302529957765e-15, 3.2820035428735005e-22)
_LARGEST_ANGLE = 2.0**29
_EXPM1 = [1 / math.factorial(n) for n in range(1, 15)]


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluates a polynomial whose coefficients are listed from the constant term up."""
    total = like(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + like(coefficient, x)
    return total


def _minus_multiple(e: Emitter, x: Vector, count: Vector, pieces: Sequence[float]) -> Vector:
    for piece in pieces:
        x = e.keep(x - e.keep(count * like(piece, x)))
    return x


def _power_of_two(e: Emitter, exponent: Vector) -> Vector:
    biased = vec.reinterpret(e.keep(exponent + like(2.0**52 + 1023, exponent)), "uint64")
    return e.keep(vec.reinterpret(biased << like(52, biased), "float64"))


def exp(e: Emitter, x: Vector) -> Vector:
    x = e.keep(vec.smaller(like(710, x), e.keep(vec.larger(like(-746, x), x))))
    n = e.keep(tirx.nearbyint(x * like(1 / math.log(2), x)))
    rest, half = _minus_multiple(e, x, n, _LN2), e.keep(tirx.floor(n * like(0.5, x)))
    scaled = e.keep(e.keep(polynomial(rest, [1, *_EXPM1])) * _power_of_two(e, half))
    return e.keep(scaled * _power_of_two(e, e.keep(n - half)))


def expm1(e: Emitter, x: Vector) -> Vector:
    near, far = e.keep(polynomial(x, _EXPM1) * x), e.keep(exp(e, x) - like(1, x))
    return e.keep(select(tirx.abs(x) < like(0.35, x), near, far))


def log(e: Emitter, x: Vector) -> Vector:
    is_tiny = x < like(2.0**-1000, x)
    normal = e.keep(select(is_tiny, x * like(2.0**100, x), x))
    bits = vec.reinterpret(e.keep(normal * like(math.sqrt(0.125), x)), "uint64")
    biased = e.keep(vec.cast(vec.cast(bits >> like(52, bits), "int32"), "float64"))
    n = e.keep(biased - like(1021, x))
    m = e.keep(e.keep(normal * like(0.125, x)) * _power_of_two(e, e.keep(like(3, x) - n)))
    s = e.keep(tirx.Div(e.keep(m - like(1, x)), e.keep(m + like(1, x))))
    series = e.keep(polynomial(e.keep(s * s), [2 / (2 * k + 1) for k in range(12)]) * s)
    result = _minus_multiple(
        e, series, e.keep(select(is_tiny, like(100, x), like(0, x)) - n), _LN2[::-1]
    )
    result = e.keep(select(x < like(math.inf, x), result, x))
    below = select(vec.equal(x, 0), like(-math.inf, x), like(math.nan, x))
    return e.keep(select(x > like(0, x), result, below))


def log1p(e: Emitter, x: Vector) -> Vector:
    whole = e.keep(x + like(1, x))
    corrected = e.keep(log(e, whole) * e.keep(tirx.Div(x, e.keep(whole - like(1, x)))))
    return e.keep(select(vec.either(vec.equal(whole, 1), vec.equal(x, math.inf)), x, corrected))


def tanh(e: Emitter, x: Vector) -> Vector:
    t = expm1(e, e.keep(tirx.abs(x) * like(-2, x)))
    below = e.keep(tirx.Div(t, e.keep(t + like(2, x))))
    return e.keep(select(vec.equal(x, 0), x, select(x < like(0, x), below, below * like(-1, x))))


def _sine(e: Emitter, x: Vector, quarters: int) -> Vector:
    """Returns the sine of x plus some quarter turns, or NaN if x is too large to reduce."""
    n = e.keep(tirx.nearbyint(x * like(2 / math.pi, x)))
    rest, n = _minus_multiple(e, x, n, _HALF_PI), e.keep(n + like(quarters, x))
    square, terms = e.keep(rest * rest), [(-1) ** (k // 2) / math.factorial(k) for k in range(20)]
    sine = e.keep(polynomial(square, terms[1::2]) * rest)
    cosine = e.keep(polynomial(square, terms[::2]))
    quadrant = e.keep(n - e.keep(e.keep(tirx.floor(n * like(0.25, x))) * like(4, x)))
    value = e.keep(select(vec.either(vec.equal(quadrant, 0), vec.equal(quadrant, 2)), sine, cosine))
    value = e.keep(select(quadrant > like(1.5, x), value * like(-1, x), value))
    return e.keep(select(tirx.abs(x) < like(_LARGEST_ANGLE, x), value, math.nan))


def power(e: Emitter, base: Vector, exponent: Vector) -> Vector:
    size, half = e.keep(tirx.abs(base)), e.keep(exponent * like(0.5, base))
    result = exp(e, e.keep(exponent * log(e, size)))
    is_defined = vec.either(base > like(0, base), tirx.Not(tirx.isnan(exponent)))
    is_one = vec.either(vec.equal(exponent, 0), vec.both(vec.equal(size, 1), is_defined))
    result = e.keep(select(is_one, 1, result))
    is_whole = e.keep(vec.equal(tirx.floor(exponent), exponent))
    is_odd = vec.both(is_whole, tirx.Not(vec.equal(tirx.floor(half), half)))
    bits = vec.reinterpret(base, "int64")
    result = e.keep(select(vec.both(is_odd, bits < like(0, bits)), result * like(-1, base), result))
    is_negative = vec.both(base < like(0, base), size < like(math.inf, base))
    return e.keep(select(vec.both(is_negative, tirx.Not(is_whole)), math.nan, result))


def hypot(e: Emitter, a: Vector, b: Vector) -> Vector:
    a, b = e.keep(tirx.abs(a)), e.keep(tirx.abs(b))
    large = e.keep(vec.maximum(a, b))
    ratio = e.keep(select(vec.equal(large, 0), 0, tirx.Div(vec.smaller(a, b), large)))
    length = large * e.keep(tirx.sqrt(ratio * ratio + like(1, a)))
    return select(vec.either(vec.equal(a, math.inf), vec.equal(b, math.inf)), math.inf, length)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "pow": power,
    "hypot": hypot,
    "sin": lambda e, x: _sine(e, x, 0),
    "cos": lambda e, x: _sine(e, x, 1),
    "tan": lambda e, x: tirx.Div(_sine(e, x, 0), _sine(e, x, 1)),
}
