"""The Hurwitz zeta function, in float64."""

import math

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.functions.power import power
from tessera_tvm.schedules.common.functions.real import Real, Running, patch, where

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_TERMS = 12  # after this many explicit terms, the asymptotic series is exact in float64


def _hurwitz(s: Real, q: Real) -> Real:
    """Sums (q + n) ** -s over all n >= 0 by the Euler-Maclaurin formula, for a positive q."""
    inverse = 1 / (q + _TERMS)
    tail, factor = (q + _TERMS) / (s - 1) + 0.5, s * inverse
    for k, number in enumerate(_BERNOULLI, 1):
        tail = factor * (number / math.factorial(2 * k)) + tail
        factor = (factor * ((s + (2 * k - 1)) * (s + 2 * k)) * (inverse * inverse)).rounded()
    # The smallest term comes first. It is weighted to stand for all those beyond it.
    count, weight, total = Running(q.like(_TERMS)), Running(tail), Running(q.like(0))
    with q.e.range(_TERMS + 1, "term"):
        value = power(q + count.get(), -s)
        total.set(total.get() + where(value.equals(0), 0, value * weight.get()))
        count.set(count.get() - 1)
        weight.set(q.like(1))
    return total.get()


def zeta(s: Real, q: Real) -> Real:
    part = q - q.kept(tirx.floor(q.vector))
    ahead = _hurwitz(s, where(q > 0, q, part))

    def with_negative_terms() -> Real:
        """The terms with a negative base are the difference of two more such sums."""
        behind, half = _hurwitz(s, 1 - part) - _hurwitz(s, 1 - q), s * 0.5
        total = ahead + where(half.trunc().equals(half), behind, -behind)
        return where(q.trunc().equals(q), math.inf, where(s.trunc().equals(s), total, math.nan))

    value = patch(vec.either(q < 0, q.equals(0)), ahead, with_negative_terms)
    return where(s.equals(1), math.inf, where(s < 1, math.nan, value))
