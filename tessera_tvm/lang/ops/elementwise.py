"""Operators that work element by element, and broadcast as NumPy's do."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import elementwise, linear
from tessera_tvm.lang.dtypes import BOOL, COMPLEX, FLOAT, INTEGER, KINDS
from tessera_tvm.lang.errors import dtype_error
from tessera_tvm.lang.operands import as_float32, as_tensor, dtype_of, operator, promote
from tessera_tvm.lang.operators import Definition
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast

Formula = Callable[..., torch.Tensor]
Operator = Callable[..., Tensor]

_MAX_FIXED_EXPONENT = 8
_LINEAR = ("add", "subtract", "negative")


def _apply(definition: Definition, operands: Sequence[object], least: int, most: int) -> Tensor:
    """Promotes the operands to at least the kind `least`, and refuses a kind beyond `most`."""
    if least <= FLOAT <= most and (tensors := as_float32(operands)):
        return apply(definition, *tensors)
    tensors, dtype = promote(definition.name, operands, least)
    if KINDS[dtype] > most:
        message = f"{definition.name} cannot take {dtypes.NAMES[dtype]}"
        raise dtype_error(message, "convert the operands with .astype")
    result = apply(definition, *tensors)
    return cast(result, dtype) if dtype_of(result) == dtype_of(tensors[0]) else result


def _define(formula: Formula, name: str) -> Definition:
    return Definition(formula, name, axes=linear if name in _LINEAR else elementwise)


def _publish(name: str, function: Operator) -> Operator:
    function.__name__ = function.__qualname__ = name
    return operator(function)


def _unary(name: str, formula: Formula, least: int = FLOAT, most: int = FLOAT) -> Operator:
    definition = _define(formula, name)
    return _publish(name, lambda x: _apply(definition, (x,), least, most))


def _binary(name: str, formula: Formula, least: int = BOOL, most: int = FLOAT) -> Operator:
    definition = _define(formula, name)
    return _publish(name, lambda a, b: _apply(definition, (a, b), least, most))


def _comparison(name: str, formula: Formula, most: int = FLOAT) -> Operator:
    """Rounds a Python number to the tensor's dtype, so a narrow float that holds 0.1 equals 0.1."""
    definition = _define(formula, name)

    def compare(a: TensorLike, b: TensorLike) -> Tensor:
        tensors, dtype = promote(name, (a, b))
        return _apply(definition, [cast(x, dtype) for x in tensors], BOOL, most)

    return _publish(name, compare)


add = _binary("add", torch.add, most=COMPLEX)
subtract = _binary("subtract", torch.sub, INTEGER, COMPLEX)
multiply = _binary("multiply", torch.mul, most=COMPLEX)
divide = _binary("divide", torch.div, FLOAT, COMPLEX)
floor_divide = _binary("floor_divide", lambda a, b: torch.div(a, b, rounding_mode="floor"), INTEGER)
mod = _binary("mod", torch.remainder, INTEGER)
maximum, minimum = _binary("maximum", torch.maximum), _binary("minimum", torch.minimum)
atan2 = _binary("atan2", torch.atan2, FLOAT)
equal, not_equal = _comparison("==", torch.eq, COMPLEX), _comparison("!=", torch.ne, COMPLEX)
less, less_equal = _comparison("<", torch.lt), _comparison("<=", torch.le)
greater, greater_equal = _comparison(">", torch.gt), _comparison(">=", torch.ge)
bitwise_and = _binary("&", torch.bitwise_and, most=INTEGER)
bitwise_or = _binary("|", torch.bitwise_or, most=INTEGER)
bitwise_xor = _binary("^", torch.bitwise_xor, most=INTEGER)
invert = _unary("~", torch.bitwise_not, BOOL, INTEGER)

negative = _unary("negative", torch.neg, INTEGER, COMPLEX)
abs = _unary("abs", torch.abs, INTEGER, COMPLEX)
sign = _unary("sign", lambda x: torch.where(x != x, x, x.sign()), INTEGER)
floor, ceil = _unary("floor", torch.floor, INTEGER), _unary("ceil", torch.ceil, INTEGER)
round = _unary("round", torch.round, INTEGER)
exp, log = _unary("exp", torch.exp, most=COMPLEX), _unary("log", torch.log, most=COMPLEX)
expm1, log1p = _unary("expm1", torch.expm1), _unary("log1p", torch.log1p)
sqrt, rsqrt = _unary("sqrt", torch.sqrt, most=COMPLEX), _unary("rsqrt", torch.rsqrt)
sin, cos = _unary("sin", torch.sin, most=COMPLEX), _unary("cos", torch.cos, most=COMPLEX)
tan = _unary("tan", torch.tan)
tanh, erf = _unary("tanh", torch.tanh), _unary("erf", torch.erf)
sigmoid = _unary("sigmoid", torch.sigmoid)
relu, gelu = _unary("relu", torch.relu, INTEGER), _unary("gelu", F.gelu)
silu = _unary("silu", lambda x: x * x.sigmoid())
isnan = _unary("isnan", lambda x: x != x, BOOL, COMPLEX)
isfinite = _unary("isfinite", torch.isfinite, BOOL, COMPLEX)
real = _unary("real", lambda x: x.real.clone(), BOOL, COMPLEX)
imag = _unary(
    "imag", lambda x: x.imag.clone() if x.is_complex() else torch.zeros_like(x), BOOL, COMPLEX
)
conj = _unary("conj", lambda x: x.conj().clone(), BOOL, COMPLEX)

_power = _binary("power", torch.pow, INTEGER)
_FIXED_POWER = Definition(lambda x, exponent: x**exponent, "fixed_power", axes=elementwise)
_WHERE = Definition(torch.where, axes=elementwise)


@operator
def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    """Raises to a power. A small multiple of 1/2 is compiled in, and any other is an operand."""
    if type(exponent) is not int and type(exponent) is not float:
        return _power(base, exponent)
    if builtins.abs(exponent) > _MAX_FIXED_EXPONENT or 2 * exponent % 1 != 0:
        return _power(base, float(exponent) if exponent < 0 else exponent)
    least = FLOAT if type(exponent) is float or exponent < 0 else INTEGER
    (x,), _ = promote("power", [base], least)
    return apply(_FIXED_POWER, x, exponent=exponent if exponent % 1 else int(exponent))


@operator
def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    if dtype_of(condition := as_tensor(condition)) != "bool":
        raise dtype_error(f"a condition is bool, not {condition.dtype}", "compare it with 0")
    tensors, dtype = promote("where", (a, b))
    return cast(apply(_WHERE, condition, *tensors), dtype)


def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> Tensor:
    x = as_tensor(x)
    x = where(x < low, low, x) if low is not None else x.astype(x.dtype)
    return where(x > high, high, x) if high is not None else x
