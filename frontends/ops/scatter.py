"""Scatters. Updates apply in order, so the last of several to one position wins."""

from collections.abc import Sequence

from tvm import tirx

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.frontends.ops.reduction import loop_dtype
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.combiners import combine
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Value, as_expr, is_empty, numel


def scatter(x: Value, positions: Value, updates: Value, axis: int, reduce: str | None) -> Value:
    """Writes `updates` at in-range `positions` along `axis`, as the inverse of `indexing.lookup`.

    `reduce` is "sum", "prod", "max" or "min", or None to overwrite.
    """
    x, positions = emit(x), shapes.flatten(positions)
    outer, size, inner = shapes.around(shape(x), axis)
    count, working = numel(shape(positions)), loop_dtype(dtype(x))
    if is_empty((outer, size, inner, count)):
        return x

    def write(loops: Loops, *buffers: tirx.Buffer) -> None:
        source, indices, values, result = buffers
        with loops.range(outer, "o", parallel=True) as o:
            with loops.range(size) as i, loops.range(inner, "j") as j:
                loops.store(result, load(source, o, i, j), o, i, j)
            with loops.range(count, "k") as k, loops.range(inner, "j") as j:
                # With guards disabled, an index may be out of range.
                index = tirx.max(tirx.min(load(indices, k), as_expr(size) - 1), as_expr(0))
                value = load(values, o, k, j)
                if reduce:
                    value = combine(reduce, load(result, o, index, j), value)
                loops.store(result, value, o, index, j)

    operands = [
        shapes.reshape(cast(x, working), (outer, size, inner)),
        positions,
        shapes.reshape(cast(updates, working), (outer, count, inner)),
    ]
    results = [((outer, size, inner), working)]
    (result,) = custom_kernel("scatter", operands, results, write, f"scatter.{reduce or 'last'}")
    return cast(shapes.reshape(result, shape(x)), dtype(x))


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
    index = indexing.checked(index, shape(x)[axis], wrap=wrap)
    positions = indexing.element_offsets(shape(x), index, axis)
    return shapes.reshape(scatter(shapes.flatten(x), positions, updates, 0, reduce), shape(x))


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
