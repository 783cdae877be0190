"""Slices and padding, whose bounds and axes may all be given at run time."""

from tessera_tvm.frontends.onnx import run_time_axes, sizes
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import LARGEST_SIZE, provable
from tessera_tvm.frontends.ops import indexing, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import wrap_negative
from tessera_tvm.ir.builder import dtype, rank, shape, size_tensor
from tessera_tvm.ir.types import Dim, Value, is_empty, is_static


@converts("Slice")
def slice_by_attributes(
    x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Value:
    return slice_(x, *(size_tensor(v) for v in (starts, ends, axes) if v is not None))


@converts("Slice", since=10, narrow_types="moved")
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    if axes is None and steps is None and not is_static(shape(starts)):
        starts, ends = _for_all_axes(starts, ends, rank(x))
    known = (v for v in (axes, steps, starts) if v is not None and is_static(shape(v)))
    count, tensor = sizes.count(next(known, ends)), sizes.shape_values().tensor
    axes = tensor(range(count)) if axes is None else axes
    steps = tensor([1] * count) if steps is None else steps
    starts, ends, axes, steps = (
        P.cast(sizes.conform(v, [count], "a slice's bounds"), "int64")
        for v in (starts, ends, axes, steps)
    )
    if not all(sizes.static(steps) or [0]):
        sizes.require(P.ne(steps, 0), "the step of a slice is zero")
    named = sizes.static(axes)
    if named is None:
        defaults = ((starts, 0), (ends, LARGEST_SIZE), (steps, 1))
        starts, ends, steps = (
            run_time_axes.for_each_axis(v, axes, rank(x), d) for v, d in defaults
        )
        named = list(range(rank(x)))
    firsts, lasts, strides = sizes.known(starts), sizes.known(ends), sizes.static(steps)
    for i, axis in enumerate(sizes.axis_indices(named, rank(x))):
        sliced = None
        if firsts and lasts and strides:
            sliced = _slice_symbolic(x, axis, firsts[i], lasts[i], strides[i])
        if sliced is None:
            bounds = (shapes.select(v, 0, i) for v in (starts, ends, steps))
            sliced = _slice_at_run_time(x, axis, *bounds)
        x = sliced
    return x


def _for_all_axes(starts: Value, ends: Value, count: int) -> list[Value]:
    """Extends bounds, of which only the run knows how many there are, to `count` axes."""
    (given,) = shape(ends := sizes.conform(ends, shape(starts), "a slice's bounds"))
    sizes.require_at_most(given, count, "a slice has bounds for more axes than there are")
    places = P.minimum(shapes.iota(count), given)
    longer = (
        shapes.concat([P.cast(bounds, "int64"), size_tensor([default])], 0)
        for bounds, default in ((starts, 0), (ends, LARGEST_SIZE))
    )
    return [indexing.lookup(bounds, places, 0) for bounds in longer]


def _clamped_bound(index: Dim, size: Dim, low: int, high: Dim) -> Dim | None:
    """Wraps a negative slice bound and clamps it. Returns None if its sign is unknown."""
    if isinstance(index, int) and abs(index) >= LARGEST_SIZE:
        return high if index > 0 else sizes.at_most(high, low)
    if provable(index >= 0):
        return sizes.at_most(high, index)
    if provable(index < 0):
        return sizes.at_most(high, sizes.at_least(low, index + size))
    return None


def _slice_symbolic(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value | None:
    """Slices with bounds that are given in terms of sizes. Returns None if a sign is unknown."""
    size = shape(x)[axis]
    high = size if step > 0 else size - 1
    first, last = _clamped_bound(start, size, 0, high), _clamped_bound(end, size, -(step < 0), high)
    if first is None or last is None:
        return None
    step = max(min(step, LARGEST_SIZE), -LARGEST_SIZE)
    span = last - first if step > 0 else first - last
    length = sizes.at_least(0, (span + abs(step) - 1) // abs(step))
    if step > 0 and (step == 1 or is_static([length])):
        return shapes.narrow(x, axis, first, length, step)
    return indexing.lookup(x, P.add(P.mul(shapes.iota(length), step), first), axis)


def _slice_at_run_time(x: Value, axis: int, start: Value, end: Value, step: Value) -> Value:
    """Slices with bounds that depend on data, which gives the result a new symbolic size."""
    size, step = shape(x)[axis], P.clamp(step, -LARGEST_SIZE, LARGEST_SIZE)
    back = P.cast(P.lt(step, 0), "int64")
    start, end = wrap_negative(start, size), wrap_negative(end, size)
    start = P.clamp(start, 0, P.sub(size, back))
    end = P.clamp(end, P.sub(0, back), P.sub(size, back))
    length = P.sub(0, P.floor_div(P.sub(start, end), P.where(P.eq(step, 0), 1, step)))
    (count,) = sizes.read(P.maximum(length, 0))
    return indexing.lookup(x, P.add(P.mul(shapes.iota(count), step), start), axis)


@converts("Pad")
def pad_by_attributes(
    x: Value, *, pads: list[int], mode: padding.Mode = "constant", value: float = 0
) -> Value:
    return pad(x, size_tensor(pads), P.cast(value, dtype(x)), mode=mode)


@converts("Pad", since=11, narrow_types="moved")
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: padding.Mode = "constant",
) -> Value:
    choice("mode", mode, "constant", "reflect", "edge", "wrap")
    axes = sizes.shape_values().tensor(range(rank(x))) if axes is None else axes
    count, named = sizes.count(axes), sizes.static(axes)
    pads = sizes.conform(pads, [2 * count], "the padding")
    if named is None:
        sides = shapes.split(pads, 0, [count, count])
        pads = shapes.concat(
            [run_time_axes.for_each_axis(side, axes, rank(x), 0) for side in sides], 0
        )
        named = list(range(rank(x)))
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank(x)
    given = sizes.read_signed(pads)
    pairs = zip(given[: len(named)], given[len(named) :], strict=True)
    for axis, (before, after) in zip(sizes.axis_indices(named, rank(x)), pairs, strict=True):
        size, widths[axis] = shape(x)[axis], (before, after)
        padded = size + before + after
        sizes.require_at_most(0, padded, "negative padding removes more than there is")
        if mode != "constant":
            filled = sizes.at_most(1, padded)
            sizes.require_at_most(filled, size, f"an empty axis cannot be padded in {mode} mode")
    absent = value is None or is_empty(shape(value))
    return padding.pad(x, widths, mode, 0 if absent else sizes.scalar(value, "the padding value"))
