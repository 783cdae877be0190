"""The logarithm of the gamma function and its first two derivatives, in float64."""

import math

from tessera_tvm.schedules.common.functions.coefficients import DIGAMMA, LGAMMA, STIRLING, TRIGAMMA
from tessera_tvm.schedules.common.functions.logarithm import log
from tessera_tvm.schedules.common.functions.real import Real, patch, where
from tessera_tvm.schedules.common.functions.trigonometric import sin_and_cos_of_half_turns

_ASYMPTOTIC = 3  # from here on, the fitted remainders of the asymptotic series are exact


def lgamma(x: Real) -> Real:
    size = abs(x)
    logarithm, inverse = log(size), 1 / size
    remainder = inverse * STIRLING(inverse * inverse) + (math.log(math.tau) - 1) / 2
    far = (size - 0.5) * (logarithm - 1) + remainder
    is_small = size < 1  # then lgamma(x) = lgamma(x + 1) - log(x)
    above_one, above_two = where(is_small, size, size - 1), where(is_small, size - 1, size - 2)
    near = above_one * above_two * LGAMMA(above_two) + where(is_small, -logarithm, 0)
    value = where(size < _ASYMPTOTIC, near, far)

    def reflected() -> Real:
        sine = abs(sin_and_cos_of_half_turns(size)[0])
        result = -log(sine * (1 / math.pi)) - logarithm - value
        return where(size.trunc().equals(size), math.inf, where(size < 2.0**-60, value, result))

    return patch(x < 0, value, reflected)


def digamma(x: Real) -> Real:
    y = where(x < 0, 1 - x, x)
    is_small = y < _ASYMPTOTIC
    far = where(is_small, y + 3, y)
    inverse = 1 / far
    value = log(far) - inverse * (inverse * DIGAMMA(inverse * inverse) + 0.5)
    steps = ((y * 3 + 6) * y + 2) / (y * (y + 1) * (y + 2))  # 1 / y + 1 / (y + 1) + 1 / (y + 2)
    value = where(is_small, value - steps, value)

    def reflected() -> Real:
        sine, cosine = sin_and_cos_of_half_turns(x)
        return where(x.trunc().equals(x), math.nan, value - cosine * math.pi / sine)

    return patch(x < 0, value, reflected)


def positive_trigamma(x: Real) -> Real:
    is_small = x < _ASYMPTOTIC
    inverse = 1 / where(is_small, x + 3, x)
    square = inverse * inverse
    value = square * (inverse * TRIGAMMA(square) + 0.5) + inverse
    first, second, third = x * x, (x + 1) * (x + 1), (x + 2) * (x + 2)
    steps = (first * (second + third) + second * third) / (first * second * third)
    return where(is_small, value + steps, value)
