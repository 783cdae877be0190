"""Fits the polynomials of the math functions, and rewrites their `coefficients.py`.

    python -m tools.fit_polynomials

Each gets the lowest degree whose weighted error is within its tolerance. The fits are least
squares on Chebyshev nodes, which Lawson's reweighting then moves towards the minimax solution.
"""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import mpmath as mp
import numpy as np

Number: TypeAlias = mp.mpf
OUTPUT = Path(__file__).parents[1] / "schedules/common/functions/coefficients.py"

_ROUNDOFF = {"float32": 2.0**-24, "float64": 2.0**-53}
_DOUBLE = ("float64",)
_NODES, _REWEIGHTINGS, _MOST_TERMS = 90, 8, 40


@dataclass(frozen=True)
class Fit:
    """A function to approximate between `low` and `high`, in powers of x - `center`."""

    meaning: str
    function: Callable[[Number], Number]
    low: float
    high: float
    weight: Callable[[Number], Number] | None = None  # of the error; by default it is relative
    center: float = 0.0
    tolerance: float = 0.25  # in unit roundoffs
    dtypes: Sequence[str] = tuple(_ROUNDOFF)


def _of_square(function: Callable[[Number], Number]) -> Callable[[Number], Number]:
    return lambda z: function(mp.sqrt(z))


def _odd_tail(function: Callable[[Number], Number]) -> Callable[[Number], Number]:
    return _of_square(lambda x: (function(x) - x) / x**3)


def _erfcx_tail(t: Number) -> Number:
    u = (t + 1) / 2
    x = 3 * u / (1 - u)
    return ((1 + 2 * x) * mp.erfc(x) * mp.exp(x * x) - 1) / u


def _erfinv_ratio(w: Number) -> Number:
    """Returns erfinv(x) / x, where w = -log(1 - x^2)."""
    x = mp.sqrt(-mp.expm1(-w))
    log_erfc = -w - mp.log1p(x)
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_erfc, mp.sqrt(w) * 0.9) / x


def _erfinv_tail(low: float, high: float, center: float) -> Fit:
    return Fit(
        "erfinv(x) / (x sqrt(w)), in log(w)",
        lambda v: _erfinv_ratio(mp.exp(v)) / mp.exp(v / 2),
        low,
        high,
        center=center,
    )


def _stirling_tail(r: Number) -> Number:
    x = 1 / r
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def _hankel(order: int, r: Number) -> mp.mpc:
    """Returns P + iQ of Hankel's asymptotic form of the Bessel functions, at 1 / r."""
    x = 1 / r
    return mp.hankel1(order, x) * mp.sqrt(mp.pi * x / 2) / mp.expj(x - (2 * order + 1) * mp.pi / 4)


def _bessel_fits(n: int) -> dict[str, Fit]:
    def near(meaning: str, function: Callable[[Number], Number], end: int, center: int = 0) -> Fit:
        ratio = _of_square(lambda x: function(x) / x**n)
        weight = (lambda z: 1) if center else None  # a function with roots has an absolute error
        meaning = f"{meaning}{' / x' * n}, in x^2"
        return Fit(meaning, ratio, 0, end**2, weight, center, dtypes=_DOUBLE)

    def far(meaning: str, function: Callable[[Number], Number], start: int) -> Fit:
        scaled = lambda r: function(1 / r) / mp.sqrt(r)  # noqa: E731
        meaning = f"{meaning} sqrt(x), in 1 / x"
        return Fit(meaning, scaled, 0, 1 / start, center=0.5 / start, dtypes=_DOUBLE)

    def regular_k(x: Number) -> Number:
        return mp.besselk(n, x) + (-1) ** n * mp.log(x) * mp.besseli(n, x) - n / x

    def regular_y(x: Number) -> Number:
        return mp.bessely(n, x) - 2 / mp.pi * (mp.log(x) * mp.besselj(n, x) - n / x)

    p, q = _of_square(lambda r: _hankel(n, r).real), _of_square(lambda r: _hankel(n, r).imag / r)
    return {
        f"I{n}_NEAR": near(f"I{n}(x)", lambda x: mp.besseli(n, x), 8),
        f"I{n}_FAR": far(f"I{n}(x) exp(-x)", lambda x: mp.besseli(n, x) * mp.exp(-x), 8),
        f"K{n}_NEAR": near(f"K{n}(x) less its singular terms", regular_k, 1),
        f"K{n}_FAR": far(f"K{n}(x) exp(x)", lambda x: mp.besselk(n, x) * mp.exp(x), 1),
        f"J{n}_NEAR": near(f"J{n}(x)", lambda x: mp.besselj(n, x), 6, 18),
        f"Y{n}_NEAR": near(f"Y{n}(x) less its singular terms", regular_y, 6, 18),
        f"HANKEL_P{n}": Fit(f"P{n}(x), in 1 / x^2", p, 0, 1 / 36, dtypes=_DOUBLE),
        f"HANKEL_Q{n}": Fit(f"x Q{n}(x), in 1 / x^2", q, 0, 1 / 36, mp.sqrt, dtypes=_DOUBLE),
    }


_HALF_LN2, _LOG_RANGE = 0.3466, 0.02944  # the latter bounds s^2, for s = (m - 1) / (m + 1)
_ANGLE = 0.83**2  # a little beyond pi / 4, as the quadrant of a large angle may be off by one

# fmt: off
FITS = {
    "EXP": Fit("(exp(x) - 1 - x) / x^2", lambda x: (mp.expm1(x) - x) / x**2,
               -_HALF_LN2, _HALF_LN2, abs, tolerance=0.3),
    "EXP_SHORT": Fit("(exp(x) - 1) / x", lambda x: mp.expm1(x) / x, -_HALF_LN2, _HALF_LN2,
                     lambda x: abs(x) / mp.exp(x), tolerance=1.8, dtypes=["float32"]),
    "SINH": Fit("(sinh(x) - x) / x^3, in x^2", _odd_tail(mp.sinh), 0, 1, abs),
    "LOG": Fit("2 (atanh(s) - s) / s^3, in s^2", lambda z: 2 * _odd_tail(mp.atanh)(z),
               0, _LOG_RANGE, lambda z: z / 2),
    "LOG1P": Fit("(log1p(x) - x) / x^2", lambda x: (mp.log1p(x) - x) / x**2, 0, 1,
                 lambda x: x * x / mp.log1p(x), center=0.5, tolerance=0.6),
    "POW_LOG": Fit("2 (atanh(s) - s - s^3 / 3) / s^5, in s^2",
                   lambda z: 2 * (_odd_tail(mp.atanh)(z) - mp.mpf(1) / 3) / z,
                   0, _LOG_RANGE, lambda z: z * z / 2, tolerance=2**-13, dtypes=_DOUBLE),
    "POWF_LOG2": Fit("2 atanh(s) / (s log(2)), in s^2",
                     _of_square(lambda s: 2 * mp.atanh(s) / s / mp.ln2),
                     0, _LOG_RANGE, tolerance=2**19, dtypes=_DOUBLE),
    "POWF_EXP2": Fit("(2^x - 1) / x", lambda x: (2**x - 1) / x, -0.5, 0.5, abs,
                     tolerance=2**25, dtypes=_DOUBLE),
    "SIN": Fit("(sin(x) - x) / x^3, in x^2", _odd_tail(mp.sin), 0, _ANGLE, abs),
    "COS": Fit("(cos(x) - 1 + x^2 / 2) / x^4, in x^2",
               _of_square(lambda x: (mp.cos(x) - 1 + x * x / 2) / x**4),
               0, _ANGLE, lambda z: z * z),
    "ASIN": Fit("(asin(x) - x) / x^3, in x^2", _odd_tail(mp.asin), 0, 0.25, abs),
    "ATAN": Fit("(atan(x) - x) / x^3, in x^2", _odd_tail(mp.atan), 0, 1, abs, tolerance=0.35),
    "ERF": Fit("erf(x) / x - 1, in x^2", _of_square(lambda x: mp.erf(x) / x - 1), 0, 1,
               lambda z: 1),
    "LOG_ERFC": Fit("log(erfc(x))", lambda x: mp.log(mp.erfc(x)), 1, 6,
                    lambda x: mp.erfc(x) + 1e-6 * mp.exp(-3 * x), center=1, tolerance=0.4),
    "ERFCX": Fit("((1 + 2x) erfcx(x) - 1) / u, in 2u - 1, where u = x / (x + 3)", _erfcx_tail,
                 -1, 1, lambda t: (t + 1) / 2, tolerance=0.4),
    "ERFINV": Fit("erfinv(x) / x, in w = -log(1 - x^2)", _erfinv_ratio, 0, 6.25, center=3.125),
    "ERFINV_TAIL": _erfinv_tail(1.83, 3.61, 2.75),
    "ERFINV_FAR_TAIL": _erfinv_tail(3.6, 6.62, 5.125),
    "LGAMMA": Fit("lgamma(x + 2) / (x (x + 1))", lambda x: mp.loggamma(x + 2) / (x * (x + 1)),
                  -1, 1, dtypes=_DOUBLE),
    "STIRLING": Fit("x times the remainder of Stirling's formula, in 1 / x^2",
                    _of_square(_stirling_tail), 0, 1 / 9, mp.sqrt, dtypes=_DOUBLE),
    "DIGAMMA": Fit("(log(x) - 1 / 2x - digamma(x)) x^2, in 1 / x^2",
                   _of_square(lambda r: (-mp.log(r) - r / 2 - mp.digamma(1 / r)) / r**2),
                   0, 1 / 9, abs, dtypes=_DOUBLE),
    "TRIGAMMA": Fit("(trigamma(x) - 1 / x - 1 / 2x^2) x^3, in 1 / x^2",
                    _of_square(lambda r: (mp.psi(1, 1 / r) - r - r * r / 2) / r**3),
                    0, 1 / 9, abs, dtypes=_DOUBLE),
    **_bessel_fits(0),
    **_bessel_fits(1),
}
# fmt: on


def _least_squares(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the coefficients and the residuals of each degree, by Forsythe's recurrence."""
    zeros = np.full(_MOST_TERMS, mp.mpf(0))
    values, powers = x * 0 + 1, np.array([mp.mpf(1), *zeros[1:]])  # of an orthogonal polynomial
    last_values, last_powers, last_norm, total = x * 0, zeros, mp.mpf(1), zeros
    for terms in range(1, _MOST_TERMS):
        weighted = weights * values
        norm = mp.fdot(weighted, values)
        share = mp.fdot(weighted, y) / norm
        total, y = total + powers * share, y - values * share
        yield total[:terms], y
        a, b = mp.fdot(weighted, x * values) / norm, norm / last_norm
        values, last_values = (x - a) * values - last_values * b, values
        powers, last_powers = np.roll(powers, 1) - powers * a - last_powers * b, powers
        last_norm = norm
    raise ValueError("the fit does not converge")


def _coefficients(x: np.ndarray, y: np.ndarray, scale: np.ndarray, bound: float) -> np.ndarray:
    """Returns the shortest polynomial found whose error, times `scale`, is within `bound`."""
    weights = scale * scale
    best = next(c for c, rest in _least_squares(x, y, weights) if max(abs(rest * scale)) < bound)
    for _ in range(_REWEIGHTINGS):
        shorter, rest = next(islice(_least_squares(x, y, weights), len(best) - 2, None))
        errors = abs(rest * scale)
        if max(errors) < bound:
            return shorter
        if max(errors) > 3 * bound:
            break
        weights = weights * errors / max(errors)
    return best


def _source(name: str, fit: Fit) -> str:
    angles = [mp.pi * (n + 0.5) / _NODES for n in range(_NODES)]
    x = np.array([fit.low + (fit.high - fit.low) * (1 + mp.cos(a)) / 2 for a in angles])
    y = np.array([fit.function(node) for node in x])
    scale = np.array([mp.mpf(fit.weight(node)) for node in x]) if fit.weight else 1 / abs(y)
    fields = [f"center={fit.center}"] if fit.center else []
    for dtype in fit.dtypes:
        found = _coefficients(x - fit.center, y, scale, fit.tolerance * _ROUNDOFF[dtype])
        numbers = (str(np.dtype(dtype).type(float(c))) for c in found)
        fields.append(f"{dtype}=({', '.join(numbers)})")
    code = textwrap.fill(f"{name} = Polynomial({', '.join(fields)})", 100, subsequent_indent="    ")
    return f"# {fit.meaning}, from {fit.low:.4g} to {fit.high:.4g}\n{code}\n"


def main() -> None:
    mp.mp.dps = 50
    head = (
        '"""The polynomials of the math functions. `tools/fit_polynomials.py` writes this file."""'
        "\n\nfrom tessera_tvm.schedules.common.functions.real import Polynomial\n\n# fmt: off\n"
    )
    OUTPUT.write_text(head + "".join(_source(name, fit) for name, fit in FITS.items()))


if __name__ == "__main__":
    main()
