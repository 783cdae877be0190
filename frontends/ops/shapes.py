"""Operators that only move or create data. Each returns its operand if there is nothing to do."""

import re
from collections.abc import Sequence

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops.promotion import Operand, cast
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import (
    Dim,
    Shape,
    Value,
    as_expr,
    is_empty,
    is_one,
    numel,
    same_shape,
    simplify,
)


def spelled(size: object) -> str:
    """Formats a size, or a text that mentions sizes, without TVMScript's `T.` notation."""
    return re.sub(r"\bT\.", "", re.sub(r"\bT\.int64\((-?\d+)\)", r"\1", str(size)))


def min_dim(a: Dim, b: Dim) -> Dim:
    return simplify(tirx.min(as_expr(a), as_expr(b)))


def max_dim(a: Dim, b: Dim) -> Dim:
    return simplify(tirx.max(as_expr(a), as_expr(b)))


def replaced(sizes: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    """Returns `sizes` with one non-negative axis replaced by any number of `new` sizes."""
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def around(sizes: Sequence[Dim], axis: int) -> Shape:
    """Collapses a shape to three sizes: all before `axis`, the axis, and all after it."""
    return numel(sizes[:axis]), sizes[axis], numel(sizes[axis + 1 :])


def full(sizes: Sequence[Dim], value: Operand, of: str) -> Value:
    """Returns a tensor filled with a number, a symbolic size or a 0-d tensor."""
    value = cast(value, of)
    return emit(R.full([as_expr(size) for size in sizes], value, of)) if sizes else value


def iota(size: Dim, trailing: int = 0) -> Value:
    """Returns 0, 1, ... in int64, followed by `trailing` axes of size 1."""
    steps = emit(R.arange(as_expr(0), as_expr(size), as_expr(1), "int64"))
    return reshape(steps, (size, *[1] * trailing))


def reshape(x: Value, sizes: Sequence[Dim]) -> Value:
    """Reshapes `x` to `sizes`, which are literal: -1 is not allowed, and 0 means 0."""
    x = emit(x)
    if same_shape(shape(x), sizes):
        return x
    if is_empty(sizes):
        return full(sizes, 0, dtype(x))
    return emit(R.reshape(x, [as_expr(size) for size in sizes]))


def flatten(x: Value) -> Value:
    x = emit(x)
    return reshape(x, (numel(shape(x)),))


def at_least_1d(x: Value) -> Value:
    x = emit(x)
    return reshape(x, shape(x) or (1,))


def unsqueeze(x: Value, axis: int) -> Value:
    x = emit(x)
    sizes, axis = shape(x), axis % (rank(x) + 1)
    return reshape(x, (*sizes[:axis], 1, *sizes[axis:]))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = [axis % len(order) for axis in order]
    return emit(x if order == sorted(order) else R.permute_dims(x, order))


def swap_axes(x: Value, a: int, b: int) -> Value:
    x = emit(x)
    order = list(range(rank(x)))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(x, order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    x = emit(x)
    order = list(range(rank(x)))
    order.insert(destination % rank(x), order.pop(source))
    return permute(x, order)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """Returns the broadcast shape. Sizes other than a literal 1 are assumed to be equal."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for sizes in shapes:
        for axis, size in enumerate(sizes, len(result) - len(sizes)):
            if is_one(result[axis]) or (isinstance(size, int) and size != 1):
                result[axis] = size
    return tuple(result)


def align(x: Value, sizes: Sequence[Dim]) -> Value:
    """Rewrites the shape of `x` in terms of `sizes`, so that Relax can prove that it broadcasts."""
    x = emit(x)
    pairs = zip(shape(x), sizes[len(sizes) - rank(x) :], strict=True)
    return reshape(x, [1 if is_one(own) else size for own, size in pairs])


def broadcast_to(x: Value, sizes: Sequence[Dim]) -> Value:
    x = align(x, sizes)
    if same_shape(shape(x), sizes):
        return x
    if is_empty(sizes):
        return full(sizes, 0, dtype(x))
    return emit(R.broadcast_to(x, [as_expr(size) for size in sizes]))


def broadcast(*values: Value) -> list[Value]:
    tensors = [emit(x) for x in values]
    common = broadcast_shapes(*map(shape, tensors))
    return [broadcast_to(x, common) for x in tensors]


def narrow(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """Slices `length` elements from `start`, a positive `step` apart. All must lie inside `x`."""
    x = emit(x)
    axis %= rank(x)
    sizes = replaced(shape(x), axis, length)
    if is_empty(sizes):
        return full(sizes, 0, dtype(x))
    if same_shape(sizes, shape(x)):
        return x
    stop = simplify(start + (length - 1) * step + 1)
    bounds = ([as_expr(bound)] for bound in (start, stop, step))
    return reshape(R.strided_slice(x, [axis], *bounds, assume_inbound=True), sizes)


def select(x: Value, axis: int, position: Dim) -> Value:
    """Returns the slice at one in-range position, without its axis."""
    x = emit(x)
    return reshape(narrow(x, axis, position, 1), replaced(shape(x), axis % rank(x)))


def split(x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    x = emit(x)
    return [narrow(x, axis, simplify(sum(lengths[:i])), n) for i, n in enumerate(lengths)]


def concat(values: Sequence[Value], axis: int) -> Value:
    """Concatenates tensors of one dtype and rank. Their other sizes are assumed to be equal."""
    parts = [emit(x) for x in values]
    axis %= rank(parts[0])
    parts = [x for x in parts if not is_empty([shape(x)[axis]])] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    first = shape(parts[0])
    return emit(R.concat([reshape(x, replaced(first, axis, shape(x)[axis])) for x in parts], axis))


def stack(values: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(x, axis) for x in values], axis)


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    """Repeats `x` along each axis. Extra leading `repeats` add axes."""
    x = emit(x)
    pairs = list(zip(repeats, (*[1] * (len(repeats) - rank(x)), *shape(x)), strict=True))
    spread = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = broadcast_to(spread, [n for pair in pairs for n in pair])
    return reshape(copies, [count * size for count, size in pairs])


def repeat_elements(x: Value, repeats: Sequence[Dim]) -> Value:
    """Repeats each element of `x` in place, a number of times along each axis."""
    x = emit(x)
    pairs = list(zip(shape(x), repeats, strict=True))
    runs = [(size,) if is_one(count) else (size, count) for size, count in pairs]
    spread = reshape(x, [n for run in runs for n in (run[0], 1)[: len(run)]])
    copies = broadcast_to(spread, [n for run in runs for n in run])
    return reshape(copies, [simplify(size * count) for size, count in pairs])
