"""Cuts an image into the patches under a sliding window (im2col), and adds them up (col2im)."""

from collections.abc import Sequence
from functools import reduce

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.frames import overlap_add
from tessera_tvm.frontends.ops.padding import pad
from tessera_tvm.frontends.ops.pooling import Window, window_taps
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, numel, simplify

_MAX_SHIFTS = 8  # a longer window is summed by a reduction, rather than as shifted copies


def image_to_columns(x: Value, windows: Sequence[Window]) -> Value:
    """Returns the patches of (batch, channel, *spatial) as (batch, channel and tap, window)."""
    taps, end = window_taps(x, windows, 0), 2 + 2 * len(windows)
    taps = shapes.permute(taps, (0, 1, *range(3, end, 2), *range(2, end, 2)))
    sizes, split = shape(taps), 2 + len(windows)
    return shapes.reshape(taps, (sizes[0], numel(sizes[1:split]), numel(sizes[split:])))


def columns_to_image(
    x: Value, windows: Sequence[Window], channels: Dim, lengths: Sequence[Dim]
) -> Value:
    """Adds each element of (batch, channel and tap, window) to the pixel that it was cut from."""
    planes = (shape(x := emit(x))[0], channels)
    if is_empty(shape(x)):
        return shapes.full((*planes, *lengths), 0, dtype(x))
    counts = [window.count(length) for window, length in zip(windows, lengths, strict=True)]
    y = shapes.reshape(P.widen(x), (*planes, *(window.size for window in windows), *counts))
    for n, (window, length) in enumerate(zip(windows, lengths, strict=True)):
        y = _add_taps(y, rank(y) - 1 - len(windows) + n, window, length)
    return P.cast(y, dtype(x))


def _add_taps(x: Value, axis: int, window: Window, length: Dim) -> Value:
    """Sums away axis 2, which has the taps. `axis` of the result goes from windows to pixels."""
    stride, count = window.stride, shape(x)[axis + 1]
    if window.size > _MAX_SHIFTS and window.dilation == 1 and dtype(x) != "bool":
        frames = shapes.move_axis(shapes.move_axis(x, axis + 1, -1), 2, -1)
        line = shapes.move_axis(overlap_add(frames, stride, length + window.before), -1, axis)
        return shapes.narrow(line, axis, window.before, length)
    # A tap lands on one phase of the stride, a whole number of strides after its window's start.
    extra = (window.reach + stride - 2) // stride  # enough for the pixels that no window covers
    if isinstance(length, int) and isinstance(count, int):
        extra = max((window.reach - 1) // stride, -(-(window.before + length) // stride) - count)
    terms: list[list[Value]] = [[] for _ in range(stride)]
    for tap in range(window.size):
        shift, phase = divmod(tap * window.dilation, stride)
        widths = [(shift, extra - shift), *[(0, 0)] * (rank(x) - 2 - axis)]
        terms[phase].append(pad(shapes.select(x, 2, tap), widths))
    sizes, add = shape(terms[0][0]), P.maximum if dtype(x) == "bool" else P.add
    phases = [reduce(add, part) if part else shapes.full(sizes, 0, dtype(x)) for part in terms]
    line = shapes.replaced(sizes, axis, simplify(sizes[axis] * stride))
    pixels = shapes.reshape(shapes.stack(phases, axis + 1), line)
    return shapes.narrow(pixels, axis, window.before, length)
