"""Symbolic dimensions."""

from __future__ import annotations

import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy

from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch.internals import FloorDiv, evaluate_sympy
from tessera_tvm.lang.scope import mistake


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: Dim, other: Any) -> Any:
        if not isinstance(other, Dim | numbers.Integral):
            return NotImplemented
        operands = self.expr, other.expr if isinstance(other, Dim) else sympy.Integer(other)
        return size_of(function(*operands[:: -1 if reflected else 1]))

    return method


class Dim:
    """A size that is chosen when a compiled model is called. It takes +, -, * and //."""

    def __init__(self, expr: Any) -> None:
        self.expr = expr

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __floordiv__, __rfloordiv__ = _arithmetic(FloorDiv), _arithmetic(FloorDiv, True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dim | numbers.Integral):
            return False
        theirs = other.expr if isinstance(other, Dim) else int(other)
        if self.expr == theirs:
            return True
        if (
            is_user_code(sys._getframe(1).f_code.co_filename)
            and (self.expr - theirs).is_zero is None
        ):
            raise mistake(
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


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, positive=True)


def size_of(expr: Any) -> Size:
    return int(expr) if expr.is_Integer else Dim(expr)


def dim(name: str) -> Dim:
    """The symbolic size of this name. A shape may also give just the name."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise mistake(f"{name!r} cannot name a dimension", 'use a word, such as "B", or "?"')
    return Dim(symbol(name))


def as_size(given: Any) -> Size:
    if isinstance(given, str):
        return dim(given)
    return given if isinstance(given, Dim) else operator.index(given)


def as_shape(given: Any) -> tuple[Size, ...]:
    is_one = isinstance(given, str | Dim | numbers.Integral)
    return tuple(map(as_size, [given] if is_one else given))


def names_in(value: Any) -> Iterator[str]:
    """Of the symbols anywhere in nested tuples."""
    if isinstance(value, Dim):
        yield from sorted(x.name for x in value.expr.free_symbols)
    for part in value if isinstance(value, tuple) else ():
        yield from names_in(part)


def resolved(value: Any, sizes: Mapping[str, Any]) -> Any:
    """Nested tuples, with each `Dim` worked out from `sizes`."""
    if isinstance(value, Dim):
        known = {x: sizes[x.name] for x in value.expr.free_symbols}
        return evaluate_sympy(value.expr, known)
    return tuple(resolved(part, sizes) for part in value) if type(value) is tuple else value
