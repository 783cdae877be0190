"""Scatters. Of several updates that overwrite one position, the last wins."""

from collections.abc import Sequence
from dataclasses import dataclass

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import loop_dtype
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.combiners import identity
from tessera_tvm.ir.types import Shape, Value, is_empty, is_float, is_one, numel, same_shape
from tessera_tvm.schedules.families.scatter import operators


@dataclass(frozen=True)
class Destinations:
    """Where a scatter writes, in a tensor that is viewed as three `sizes`.

    The `positions` lie along the middle axis, and may broadcast along the other two.
    """

    sizes: Shape
    positions: Value

    @staticmethod
    def along(sizes: Shape, positions: Value, axis: int) -> "Destinations":
        """Describes the slices that `indexing.lookup` would read at in-range `positions`."""
        positions = emit(positions)
        listed = shapes.reshape(positions, (1, numel(shape(positions)), 1))
        return Destinations(shapes.around(sizes, axis), listed)

    @staticmethod
    def of_elements(sizes: Shape, index: Value, axis: int, *, wrap: bool) -> "Destinations":
        """Checks `index`, and describes the elements that `indexing.gather_elements` would read."""
        axis, whole = axis % len(sizes), shape(index)
        index = indexing.checked_once(index, sizes[axis], wrap=wrap)
        if not same_shape(shapes.replaced(whole, axis), shapes.replaced(sizes, axis)):
            offsets = indexing.element_offsets(sizes, shapes.broadcast_to(index, whole), axis)
            return Destinations.along((numel(sizes),), offsets, 0)
        before, after = (
            shape(index)[axes] if is_one(numel(shape(index)[axes])) else whole[axes]
            for axes in (slice(axis), slice(axis + 1, None))
        )
        index = shapes.broadcast_to(index, (*before, whole[axis], *after))
        positions = shapes.reshape(index, shapes.around(shape(index), axis))
        return Destinations(shapes.around(sizes, axis), positions)

    def write(
        self, x: Value, updates: Value, reduce: str | None = None, include_self: bool = True
    ) -> Value:
        """Returns `x` with `updates` applied.

        `reduce` is "sum", "mean", "prod", "max" or "min", or None to overwrite. Without
        `include_self`, an element that is updated at all loses its old value.
        """
        x, (outer, _, inner), count = emit(x), self.sizes, shape(self.positions)[1]
        if is_empty((*self.sizes, count)):
            return x
        kind = "sum" if reduce == "mean" else reduce or "last"
        working = loop_dtype(dtype(x)) if reduce else dtype(x)
        start = shapes.reshape(x, self.sizes)
        if reduce and not include_self:
            start = P.where(P.gt(self._counts(), 0), identity(kind, dtype(x)), start)
        updates = shapes.reshape(P.cast(updates, working), (outer, count, inner))
        total = operators.scatter(P.cast(start, working), self.positions, updates, kind=kind)
        total = P.cast(total, dtype(x))
        if reduce == "mean":
            counts = P.add(self._counts(), 1) if include_self else P.maximum(self._counts(), 1)
            total = (P.div if is_float(dtype(x)) else P.floor_div)(total, counts)
        return shapes.reshape(total, shape(x))

    def _counts(self) -> Value:
        """Counts the updates of each element, in a tensor that broadcasts as the positions do."""
        zeros = shapes.full(shapes.replaced(shape(self.positions), 1, self.sizes[1]), 0, "int64")
        ones = shapes.full(shape(self.positions), 1, "int64")
        return emit(operators.scatter(zeros, self.positions, ones, kind="sum"))


def scatter(x: Value, positions: Value, updates: Value, axis: int, reduce: str | None) -> Value:
    """Writes `updates` at in-range `positions` along `axis`, as the inverse of `indexing.lookup`.

    `reduce` is "sum", "prod", "max" or "min", or None to overwrite.
    """
    x = emit(x)
    return Destinations.along(shape(x), positions, axis).write(x, updates, reduce)


def scatter_elements(
    x: Value,
    index: Value,
    updates: Value,
    axis: int,
    reduce: str | None = None,
    *,
    wrap: bool = True,
) -> Value:
    """Writes where `indexing.gather_elements` would read. `updates` has the shape of `index`."""
    x = emit(x)
    destinations = Destinations.of_elements(shape(x), emit(index), axis, wrap=wrap)
    return destinations.write(x, updates, reduce)


def index_put(
    x: Value, indices: Sequence[Value | None], updates: Value, reduce: str | None = None
) -> Value:
    """Returns `x` after `x[indices] = updates` as in NumPy, where None stands for `:`."""
    x = emit(x)
    return put(x, indexing.Selection(shape(x), indices), updates, reduce)


def put(x: Value, selection: indexing.Selection, updates: Value, reduce: str | None) -> Value:
    updates = shapes.broadcast_to(updates, selection.shape)
    merged = scatter(selection.merge(x), selection.positions, updates, selection.axis, reduce)
    return selection.unmerge(merged)
