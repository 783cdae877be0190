"""Reductions over segments, which are runs of an axis between neighbouring int64 `edges`."""

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import cast, sub
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Value, is_empty, numel, simplify
from tessera_tvm.schedules.families.segments import segment_reduce


def lengths(edges: Value) -> Value:
    count = simplify(shape(edges)[-1] - 1)
    return sub(shapes.narrow(edges, -1, 1, count), shapes.narrow(edges, -1, 0, count))


def reduce(kind: str, x: Value, edges: Value, start: float) -> Value:
    """Combines `start` with each segment of `x`, along the axis that is the last of `edges`.

    `kind` is "sum", "prod", "max" or "min". `x` must not hold bools or 16-bit floats.
    """
    x, axis = emit(x), rank(edges) - 1
    sizes = shapes.replaced(shape(x), axis, simplify(shape(edges)[-1] - 1))
    if is_empty(sizes) or is_empty(shape(x)):
        return shapes.full(sizes, start, dtype(x))
    totals = segment_reduce(
        shapes.broadcast_to(cast(start, dtype(x)), shapes.around(sizes, axis)),
        shapes.reshape(edges, (numel(shape(edges)[:-1]), shape(edges)[-1])),
        shapes.reshape(x, shapes.around(shape(x), axis)),
        kind=kind,
    )
    return shapes.reshape(totals, sizes)
