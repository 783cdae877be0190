"""The regularized incomplete gamma functions P(a, x) and Q(a, x) = 1 - P(a, x), in float64."""

import math
from functools import reduce

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions.error_function import erfc
from tessera_tvm.schedules.common.functions.exponential import exp
from tessera_tvm.schedules.common.functions.gamma import lgamma
from tessera_tvm.schedules.common.functions.logarithm import log
from tessera_tvm.schedules.common.functions.real import Real, Running, patch, where

_CONVERGED = 2.0**-51
_LARGE = 1e6  # the loops take about 8 sqrt(a) steps; from here on an approximation is as exact


def _series(a: Real, x: Real) -> Real:
    """Sums x**n / ((a + 1) ... (a + n)), for x < a + 1. A converged lane stays as it is."""
    divisor, term, total = Running(a), Running(a.like(1)), Running(a.like(1))
    with a.e.loop_while(a.e.any_lane(term.now() > _CONVERGED)):
        divisor.set(divisor.get() + 1)
        term.set(where(term.get() > _CONVERGED, term.get() * x / divisor.get(), 0))
        total.set(total.get() + term.get())
    return total.get()


def _continued_fraction(a: Real, x: Real) -> Real:
    """Evaluates Legendre's continued fraction by Lentz's method, for x >= a + 1."""
    start = x + 1 - a
    n, upper, lower = Running(a.like(0)), Running(a.like(math.inf)), Running(1 / start)
    value, change = Running(1 / start), Running(a.like(1))
    with a.e.loop_while(a.e.any_lane(change.now() > _CONVERGED)):
        n.set(n.get() + 1)
        numerator, denominator = (n.get() * (a - n.get())).rounded(), start + n.get() * 2
        lower.set(1 / (numerator * lower.get() + denominator))
        upper.set(denominator + numerator / upper.get())
        factor = where(change.get() > _CONVERGED, upper.get() * lower.get(), 1)
        value.set(value.get() * factor)
        change.set(abs(factor - 1))
    return value.get()


def incomplete_gamma(a: Real, x: Real, *, upper: bool) -> Real:
    """Returns Q if `upper`, and else P."""
    is_usual, is_near = reduce(vec.both, [a > 0, a < _LARGE, x > 0, x < math.inf]), x < a + 1
    uses_series, uses_fraction = vec.both(is_usual, is_near), vec.both(is_usual, x >= a + 1)
    front = exp(a * log(x) - x - lgamma(a + 1))
    p = front * _series(where(uses_series, a, 1), where(uses_series, x, 0))
    q = front * a * _continued_fraction(where(uses_fraction, a, 1), where(uses_fraction, x, 2))
    value = where(is_near, 1 - p, q) if upper else where(is_near, p, 1 - q)

    def by_wilson_and_hilferty() -> Real:
        """The cube root of a gamma variable is nearly normal."""
        deviation = (exp(log(x / a) / 3) - 1 + 1 / (a * 9)) * (a * 4.5).sqrt()
        return erfc(deviation if upper else -deviation) * 0.5

    value = patch(a >= _LARGE, value, by_wilson_and_hilferty)
    is_none = vec.either(x.equals(0), a.equals(math.inf))
    is_all = vec.either(a.equals(0), x.equals(math.inf))
    value = where(is_none, float(upper), where(is_all, float(not upper), value))
    is_corner = reduce(vec.both, [a.equals(x), is_none, is_all])
    return where(vec.both(a >= 0, x >= 0), where(is_corner, math.nan, value), math.nan)
