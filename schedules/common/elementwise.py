"""Defines what each elementwise operator computes, on values in registers."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import ir, tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.types import Value, is_float
from tessera_tvm.schedules.common import casts, functions, integers
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector


def _floating(x: Vector) -> bool:
    return is_float(vec.element(x))


def _negative(x: Vector) -> Vector:
    return x * vec.like(-1, x) if _floating(x) else integers.negative(x)


def _abs(x: Vector) -> Vector:
    return tirx.abs(x) if _floating(x) else integers.absolute(x)


def _sign(x: Vector) -> Vector:
    zero = vec.like(0, x)
    below = vec.select(x < zero, -1, x) if integers.is_signed(x) else x
    return vec.select(x > zero, 1, below)


def _divide(e: Emitter, name: str, a: Vector, b: Vector, *, by_constant: bool) -> Vector:
    """Computes one of `_DIVISIONS`. Those that floor give a remainder the sign of the divisor."""
    if _floating(a) and name == "divide":
        return tirx.Div(a, b)
    if _floating(a):
        remainder = e.keep(functions.libm(e, "fmod", a, b))
        quotient = tirx.Div(a - remainder, b)
    else:
        quotient, remainder = integers.divide(e, a, b, by_constant=by_constant)
    zero = vec.like(0, b)
    overshoots = vec.both(_differ(remainder, zero), _differ(remainder < zero, b < zero))
    if name in ("divide", "mod"):
        return quotient if name == "divide" else remainder
    if name == "floor_mod":
        return vec.select(overshoots, vec.add(remainder, b), remainder)
    quotient = e.keep(quotient)
    quotient = e.keep(vec.select(overshoots, quotient - vec.like(1, a), quotient))
    if not _floating(a):
        return quotient
    return vec.select(vec.equal(b, 0), tirx.Div(a, b), tirx.nearbyint(quotient))


def _power(e: Emitter, base: Vector, exponent: Vector) -> Vector:
    if _floating(base):
        return functions.libm(e, "pow", base, exponent)
    return integers.power(e, base, exponent)


def _shift(a: Vector, b: Vector, left: bool) -> Vector:
    """Shifts bits. A count that is negative, or at least the width, shifts every bit out."""
    width = 8 * numpy_dtype(vec.element(a)).itemsize
    fits = vec.both(b >= vec.like(0, b), b < vec.like(width, b))
    count = vec.select(fits, b, width - 1)
    if left:
        return vec.select(fits, a << count, 0)
    return a >> count if integers.is_signed(a) else vec.select(fits, a >> count, 0)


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
_ROUTINES: dict[str, Callable[..., Vector]] = {"power": _power, "tessera.gcd": integers.gcd}

_DIVISIONS = {"divide", "mod", "floor_divide", "floor_mod"}

_MATH = {"exp", "log", "erf", "sigmoid", "nn.gelu", "nn.gelu_tanh", "nn.silu"}
_MATH |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
_MATH |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}

_LONG = {*_ROUTINES, *_DIVISIONS, *_MATH, "tessera.libm"}  # these have a long latency

OPERATORS = frozenset({*_LONG, *_EXPRESSIONS, "astype", "tessera.bitcast"})

_CLAMPS = {"maximum": vec.larger, "minimum": vec.smaller}  # cheaper, if one side is never NaN


def _is_number(value: Value) -> bool:
    return isinstance(value, ir.GenericConst) and not math.isnan(value.value.numpy())


def interleaving(graph: Graph) -> int:
    """Returns how many vectors a CPU should compute together in a kernel of these operators.

    A math function is one long chain of dependent instructions, and several hide each other's
    latency. Narrow elements are computed in 32-bit lanes, so several fill one register in memory.
    """
    chains = sum(op_name(call) in _LONG for call in graph.values.values())
    is_narrow = numpy_dtype(str(graph.outputs[0].ty.dtype)).itemsize < 4
    if not chains and not is_narrow:
        return 1
    return 4 if chains <= 2 else 2 if chains <= 4 else 1


def apply(e: Emitter, call: ir.Call, operands: list[Vector], *, is_stored: bool = False) -> Vector:
    """Computes an elementwise call, given the values of its operands.

    A 16-bit result is rounded, unless it `is_stored` next, which rounds it anyway.
    """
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
    elif name in _DIVISIONS:
        value = _divide(e, name, *operands, by_constant=_is_number(call.args[1]))
    elif name == "power" and is_float(dtype) and _is_number(call.args[1]):
        value = functions.constant_power(e, operands[0], float(call.args[1].value.numpy()))
    elif name in _ROUTINES:
        value = _ROUTINES[name](e, *operands)
    else:
        function = name.removeprefix("nn.") if name in _MATH else str(call.attrs["function"])
        value = functions.libm(e, function, *operands)
    return value if is_stored else casts.rounded(e, value, dtype)
