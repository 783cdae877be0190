"""Symbolic dimensions."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import sympy

from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch.internals import FloorDiv, evaluate_sympy
from tessera_tvm.lang.errors import shape_error, user_error


def _arithmetic(
    function: Callable[..., sympy.Expr], reflected: bool = False
) -> Callable[[Dim, Size], Size]:
    def method(self: Dim, other: object) -> Size:
        if not isinstance(other, Dim | numbers.Integral):
            return NotImplemented
        theirs = other.expr if isinstance(other, Dim) else sympy.Integer(other)
        return size_of(function(theirs, self.expr) if reflected else function(self.expr, theirs))

    return method


class Dim:
    """A size that is chosen when a compiled model is called. It supports +, -, * and //."""

    def __init__(self, expr: sympy.Expr) -> None:
        self.expr = expr

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(FloorDiv), _arithmetic(FloorDiv, True)

    def __eq__(self, other: object) -> bool:
        """Compares the expressions. In user code, raises if the answer depends on the sizes."""
        if not isinstance(other, Dim | numbers.Integral):
            return False
        theirs = other.expr if isinstance(other, Dim) else int(other)
        if self.expr == theirs:
            return True
        caller = sys._getframe(1).f_code.co_filename
        if is_user_code(caller) and (self.expr - theirs).is_zero is None:
            raise user_error(
                f"whether {self} equals {other} is not known until the model is called",
                "give that size a number, or select with op.where",
                "E_EXPORT_FAILED",
            )
        return False

    def __hash__(self) -> int:
        return hash(self.expr)

    def __repr__(self) -> str:
        return str(self.expr)


Size = int | Dim
Shape = tuple[Any, ...]  # of sizes; most code has ruled out `Dim` by the time it does arithmetic
SizeLike = SupportsIndex | str | Dim
ShapeLike = SizeLike | Iterable[SizeLike]


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def size_of(expr: sympy.Expr) -> Size:
    return int(expr) if expr.is_Integer else Dim(expr)


def dim(name: str) -> Dim:
    """Returns the symbolic size of this name. In a shape, the name alone means the same."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise shape_error(f"{name!r} cannot name a dimension", 'use a word, such as "B", or "?"')
    return Dim(symbol(name))


def as_size(given: SizeLike) -> Size:
    if isinstance(given, str):
        return dim(given)
    return given if isinstance(given, Dim) else operator.index(given)


def as_shape(given: Any) -> Shape:
    """Converts a `ShapeLike` from the user. Anything else raises a TypeError."""
    is_single = isinstance(given, str | Dim | numbers.Integral)
    return tuple(map(as_size, [given] if is_single else given))


def names_in(value: object) -> Iterator[str]:
    """Yields the name of every symbol in a `Dim`, or in nested tuples that hold some."""
    if isinstance(value, Dim):
        yield from sorted(x.name for x in value.expr.free_symbols)
    for part in value if isinstance(value, tuple) else ():
        yield from names_in(part)


def substitute(value: object, sizes: Mapping[str, object]) -> Any:
    """Evaluates each `Dim` in nested tuples, with the symbols' values taken from `sizes`."""
    if isinstance(value, Dim):
        known = {x: sizes[x.name] for x in value.expr.free_symbols}
        return evaluate_sympy(value.expr, known)
    return tuple(substitute(part, sizes) for part in value) if type(value) is tuple else value
