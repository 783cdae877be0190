"""Math functions on float32 and float64 vectors.

They are built from operations that IEEE 754 defines, with or without FMA, so strict numerics use
the same code. docs/numerics.md lists their error bounds. Every argument must be a result of
`Emitter.keep`.
"""

from collections.abc import Callable
from functools import partial

from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.functions import (
    activations,
    arithmetic,
    bessel,
    error_function,
    exponential,
    gamma,
    library,
    logarithm,
    orthogonal,
    power,
    trigonometric,
    zeta,
)
from tessera_tvm.schedules.common.functions.incomplete_gamma import incomplete_gamma
from tessera_tvm.schedules.common.functions.library import HARDWARE_EXP2, ROUNDED
from tessera_tvm.schedules.common.functions.real import Real
from tessera_tvm.schedules.common.vector import Vector

__all__ = [
    "HARDWARE_EXP2",
    "ROUNDED",
    "constant_power",
    "erf",
    "exp",
    "exp_of_negative",
    "libm",
    "sigmoid",
    "tanh",
]

Function = Callable[..., Real]

_MULTIPLIED = range(-64, 65)


def _in_float64(function: Function) -> Function:
    return lambda *xs: function(*(x.to("float64") for x in xs)).to(xs[0].dtype)


# The functions that C's math library also has.
_STANDARD: dict[str, Function] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "pow": power.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "copysign": arithmetic.copysign,
    "fmod": arithmetic.fmod,
    "hypot": arithmetic.hypot,
    "nextafter": arithmetic.nextafter,
    "round": arithmetic.round_half_away,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "lgamma": _in_float64(gamma.lgamma),
    **{f"j{n}": _in_float64(partial(bessel.first_kind, n)) for n in (0, 1)},
    **{f"y{n}": _in_float64(partial(bessel.second_kind, n)) for n in (0, 1)},
}

_FUNCTIONS: dict[str, Function] = {
    **_STANDARD,
    "sigmoid": exponential.sigmoid,
    "gelu": activations.gelu,
    "gelu_tanh": activations.gelu_tanh,
    "silu": activations.silu,
    "softplus": activations.softplus,
    "mish": activations.mish,
    "erfcx": error_function.erfcx,
    "erfinv": error_function.erfinv,
    "log_ndtr": error_function.log_ndtr,
    "ndtri": error_function.ndtri,
    "digamma": _in_float64(gamma.digamma),
    "positive_trigamma": _in_float64(gamma.positive_trigamma),
    "igamma": _in_float64(partial(incomplete_gamma, upper=False)),
    "igammac": _in_float64(partial(incomplete_gamma, upper=True)),
    "zeta": _in_float64(zeta.zeta),
    **orthogonal.POLYNOMIALS,
    **{
        f"{letter}{n}{suffix}": _in_float64(partial(function, n, scaled=bool(suffix)))
        for letter, function in (
            ("i", bessel.modified_first_kind),
            ("k", bessel.modified_second_kind),
        )
        for n in (0, 1)
        for suffix in ("", "e")
    },
}


def _prefers_library(function: str, x: Real) -> bool:
    """A GPU's lanes are scalars, so its library is as fast, except for a few short functions."""
    is_short = x.dtype == "float32" and function in ("exp", "tanh", "erf")
    return x.e.simt and not x.e.strict and function in _STANDARD and not is_short


def libm(e: Emitter, function: str, *operands: Vector) -> Vector:
    """Applies a math function by its name. An unknown one is called in C's library, by lanes."""
    count = max(map(ix.lane_count, operands))
    reals = [Real(e, vec.splat(x, count)) for x in operands]
    if function not in _FUNCTIONS or _prefers_library(function, reals[0]):
        return library.call(function, *reals).vector
    return _FUNCTIONS[function](*reals).vector


def exp(e: Emitter, x: Vector) -> Vector:
    return libm(e, "exp", x)


def exp_of_negative(e: Emitter, x: Vector) -> Vector:
    """Returns exp(x) for x <= 0 or NaN. It is cheaper than `exp`, and flushes subnormals to 0."""
    return exponential.quick_exp(Real(e, x)).vector


def sigmoid(e: Emitter, x: Vector) -> Vector:
    return libm(e, "sigmoid", x)


def tanh(e: Emitter, x: Vector) -> Vector:
    return libm(e, "tanh", x)


def erf(e: Emitter, x: Vector) -> Vector:
    return libm(e, "erf", x)


def constant_power(e: Emitter, base: Vector, exponent: float) -> Vector:
    """Returns base ** exponent, by multiplication where that is as accurate and faster."""
    if exponent in _MULTIPLIED and vec.element(base) == "float32" and (e.strict or not e.simt):
        return power.whole_power(Real(e, base), int(exponent)).vector
    return libm(e, "pow", base, e.register(vec.like(exponent, base)).get())
