"""Operators that work element by element, and broadcast as NumPy's do."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import divided, elementwise, linear
from tessera_tvm.lang.dtypes import BOOL, COMPLEX, FLOAT, INTEGER, KINDS
from tessera_tvm.lang.operands import alike, as_float32, as_tensor, dtype_of, operator
from tessera_tvm.lang.operators import Definition, defined
from tessera_tvm.lang.tensors import Tensor, apply, cast

_MOST_FIXED_EXPONENT = 8
_LINEAR = ("add", "subtract", "negative")


def _applied(definition: Definition, operands: Any, least: int, most: int) -> Tensor:
    if least <= FLOAT <= most and (tensors := as_float32(operands)):
        return apply(definition, *tensors)
    tensors, dtype = alike(definition.name, operands, least)
    if KINDS[dtype] > most:
        message = f"{definition.name} cannot take {dtypes.NAMES[dtype]}"
        raise dtypes.wrong_dtype(message, "convert the operands with .astype")
    result = apply(definition, *tensors)
    return cast(result, dtype) if dtype_of(result) == dtype_of(tensors[0]) else result


def _defined(formula: Any, name: str) -> Definition:
    return defined(formula, name, axes=linear if name in _LINEAR else elementwise)


def _named(name: str, function: Any) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    return operator(function)


def _unary(name: str, formula: Any, least: int = FLOAT, most: int = FLOAT) -> Callable[..., Tensor]:
    """Operands are promoted to the kind `least`, and refused beyond `most`."""
    definition = _defined(formula, name)
    return _named(name, lambda x: _applied(definition, (x,), least, most))


def _binary(name: str, formula: Any, least: int = BOOL, most: int = FLOAT) -> Callable[..., Tensor]:
    definition = _defined(formula, name)
    return _named(name, lambda a, b: _applied(definition, (a, b), least, most))


def _comparison(name: str, formula: Any, most: int = FLOAT) -> Callable[..., Tensor]:
    """A number is rounded as the tensor was, so a narrow float that holds 0.1 equals 0.1."""
    definition = _defined(formula, name)

    def compare(a: Any, b: Any) -> Tensor:
        tensors, dtype = alike(name, (a, b))
        return _applied(definition, [cast(x, dtype) for x in tensors], BOOL, most)

    return _named(name, compare)


add = _binary("add", torch.add, most=COMPLEX)
subtract = _binary("subtract", torch.sub, INTEGER, COMPLEX)
multiply = _binary("multiply", torch.mul, most=COMPLEX)
divide = _binary("divide", torch.div, FLOAT, COMPLEX)
floor_divide = _binary("floor_divide", lambda a, b: torch.div(a, b, rounding_mode="floor"), INTEGER)
mod = _binary("mod", torch.remainder, INTEGER)
maximum, minimum = _binary("maximum", torch.maximum), _binary("minimum", torch.minimum)
atan2 = _binary("atan2", torch.atan2, FLOAT)
equal, not_equal = (
    _comparison("==", torch.eq, most=COMPLEX),
    _comparison("!=", torch.ne, most=COMPLEX),
)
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


@divided(elementwise)
@defined
def _fixed_power(x: Any, exponent: float) -> Any:
    return x**exponent


@operator
def power(base: Any, exponent: Any) -> Tensor:
    """Small whole exponents and roots are compiled in, and any other is an operand."""
    is_small = type(exponent) in (int, float) and builtins.abs(exponent) <= _MOST_FIXED_EXPONENT
    if not (is_small and 2 * exponent % 1 == 0):
        return _power(base, float(exponent) if type(exponent) is int and exponent < 0 else exponent)
    (x,), _ = alike("power", [base], FLOAT if type(exponent) is float or exponent < 0 else INTEGER)
    return apply(_fixed_power, x, exponent=exponent if exponent % 1 else int(exponent))


_where = defined(torch.where, axes=elementwise)


@operator
def where(condition: Any, a: Any, b: Any) -> Tensor:
    if dtype_of(condition := as_tensor(condition)) != "bool":
        raise dtypes.wrong_dtype(f"a condition is bool, not {condition.dtype}", "compare it with 0")
    tensors, dtype = alike("where", (a, b))
    return cast(apply(_where, condition, *tensors), dtype)


def clip(x: Any, low: Any = None, high: Any = None) -> Tensor:
    x = as_tensor(x)
    x = where(x < low, low, x) if low is not None else x.astype(x.dtype)
    return where(x > high, high, x) if high is not None else x
