"""Helps to write a kernel once for real and for complex matrices, as plain loops in float64.

A *stack* is a float64 tensor (batch, part, row, column). It has one part if it is real, and two if
it is complex. Inner loops run along rows, which LLVM vectorizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import ir, tirx

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Shape, Value, as_expr, numel


def stacked(parts: Sequence[Value]) -> Value:
    """Makes a stack of a batch of matrices, given as its real part and any imaginary part."""
    *batch, rows, columns = shape(parts[0])
    sizes = numel(batch), rows, columns
    return shapes.stack([shapes.reshape(P.cast(x, "float64"), sizes) for x in parts], 1)


def unstacked(stack: Value, sizes: Shape, dtype: str) -> list[Value]:
    """Returns the parts of a stack, each with the given shape and dtype."""
    parts = (shapes.select(stack, 1, n) for n in range(shape(stack)[1]))
    return [P.cast(shapes.reshape(x, sizes), dtype) for x in parts]


def real(value: float) -> ir.Expr:
    return tirx.const(value, "float64")


def with_sign_of(sign: ir.Expr, size: ir.Expr) -> ir.Expr:
    is_negative = tirx.reinterpret("int64", sign) < 0
    return tirx.Select(is_negative, real(0) - size, size)


@dataclass(frozen=True)
class Scalar:
    """An expression for a real or a complex number."""

    parts: tuple[ir.Expr, ...]

    @staticmethod
    def of(value: ir.Expr, count: int) -> Scalar:
        return Scalar((value, real(0))[:count])

    @property
    def real(self) -> ir.Expr:
        return self.parts[0]

    def __add__(self, other: Scalar) -> Scalar:
        return Scalar(tuple(a + b for a, b in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: Scalar) -> Scalar:
        return Scalar(tuple(a - b for a, b in zip(self.parts, other.parts, strict=True)))

    def __mul__(self, other: Scalar | ir.Expr) -> Scalar:
        if not isinstance(other, Scalar) or len(other.parts) == 1:
            factor = other.real if isinstance(other, Scalar) else other
            return Scalar(tuple(x * factor for x in self.parts))
        (a, b), (c, d) = self.parts, other.parts
        return Scalar((a * c - b * d, a * d + b * c))

    def over(self, divisor: ir.Expr) -> Scalar:
        return Scalar(tuple(x / divisor for x in self.parts))

    def conjugate(self) -> Scalar:
        return Scalar((self.real, *(real(0) - x for x in self.parts[1:])))

    def squared_size(self) -> ir.Expr:
        return sum((x * x for x in self.parts[1:]), self.real * self.real)

    def rough_size(self) -> ir.Expr:
        """Returns the sum of the parts' magnitudes, which needs no square."""
        return sum(map(tirx.abs, self.parts[1:]), tirx.abs(self.real))

    def reciprocal(self) -> Scalar:
        if len(self.parts) == 1:
            return Scalar((real(1) / self.real,))
        scaled = self.over(self.rough_size())
        return scaled.conjugate().over(scaled.squared_size() * self.rough_size())


class Register:
    """A mutable `Scalar`."""

    def __init__(self, loops: Loops, value: Scalar) -> None:
        self._loops, self._parts = loops, [Variable(loops, "part", x) for x in value.parts]

    def get(self) -> Scalar:
        return Scalar(tuple(x.get() for x in self._parts))

    def set(self, value: Scalar) -> None:
        for part, new in zip(self._parts, held(self._loops, value).parts, strict=True):
            part.set(new)


def held(loops: Loops, value: Scalar) -> Scalar:
    """Evaluates a number now, so that later stores do not change it."""
    return Register(loops, value).get()


def held_real(loops: Loops, value: Dim) -> ir.Expr:
    return Variable(loops, "held", value).get()


@dataclass(frozen=True)
class Matrix:
    """One matrix of a stack. A vector is a matrix of one row."""

    loops: Loops
    stack: tirx.Buffer
    item: Dim

    @property
    def parts(self) -> int:
        return int(self.stack.shape[1])

    @property
    def rows(self) -> Dim:
        return self.stack.shape[2]

    @property
    def columns(self) -> Dim:
        return self.stack.shape[3]

    def __getitem__(self, at: tuple[Dim, Dim]) -> Scalar:
        return Scalar(tuple(load(self.stack, self.item, n, *at) for n in range(self.parts)))

    def __setitem__(self, at: tuple[Dim, Dim], value: Scalar) -> None:
        for n, part in enumerate(held(self.loops, value).parts):
            self.loops.store(self.stack, part, self.item, n, *at)

    def number(self, value: ir.Expr | float) -> Scalar:
        return Scalar.of(value if isinstance(value, ir.Expr) else real(value), self.parts)

    def fill(self, element: Callable[[Dim, Dim], Scalar]) -> None:
        with self.loops.range(self.rows) as i, self.loops.range(self.columns) as j:
            self[i, j] = element(i, j)

    def copy(self, source: Matrix) -> None:
        self.fill(lambda i, j: source[i, j])


@contextmanager
def between(loops: Loops, start: Dim, stop: Dim) -> Iterator[Dim]:
    with loops.range(tirx.max(as_expr(stop - start), as_expr(0))) as step:
        yield loops.let(as_expr(start + step), "index")


def matrix_kernel(
    name: str,
    stacks: Sequence[Value],
    results: Sequence[tuple[int, Dim, Dim]],
    write: Callable[..., None],
) -> list[Value]:
    """Emits `write(loops, *inputs, *results)` for each item of the batch, in parallel.

    Each of `results` gives the parts, rows and columns of a stack. Scratch memory is one too.
    """
    batch = shape(stacks[0])[0]

    def for_each(loops: Loops, *buffers: tirx.Buffer) -> None:
        with loops.range(batch, "item", parallel=True) as item:
            write(loops, *(Matrix(loops, x, item) for x in buffers))

    return custom_kernel(name, stacks, [((batch, *x), "float64") for x in results], for_each)
