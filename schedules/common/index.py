"""Index arithmetic that folds static sizes in Python, and tracks which lanes are contiguous.

A coordinate is an int, a scalar expression, `Lanes`, or a vector expression (a gather). Division
and remainder assume non-negative operands.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import TypeAlias, TypeGuard, TypeVar, overload

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, Shape, as_dim, as_expr, is_one, matching_axes, numel


@dataclass(frozen=True, eq=False)
class Lanes:
    """The coordinates `base + stride * lane`, for a vector of `count` lanes."""

    base: Dim
    count: int
    stride: Dim = 1
    aligned: bool = False  # the stride is 1, and `base` is a multiple of `count`


Coord: TypeAlias = Dim | Lanes
C = TypeVar("C", Dim, Lanes)  # arithmetic on scalars gives scalars


def lanes_at(base: Dim, count: int, aligned: bool = False) -> Coord:
    return base if count == 1 else Lanes(base, count, aligned=aligned)


def first(coord: Coord) -> Dim:
    """Returns the coordinate of the first lane."""
    return coord.base if isinstance(coord, Lanes) else coord


def expr(coord: Coord) -> ir.Expr:
    if isinstance(coord, Lanes):
        return tirx.Ramp(as_expr(coord.base), as_expr(coord.stride), coord.count)
    return as_expr(coord)


def lane_count(value: Coord) -> int:
    if isinstance(value, Lanes):
        return value.count
    return 1 if isinstance(value, int | float) else int(value.ty.dtype.lanes)


def _is(coord: Coord, number: int) -> bool:
    return isinstance(coord, int) and coord == number


def is_multiple(coord: Coord, count: int) -> bool:
    """Tells whether the form of an expression shows it to be a multiple of `count`."""
    if isinstance(coord, tirx.Mul | tirx.Add | tirx.Sub | tirx.Min | tirx.Max):
        either_or_both = any if isinstance(coord, tirx.Mul) else all
        return either_or_both(is_multiple(part, count) for part in (coord.a, coord.b))
    return isinstance(coord, int | tirx.IntImm) and int(coord) % count == 0


def add(a: C, b: C) -> C:
    if _is(a, 0) or _is(b, 0):
        return b if _is(a, 0) else a
    if isinstance(b, Lanes):
        a, b = b, a
    if not isinstance(a, Lanes):
        return operator.add(a, b)
    if isinstance(b, Lanes):
        return Lanes(add(a.base, b.base), a.count, add(a.stride, b.stride))
    if lane_count(b) > 1:
        return expr(a) + b
    aligned = a.aligned and is_multiple(b, a.count)
    return Lanes(add(a.base, b), a.count, a.stride, aligned)


def mul(a: C, factor: Dim) -> C:
    if _is(a, 0) or _is(factor, 1):
        return a
    if isinstance(a, Lanes):
        return Lanes(mul(a.base, factor), a.count, mul(a.stride, factor))
    return a * factor


def _within_one_block(a: Coord, size: Dim) -> TypeGuard[Lanes]:
    return isinstance(a, Lanes) and a.aligned and isinstance(size, int) and size % a.count == 0


def div(a: Coord, size: Dim) -> Dim:
    if _is(size, 1) or _is(a, 0):
        return a
    if _within_one_block(a, size):
        return div(a.base, size)
    if isinstance(a, int) and isinstance(size, int):
        return a // size
    return tirx.truncdiv(expr(a), expr(size))


@overload
def mod(a: Dim, size: Dim) -> Dim: ...
@overload
def mod(a: Coord, size: Dim) -> Coord: ...
def mod(a: Coord, size: Dim) -> Coord:
    if _is(size, 1) or _is(a, 0):
        return 0
    if _within_one_block(a, size):
        return Lanes(mod(a.base, size), a.count, aligned=True)
    if isinstance(a, int) and isinstance(size, int):
        return a % size
    return tirx.truncmod(expr(a), expr(size))


def ceil_div(a: Dim, size: Dim) -> Dim:
    return div(add(a, size - 1), size)


def min(a: Coord, b: Coord) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return builtins.min(a, b)
    return as_dim(tirx.min(expr(a), expr(b)))


def max(a: Coord, b: Coord) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return builtins.max(a, b)
    return as_dim(tirx.max(expr(a), expr(b)))


def clamp(a: Coord, size: Dim) -> Dim:
    """Returns the nearest valid coordinate on an axis of `size`."""
    return max(min(a, size - 1), 0)


def inside(a: Coord, size: Dim) -> ir.Expr:
    return tirx.And(expr(a) >= as_expr(0), expr(a) < as_expr(size))


def ravel(coords: Sequence[Coord], shape: Sequence[Dim]) -> Coord:
    flat: Coord = 0
    for coord, size in zip(coords, shape, strict=True):
        flat = add(mul(flat, size), coord)
    return flat


def unravel(flat: Coord, shape: Sequence[Dim]) -> tuple[Coord, ...]:
    coords = []
    for axis in reversed(range(len(shape))):
        if all(is_one(size) for size in shape[:axis]):
            coords.append(0 if is_one(shape[axis]) else flat)
            flat = 0
        else:
            size = 1 if _is(shape[axis], 0) else shape[axis]
            coords.append(mod(flat, size))
            flat = div(flat, size)
    return tuple(reversed(coords))


def _memoized(derive: Callable[[Index, Shape], Index]) -> Callable[[Index, Shape], Index]:
    @wraps(derive)
    def memoized(at: Index, shape: Shape) -> Index:
        key = derive, *(n if isinstance(n, int) else tvm_ffi.StructuralKey(n) for n in shape)
        if key not in at._derived:
            at._derived[key] = derive(at, shape)
        return at._derived[key]

    return memoized


class Index:
    """A position in a tensor, given by its coordinates, its flat offset, or both.

    An operand of the same shape is read at the flat offset, which needs no division.
    """

    def __init__(
        self, shape: Shape, coords: Sequence[Coord] | None = None, flat: Coord | None = None
    ):
        self.shape = shape
        self.tail: tuple[int, Coord] = (0, 0)  # a count of last axes, and the offset in them
        self._unshaped: Index | None = None  # the index that this one was reshaped from
        self._derived: dict[Hashable, Index] = {}  # so that equal indices are one object
        if coords is not None:
            self.coords = tuple(coords)
        if flat is not None:
            self.flat = flat

    @cached_property
    def coords(self) -> tuple[Coord, ...]:
        return unravel(self.flat, self.shape)

    @cached_property
    def flat(self) -> Coord:
        return ravel(self.coords, self.shape)

    @staticmethod
    def in_row(shape: Shape, row: Dim, column: Coord, axes: int = 1) -> Index:
        """Returns the index at `column` within the last `axes` axes and `row` within the others."""
        split = builtins.max(len(shape) - axes, 0)
        coords = (*unravel(row, shape[:split]), *unravel(column, shape[split:]))
        at = Index(shape, coords, add(mul(row, numel(shape[split:])), column))
        at.tail = (len(shape) - split, column)
        return at

    @_memoized
    def broadcast_from(self, shape: Shape) -> Index:
        """Returns the index, in an operand of `shape`, of the element that broadcasts to here."""
        lead = len(self.shape) - len(shape)
        same = [is_one(a) == is_one(b) for a, b in zip(shape, self.shape[lead:], strict=True)]
        if not lead and all(same):
            return self
        coords = [c if kept else 0 for c, kept in zip(self.coords[lead:], same, strict=True)]
        at = Index(shape, coords)
        axes, column = self.tail
        split = len(shape) - axes
        if axes > 1 and split >= 0 and all(same[split:]):
            at.tail = self.tail
            at.flat = add(mul(ravel(coords[:split], shape[:split]), numel(shape[split:])), column)
        return at

    @_memoized
    def reshaped(self, shape: Shape) -> Index:
        """Returns the same element's index in another shape, reusing unchanged axes."""
        first = self._unshaped or self  # so that axes which were merged split without a division
        coords: list[Coord] = []
        for ours, theirs in matching_axes(first.shape, shape):
            coords += unravel(ravel(first.coords[ours], first.shape[ours]), shape[theirs])
        at = Index(shape, coords, self.flat)
        at._unshaped = first
        return at
