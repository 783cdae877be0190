"""Region-of-interest pooling, for object detection."""

import functools
import itertools
import math
from functools import partial

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import indexing, shapes, special
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, shape, size_tensor
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr


def _neighbours(loops: Loops, position: ir.Expr, length: Dim) -> list[tuple[ir.Expr, ir.Expr]]:
    """Returns the two pixels around a position with their weights, which are 0 far outside."""
    working = position.ty.dtype
    zero, one, size = tirx.const(0, working), tirx.const(1, working), tirx.Cast(working, length)
    inside = loops.let(tirx.And(position >= -one, position <= size))
    clamped = loops.let(tirx.Select(inside, tirx.max(tirx.min(position, size - one), zero), zero))
    low = loops.let(tirx.Cast("int64", clamped))
    fraction = loops.let(clamped - tirx.Cast(working, low))
    pixels = ((low, one - fraction), (tirx.min(low + 1, length - 1), fraction))
    return [(pixel, tirx.Select(inside, weight, zero)) for pixel, weight in pixels]


def _roi_align(average: bool, loops: Loops, *buffers: tirx.Buffer) -> None:
    x, images, starts, bins, grids, y = buffers
    regions, *cells, channels = y.shape
    working = str(x.dtype)
    with (
        loops.range(regions, "r", parallel=True) as r,
        loops.range(cells[0], "row") as row,
        loops.range(cells[1], "column") as column,
    ):
        counts = [loops.let(load(grids, r, axis)) for axis in (0, 1)]
        samples = loops.let(counts[0] * counts[1])
        identity = tirx.const(0 if average else -math.inf, working)
        first = tirx.Select(samples > 0, identity, tirx.const(0, working))
        with loops.range(channels, "c") as c:
            loops.store(y, first, r, row, column, c)
        with loops.range(counts[0], "i") as i, loops.range(counts[1], "j") as j:
            taps = []
            for axis, (cell, step) in enumerate(((row, i), (column, j))):
                size, count = load(bins, r, axis), tirx.Cast(working, counts[axis])
                corner = load(starts, r, axis) + tirx.Cast(working, as_expr(cell)) * size
                position = corner + (tirx.Cast(working, as_expr(step)) + 0.5) * size / count
                taps.append(_neighbours(loops, loops.let(position), x.shape[1 + axis]))
            image = loops.let(load(images, r))
            with loops.range(channels, "c") as c:
                terms = [
                    u * v * load(x, image, p, q, c) for (p, u), (q, v) in itertools.product(*taps)
                ]
                if average:
                    mean = sum(terms[1:], terms[0]) / tirx.Cast(working, samples)
                    value = load(y, r, row, column, c) + mean
                else:
                    value = functools.reduce(tirx.max, terms, load(y, r, row, column, c))
                loops.store(y, value, r, row, column, c)


_MOST_SAMPLES = 1 << 14  # along one side of a cell


@converts("RoiAlign")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Value:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centres = coordinate_transformation_mode or default
    choice("coordinate_transformation_mode", centres, "half_pixel", "output_half_pixel")
    (batch, channels, height, width), (count,) = shape(x), shape(images)
    sizes.require_at_most(1, height * width, "the image is empty")
    corners = P.mul(P.widen(sizes.conform(regions, (count, 4), "the regions")), spatial_scale)
    corners = P.sub(corners, 0.5) if centres == "half_pixel" else corners
    ends, starts = shapes.split(R.flip(corners, 1), 1, [2, 2])  # as (y, x)
    extents = P.sub(ends, starts) if centres == "half_pixel" else P.maximum(P.sub(ends, starts), 1)
    bins = P.div(extents, size_tensor([output_height, output_width]))
    grids = shapes.full((count, 2), sampling_ratio, "int64")
    if sampling_ratio <= 0:
        sizes.require(P.le(bins, _MOST_SAMPLES), "a region is far larger than any image")
        grids = P.cast(R.ceil(P.clamp(bins, 0, _MOST_SAMPLES)), "int64")
    images = indexing.checked(images, batch, wrap=False)
    write = partial(_roi_align, choice("mode", mode, "avg", "max") == "avg")
    result = ((count, output_height, output_width, channels), dtype(bins))
    pixels = shapes.move_axis(P.widen(x), 1, -1)  # so that the loop over channels is contiguous
    (y,) = custom_kernel("roi_align", [pixels, images, starts, bins, grids], [result], write)
    return P.cast(shapes.move_axis(y, -1, 1), dtype(x))


@converts("MaxRoiPool")
def max_roi_pool(
    x: Value, regions: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    (batch, channels, *lengths), count = shape(x), shape(regions)[0]
    regions = P.widen(sizes.conform(regions, (count, 5), "the regions"))
    images = indexing.checked(shapes.select(regions, 1, 0), batch, wrap=False)
    corners = special.libm("round", P.mul(regions, spatial_scale))
    edges = []
    for column, cells, length in zip((2, 1), pooled_shape, lengths, strict=True):
        start, end = (shapes.narrow(corners, 1, column + shift, 1) for shift in (0, 2))
        step = P.div(P.maximum(P.add(P.sub(end, start), 1), 1), cells)
        for rounding, shift in ((R.floor, 0), (R.ceil, 1)):
            edge = P.add(rounding(P.mul(step, P.add(shapes.iota(cells), shift))), start)
            edges.append(P.clamp(P.cast(edge, "int64"), 0, length))
    result = ((count, *pooled_shape, channels), dtype(regions))
    pixels = shapes.move_axis(P.widen(x), 1, -1)
    (y,) = custom_kernel("max_roi_pool", [pixels, images, *edges], [result], _max_roi_pool)
    return P.cast(shapes.move_axis(y, -1, 1), dtype(x))


def _max_roi_pool(loops: Loops, *buffers: tirx.Buffer) -> None:
    x, images, top, bottom, left, right, y = buffers
    regions, rows, columns, channels = y.shape
    with (
        loops.range(regions, "r", parallel=True) as r,
        loops.range(rows, "row") as row,
        loops.range(columns, "column") as column,
    ):
        first_row, first_column = load(top, r, row), load(left, r, column)
        height, width = load(bottom, r, row) - first_row, load(right, r, column) - first_column
        lowest, zero = (tirx.const(value, str(x.dtype)) for value in (-math.inf, 0))
        first = loops.let(tirx.Select(tirx.min(height, width) > 0, lowest, zero))
        with loops.range(channels, "c") as c:
            loops.store(y, first, r, row, column, c)
        with loops.range(height, "i") as i, loops.range(width, "j") as j:
            at = [loops.let(n) for n in (load(images, r), first_row + i, first_column + j)]
            with loops.range(channels, "c") as c:
                largest = tirx.max(load(y, r, row, column, c), load(x, *at, c))
                loops.store(y, largest, r, row, column, c)
