"""Orthogonal polynomials, by their three-term recurrences. Each lane has its own degree."""

from collections.abc import Callable
from dataclasses import dataclass

from tessera_tvm.schedules.common.functions.real import Real, Running, where


@dataclass(frozen=True)
class Recurrence:
    """A family of polynomials whose member of degree 0 is 1."""

    first: Callable[[Real], Real]  # the member of degree 1
    step: Callable[[Real, Real, Real, Real], Real]  # P[k + 1] from x, k, P[k] and P[k - 1]

    def __call__(self, x: Real, degree: Real) -> Real:
        """Evaluates the member of a whole `degree`. A negative degree gives 0."""
        k, low, high = Running(x.like(0)), Running(x.like(1)), Running(self.first(x))
        with x.e.loop_while(x.e.any_lane(k.now() < degree)):
            low_now, high_now, following = low.get(), high.get(), k.get() + 1
            low.set(where(k.get() < degree, high_now, low_now))
            high.set(self.step(x, following, high_now, low_now))
            k.set(following)
        return where(degree < 0, 0, low.get())


def _chebyshev(first: Callable[[Real], Real]) -> Recurrence:
    return Recurrence(first, lambda x, k, p, q: 2 * x * p - q)


POLYNOMIALS = {
    "chebyshev_t": _chebyshev(lambda x: x),
    "chebyshev_u": _chebyshev(lambda x: 2 * x),
    "chebyshev_v": _chebyshev(lambda x: 2 * x - 1),
    "chebyshev_w": _chebyshev(lambda x: 2 * x + 1),
    "hermite_h": Recurrence(lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_he": Recurrence(lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_l": Recurrence(
        lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "legendre_p": Recurrence(
        lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
