"""Sampling an image at computed coordinates."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Literal

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.ops.resize import Mode, cubic_weight
from tessera_tvm.frontends.ops.shapes import iota
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, as_expr, numel

Padding = Literal["zeros", "border", "reflection"]


def grid_sample(x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool) -> Value:
    """Samples `x` on `grid` (batch, *output, axis): from -1 to 1, innermost axis of `x` first."""
    x, grid = emit(x), P.widen(grid)
    lengths, coordinates = shape(x)[2:], []
    for i, length in enumerate(lengths):
        unit = R.take(grid, P.cast(len(lengths) - 1 - i, "int64"), rank(grid) - 1, "clip")
        if align_corners:
            coordinates.append(P.mul(P.div(P.add(unit, 1), 2), length - 1))
        else:
            coordinates.append(P.div(P.sub(P.mul(P.add(unit, 1), length), 1), 2))
    return sample(x, coordinates, mode, padding, align_corners)


def sample(
    x: Value,
    coordinates: Sequence[Value],
    mode: Mode = "linear",
    padding: Padding = "zeros",
    align_corners: bool = False,
) -> Value:
    """Samples `x` at pixel coordinates, and returns (batch, channel, *output).

    `coordinates` has one tensor of shape (batch, *output) for each spatial axis.
    """
    batch, channels, *lengths = shape(x)
    is_volume = len(lengths) == 3  # PyTorch's 3-D kernel treats NaN differently from its 2-D one
    taps = []
    for coordinate, length in zip(coordinates, lengths, strict=True):
        for_nan = length - 1 if is_volume else 0
        pad = partial(_apply_padding, length, padding, align_corners, for_nan)
        taps.append(_taps(emit(R.expand_dims(coordinate, [1])), mode, pad))
    flat = R.reshape(x, [as_expr(numel(shape(x)))])
    flat = emit(flat) if mode == "nearest" else P.cast(flat, dtype(coordinates[0]))
    planes = R.reshape(iota(batch * channels), [as_expr(batch), as_expr(channels)])
    planes = along(planes, 0, rank(coordinates[0]) + 1)
    terms = []
    for corner in itertools.product(*taps):
        index, inside = planes, []
        for (position, _), length in zip(corner, lengths, strict=True):
            inside.append(within(position, 0, length))
            pixel = P.cast(P.where(inside[-1], position, 0), "int64")
            index = P.add(P.mul(index, length), pixel)
        is_inside = emit(reduce(R.logical_and, inside))
        term = P.where(is_inside, R.take(flat, index, 0, "clip"), 0)
        if mode != "nearest":
            weight = reduce(P.mul, (weight for _, weight in corner))
            term = P.mul(term, P.where(is_inside, weight, 0) if is_volume else weight)
        terms.append(term)
    return P.cast(reduce(P.add, terms), dtype(x))


def _taps(
    coordinate: Value, mode: Mode, inside: Callable[[Value], Value]
) -> list[tuple[Value, Value]]:
    """Returns the pixel positions that a coordinate reads along one axis, each with its weight."""
    if mode == "cubic":
        low = emit(R.floor(coordinate))
        fraction = P.sub(coordinate, low)
        return [
            (inside(P.add(low, offset)), cubic_weight(emit(R.abs(P.sub(fraction, offset))), -0.75))
            for offset in (-1, 0, 1, 2)
        ]
    coordinate = inside(coordinate)
    if mode == "nearest":
        return [(emit(R.round(coordinate)), None)]
    low = emit(R.floor(coordinate))
    fraction = P.sub(coordinate, low)
    return [(low, P.sub(1, fraction)), (P.add(low, 1), fraction)]


def _apply_padding(
    length: Dim, padding: Padding, align_corners: bool, for_nan: Dim, coordinate: Value
) -> Value:
    if padding == "zeros":
        return coordinate
    if padding == "reflection":
        margin, span = (0.0, length - 1) if align_corners else (0.5, length)
        period = P.maximum(P.cast(2 * span, dtype(coordinate)), 1)
        phase = P.floor_mod(R.abs(P.add(coordinate, margin)), period)
        coordinate = P.sub(P.minimum(phase, P.sub(period, phase)), margin)
    return P.where(R.isnan(coordinate), for_nan, P.clamp(coordinate, 0, length - 1))
