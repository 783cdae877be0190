"""Complex arithmetic on vectors, and transforms that are short enough for straight-line code."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from tessera_tvm.schedules.common import Emitter, Vector, vec


@dataclass(frozen=True)
class Complex:
    """One complex number in each lane. Arithmetic builds expressions, which `kept` computes."""

    real: Vector
    imag: Vector

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def plus_i_times(self, other: Complex, sign: int = 1) -> Complex:
        """Returns `self + sign * i * other`."""
        if sign > 0:
            return Complex(self.real - other.imag, self.imag + other.real)
        return Complex(self.real + other.imag, self.imag - other.real)

    def scaled(self, factor: Vector | float) -> Complex:
        factor = vec.like(factor, self.real) if isinstance(factor, float) else factor
        return Complex(self.real * factor, self.imag * factor)

    def conjugate(self) -> Complex:
        return Complex(self.real, self.imag * vec.like(-1, self.imag))

    def real_part(self) -> Complex:
        return Complex(self.real, vec.like(0, self.real))

    def kept(self, e: Emitter) -> Complex:
        return Complex(e.keep(self.real, "re"), e.keep(self.imag, "im"))


def butterfly(e: Emitter, values: list[Complex]) -> list[Complex]:
    """Returns the forward DFT of a few values."""
    if len(values) == 1:
        return values
    results = _odd(e, values) if len(values) % 2 else _even(e, values)
    return [x.kept(e) for x in results]


def _even(e: Emitter, values: list[Complex]) -> list[Complex]:
    count, low, high = len(values), [], []
    evens, odds = butterfly(e, values[::2]), butterfly(e, values[1::2])
    for k, (even, odd) in enumerate(zip(evens, odds, strict=True)):
        if 4 * k == count:
            low.append(even.plus_i_times(odd, -1))
            high.append(even.plus_i_times(odd))
            continue
        if k:
            angle = -math.tau * k / count
            root = Complex(vec.like(math.cos(angle), odd.real), vec.like(math.sin(angle), odd.real))
            odd = (odd * root).kept(e)
        low.append(even + odd)
        high.append(even - odd)
    return low + high


def _odd(e: Emitter, values: list[Complex]) -> list[Complex]:
    """Pairs each value with its mirror image, whose roots are conjugate, to halve the products."""
    count, low, high = len(values), [], []
    steps = range(1, count // 2 + 1)
    sums = [(values[j] + values[-j]).kept(e) for j in steps]
    differences = [(values[j] - values[-j]).kept(e) for j in steps]
    for k in steps:
        angles = [math.tau * (j * k % count) / count for j in steps]
        cosines = map(Complex.scaled, sums, map(math.cos, angles))
        sines = map(Complex.scaled, differences, map(math.sin, angles))
        a = reduce(Complex.__add__, cosines, values[0]).kept(e)
        b = reduce(Complex.__add__, sines).kept(e)
        low.append(a.plus_i_times(b, -1))
        high.append(a.plus_i_times(b))
    return [reduce(Complex.__add__, sums, values[0]), *low, *reversed(high)]
