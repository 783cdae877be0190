"""Floats in registers, with the arithmetic in which the math functions are written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from tvm import tirx

from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Emitter
from tessera_tvm.schedules.common.vector import Vector

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255")
HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910")

_LONGEST_CHAIN = 9  # of multiply-adds; a longer polynomial is split, to hide their latency


class Format(NamedTuple):
    """An IEEE 754 binary format."""

    fraction_bits: int
    exponent_bits: int
    bias: int
    unsigned: str  # the dtype that holds its bits

    @property
    def precision(self) -> int:
        return self.fraction_bits + 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this number rounds to an integer, which the low bits of the sum then hold."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {"float32": Format(23, 8, 127, "uint32"), "float64": Format(52, 11, 1023, "uint64")}


class Real:
    """A float32 or float64 scalar or vector. Python numbers take its dtype and its lanes.

    Every result is computed once, except that a product stays an expression. It therefore fuses
    with the sum that it is a term of, if the emitter has `fma`.
    """

    def __init__(self, e: Emitter, vector: Vector) -> None:
        self.e, self.vector, self.dtype = e, vector, vec.element(vector)
        self.format = _FORMATS[self.dtype]

    def like(self, value: Operand) -> Real:
        return value if isinstance(value, Real) else Real(self.e, vec.like(value, self.vector))

    def kept(self, vector: Vector) -> Real:
        """Computes an expression here, and returns its value."""
        return Real(self.e, self.e.keep(vector))

    @property
    def _is_product(self) -> bool:
        return isinstance(self.vector, tirx.Mul)

    def _computed(self) -> Vector:
        return self.e.keep(self.vector) if self._is_product else self.vector

    def rounded(self) -> Real:
        """Returns a product that no later sum can fuse with."""
        if self.e.simt or not self.e.fma:
            return self.kept(self.vector)
        dtype = str(self.vector.ty)
        return self.kept(tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", self.vector))

    def __mul__(self, other: Operand) -> Real:
        return Real(self.e, tirx.Mul(self.vector, self.like(other).vector))

    def __add__(self, other: Operand) -> Real:
        other = self.like(other)
        addend = other._computed() if self._is_product else other.vector
        return self.kept(tirx.Add(self.vector, addend))

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> Real:
        if self._is_product:
            return Real(self.e, self.vector.a) * -Real(self.e, self.vector.b)
        return self.kept((self * -1).vector)

    def __sub__(self, other: Operand) -> Real:
        other = self.like(other)
        if self.e.fma and (self._is_product or other._is_product):
            return self + -other
        return self.kept(tirx.Sub(self.vector, other.vector))

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Real:
        return self.kept(tirx.Div(self.vector, self.like(other).vector))

    def __rtruediv__(self, other: float) -> Real:
        return self.like(other) / self

    def __abs__(self) -> Real:
        return self.kept(tirx.abs(self.vector))

    def __lt__(self, other: Operand) -> Vector:
        return tirx.LT(self.vector, self.like(other).vector)

    def __gt__(self, other: Operand) -> Vector:
        return tirx.GT(self.vector, self.like(other).vector)

    def __ge__(self, other: Operand) -> Vector:
        return tirx.GE(self.vector, self.like(other).vector)

    def equals(self, other: Operand) -> Vector:
        return tirx.EQ(self.vector, self.like(other).vector)

    def at_least(self, bound: Operand) -> Real:
        """Clamps from below. A NaN stays one."""
        return self.kept(vec.larger(self.like(bound).vector, self.vector))

    def at_most(self, bound: Operand) -> Real:
        """Clamps from above. A NaN stays one."""
        return self.kept(vec.smaller(self.like(bound).vector, self.vector))

    def sqrt(self) -> Real:
        return self.kept(tirx.sqrt(self.vector))

    def trunc(self) -> Real:
        return self.kept(tirx.trunc(self.vector))

    def to(self, dtype: str) -> Real:
        return self if dtype == self.dtype else self.kept(vec.cast(self.vector, dtype))

    @property
    def bits(self) -> Vector:
        return vec.reinterpret(self.vector, self.format.unsigned)

    def from_bits(self, bits: Vector) -> Real:
        """Returns the float of this dtype that has the given bits."""
        return self.kept(vec.reinterpret(bits, self.dtype))

    @property
    def sign_bit(self) -> Vector:
        return self.bits & self.like(-0.0).bits

    def times_sign_of(self, other: Real) -> Real:
        return self.from_bits(self.bits ^ other.sign_bit)


Operand: TypeAlias = Real | float


def where(condition: Vector, a: Operand, b: Operand) -> Real:
    """Returns `a` where `condition` holds, else `b`. One of the two may be a Python number."""
    model = a if isinstance(a, Real) else b
    assert isinstance(model, Real)
    return model.kept(vec.select(condition, model.like(a).vector, model.like(b).vector))


class Running:
    """A float that a loop updates."""

    def __init__(self, start: Real) -> None:
        self._e, self._register = start.e, start.e.register(start.vector, "running")

    def now(self) -> Real:
        """Returns a view that follows later updates, for a loop's condition."""
        return Real(self._e, self._register.get())

    def get(self) -> Real:
        return Real(self._e, self._e.keep(self._register.get()))

    def set(self, value: Real) -> None:
        self._register.set(value.vector)


def seldom(e: Emitter, condition: Vector) -> Vector:
    """Tells whether a condition holds in some lane, and tells LLVM that it seldom does."""
    found = e.any_lane(condition)
    if e.simt:
        return found
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", found, tirx.const(False, "bool"))


def patch_all(
    condition: Vector, usual: Sequence[Real], special: Callable[[], Sequence[Real]]
) -> list[Real]:
    """Replaces values in the lanes where `condition` holds. `special` runs only if there are any.

    The other lanes keep their values, so that no result depends on its neighbours.
    """
    e = usual[0].e
    results = [e.register(x.vector, "patched") for x in usual]
    with e.when(seldom(e, condition)):
        for result, value in zip(results, special(), strict=True):
            result.set(vec.select(condition, value.vector, result.get()))
    return [Real(e, result.get()) for result in results]


def patch(condition: Vector, usual: Real, special: Callable[[], Real]) -> Real:
    """Does what `patch_all` does, for one value."""
    return patch_all(condition, [usual], lambda: [special()])[0]


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """Evaluates a polynomial whose coefficients are listed from the constant term up."""
    x = Real(x.e, x._computed())
    if len(coefficients) > _LONGEST_CHAIN:
        square = x * x
        odd, even = (polynomial(square, coefficients[start::2]) for start in (3, 2))
        return ((odd * x + even) * x + coefficients[1]) * x + coefficients[0]
    total = x.like(coefficients[-1]).vector
    for coefficient in reversed(coefficients[:-1]):
        total = tirx.Add(tirx.Mul(total, x.vector), x.like(coefficient).vector)
    return x.kept(total)


class Polynomial(NamedTuple):
    """An approximation in powers of x - `center`, with coefficients for each dtype."""

    center: float = 0.0
    float32: Sequence[float] = ()
    float64: Sequence[float] = ()

    def coefficients(self, dtype: str) -> Sequence[float]:
        return self.float32 if dtype == "float32" else self.float64

    def __call__(self, x: Real) -> Real:
        return polynomial(x - self.center if self.center else x, self.coefficients(x.dtype))


def pieces(constant: Fraction, *widths: int) -> list[float]:
    """Splits a positive constant into positive terms, which have `widths` significant bits."""
    terms = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(constant)[1] - width)
        terms.append(float(term := constant // unit * unit))
        constant -= term
    return terms


def exponent_pieces(constant: Fraction, of: Format) -> list[float]:
    """Splits a constant in two, so that the first term times any exponent is exact."""
    return pieces(constant, of.precision - of.exponent_bits, of.precision)


def exact_sum(large: Real, small: Real) -> tuple[Real, Real]:
    """Returns a rounded sum and its error. `large` is zero, or the larger in magnitude."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Real, b: Real) -> tuple[Real, Real]:
    """Returns a rounded product and its error, by Dekker's method if there is no FMA."""
    product = (a * b).rounded()
    if a.e.fma:
        return product, a * b - product
    low_bits = vec.like((a.format.precision + 1) // 2, a.bits)
    a_high, b_high = (x.from_bits(x.bits >> low_bits << low_bits) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
