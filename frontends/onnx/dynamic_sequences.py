"""Sequences whose length only the running model knows. Any other is a Python list."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.ops import indexing, reduction, scatter, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import shape, size_tensor
from tessera_tvm.ir.types import Dim, Value, numel

_WIDTH = 8  # the most axes that an element may have


@dataclass(frozen=True)
class Empty:
    """A sequence that is known to have no elements."""

    dtype: str


Template = (
    tuple[int | None, ...] | None
)  # the sizes that all elements share; None if there are none yet


@dataclass(frozen=True)
class Ragged:
    """Tensors of one rank, flattened and laid end to end."""

    data: Value
    dims: Value  # a row of `_WIDTH` sizes for each element, padded with ones
    template: Template

    @property
    def length(self) -> Dim:
        return shape(self.dims)[0]

    @property
    def counts(self) -> Value:
        return reduction.reduce("prod", self.dims, [1])

    def start(self, position: Value) -> Value:
        """Where an element begins in `data`."""
        earlier = P.lt(shapes.iota(self.length), position)
        return reduction.reduce("sum", P.where(earlier, self.counts, 0), None)

    def shape_from(self, row: Value) -> list[Dim]:
        if self.template is None:
            raise Unsupported("on a sequence that never has an element")
        found = sizes.read(row)
        return [found[i] if size is None else size for i, size in enumerate(self.template)]


def merged(a: Template, b: Template) -> Template:
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):
        raise Unsupported("with a sequence of run-time length whose elements differ in rank")
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def template_of(dims: Sequence[Dim]) -> Template:
    if len(dims) > _WIDTH:
        raise Unsupported(f"with a sequence of run-time length and over {_WIDTH} axes")
    return tuple(size if isinstance(size, int) else None for size in dims)


def _row(dims: Sequence[Dim]) -> Value:
    return shapes.unsqueeze(size_tensor([*dims, *[1] * (_WIDTH - len(dims))]), 0)


def of(sequence: Any) -> Ragged:
    """Any sequence in this form."""
    if isinstance(sequence, Ragged):
        return sequence
    if isinstance(sequence, Empty):
        return Ragged(
            shapes.full([0], 0, sequence.dtype), shapes.full([0, _WIDTH], 0, "int64"), None
        )
    template = functools.reduce(merged, (template_of(shape(x)) for x in sequence))
    data = shapes.concat([shapes.flatten(x) for x in sequence], 0)
    return Ragged(data, shapes.concat([_row(shape(x)) for x in sequence], 0), template)


def at(sequence: Ragged, position: Value) -> Value:
    """The element at a position that is known to be in range."""
    wanted = sequence.shape_from(indexing.lookup(sequence.dims, position, 0))
    places = P.add(shapes.iota(numel(wanted)), sequence.start(position))
    return shapes.reshape(indexing.lookup(sequence.data, places, 0), wanted)


def appended(sequence: Ragged, other: Ragged) -> Ragged:
    return Ragged(
        shapes.concat([sequence.data, other.data], 0),
        shapes.concat([sequence.dims, other.dims], 0),
        merged(sequence.template, other.template),
    )


def picked(sequence: Ragged, positions: Value) -> Ragged:
    """The elements at these positions."""
    counts = indexing.lookup(sequence.counts, positions, 0)
    element, offset = _runs(counts)
    starts = indexing.lookup(_starts(sequence.counts), positions, 0)
    data = indexing.lookup(sequence.data, P.add(indexing.lookup(starts, element, 0), offset), 0)
    return Ragged(data, indexing.lookup(sequence.dims, positions, 0), sequence.template)


def _starts(counts: Value) -> Value:
    return P.sub(reduction.scan("sum", counts, 0), counts)


def _runs(counts: Value) -> tuple[Value, Value]:
    """For runs of these lengths, end to end: each place's run, and its offset within it."""
    places = shapes.iota(*sizes.read(reduction.reduce("sum", counts, None)))
    run = sorting.search_sorted(reduction.scan("sum", counts, 0), places, True)
    return run, P.sub(places, indexing.lookup(_starts(counts), run, 0))


def _rows_in_data(lengths: Value, outer: Dim) -> Value:
    """Where `data` has each (outer, place along the axis) of elements joined along an axis."""
    element, offset = _runs(lengths)
    first = P.add(P.mul(indexing.lookup(_starts(lengths), element, 0), outer), offset)
    return P.add(first, P.mul(shapes.iota(outer, 1), indexing.lookup(lengths, element, 0)))


def joined(sequence: Ragged, axis: int, stacked: bool) -> Value:
    first = P.maximum(reduction.reduce("max", sequence.dims, [0]), 0)
    dims = sequence.shape_from(first)
    axis = sizes.axis_index(axis, len(dims) + stacked)
    free = P.eq(shapes.iota(_WIDTH), -1 if stacked else axis)
    sizes.require(R.logical_or(P.eq(sequence.dims, first), free), "the shapes in a sequence differ")
    if stacked:
        return shapes.move_axis(shapes.reshape(sequence.data, (sequence.length, *dims)), 0, axis)
    outer, _, inner = shapes.around(dims, axis)
    rows = _rows_in_data(shapes.select(sequence.dims, 1, axis), outer)
    places = P.add(P.mul(shapes.unsqueeze(rows, 2), inner), shapes.iota(inner))
    whole = shapes.replaced(dims, axis, shape(rows)[1])
    return shapes.reshape(indexing.lookup(sequence.data, places, 0), whole)


def split(x: Value, axis: int, lengths: Value, each: int | None, keep_axis: bool) -> Ragged:
    """`x` cut into `lengths`, which add up to its axis. `each` is their one value, if known."""
    outer, size, inner = shapes.around(shape(x), axis)
    rows = shapes.reshape(x, (outer * size, inner))
    data = scatter.scatter(rows, _rows_in_data(lengths, outer), rows, 0, None)
    dims = shapes.replaced(shape(x), axis, *[1] * keep_axis)
    template = template_of(shapes.replaced(shape(x), axis, *[each] * keep_axis))
    cut = P.eq(shapes.iota(_WIDTH), axis if keep_axis else -1)
    return Ragged(shapes.flatten(data), P.where(cut, along(lengths, 0, 2), _row(dims)), template)
