"""Sampling an image at computed coordinates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.resize import Mode, cubic_weight
from tessera_tvm.frontends.ops.shapes import reshape, select
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Dim, Value, numel
from tessera_tvm.schedules.families.grid_sample.operator import Tap, sample_taps

Padding = Literal["zeros", "border", "reflection"]


def grid_sample(x: Value, grid: Value, mode: Mode, padding: Padding, align_corners: bool) -> Value:
    """Samples `x` on `grid` (batch, *output, axis): from -1 to 1, innermost axis of `x` first."""
    x, grid = emit(x), P.widen(grid)
    (batch, channels, *lengths), output, coordinates = shape(x), shape(grid)[1:-1], []
    points = reshape(grid, (batch, numel(output), len(lengths)))
    for i, length in enumerate(lengths):
        unit = select(points, 2, len(lengths) - 1 - i)
        if align_corners:
            coordinates.append(P.mul(P.div(P.add(unit, 1), 2), length - 1))
        else:
            coordinates.append(P.div(P.sub(P.mul(P.add(unit, 1), length), 1), 2))
    return reshape(sample(x, coordinates, mode, padding, align_corners), (batch, channels, *output))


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
    batch, channels, *lengths = shape(x := emit(x))
    output = shape(coordinates[0])[1:]
    is_volume = len(lengths) == 3  # PyTorch's 3-D kernel treats NaN differently from its 2-D one
    taps = []
    for coordinate, length in zip(coordinates, lengths, strict=True):
        for_nan = length - 1 if is_volume else 0
        pad = partial(_apply_padding, length, padding, align_corners, for_nan)
        taps.append(_taps(reshape(coordinate, (batch, numel(output))), mode, pad))
    image = x if mode == "nearest" else P.cast(x, dtype(coordinates[0]))
    return P.cast(reshape(sample_taps(image, taps), (batch, channels, *output)), dtype(x))


def _taps(coordinate: Value, mode: Mode, inside: Callable[[Value], Value]) -> list[Tap]:
    """Returns the pixel positions that a coordinate reads along one axis, each with its weight."""
    if mode == "cubic":
        low = emit(R.floor(coordinate))
        fraction = P.sub(coordinate, low)
        return [
            Tap(inside(P.add(low, n)), cubic_weight(emit(R.abs(P.sub(fraction, n))), -0.75))
            for n in (-1, 0, 1, 2)
        ]
    coordinate = inside(coordinate)
    if mode == "nearest":
        return [Tap(emit(R.round(coordinate)))]
    low = emit(R.floor(coordinate))
    fraction = P.sub(coordinate, low)
    return [Tap(low, P.sub(1, fraction)), Tap(P.add(low, 1), fraction)]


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
