"""Cuts a signal into overlapping frames, and adds such frames up again."""

from tessera_tvm.frontends.ops import indexing, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, is_static
from tessera_tvm.schedules.common.movement import WINDOWS


def frames(x: Value, axis: int, count: Dim, size: Dim, hop: Dim) -> Value:
    """Replaces a non-negative `axis` by all its `count` frames, `hop` apart, and their samples."""
    x = emit(x)
    sizes = shapes.replaced(shape(x), axis, count, size)
    if is_static((size, hop)) and not is_empty(sizes):
        return shapes.reshape(WINDOWS(x, axis=axis, size=size, step=hop, dilation=1), sizes)
    return indexing.lookup(x, P.add(P.mul(shapes.iota(count, 1), hop), shapes.iota(size)), axis)


def overlap_add(x: Value, hop: int, length: Dim) -> Value:
    """Sums the frames on the last two axes, `hop` apart, into a signal of `length` samples."""
    *batch, count, size = shape(x := emit(x))
    if is_empty(shape(x)):
        return shapes.full((*batch, length), 0, dtype(x))
    pieces = (size + hop - 1) // hop
    x = padding.pad(x, [(0, pieces * hop - size)])
    x = shapes.reshape(x, (*batch, count, pieces, hop))
    if not is_static((count, pieces)) or pieces < count:
        x = shapes.swap_axes(x, -2, -3)
    # Piece j of frame i belongs at i + j. Rows that are cut one shorter shift by one each.
    rows, total = shape(x)[-3], count + pieces - 1
    x = shapes.reshape(padding.pad(x, [(0, rows), (0, 0)]), (*batch, rows * (total + 1), hop))
    x = shapes.reshape(shapes.narrow(x, -2, 0, rows * total), (*batch, rows, total, hop))
    signal = shapes.reshape(reduce("sum", x, [len(batch)]), (*batch, total * hop))
    return padding.pad(signal, [(0, length - total * hop)])
