"""Resizing images, and sampling them on a grid."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters.convolution import Ints
from tessera_tvm.frontends.onnx.registry import choice, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import indexing, linalg, reduction, resize, sampling, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import constant, dtype, rank, shape, size_tensor
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value, is_empty, numel


def _present(x: Value | None) -> bool:
    return x is not None and not is_empty(shape(x))


def _numbers(x: Value, count: int, what: str) -> list[P.Operand]:
    """Returns the elements of a float vector: Python floats if it is constant, and else tensors."""
    x = sizes.conform(x, [count], what)
    known = constant_value(x)
    return [shapes.select(x, 0, i) if known is None else float(known[i]) for i in range(count)]


def _scaled(length: Dim, scale: P.Operand, offset: float = 0.0) -> Dim:
    if isinstance(scale, float) and scale > 0 and scale.is_integer():
        return simplified(length * int(scale))
    scale = P.cast(scale, "float32")
    sizes.require(P.gt(scale, 0), "a scale is not positive")
    return sizes.read(P.cast(R.floor(P.add(P.mul(scale, length), offset)), "int64"))[0]


def _targets(
    lengths: Sequence[Dim], scales: Value | None, wanted: Value | None, policy: str
) -> list[tuple[Dim, P.Operand | None]]:
    """Returns the new size and the scale of each resized axis."""
    if _present(scales) == _present(wanted):
        raise sizes.mismatch("Resize needs either scales or sizes")
    if _present(scales):
        factors = _numbers(scales, len(lengths), "the scales")
        return [(_scaled(n, scale), scale) for n, scale in zip(lengths, factors, strict=True)]
    wanted = sizes.conform(wanted, [len(lengths)], "the sizes")
    choice("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return [(size, None) for size in sizes.read(wanted)]
    ratios = P.div(P.cast(wanted, "float32"), size_tensor(lengths))
    scale = reduction.reduce("min" if policy == "not_larger" else "max", ratios, None)
    return [(_scaled(length, scale, 0.5), scale) for length in lengths]


@converts("Resize", "Upsample")
def upsample(
    x: Value,
    given: Value | None = None,
    *,
    scales: list[float] | None = None,
    mode: str = "nearest",
) -> Value:
    """Up to opset 10, the nearest mode rounds down where it enlarges and up where it shrinks."""
    given = constant(np.array(scales, np.float32)) if given is None else given
    choice("mode", mode, "nearest", "linear", "bilinear")
    targets = _targets(shape(x), given, None, "stretch")
    axes = [resize.Axis(i, *target) for i, target in enumerate(targets)]
    if mode != "nearest":
        return resize.resize(x, axes, resize.Method("linear", "asymmetric"))
    for axis in (axis for axis in axes if not isinstance(axis.scale, float) or axis.scale != 1):
        source = P.div(P.cast(shapes.iota(axis.size), "float32"), axis.scale)
        source = P.where(P.lt(P.cast(axis.scale, "float32"), 1), R.ceil(source), source)
        source = P.minimum(P.cast(source, "int64"), shape(x)[axis.axis] - 1)
        x = indexing.lookup(x, source, axis.axis)
    return x


@converts("Resize", since=11)
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    wanted: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    coordinates = get_args(resize.Coordinates)
    method = resize.Method(
        choice("mode", mode, *get_args(resize.Mode)),
        choice("coordinate_transformation_mode", coordinate_transformation_mode, *coordinates),
        choice("nearest_mode", nearest_mode, *get_args(resize.Rounding)),
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    named = sizes.axis_indices(axes or range(rank(x)), rank(x))
    lengths, count = [shape(x)[axis] for axis in named], len(named)
    bounds = [0.0] * count + [1.0] * count
    if method.coordinates == "tf_crop_and_resize" and _present(roi):
        bounds = _numbers(roi, 2 * count, "the region")
    resized = []
    for i, (size, scale) in enumerate(_targets(lengths, scales, wanted, keep_aspect_ratio_policy)):
        needed = sizes.at_most(1, size)
        sizes.require_at_most(needed, lengths[i], "an empty axis cannot be enlarged")
        resized.append(resize.Axis(named[i], size, scale, (bounds[i], bounds[count + i])))
    return resize.resize(x, resized, method)


@converts("GridSample", "com.microsoft::GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    spatial = rank(x) - 2
    grid = sizes.conform(grid, (shape(x)[0], *shape(grid)[1 : 1 + spatial], spatial), "the grid")
    return sampling.grid_sample(
        x,
        P.where(R.isfinite(grid), grid, -1),  # as in ONNX Runtime
        choice("mode", mode.removeprefix("bi"), *get_args(resize.Mode)),
        choice("padding_mode", padding_mode, *get_args(sampling.Padding)),
        bool(align_corners),
    )


@converts("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *lengths = sizes.read(size)
    wide, count, columns = P.widen(theta), len(lengths), []
    for axis, length in enumerate(lengths):
        steps = P.cast(P.mul(shapes.iota(length, count - 1 - axis), 2), dtype(wide))
        if align_corners:
            columns.append(P.sub(P.div(steps, sizes.at_least(1, length - 1)), 1))
        else:
            columns.append(P.sub(P.div(P.add(steps, 1), length), 1))
    points = shapes.stack(shapes.broadcast(*columns[::-1], P.cast(1, dtype(wide))), count)
    points = shapes.reshape(points, (numel(lengths), count + 1))
    wide = shapes.swap_axes(sizes.conform(wide, (batch, count, count + 1), "theta"), 1, 2)
    grid = shapes.reshape(linalg.matmul(points, wide), (batch, *lengths, count))
    return P.cast(grid, dtype(theta))
