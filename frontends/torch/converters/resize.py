"""Interpolation and grid sampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.ops import linalg, sampling, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.ops.resize import Axis, Method, resize
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir import builder
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Dim, Shape, Value, same_dim

_NEAREST = Method("nearest", "asymmetric", by_step=True)
_NEAREST_EXACT = Method("nearest", "tf_half_pixel_for_nn", by_step=True)
_LINEAR = Method("linear", by_step=True)
_CUBIC = Method("cubic", by_step=True)
_SMOOTH_LINEAR = replace(_LINEAR, antialias=True, exclude_outside=True)
_SMOOTH_CUBIC = replace(_CUBIC, antialias=True, exclude_outside=True, cubic=-0.5)
_SHORTCUT_LIMIT = 128  # of output height plus width


def _effective_scale(scale: Any, length: Dim, sizes: Shape, i: int, method: Method) -> Any:
    """Some of PyTorch's kernels copy or double an axis by its sizes alone, whatever the scale."""
    if scale is None or (isinstance(scale, int | float) and scale == int(scale)):
        return scale
    if method.mode == "linear" or method.antialias:
        factors, applies = [1], P.cast(True, "bool")
    elif method == _NEAREST and len(sizes) == 2:
        factors, applies = [1, 2], P.le(sum(sizes), _SHORTCUT_LIMIT)
    else:
        return scale
    for factor in factors:
        exact = R.logical_and(applies, P.eq(sizes[i], factor * length))
        scale = P.where(exact, factor, P.cast(scale, "float64"))
    return scale


def _corner_scale(length: Dim, size: Dim) -> Value:
    """With antialiasing, PyTorch aligns corners in the scale alone."""
    return P.where(P.gt(size, 1), P.div(P.cast(size - 1, "float64"), length - 1), math.inf)


def _resized(x: Value, scales: Sequence[Any], method: Method, call: Call) -> Value:
    """`scales` is one list for all the spatial axes, or one argument for each."""
    lengths, sizes = shape(x)[2:], call.shape[2:]
    if len(scales) == 1 and isinstance(scales[0], list | tuple | None):
        scales = scales[0] or [None] * len(sizes)
    if method.coordinates != "align_corners":
        pairs = enumerate(zip(scales, lengths, strict=True))
        scales = [_effective_scale(*pair, sizes, i, method) for i, pair in pairs]
    elif method.antialias:
        scales = list(map(_corner_scale, lengths, sizes))
        method = replace(method, coordinates="half_pixel")
    else:
        scales = [None] * len(sizes)
    axes = [Axis(2 + i, *pair) for i, pair in enumerate(zip(sizes, scales, strict=True))]
    in_bytes = dtype(x) == "uint8" and method.mode != "nearest"
    if method.mode == "linear" or method.antialias or in_bytes:
        axes = [axis for axis in axes if not same_dim(axis.size, shape(x)[axis.axis])]
    if not in_bytes:
        return resize(x, axes, method)
    for axis in reversed(axes):
        x = _resize_bytes(x, axis, method)
    return x


def _resize_bytes(x: Value, axis: Axis, method: Method) -> Value:
    """PyTorch rounds the weights to 15 bits, and the image to bytes after each axis."""
    length = shape(x)[axis.axis]
    identity = P.cast(P.eq(shapes.iota(length, 1), shapes.iota(length)), "float64")
    weights = resize(identity, [replace(axis, axis=1)], method)
    units = builder.constant(2.0 ** np.arange(23))
    fits = P.lt(P.mul(units, reduce("max", weights, None)), 2**15 - 0.5)
    unit = reduce("max", P.where(fits, units, 1), None)
    scaled = P.mul(weights, unit)
    whole = R.trunc(P.add(scaled, P.mul(R.sign(scaled), 0.5)))
    sums = linalg.matmul(P.cast(shapes.swap_axes(x, axis.axis, -1), "float64"), whole)
    rounded = P.clamp(R.floor(P.add(P.div(sums, unit), 0.5)), 0, 255)
    return shapes.swap_axes(P.cast(rounded, "uint8"), axis.axis, -1)


def _nearest(method: Method, *operators: Any) -> None:
    @converts(*operators)
    def convert(x: Value, _sizes: Any, *scales: Any, call: Call) -> Value:
        return _resized(x, scales, method, call)


def _interpolating(method: Method, *operators: Any) -> None:
    @converts(*operators)
    def convert(x: Value, _sizes: Any, align_corners: bool, *scales: Any, call: Call) -> Value:
        aligned = replace(method, coordinates="align_corners") if align_corners else method
        return _resized(x, scales, aligned, call)


_nearest(_NEAREST, *(getattr(aten, f"upsample_nearest{n}d") for n in (1, 2, 3)))
_nearest(_NEAREST_EXACT, *(getattr(aten, f"_upsample_nearest_exact{n}d") for n in (1, 2, 3)))
_interpolating(_LINEAR, aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_interpolating(_CUBIC, aten.upsample_bicubic2d)
_interpolating(_SMOOTH_LINEAR, aten._upsample_bilinear2d_aa)
_interpolating(_SMOOTH_CUBIC, aten._upsample_bicubic2d_aa)


@converts(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes: Any = ("linear", "nearest", "cubic")
    paddings: Any = ("zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)
