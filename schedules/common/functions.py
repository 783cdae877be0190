"""Transcendental functions on vectors.

float32 uses polynomials (weighted minimax fits over the stated ranges); `exp`, `erf`, `tanh` and
`sigmoid` are within 4 ULP everywhere, and right at NaN and the infinities. float64 calls libm.
Every argument must be a result of `Emitter.keep`.
"""

import math

from tvm import tirx

from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.portable import FUNCTIONS, polynomial
from tessera_tvm.schedules.common.vector import Vector

# Coefficients, from the constant term up.
# exp(r) for |r| <= ln(2) / 2, to 3e-9 and to 9e-8.
_EXP = (1.0, 1.0, 0.499999934, 0.166665201, 0.0416683942, 0.00836878042, 0.00138144668)
_EXP_SHORT = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983901, 0.0082902294)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625.
_TANH = (-0.333332839, 0.133314913, -0.0537434981, 0.0206505872, -0.00571704495)
# erf(x) / x - 1 in x^2, for |x| <= 1.
_ERF = (0.128379166, -0.376126271, 0.112836002, -0.0268544447, 0.00518953546, -0.000802084232,
        7.88912301e-05)  # fmt: skip
# log(erfc(x)) for 1 <= x <= 4.
_LOG_ERFC = (-0.000353719309, -1.12704004, -0.638225676, -0.10303737, 0.0218053189,
             -0.00293960745, 0.000185574025)  # fmt: skip
# log2 of the normal distribution's upper tail for 0 <= x <= 6. It keeps falling beyond.
_LOG2_TAIL = (-0.999999889, -1.15111046, -0.459164185, -0.052635404, 0.00727499206,
              -0.000306999258, -0.000112513862, 2.3215911e-05, -1.43322523e-06)  # fmt: skip

HARDWARE_EXP2 = "hardware_exp2"
ROUNDED = "rounded"  # on a GPU, marks a multiplication that must not become part of an FMA

_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_ROUND = 1.5 * 2**23  # adding it rounds to an integer, which the low bits then hold


def libm(e: Emitter, function: str, *operands: Vector) -> Vector:
    """Calls a function of C's math library on each lane, or its portable version if strict."""
    dtype, count = vec.element(operands[0]), max(map(ix.lane_count, operands))
    if e.strict and function in FUNCTIONS:
        wide = (e.register(vec.cast(vec.splat(x, count), "float64")).get() for x in operands)
        return vec.cast(FUNCTIONS[function](e, *wide), dtype)
    name = function + ("f" if dtype == "float32" else "")
    if count == 1 or e.simt:
        return tirx.call_pure_extern(vec.with_lanes(dtype, count), name, *operands)
    arrays = [e.local("lanes", dtype, count) for _ in operands]
    for array, operand in zip(arrays, operands, strict=True):
        e.put(array, ix.Lanes(0, count), operand)
    with e.range(count, "lane") as lane:
        scalars = [e.get(array, lane) for array in arrays]
        e.put(arrays[0], lane, tirx.call_pure_extern(dtype, name, *scalars))
    return e.get(arrays[0], ix.Lanes(0, count))


def _double(x: Vector) -> bool:
    return vec.element(x) == "float64"


def _power_of_two(biased: Vector) -> Vector:
    """Returns 2 ** (n - 127), where n is in the low nine bits of `biased`."""
    return vec.reinterpret(biased << vec.like(23, biased), "float32")


def _with_sign_of(x: Vector, magnitude: Vector) -> Vector:
    bits = vec.reinterpret(x, "uint32")
    sign = bits & vec.like(1 << 31, bits)
    return vec.reinterpret(vec.reinterpret(magnitude, "uint32") | sign, "float32")


def exp(e: Emitter, x: Vector) -> Vector:
    if _double(x):
        return libm(e, "exp", x)
    x = e.keep(vec.smaller(vec.like(89, x), vec.larger(vec.like(-104, x), x)))
    shifted = e.keep(x * (1 / _LN2) + (_ROUND + 256))
    n = e.keep(shifted - (_ROUND + 256))
    r = e.keep(n * (_LN2_HIGH - _LN2) + e.keep(n * -_LN2_HIGH + x))
    # Scaling in two halves rounds into the subnormals, and overflows, as the true value does.
    bits = vec.reinterpret(shifted, "uint32")
    biased = e.keep((bits & vec.like(511, bits)) - vec.like(2, bits))
    half = e.keep(biased >> vec.like(1, bits))
    return e.keep(polynomial(r, _EXP) * _power_of_two(half)) * _power_of_two(biased - half)


def exp_of_negative(e: Emitter, x: Vector) -> Vector:
    """Returns exp(x) for x <= 0 or NaN. It is cheaper than `exp`, and flushes subnormals to 0."""
    if _double(x):
        return libm(e, "exp", x)
    if e.simt and not e.strict:
        return _exp2_of_negative(e, x * (1 / _LN2))
    x = e.keep(vec.larger(vec.like(-88, x), x))
    shifted = e.keep(x * (1 / _LN2) + (_ROUND + 127))
    r = e.keep(e.keep(shifted - (_ROUND + 127)) * -_LN2 + x)
    return polynomial(r, _EXP_SHORT) * _power_of_two(vec.reinterpret(shifted, "uint32"))


def _exp2_of_negative(e: Emitter, x: Vector) -> Vector:
    if e.simt and not e.strict:
        return tirx.call_pure_extern(str(x.ty), HARDWARE_EXP2, x)
    x = e.keep(vec.larger(vec.like(-127, x), x))
    shifted = e.keep(x + (_ROUND + 127))
    fraction = e.keep(x - e.keep(shifted - (_ROUND + 127)))
    coefficients = [c * _LN2**n for n, c in enumerate(_EXP_SHORT)]
    return polynomial(fraction, coefficients) * _power_of_two(vec.reinterpret(shifted, "uint32"))


def _logistic(x: Vector, decay: Vector) -> Vector:
    """Returns the sigmoid of x, given `decay` = exp(-|x|), which cannot overflow."""
    one = vec.like(1, x)
    return vec.select(x < vec.like(0, x), decay, one) / (one + decay)


def _minus_abs(e: Emitter, x: Vector) -> Vector:
    return e.keep(tirx.abs(x) * vec.like(-1, x))


def sigmoid(e: Emitter, x: Vector) -> Vector:
    return _logistic(x, e.keep(exp(e, _minus_abs(e, x))))


def tanh(e: Emitter, x: Vector) -> Vector:
    if _double(x):
        return libm(e, "tanh", x)
    size, square = e.keep(tirx.abs(x)), e.keep(x * x)
    near = e.keep(polynomial(square, _TANH) * square) * size + size
    decay = e.keep(exp_of_negative(e, e.keep(size * -2.0)))
    far = vec.like(1, x) - e.keep((decay + decay) / (decay + 1.0))
    return _with_sign_of(x, vec.select(size < 0.625, near, far))


def erf(e: Emitter, x: Vector) -> Vector:
    if _double(x):
        return libm(e, "erf", x)
    size = e.keep(vec.smaller(vec.like(4, x), e.keep(tirx.abs(x))))
    near = polynomial(e.keep(size * size), _ERF) * size + size
    far = vec.like(1, x) - e.keep(exp_of_negative(e, e.keep(polynomial(size, _LOG_ERFC))))
    return _with_sign_of(x, vec.select(size < 1.0, near, far))


def gelu(e: Emitter, x: Vector) -> Vector:
    if _double(x):
        return x * vec.like(0.5, x) * libm(e, "erfc", x * vec.like(-math.sqrt(0.5), x))
    tail = e.keep(_exp2_of_negative(e, e.keep(polynomial(e.keep(tirx.abs(x)), _LOG2_TAIL))))
    return x * vec.select(x < 0.0, tail, vec.like(1, x) - tail)


def _gate(e: Emitter, x: Vector, gate: Vector) -> Vector:
    return x * _logistic(gate, e.keep(exp_of_negative(e, _minus_abs(e, gate))))


def silu(e: Emitter, x: Vector) -> Vector:
    return _gate(e, x, x)


def gelu_tanh(e: Emitter, x: Vector) -> Vector:
    """Uses the identity that (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    slope = 2 * math.sqrt(2 / math.pi)
    return _gate(e, x, e.keep(x * polynomial(e.keep(x * x), (slope, slope * 0.044715))))
