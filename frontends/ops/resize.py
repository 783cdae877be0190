"""Resizing by nearest, linear or cubic interpolation, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import arithmetic as A
from tessera_tvm.ir.builder import dtype, emit, rank, read_sizes, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value, highest, is_float, lowest, same_dim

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


@dataclass(frozen=True)
class Axis:
    """One axis to resize. Without a `scale` (output over input), the sizes give it."""

    axis: int
    size: Dim
    scale: A.Operand = None
    region: tuple[A.Operand, A.Operand] = (0.0, 1.0)  # for tf_crop_and_resize


@dataclass(frozen=True)
class Method:
    """How to resize, in ONNX's terms.

    PyTorch's modes all set `by_step`. Its "nearest" is asymmetric and its "nearest-exact" is
    tf_half_pixel_for_nn, both rounding by floor. Its antialiasing excludes what is outside, and
    has a `cubic` of -0.5.
    """

    mode: Mode
    coordinates: Coordinates = "half_pixel"
    rounding: Rounding = "floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0  # outside the region of tf_crop_and_resize
    by_step: bool = False  # multiply by 1 / scale rather than divide, which rounds differently


def resize(x: Value, axes: Sequence[Axis], method: Method) -> Value:
    x = emit(x)
    real = "float64" if dtype(x) == "float64" else "float32"
    y = x if method.mode == "nearest" else A.tensor(x, real)
    inside = []
    for axis in reversed(axes):
        length = shape(x)[axis.axis]
        if _is_identity(axis, length, method):
            continue
        source = _source_positions(axis, length, method, real)
        if method.mode == "nearest":
            y = emit(R.take(y, _nearest(source, method.rounding), axis.axis, "clip"))
        else:
            y = _interpolate(y, axis, source, method)
        if method.coordinates == "tf_crop_and_resize":
            valid = A.both(A.at_most(0, source), A.at_most(source, length - 1))
            inside.append(A.along(valid, axis.axis, rank(x)))
    if inside:
        y = A.where(reduce(A.both, inside), y, method.fill)
    if dtype(y) != dtype(x) and not is_float(dtype(x)):
        y = R.round(A.clamp(y, lowest(dtype(x)), highest(dtype(x))))
    return A.tensor(y, dtype(x))


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel at a non-negative distance."""
    near = A.add(A.mul(A.mul(A.sub(A.mul(distance, a + 2), a + 3), distance), distance), 1)
    far = A.mul(A.sub(A.mul(A.add(A.mul(A.sub(distance, 5), distance), 8), distance), 4), a)
    return A.where(A.at_most(distance, 1), near, A.where(A.less(distance, 2), far, 0))


def _is_identity(axis: Axis, length: Dim, method: Method) -> bool:
    shifted = method.coordinates == "tf_half_pixel_for_nn" and method.rounding != "floor"
    if shifted or not all(isinstance(bound, float) for bound in axis.region):
        return False
    unscaled = axis.scale is None or (isinstance(axis.scale, int | float) and axis.scale == 1)
    return unscaled and axis.region == (0.0, 1.0) and same_dim(axis.size, length)


def _scale(axis: Axis, length: Dim, real: str) -> Value:
    if axis.scale is None:
        return A.div(A.tensor(axis.size, real), length)
    return A.tensor(axis.scale, real)


def _source_positions(axis: Axis, length: Dim, method: Method, real: str) -> Value:
    """The input coordinate of each output position."""
    index, size = A.iota(axis.size, real), A.tensor(axis.size, real)
    scale, gaps = _scale(axis, length, real), A.maximum(A.sub(size, 1), 1)

    def unscale(position: Value) -> Value:
        if not method.by_step:
            return A.div(position, scale)
        if axis.scale is None:
            return A.mul(position, A.div(length, size))
        return A.mul(position, A.div(1, A.tensor(axis.scale, "float64")))

    if method.coordinates == "asymmetric":
        return unscale(index)
    if method.coordinates == "align_corners":
        if method.by_step:
            return A.mul(index, A.div(length - 1, gaps))
        return A.div(A.mul(index, length - 1), gaps)
    if method.coordinates == "tf_crop_and_resize":
        start, end = (A.tensor(bound, real) for bound in axis.region)
        extent = A.mul(A.sub(end, start), length - 1)
        offset = A.where(A.less(1, size), A.div(A.mul(index, extent), gaps), A.mul(extent, 0.5))
        return A.add(offset, A.mul(start, length - 1))
    centre = unscale(A.add(index, 0.5))
    if method.coordinates == "tf_half_pixel_for_nn":
        return centre
    if method.coordinates == "half_pixel_symmetric":
        centre = A.add(centre, A.mul(A.sub(length, A.div(size, scale)), 0.5))
    if method.coordinates == "pytorch_half_pixel":
        return A.where(A.less(1, size), A.sub(centre, 0.5), 0)
    return A.sub(centre, 0.5)


def _nearest(source: Value, rounding: Rounding) -> Value:
    if rounding == "round_prefer_floor":
        source = A.sub(source, 0.5)
    elif rounding == "round_prefer_ceil":
        source = A.add(source, 0.5)
    up = rounding in ("ceil", "round_prefer_floor")
    return A.tensor(R.ceil(source) if up else R.floor(source), "int64")


def _interpolate(x: Value, axis: Axis, source: Value, method: Method) -> Value:
    length, real = shape(x)[axis.axis], dtype(source)
    radius: Dim = 1 if method.mode == "linear" else 2
    stretch = A.tensor(1, real)
    if method.antialias:  # shrinking widens the filter by the same factor
        stretch = A.minimum(_scale(axis, length, real), 1)
        radius = _as_size(A.tensor(R.ceil(A.div(radius, stretch)), "int64"))
    source = A.along(source, 0, 2)
    taps = A.add(R.floor(source), A.sub(A.iota(2 * radius, real), radius - 1))
    distance = A.mul(R.abs(A.sub(taps, source)), stretch)
    if method.mode == "linear":
        weights = A.maximum(A.sub(1, distance), 0)
    else:
        weights = cubic_weight(distance, method.cubic)
    if method.exclude_outside:
        weights = A.where(A.within(taps, 0, length), weights, 0)
    if method.exclude_outside or method.antialias:
        weights = A.div(weights, R.sum(weights, [1], keepdims=True))
    return _weighted_sum(x, axis.axis, A.tensor(taps, "int64"), weights)


def _weighted_sum(x: Value, axis: int, taps: Value, weights: Value) -> Value:
    """`taps` and `weights` are (output position, tap). Taps outside read the edge."""
    count = shape(taps)[1]
    if not isinstance(count, int) or count > 4:
        products = A.mul(R.take(x, taps, axis, "clip"), A.along(weights, axis, rank(x) + 1))
        return emit(R.sum(products, [axis + 1]))
    terms = []
    for tap in range(count):
        index, weight = (R.take(t, A.tensor(tap, "int64"), 1, "clip") for t in (taps, weights))
        terms.append(A.mul(R.take(x, index, axis, "clip"), A.along(weight, axis, rank(x))))
    return reduce(A.add, terms)


def _as_size(value: Value) -> Dim:
    if (known := constant_value(value)) is not None:
        return int(known)
    radius = tirx.Var("radius", "int64")
    read_sizes(emit(R.reshape(A.maximum(value, 1), [1])), [radius])
    return radius
