"""Division and the elementary functions of complex tensors.

No part overflows unless its true value does. Zeros, infinities and NaNs give the results of C's
<complex.h>, on which PyTorch is built.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor, where

from tessera_tvm.frontends.torch.complex import Complex, on_parts
from tessera_tvm.frontends.torch.converters.complex import Operand, bilinear, parts
from tessera_tvm.frontends.torch.operators import aten

_LARGE = 20  # above this, cosh(x) and sinh(x) round to exp(x) / 2, even in float64
_MOST_FACTORS = 8  # the largest integer power that is computed by multiplication

_multiply = partial(bilinear, operator.mul)


def _times_i(x: Complex) -> Complex:
    return Complex(-x.imag, x.real)


def _over_i(x: Complex) -> Complex:
    return Complex(x.imag, -x.real)


def _times_exp(factor: Tensor, exponent: Tensor, scale: float = 1) -> Tensor:
    """Computes `factor * exp(exponent) * scale`, which is exactly 0 if `factor` is."""
    is_large = exponent > math.log(torch.finfo(exponent.dtype).max) - 1
    first = where(is_large, exponent / 4, exponent).exp()
    rest = where(is_large, first, 1)
    return where(factor == 0, factor, factor * (first * scale) * rest * rest * rest)


def _times_cosh(factor: Tensor, x: Tensor) -> Tensor:
    return where(x.abs() < _LARGE, factor * x.cosh(), _times_exp(factor, x.abs(), 0.5))


def _times_sinh(factor: Tensor, x: Tensor) -> Tensor:
    large = _times_exp(where(x < 0, -factor, factor), x.abs(), 0.5)
    return where(x == 0, x, where(x.abs() < _LARGE, factor * x.sinh(), large))


def _cosine(x: Complex) -> Tensor:
    """Returns the cosine of the imaginary part, or 1 if that is NaN and the real part infinite."""
    return where(x.real.isinf() & ~x.imag.isfinite(), 1, x.imag.cos())


@on_parts(aten.exp.default)
def exp(x: Complex) -> Complex:
    sine = where((x.real == -math.inf) & ~x.imag.isfinite(), 0, x.imag.sin())
    return Complex(_times_exp(_cosine(x), x.real), _times_exp(sine, x.real))


@on_parts(aten.cosh.default)
def cosh(x: Complex) -> Complex:
    return Complex(_times_cosh(_cosine(x), x.real), _times_sinh(x.imag.sin(), x.real))


@on_parts(aten.sinh.default)
def sinh(x: Complex) -> Complex:
    real = _times_sinh(_cosine(x), where(x.imag.isfinite(), x.real, x.real.abs()))
    return Complex(real, _times_cosh(x.imag.sin(), x.real))


on_parts(aten.cos.default)(lambda x: cosh(_times_i(x)))
on_parts(aten.sin.default)(lambda x: _times_i(sinh(_over_i(x))))


@on_parts(aten.log.default)
def log(x: Complex) -> Complex:
    sizes = x.real.abs(), x.imag.abs()
    large, small = torch.maximum(*sizes), torch.minimum(*sizes)
    ratio = where(small == 0, 0, small / large)
    real = where(x.real.isinf() | x.imag.isinf(), math.inf, large.log() + (ratio**2).log1p() / 2)
    return Complex(real, torch.atan2(x.imag, x.real))


@on_parts(aten.div.Tensor, aten.div.Scalar)
def divide(a: Operand, b: Operand) -> Complex:
    """Divides by Smith's method, which scales by the larger part of `b` and squares nothing."""
    top = parts(a)
    if not isinstance(b, Complex | complex):
        return top.map(lambda part: part / b)
    if isinstance(b, complex):
        b = parts(b).map(partial(top.real.new_full, (), dtype=torch.result_type(top.real, 1.0)))
    by_real = b.real.abs() >= b.imag.abs()
    large, small = where(by_real, b.real, b.imag), where(by_real, b.imag, b.real)
    ratio = small / large
    real = where(by_real, top.real + top.imag * ratio, top.real * ratio + top.imag)
    imag = where(by_real, top.imag - top.real * ratio, top.imag * ratio - top.real)
    is_zero = by_real & (large == 0)
    size = where(is_zero, 0, large + small * ratio)
    return Complex(where(is_zero, top.real, real) / size, where(is_zero, top.imag, imag) / size)


@on_parts(aten.reciprocal)
def reciprocal(x: Complex) -> Complex:
    return divide(1, x)


@on_parts(aten.sqrt.default)
def sqrt(x: Complex) -> Complex:
    """Computes the larger part of the root first, so that nothing cancels."""
    size = torch.maximum(x.real.abs(), x.imag.abs())
    root = where(size < 1, 2.0**32, torch.full_like(size, 0.5))  # root**2 keeps x in range
    real, imag = x.real * root**2, x.imag * root**2
    large = ((torch.hypot(real, imag) + real.abs()) / 2).sqrt() / root
    small = where(large == 0, 0, x.imag.abs() / (2 * large))
    large, small = (where(x.imag.isinf(), math.inf, part) for part in (large, small))
    is_left = x.real < 0
    return Complex(where(is_left, small, large), where(is_left, large, small).copysign(x.imag))


@on_parts(aten.pow.Tensor_Scalar)
def power(base: Complex | Tensor, exponent: complex) -> Complex:
    x = parts(base)
    if exponent == 0:
        return Complex(1, 0)
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent == 0.5 else reciprocal(sqrt(x))
    general = exp(_multiply(log(x), complex(exponent)))
    if exponent not in range(-_MOST_FACTORS, _MOST_FACTORS + 1):
        return general
    whole = reduce(_multiply, [x] * abs(int(exponent.real)))
    product = reciprocal(whole) if exponent.real < 0 else whole
    if exponent in range(-2, 4):  # PyTorch multiplies these out too
        return product
    size = whole.real.abs() + whole.imag.abs()
    fits = size.isfinite() & (size >= torch.finfo(size.dtype).tiny)
    return Complex(where(fits, product.real, general.real), where(fits, product.imag, general.imag))


@on_parts(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def general_power(base: Operand, exponent: Operand) -> Complex:
    x, y = parts(base), parts(exponent)
    if not isinstance(x.real, Tensor):
        x = x.map(partial(y.real.new_full, (), dtype=torch.result_type(y.real, 1.0)))
    return exp(_multiply(log(x), y))


@on_parts(aten.log1p.default)
def log1p(x: Complex) -> Complex:
    far = log(Complex(x.real + 1, x.imag))
    near = (x.real * (x.real + 2) + x.imag**2).log1p() / 2
    return Complex(where(x.real.abs() + x.imag.abs() < 0.5, near, far.real), far.imag)


@on_parts(aten.expm1.default)
def expm1(x: Complex) -> Complex:
    far, near = exp(x), x.real.expm1() * x.imag.cos() - 2 * (x.imag / 2).sin() ** 2
    return Complex(where(x.real.abs() < 1, near, far.real - 1), far.imag)


@on_parts(aten.tanh.default)
def tanh(x: Complex) -> Complex:
    """This and the inverse functions below use Kahan's formulas, in which nothing cancels."""
    tangent, sine = x.imag.tan(), x.real.sinh()
    secant = 1 + tangent**2
    divisor, is_flat = 1 + secant * sine**2, x.real.abs() > _LARGE
    tail = where(x.real.isinf(), 0, 4 * tangent / secant * (-2 * x.real.abs()).exp())
    real = where(is_flat, x.real.sign(), secant * x.real.cosh() * sine / divisor)
    return Complex(real, where(is_flat, tail, tangent / divisor))


def _roots(x: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - x.real, -x.imag)), sqrt(Complex(1 + x.real, x.imag))


@on_parts(aten.asin.default)
def asin(x: Complex) -> Complex:
    a, b = _roots(x)
    real = torch.atan2(x.real, a.real * b.real - a.imag * b.imag)
    return Complex(real, (a.real * b.imag - a.imag * b.real).asinh())


@on_parts(aten.acos.default)
def acos(x: Complex) -> Complex:
    a, b = _roots(x)
    return Complex(2 * torch.atan2(a.real, b.real), (b.real * a.imag - b.imag * a.real).asinh())


@on_parts(aten.acosh.default)
def acosh(x: Complex) -> Complex:
    angle = acos(x)
    return Complex(angle.imag.abs(), angle.real.copysign(x.imag))


@on_parts(aten.atanh.default)
def atanh(x: Complex) -> Complex:
    size, height = x.real.abs(), x.imag
    is_far = torch.hypot(size, height) > 1 / torch.finfo(size.dtype).eps
    real = (4 * size / torch.hypot(1 - size, height) ** 2).log1p() / 4
    imag = torch.atan2(2 * height, (1 - size) * (1 + size) - height**2) / 2
    real, imag = where(is_far, reciprocal(x).real, real), where(is_far, math.pi / 2, imag)
    return Complex(real.copysign(x.real), imag.copysign(height))


on_parts(aten.tan.default)(lambda x: _over_i(tanh(_times_i(x))))
on_parts(aten.atan.default)(lambda x: _over_i(atanh(_times_i(x))))
on_parts(aten.asinh.default)(lambda x: _over_i(asin(_times_i(x))))
on_parts(aten.log2.default)(lambda x: divide(log(x), math.log(2)))
on_parts(aten.log10.default)(lambda x: divide(log(x), math.log(10)))
on_parts(aten.exp2.default)(lambda x: exp(_multiply(x, math.log(2))))
on_parts(aten.rsqrt.default)(lambda x: reciprocal(sqrt(x)))


def _products(
    multiply: Callable[..., Tensor],
    add: Callable[..., Tensor],
    x: Operand,
    *axis: object,
    **_: object,
) -> Complex:
    """Multiplies magnitudes and adds angles. Quarter turns stay exact, as in real numbers."""
    wide = parts(x).map(Tensor.double)
    turns = add(torch.atan2(wide.imag, wide.real) / (math.pi / 2), *axis)
    size, rest = multiply(torch.hypot(wide.real, wide.imag), *axis), turns - turns.round()
    quarter, y = turns.round() % 4, Complex((rest * math.pi / 2).cos(), (rest * math.pi / 2).sin())
    size = where(quarter >= 2, -size, size)
    is_odd = quarter % 2 == 1
    return Complex(size * where(is_odd, -y.imag, y.real), size * where(is_odd, y.real, y.imag))


on_parts(aten.prod.default, aten.prod.dim_int)(partial(_products, torch.prod, torch.sum))
on_parts(aten.cumprod.default)(partial(_products, torch.cumprod, torch.cumsum))


@on_parts(aten.sgn.default)
def direction(x: Complex) -> Complex:
    size = torch.hypot(x.real, x.imag)
    return x.map(lambda part: where(size == 0, 0, part / size))
