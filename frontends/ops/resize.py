"""Resizing by nearest, linear or cubic interpolation, one axis at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.nearest import pick
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.ops.shapes import iota, unsqueeze
from tessera_tvm.ir.builder import constant, dtype, emit, rank, read_sizes, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value, highest, is_float, lowest, same_dim
from tessera_tvm.schedules.families.resample import OPERATOR as RESAMPLE

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Coordinates = Literal[
    "asymmetric",
    "align_corners",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_TIE = 1e-6  # ONNX Runtime treats a position this near to a half as a tie


@dataclass(frozen=True)
class Axis:
    """One axis to resize. `scale` is output over input, and defaults to the ratio of the sizes."""

    axis: int
    size: Dim
    scale: P.Operand | None = None
    region: tuple[P.Operand, P.Operand] = (0.0, 1.0)  # for tf_crop_and_resize


@dataclass(frozen=True)
class Method:
    """The options of a resize, in the terms of ONNX's Resize.

    PyTorch's linear and cubic modes set `by_step`. Its antialiasing sets `exclude_outside`, and has
    a `cubic` coefficient of -0.5.
    """

    mode: Mode
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0  # outside the region of tf_crop_and_resize
    by_step: bool = False  # multiply by 1 / scale rather than divide, which rounds differently


class _Taps(NamedTuple):
    """The pixels that each output position reads, and their weights, as (position, tap)."""

    pixels: Value
    weights: Value
    skips: bool  # whether a negative pixel is left out, rather than read at the edge

    def apply(self, x: Value, axis: int) -> Value:
        return emit(RESAMPLE(x, self.pixels, self.weights, axis=axis, skips=self.skips))


def resize(x: Value, axes: Sequence[Axis], method: Method) -> Value:
    x = emit(x)
    working = "float64" if dtype(x) == "float64" else "float32"
    y = x if method.mode == "nearest" else P.cast(x, working)
    inside, picks = [], {}
    for axis in sorted(axes, key=lambda axis: _turn(axis, shape(x)[axis.axis])):
        length = shape(x)[axis.axis]
        if _is_identity(axis, length, method):
            continue
        source = _source_positions(axis, length, method, working)
        if method.mode == "nearest":
            picks[axis.axis] = _whole_scale(axis, length, method) or _nearest(
                source, method.rounding
            )
        else:
            y = _taps(axis, length, source, method).apply(y, axis.axis)
        if method.coordinates == "tf_crop_and_resize":
            valid = R.logical_and(P.le(0, source), P.le(source, length - 1))
            inside.append(along(valid, axis.axis, rank(x)))
    y = pick(y, picks)
    if inside:
        y = P.where(reduce(R.logical_and, inside), y, method.fill)
    if dtype(y) != dtype(x) and not is_float(dtype(x)):
        y = R.round(P.clamp(y, lowest(dtype(x)), highest(dtype(x))))
    return P.cast(y, dtype(x))


def resize_bytes(x: Value, axis: Axis, method: Method) -> Value:
    """Resizes one axis of a uint8 image as PyTorch does, with 15-bit weights and one rounding."""
    length = shape(x)[axis.axis]
    taps = _taps(axis, length, _source_positions(axis, length, method, "float64"), method)
    weights = P.where(P.ge(taps.pixels, 0), taps.weights, 0) if taps.skips else taps.weights
    if not taps.skips:  # the taps that read one pixel at an edge are rounded as one
        pixels, count = P.clamp(taps.pixels, 0, length - 1), shape(weights)[1]
        same = P.eq(unsqueeze(pixels, 2), unsqueeze(pixels, 1))
        is_first = P.eq(R.min(P.where(same, iota(count), count), [2]), iota(count))
        weights = P.where(is_first, R.sum(P.where(same, unsqueeze(weights, 1), 0), [2]), 0)
    fits = P.lt(P.mul(constant(2.0 ** np.arange(23)), R.max(weights)), 2**15 - 0.5)
    bits = emit(R.max(P.where(fits, iota(23), 0)))
    unit = emit(R.take(constant(1 << np.arange(23, dtype=np.int32)), bits, 0, "clip"))
    scaled = P.mul(weights, unit)
    whole = P.cast(P.add(scaled, P.mul(R.sign(scaled), 0.5)), "int32")
    total = taps._replace(weights=whole).apply(P.cast(x, "int32"), axis.axis)
    rounded = R.right_shift(P.add(total, P.floor_div(unit, 2)), P.cast(bits, "int32"))
    return P.cast(P.clamp(rounded, 0, 255), "uint8")


def _turn(axis: Axis, length: Dim) -> tuple[bool, int]:
    """Orders the axes so that the last, which is the slowest, meets the fewest pixels."""
    shrinks = isinstance(axis.size, int) and (not isinstance(length, int) or axis.size < length)
    return not shrinks, axis.axis if shrinks else -axis.axis


def _whole_scale(axis: Axis, length: Dim, method: Method) -> int:
    """Returns the scale if a nearest resize of any length just repeats each pixel, or else 0."""
    centred = method.coordinates.endswith("half_pixel") and method.rounding.startswith("round")
    if not (centred or (method.coordinates, method.rounding) == ("asymmetric", "floor")):
        return 0
    given = axis.scale is None or isinstance(axis.scale, int | float)
    exact = (n for n in (2, 4, 8, 16) if given and axis.scale in (None, n))
    return next((n for n in exact if same_dim(axis.size, n * length)), 0)


def cubic_weight(distance: Value, a: float) -> Value:
    """Evaluates Keys' cubic convolution kernel at a non-negative distance."""
    near = P.add(P.mul(P.mul(P.sub(P.mul(distance, a + 2), a + 3), distance), distance), 1)
    far = P.mul(P.sub(P.mul(P.add(P.mul(P.sub(distance, 5), distance), 8), distance), 4), a)
    return P.where(P.le(distance, 1), near, P.where(P.ge(distance, 2), 0, far))


def _is_identity(axis: Axis, length: Dim, method: Method) -> bool:
    shifted = method.coordinates == "tf_half_pixel_for_nn" and method.rounding != "floor"
    reads_neighbours = method.by_step and method.mode == "cubic" and not method.antialias
    if shifted or reads_neighbours or not all(isinstance(bound, float) for bound in axis.region):
        return False
    unscaled = axis.scale is None or (isinstance(axis.scale, int | float) and axis.scale == 1)
    return unscaled and axis.region == (0.0, 1.0) and same_dim(axis.size, length)


def _scale(axis: Axis, length: Dim, working: str) -> Value:
    if axis.scale is None:
        return P.div(P.cast(axis.size, working), length)
    return P.cast(axis.scale, working)


def step_of(axis: Axis, length: Dim, real: str) -> Value:
    """Returns the number of input pixels per output pixel, rounded as PyTorch rounds it."""
    if axis.scale is None:
        return P.div(P.cast(length, real), axis.size)
    return P.cast(P.div(1, P.cast(axis.scale, "float64")), real)


def stepped_centres(size: Dim, step: Value) -> Value:
    """Computes `step * (i + 0.5) - 0.5` with one rounding, as PyTorch's fused multiply-add does.

    That rounding decides which pixels are read at a tie. A product of two float32 values is exact
    in float64, so the expression is computed there.
    """
    middles = P.add(P.cast(iota(size), "float64"), 0.5)
    return P.cast(P.sub(P.mul(middles, step), 0.5), dtype(step))


def _source_positions(axis: Axis, length: Dim, method: Method, working: str) -> Value:
    """Returns the input coordinate of each output position."""
    index, size = P.cast(iota(axis.size), working), P.cast(axis.size, working)
    scale, gaps = _scale(axis, length, working), P.maximum(P.sub(size, 1), 1)

    def unscale(position: Value) -> Value:
        if method.by_step:
            return P.mul(position, step_of(axis, length, working))
        return P.div(position, scale)

    if method.coordinates == "asymmetric":
        return unscale(index)
    if method.coordinates == "align_corners":
        if method.by_step:
            return P.mul(index, P.div(length - 1, gaps))
        return P.div(P.mul(index, length - 1), gaps)
    if method.coordinates == "tf_crop_and_resize":
        start, end = (P.cast(bound, working) for bound in axis.region)
        extent = P.mul(P.sub(end, start), length - 1)
        offset = P.where(P.lt(1, size), P.div(P.mul(index, extent), gaps), P.mul(extent, 0.5))
        return P.add(offset, P.mul(start, length - 1))
    if method.by_step and not method.antialias:
        return stepped_centres(axis.size, step_of(axis, length, working))
    if method.coordinates == "half_pixel_symmetric":  # rounded as in ONNX Runtime
        offset = P.mul(P.mul(P.sub(1, P.div(size, P.mul(scale, length))), length), 0.5)
        centre = P.div(P.add(P.cast(index, "float64"), 0.5), scale)
        return P.cast(P.sub(P.add(centre, offset), 0.5), working)
    centre = unscale(P.add(index, 0.5))
    if method.coordinates == "tf_half_pixel_for_nn":
        return centre
    if method.coordinates == "pytorch_half_pixel":
        return P.where(P.lt(1, size), P.sub(centre, 0.5), 0)
    return P.sub(centre, 0.5)


def _nearest(source: Value, rounding: Rounding) -> Value:
    if rounding == "round_prefer_floor":
        source = P.sub(P.cast(source, "float64"), 0.5 + _TIE)
    elif rounding == "round_prefer_ceil":
        source = P.add(P.cast(source, "float64"), 0.5 + _TIE)
    up = rounding in ("ceil", "round_prefer_floor")
    return P.cast(R.ceil(source) if up else R.floor(source), "int64")


def _taps(axis: Axis, length: Dim, source: Value, method: Method) -> _Taps:
    """Lists just the pixels that the framework reads, as NaN survives a weight of 0."""
    working = dtype(source)
    radius: Dim = 1 if method.mode == "linear" else 2
    stretch, source, is_read = P.cast(1, working), along(source, 0, 2), None
    if method.antialias:  # shrinking widens the filter by the same factor
        stretch = P.minimum(_scale(axis, length, working), 1)
        support = P.mul(P.maximum(step_of(axis, length, working), 1), radius)
        radius = _as_size(P.cast(R.ceil(P.div(radius, stretch)), "int64"))
    elif method.mode == "linear":
        return _linear(axis, length, source, method)
    taps = P.add(_floor(source, method), P.sub(P.cast(iota(2 * radius), working), radius - 1))
    distance = P.mul(R.abs(P.sub(taps, source)), stretch)
    if method.mode == "linear":
        weights = P.maximum(P.sub(1, distance), 0)
    else:
        weights = cubic_weight(distance, method.cubic)
    if method.exclude_outside:
        is_read = within(taps, 0, length)
        weights = P.where(is_read, weights, 0)
    if method.exclude_outside or method.antialias:
        weights = P.div(weights, R.sum(weights, [1], keepdims=True))
    if method.antialias:
        ends = (side(P.add(source, 0.5), support) for side in (P.sub, P.add))
        window = within(taps, *(R.floor(P.add(end, 0.5)) for end in ends))
        is_read = window if is_read is None else emit(R.logical_and(is_read, window))
    taps = P.cast(taps, "int64")
    if is_read is not None:
        taps = P.where(is_read, P.maximum(taps, 0), -1)
    return _Taps(taps, weights, skips=is_read is not None)


def _floor(source: Value, method: Method) -> Value:
    """Rounds coordinates down. PyTorch does so in float32, whatever their dtype."""
    rounded = P.cast(source, "float32") if method.by_step and not method.antialias else source
    return P.cast(R.floor(rounded), dtype(source))


def _linear(axis: Axis, length: Dim, source: Value, method: Method) -> _Taps:
    source = P.maximum(source, 0)
    low = P.minimum(_floor(source, method), length - 1)
    share, second = P.clamp(P.sub(source, low), 0, 1), iota(2)
    if method.by_step:  # an axis that keeps its size is not mixed with its neighbours
        second = P.where(P.eq(axis.size, length), 0, second)
    else:  # ONNX Runtime takes half of the last pixel twice
        share = P.where(P.eq(low, length - 1), 0.5, share)
    weights = P.where(P.eq(iota(2), 0), P.sub(1, share), share)
    return _Taps(P.add(P.cast(low, "int64"), second), weights, skips=False)


def _as_size(value: Value) -> Dim:
    if (known := constant_value(value)) is not None:
        return int(known)
    radius = tirx.Var("radius", "int64")
    read_sizes(emit(R.reshape(P.maximum(value, 1), [1])), [radius])
    return radius
