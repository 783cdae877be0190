"""Defines what each elementwise operator computes, on values in registers."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, is_float
from tessera_tvm.schedules.common import casts, functions
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector


def _floating(x: Vector) -> bool:
    return is_float(vec.element(x))


def _signed(x: Vector) -> bool:
    return not vec.element(x).startswith("u")


def _negative(x: Vector) -> Vector:
    return x * vec.like(-1, x) if _floating(x) else vec.subtract(vec.like(0, x), x)


def _abs(x: Vector) -> Vector:
    return tirx.abs(x) if _floating(x) else vec.select(x < vec.like(0, x), _negative(x), x)


def _sign(x: Vector) -> Vector:
    zero = vec.like(0, x)
    below = vec.select(x < zero, -1, x) if _signed(x) else x
    return vec.select(x > zero, 1, below)


def _divide_integers(e: Emitter, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Returns the truncated quotient and the remainder, without dividing by 0 or -1, which trap."""
    flips = vec.equal(b, -1) if _signed(b) else vec.equal(b, 0)
    safe = e.keep(vec.select(vec.either(vec.equal(b, 0), flips), 1, b))
    return e.keep(vec.select(flips, _negative(a), tirx.Div(a, safe))), e.keep(tirx.Mod(a, safe))


def _divide(e: Emitter, a: Vector, b: Vector) -> Vector:
    return tirx.Div(a, b) if _floating(a) else _divide_integers(e, a, b)[0]


def _mod(e: Emitter, a: Vector, b: Vector) -> Vector:
    return e.keep(functions.libm(e, "fmod", a, b) if _floating(a) else _divide_integers(e, a, b)[1])


def _floor_differs(remainder: Vector, b: Vector) -> Vector:
    zero = vec.like(0, b)
    opposite = tirx.Not(vec.equal(remainder < zero, b < zero))
    return vec.both(tirx.Not(vec.equal(remainder, 0)), opposite)


def _floor_mod(e: Emitter, a: Vector, b: Vector) -> Vector:
    remainder = _mod(e, a, b)
    return vec.select(_floor_differs(remainder, b), vec.add(remainder, b), remainder)


def _floor_divide(e: Emitter, a: Vector, b: Vector) -> Vector:
    remainder = _mod(e, a, b)
    quotient = e.keep(_divide(e, a - remainder if _floating(a) else a, b))
    quotient = e.keep(vec.select(_floor_differs(remainder, b), quotient - vec.like(1, a), quotient))
    if not _floating(a):
        return quotient
    return vec.select(vec.equal(b, 0), tirx.Div(a, b), tirx.nearbyint(quotient))


def _power(e: Emitter, base: Vector, exponent: Vector) -> Vector:
    if _floating(base):
        return functions.libm(e, "pow", base, exponent)
    one = vec.like(1, base)
    result, square, bits = e.register(one), e.register(base), e.register(exponent)
    with e.range(8 * numpy_dtype(vec.element(base)).itemsize, "bit"):
        product = vec.multiply(result.get(), square.get())
        result.set(vec.select(vec.equal(bits.get() & one, 0), result.get(), product))
        square.set(vec.multiply(square.get(), square.get()))
        bits.set(bits.get() >> one)
    fraction = vec.both(exponent < vec.like(0, base), tirx.Not(vec.equal(_abs(base), 1)))
    return vec.select(fraction, 0, result.get())


def _shift(a: Vector, b: Vector, left: bool) -> Vector:
    """Shifts bits. A count that is negative, or at least the width, shifts every bit out."""
    width = 8 * numpy_dtype(vec.element(a)).itemsize
    fits = vec.both(b >= vec.like(0, b), b < vec.like(width, b))
    count = vec.select(fits, b, width - 1)
    if left:
        return vec.select(fits, a << count, 0)
    return a >> count if _signed(a) else vec.select(fits, a >> count, 0)


def _on_floats(function: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
    return lambda x: function(x) if _floating(x) else x


def _magnitude_is(compare: Callable[..., Vector]) -> Callable[[Vector], Vector]:
    def test(x: Vector) -> Vector:
        x = x if _floating(x) else casts.convert(x, "float32")
        return compare(tirx.abs(x), vec.like(float("inf"), x))

    return test


def _logical(combine: Callable[..., Vector]) -> Callable[..., Vector]:
    return lambda *xs: combine(*(casts.convert(x, "bool") for x in xs))


def _differ(a: Vector, b: Vector) -> Vector:
    return tirx.Not(vec.equal(a, b))


def _bitwise(
    on_bits: Callable[..., Vector], on_bools: Callable[..., Vector]
) -> Callable[..., Vector]:
    return lambda *xs: (on_bools if vec.element(xs[0]) == "bool" else on_bits)(*xs)


_EXPRESSIONS: dict[str, Callable[..., Vector]] = {
    "add": vec.add,
    "subtract": vec.subtract,
    "multiply": vec.multiply,
    "negative": _negative,
    "abs": _abs,
    "sign": _sign,
    "maximum": vec.maximum,
    "minimum": vec.minimum,
    "nn.relu": lambda x: vec.larger(vec.like(0, x), x),
    "sqrt": tirx.sqrt,
    "rsqrt": lambda x: tirx.Div(vec.like(1, x), tirx.sqrt(x)),
    "floor": _on_floats(tirx.floor),
    "ceil": _on_floats(tirx.ceil),
    "trunc": _on_floats(tirx.trunc),
    "round": _on_floats(tirx.nearbyint),
    "isnan": lambda x: tirx.isnan(x if _floating(x) else casts.convert(x, "float32")),
    "isinf": _magnitude_is(vec.equal),
    "isfinite": _magnitude_is(operator.lt),
    "equal": vec.equal,
    "not_equal": _differ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "logical_and": _logical(vec.both),
    "logical_or": _logical(vec.either),
    "logical_xor": _logical(_differ),
    "logical_not": _logical(tirx.Not),
    "bitwise_and": _bitwise(operator.and_, vec.both),
    "bitwise_or": _bitwise(operator.or_, vec.either),
    "bitwise_xor": _bitwise(operator.xor, _differ),
    "bitwise_not": _bitwise(operator.invert, tirx.Not),
    "left_shift": partial(_shift, left=True),
    "right_shift": partial(_shift, left=False),
    "where": vec.select,
}

# These emit statements, so they take the emitter before their operands.
_ROUTINES: dict[str, Callable[..., Vector]] = {
    "divide": _divide,
    "mod": _mod,
    "floor_divide": _floor_divide,
    "floor_mod": _floor_mod,
    "power": _power,
}

_MATH = {"exp", "log", "erf", "sigmoid", "nn.gelu", "nn.gelu_tanh", "nn.silu"}
_MATH |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
_MATH |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}

OPERATORS = frozenset(
    {*_ROUTINES, *_MATH, *_EXPRESSIONS, "astype", "tessera.bitcast", "tessera.libm"}
)

_CLAMPS = {"maximum": vec.larger, "minimum": vec.smaller}  # cheaper, if one side is never NaN


def _is_number(value: Value) -> bool:
    return isinstance(value, ir.GenericConst) and not math.isnan(value.value.numpy())


def apply(e: Emitter, call: ir.Call, operands: list[Vector]) -> Vector:
    """Computes an elementwise call, given the values of its operands."""
    name, dtype = op_name(call), str(call.ty.dtype)
    count = max(map(ix.lane_count, operands))
    operands = [vec.splat(x, count) for x in operands]
    if name == "tessera.bitcast":
        return casts.bitcast(e, operands[0], str(call.args[0].ty.dtype), dtype)
    if name == "astype":
        value = casts.convert(operands[0], dtype)
    elif name in _CLAMPS and _is_number(call.args[1]):
        value = _CLAMPS[name](operands[1], operands[0])
    elif name in _EXPRESSIONS:
        value = _EXPRESSIONS[name](*operands)
    elif name in _ROUTINES:
        value = _ROUTINES[name](e, *operands)
    else:
        function = name.removeprefix("nn.") if name in _MATH else str(call.attrs["function"])
        value = functions.libm(e, function, *operands)
    return casts.rounded(e, value, dtype)
