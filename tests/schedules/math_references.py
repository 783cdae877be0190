"""Higher-precision definitions of the math functions, and the bounds that the manual states."""

import re
from pathlib import Path

import mpmath as mp
import numpy as np
import torch
from scipy import special


def _sigmoid(x):
    return np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-np.abs(x)))


def _by_torch(function):
    return lambda x: function(torch.tensor(x)).numpy()


# These take long doubles.
ELEMENTARY = {
    **{name: getattr(np, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log10"]},
    **{name: getattr(np, name) for name in ["log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sinh", "cosh", "tanh"]},
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
BINARY = {
    "pow": np.power,
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "fmod": np.fmod,
    "copysign": np.copysign,
    "nextafter": np.nextafter,
}


def _bessel(n):
    def limit(function):
        return lambda x: np.where(x > 1e15, 0, function(n, x))

    def odd(function):
        return lambda x: np.copysign(function(x), x) if n else function(x)

    def first_kind(x):
        return limit(special.jv)(np.abs(x)) * np.copysign(1, x) ** n

    def near_zero_too(function):
        return lambda x: function(np.where(x == 5e-324, 1e-323, x))

    i, ie, k, ke = (getattr(special, name.format(n)) for name in ("i{}", "i{}e", "k{}", "k{}e"))
    return {
        f"j{n}": (first_kind, lambda x: mp.besselj(n, x)),
        f"y{n}": (limit(special.yn), lambda x: mp.bessely(n, x)),
        f"i{n}": (odd(i), lambda x: mp.besseli(n, x)),
        f"i{n}e": (odd(ie), lambda x: mp.besseli(n, x) / mp.exp(abs(x))),
        f"k{n}": (near_zero_too(k), lambda x: mp.besselk(n, x)),
        f"k{n}e": (near_zero_too(ke), lambda x: mp.besselk(n, x) * mp.exp(x)),
    }


def _ndtri(p):
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), special.ndtri(float(p)))


def _log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


# Each has a definition on float64 arrays, and a slow one that is exact enough to judge float64.
SPECIAL = {
    "erf": (special.erf, mp.erf),
    "erfc": (_by_torch(torch.erfc), mp.erfc),
    "erfcx": (special.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x)),
    "erfinv": (_by_torch(torch.erfinv), mp.erfinv),
    "ndtri": (special.ndtri, _ndtri),
    "log_ndtr": (special.log_ndtr, _log_ndtr),
    "lgamma": (_by_torch(torch.lgamma), lambda x: mp.loggamma(x).real),
    "digamma": (_by_torch(torch.digamma), mp.digamma),
    **_bessel(0),
    **_bessel(1),
}


def documented_bounds(dtype):
    """Reads each function's bound in ULP from the manual."""
    page = (Path(__file__).parents[2] / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| (`.*) \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    column = 1 if dtype == "float32" else 2
    return {name: float(row[column]) for row in rows for name in re.findall(r"`(\w+)`", row[0])}
