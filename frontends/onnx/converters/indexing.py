"""Gathers, scatters and selections. Every index that could be out of range is checked."""

from collections.abc import Callable

import numpy as np

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import index_ranges, indexing, scatter, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import constant, dtype, producer, rank, shape, size_tensor
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Value, is_float, is_one, same_dim, same_shape

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _scatter_reduce(
    put: Callable[[Value, Value, str | None], Value], x: Value, updates: Value, how: str
) -> Value:
    """Applies the reduction `how` with `put(x, updates, reduce)`. A mean includes the old value."""
    if choice("reduction", how, "mean", *_REDUCTIONS) != "mean":
        return put(x, updates, _REDUCTIONS[how])
    wide = "float64" if is_float(dtype(x)) else "uint64" if dtype(x) == "uint64" else "int64"
    total = put(P.cast(x, wide), P.cast(updates, wide), "sum")
    counts = put(shapes.full(shape(x), 1, wide), shapes.full(shape(updates), 1, wide), "sum")
    return P.cast((P.div if is_float(wide) else P.floor_div)(total, counts), dtype(x))


@converts("Gather", narrow_types="moved")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = sizes.axis_index(axis, rank(x))
    size = shape(x)[axis]
    if rank(indices) == 0 and isinstance(size, int):
        (position,) = sizes.static(indices) or [size]
        if -size <= position < size:
            return shapes.select(x, axis, position % size)
    return indexing.take(x, indices, axis)


def _elements_axis(x: Value, indices: Value, axis: int) -> int:
    axis = sizes.axis_index(axis, rank(x))
    if rank(indices) != rank(x):
        raise sizes.mismatch(f"the indices have rank {rank(indices)}, and the data {rank(x)}")
    for other in (other for other in range(rank(x)) if other != axis):
        problem = f"the indices are larger than the data along axis {other}"
        sizes.require_at_most(shape(indices)[other], shape(x)[other], problem)
    return axis


@converts("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather_elements(x, indices, _elements_axis(x, indices, axis))


def _coordinates(x: Value, indices: Value, batch_axes: int = 0) -> list[Value]:
    """Splits index tuples, along the last axis, into one tensor for each leading axis of `x`."""
    count = shape(indices)[-1]
    if not isinstance(count, int):
        raise Unsupported("with a result whose rank is known only at run time")
    if not 0 < count <= rank(x) - batch_axes or not 0 <= batch_axes < rank(indices):
        problem = f"indices of shape {shape(indices)} do not fit data of shape {shape(x)}"
        raise sizes.mismatch(problem)
    batch = shape(x)[:batch_axes]
    indices = sizes.conform(indices, (*batch, *shape(indices)[batch_axes:]), "the indices")
    grid = [shapes.iota(size, rank(indices) - 2 - axis) for axis, size in enumerate(batch)]
    joined = producer(indices, "concat")
    parts = [] if joined is None else list(joined.args[0].fields)
    if parts and len(parts) == count and all(is_one(shape(part)[-1]) for part in parts):
        return grid + [shapes.reshape(part, shape(indices)[:-1]) for part in parts]
    return grid + [shapes.select(indices, -1, i) for i in range(count)]


def _assign_slice(x: Value, coordinates: list[Value], updates: Value) -> Value | None:
    """Converts `x[:, k] = updates`, which exporters write as a scatter with a grid of indices.

    Returns None unless each of the coordinates runs along its whole axis, or is one position.
    """
    grid, own, fixed = shape(coordinates[0]), shape(x), []
    if len(grid) != len(coordinates):
        return None
    for axis, index in enumerate(map(indexing.unbroadcast, coordinates)):
        line = shapes.replaced([1] * len(grid), axis, grid[axis])
        if not same_shape(shape(index), line):
            return None
        if not (same_dim(grid[axis], own[axis]) and index_ranges.is_iota(index)):
            fixed.append(axis)
    if not all(is_one(grid[axis]) for axis in fixed):
        return None
    result = sizes.conform(updates, (*grid, *own[len(grid) :]), "the updates")
    for axis in fixed:
        position = indexing.checked_once(coordinates[axis], own[axis], wrap=True)
        steps = shapes.iota(own[axis], len(own) - 1 - axis)
        result = P.where(P.eq(steps, shapes.reshape(position, ())), result, x)
    return result


@converts("GatherND", "com.microsoft::GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.index(x, _coordinates(x, indices, batch_dims))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = _elements_axis(x, indices, axis)
    updates = sizes.conform(updates, shape(indices), "the updates")

    def put(x: Value, updates: Value, reduce: str | None) -> Value:
        return scatter.scatter_elements(x, indices, updates, axis, reduce)

    return _scatter_reduce(put, x, updates, reduction)


@converts("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    coordinates = _coordinates(x, indices)
    if reduction == "none" and (result := _assign_slice(x, coordinates, updates)) is not None:
        return result
    selection = indexing.Selection(shape(x), coordinates)
    updates = sizes.conform(updates, selection.shape, "the updates")
    return _scatter_reduce(lambda x, *rest: scatter.put(x, selection, *rest), x, updates, reduction)


@converts("TensorScatter", narrow_types="moved")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = sizes.axis_index(axis, rank(cache))
    own, length = shape(cache), shape(update)[axis]
    update = sizes.conform(update, shapes.replaced(own, axis, length), "the update")
    sizes.require_at_most(length, own[axis], "the update is longer than the cache")
    starts = shapes.full(own[:1], 0, "int64") if starts is None else starts
    starts = along(sizes.conform(starts, own[:1], "the write indices"), 0, len(own))
    positions = P.add(starts, shapes.iota(length, len(own) - 1 - axis))
    if choice("mode", mode, "linear", "circular") == "circular":
        positions = P.floor_mod(positions, own[axis])
    positions = shapes.broadcast_to(positions, shape(update))
    return scatter.scatter_elements(cache, positions, update, axis, wrap=False)


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    batch_axis, time_axis = sizes.axis_indices([batch_axis, time_axis], 2)
    steps = shape(x)[time_axis]
    lengths = sizes.conform(lengths, [shape(x)[batch_axis]], "the lengths")
    sizes.require(within(lengths, 0, steps + 1), "a sequence's length is out of range")
    lengths, time = along(lengths, batch_axis, rank(x)), shapes.iota(steps, rank(x) - 1 - time_axis)
    source = P.where(P.lt(time, lengths), P.sub(P.sub(lengths, 1), time), time)
    return indexing.lookup_elements(x, shapes.broadcast_to(source, shape(x)), time_axis)


@converts("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (shapes.flatten(x), 0) if axis is None else (x, sizes.axis_index(axis, rank(x)))
    length = sizes.at_most(shape(condition)[0], shape(x)[axis])
    return indexing.lookup(x, sorting.true_positions(shapes.narrow(condition, 0, 0, length)), axis)


@converts("NonZero")
def nonzero(x: Value) -> Value:
    if (known := constant_value(x)) is not None:
        return constant(np.array(np.nonzero(np.atleast_1d(known)), np.int64))
    return shapes.swap_axes(sorting.true_coordinates(x), 0, 1)


@converts("TopK")
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(x, size_tensor([k]), axis=axis)


@converts("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """Converts TopK. The result is always sorted, which `sorted=0` also allows."""
    axis = sizes.axis_index(axis, rank(x))
    (count,) = sizes.read(sizes.scalar(k, "k"), "k")
    sizes.require_at_most(count, shape(x)[axis], "k is larger than the axis")
    return sorting.top_k(x, count, axis, bool(largest))


@converts("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1, node: Node) -> tuple[Value, ...]:
    x, axis = (shapes.flatten(x), 0) if axis is None else (x, sizes.axis_index(axis, rank(x)))
    wanted = [name for n, name in enumerate(sorting.Unique._fields) if node.wants(n) or not sorted]
    found = sorting.unique(x, axis, wanted=wanted)
    if sorted:
        return tuple(found)
    order = sorting.argsort(found.first, 0)
    return (
        indexing.lookup(found.values, order, axis),
        indexing.lookup(found.first, order, 0),
        indexing.lookup(sorting.argsort(order, 0), found.inverse, 0),
        indexing.lookup(found.counts, order, 0),
    )
