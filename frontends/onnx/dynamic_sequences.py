"""ONNX sequences whose length is known only at run time. Other sequences are Python lists."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.forms import MAX_ELEMENT_RANK
from tessera_tvm.frontends.ops import indexing, reduction, scatter, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import shape, size_tensor
from tessera_tvm.ir.types import Dim, Value, numel


@dataclass(frozen=True)
class EmptySequence:
    """A sequence that is known to have no elements."""

    dtype: str


# The sizes that all elements share, with None where they vary. None if there is no element yet.
Template = tuple[int | None, ...] | None


@dataclass(frozen=True)
class DynamicSequence:
    """A sequence of tensors of one rank, which are flattened and concatenated in `data`."""

    data: Value
    dims: Value  # a row of `MAX_ELEMENT_RANK` sizes for each element, padded with ones
    template: Template

    @property
    def length(self) -> Dim:
        return shape(self.dims)[0]

    @property
    def counts(self) -> Value:
        """The number of scalars in each element."""
        return reduction.reduce("prod", self.dims, [1])

    def start(self, position: Value) -> Value:
        """Returns the offset in `data` at which the element at `position` begins."""
        earlier = P.lt(shapes.iota(self.length), position)
        return reduction.reduce("sum", P.where(earlier, self.counts, 0), None)

    def shape_from(self, row: Value) -> list[Dim]:
        """Reads an element's shape from its row of `dims`, keeping the template's static sizes."""
        if self.template is None:
            raise Unsupported("on a sequence that never has an element")
        found = sizes.read(row)
        return [found[i] if size is None else size for i, size in enumerate(self.template)]


def common_template(a: Template, b: Template) -> Template:
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):
        raise Unsupported("with a sequence of run-time length whose elements differ in rank")
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def template_of(dims: Sequence[Dim]) -> Template:
    if len(dims) > MAX_ELEMENT_RANK:
        raise Unsupported(f"with a sequence of run-time length and over {MAX_ELEMENT_RANK} axes")
    return tuple(size if isinstance(size, int) else None for size in dims)


def _dims_row(dims: Sequence[Dim]) -> Value:
    return shapes.unsqueeze(size_tensor([*dims, *[1] * (MAX_ELEMENT_RANK - len(dims))]), 0)


def as_dynamic(sequence: object) -> DynamicSequence:
    """Converts a sequence in any of its three forms: a list, empty or dynamic."""
    if isinstance(sequence, DynamicSequence):
        return sequence
    if isinstance(sequence, EmptySequence):
        data = shapes.full([0], 0, sequence.dtype)
        return DynamicSequence(data, shapes.full([0, MAX_ELEMENT_RANK], 0, "int64"), None)
    if not isinstance(sequence, list):
        raise sizes.mismatch("a value that must be a sequence is not one")
    template = functools.reduce(common_template, (template_of(shape(x)) for x in sequence))
    data = shapes.concat([shapes.flatten(x) for x in sequence], 0)
    dims = shapes.concat([_dims_row(shape(x)) for x in sequence], 0)
    return DynamicSequence(data, dims, template)


def at(sequence: DynamicSequence, position: Value) -> Value:
    """Returns the element at a position that is known to be in range."""
    wanted = sequence.shape_from(indexing.lookup(sequence.dims, position, 0))
    places = P.add(shapes.iota(numel(wanted)), sequence.start(position))
    return shapes.reshape(indexing.lookup(sequence.data, places, 0), wanted)


def append(sequence: object, x: Value) -> DynamicSequence:
    """Appends `x` to a sequence in any form, which copies the sequence."""
    old, new = as_dynamic(sequence), as_dynamic([x])
    data, dims = shapes.concat([old.data, new.data], 0), shapes.concat([old.dims, new.dims], 0)
    return DynamicSequence(data, dims, common_template(old.template, new.template))


def gather(sequence: DynamicSequence, positions: Value) -> DynamicSequence:
    """Returns the sequence of the elements at `positions`."""
    counts = indexing.lookup(sequence.counts, positions, 0)
    element, offset = _run_positions(counts)
    starts = indexing.lookup(_starts(sequence.counts), positions, 0)
    data = indexing.lookup(sequence.data, P.add(indexing.lookup(starts, element, 0), offset), 0)
    return DynamicSequence(data, indexing.lookup(sequence.dims, positions, 0), sequence.template)


def _starts(counts: Value) -> Value:
    return P.sub(reduction.scan("sum", counts, 0), counts)


def _run_positions(counts: Value) -> tuple[Value, Value]:
    """For consecutive runs of lengths `counts`, returns each position's run and offset in it."""
    places = shapes.iota(*sizes.read(reduction.reduce("sum", counts, None)))
    run = sorting.search_sorted(reduction.scan("sum", counts, 0), places, True)
    return run, P.sub(places, indexing.lookup(_starts(counts), run, 0))


def _rows_in_data(lengths: Value, outer: Dim) -> Value:
    """Maps each (outer, axis) position of the concatenated elements to its row in `data`."""
    element, offset = _run_positions(lengths)
    first = P.add(P.mul(indexing.lookup(_starts(lengths), element, 0), outer), offset)
    return P.add(first, P.mul(shapes.iota(outer, 1), indexing.lookup(lengths, element, 0)))


def concat(sequence: DynamicSequence, axis: int, stacked: bool) -> Value:
    """Concatenates the elements along `axis`, or stacks them along a new one."""
    first = P.maximum(reduction.reduce("max", sequence.dims, [0]), 0)
    dims = sequence.shape_from(first)
    axis = sizes.axis_index(axis, len(dims) + stacked)
    free = P.eq(shapes.iota(MAX_ELEMENT_RANK), -1 if stacked else axis)
    sizes.require(R.logical_or(P.eq(sequence.dims, first), free), "the shapes in a sequence differ")
    if stacked:
        return shapes.move_axis(shapes.reshape(sequence.data, (sequence.length, *dims)), 0, axis)
    outer, _, inner = shapes.around(dims, axis)
    rows = _rows_in_data(shapes.select(sequence.dims, 1, axis), outer)
    places = P.add(P.mul(shapes.unsqueeze(rows, 2), inner), shapes.iota(inner))
    whole = shapes.replaced(dims, axis, shape(rows)[1])
    return shapes.reshape(indexing.lookup(sequence.data, places, 0), whole)


def split(x: Value, axis: int, lengths: Value, keep_axis: bool) -> DynamicSequence:
    """Splits `x` along `axis` into parts of `lengths`, which must add up to the axis's size."""
    outer, size, inner = shapes.around(shape(x), axis)
    rows = shapes.reshape(x, (outer * size, inner))
    data = scatter.scatter(rows, _rows_in_data(lengths, outer), rows, 0, None)
    dims = shapes.replaced(shape(x), axis, *[1] * keep_axis)
    template = template_of(shapes.replaced(shape(x), axis, *[None] * keep_axis))
    cut = P.eq(shapes.iota(MAX_ELEMENT_RANK), axis if keep_axis else -1)
    data = shapes.flatten(data)
    return DynamicSequence(data, P.where(cut, along(lengths, 0, 2), _dims_row(dims)), template)
