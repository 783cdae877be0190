"""Interpolation and grid sampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import sampling, shapes
from tessera_tvm.frontends.ops.nearest import pick
from tessera_tvm.frontends.ops.resize import (
    Axis,
    Method,
    resize,
    resize_bytes,
    step_of,
    stepped_centres,
)
from tessera_tvm.frontends.torch.internals import is_surely_contiguous
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir import builder
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Dim, Value, same_dim

_LINEAR = Method("linear", by_step=True)
_CUBIC = Method("cubic", by_step=True)
_ANTIALIASED_LINEAR = replace(_LINEAR, antialias=True, exclude_outside=True)
_ANTIALIASED_CUBIC = replace(_CUBIC, antialias=True, exclude_outside=True, cubic=-0.5)
Scale = P.Operand | None  # output size over input size
_SMALL_IMAGE = 128  # output height plus width, up to which PyTorch uses its channels-last kernel


def _each_scale(arguments: Sequence[Any], count: int) -> Sequence[Scale]:
    """Returns a scale for each spatial axis, from one list argument or one argument for each."""
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple | None):
        return arguments[0] or [None] * count
    return arguments


def _unless_same_size(scale: Scale, length: Dim, size: Dim) -> Scale:
    """PyTorch's linear and antialiasing kernels ignore the scale of an axis that keeps its size."""
    if scale is None or (isinstance(scale, int | float) and scale == int(scale)):
        return scale
    return P.where(P.eq(size, length), 1, P.cast(scale, "float64"))


def _corner_scale(length: Dim, size: Dim) -> Value:
    """Returns the scale for align_corners with antialiasing, where PyTorch changes nothing else."""
    return P.where(P.gt(size, 1), P.div(P.cast(size - 1, "float64"), length - 1), math.inf)


def _resized(x: Value, arguments: Sequence[object], method: Method, call: Call) -> Value:
    lengths, sizes = shape(x)[2:], call.shape[2:]
    scales = _each_scale(arguments, len(sizes))
    if method.coordinates != "align_corners":
        if method.mode == "linear" or method.antialias:
            scales = list(map(_unless_same_size, scales, lengths, sizes))
    elif method.antialias:
        scales = list(map(_corner_scale, lengths, sizes))
        method = replace(method, coordinates="half_pixel")
    else:
        scales = [None] * len(sizes)
    axes = [Axis(2 + i, *pair) for i, pair in enumerate(zip(sizes, scales, strict=True))]
    in_bytes = dtype(x) == "uint8"
    if method.mode == "linear" or method.antialias or in_bytes:
        axes = [axis for axis in axes if not same_dim(axis.size, shape(x)[axis.axis])]
    if not in_bytes:
        if method.mode == "linear" and not method.antialias and len(axes) < len(sizes):
            x = P.where(R.isinf(x), math.nan, x)  # along such an axis, PyTorch takes x + 0 * x
        return resize(x, axes, method)
    for axis in reversed(axes):
        x = resize_bytes(x, axis, method)
    return x


def _takes_channels_last_kernel(x: Value, call: Call) -> Value:
    """Tests which of PyTorch's two nearest kernels applies. They break ties differently."""
    sizes = call.shape[2:]
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(len(sizes))
    channels_last = layout and is_surely_contiguous(call.examples[0], memory_format=layout)
    by_layout = P.gt(shape(x)[1], 3) if channels_last else P.cast(False, "bool")
    return R.logical_or(by_layout, P.le(sum(sizes), _SMALL_IMAGE)) if len(sizes) == 2 else by_layout


def _nearest_positions(
    axis: Axis, length: Dim, working: str, is_exact: bool, channels_last: Value
) -> Value:
    """Returns the input position for each output, with the same roundings as PyTorch."""
    index, step = shapes.iota(axis.size), step_of(axis, length, working)
    if is_exact:
        general = P.add(P.maximum(stepped_centres(axis.size, step), 0), 0.5)
    else:
        general = P.mul(step, index)
    own = P.cast(index, "float32")
    last = P.mul(P.add(own, 0.5) if is_exact else own, step_of(axis, length, "float32"))
    for factor in () if is_exact else (2, 1):
        last = P.where(P.eq(axis.size, factor * length), P.div(own, factor), last)
    return P.cast(R.floor(P.where(channels_last, last, general)), "int64")


def _nearest(is_exact: bool, *operators: object) -> None:
    @converts(*operators)
    def convert(x: Value, _sizes: object, *scales: object, call: Call) -> Value:
        working = "float64" if dtype(x) == "float64" else "float32"
        channels_last = builder.emit(_takes_channels_last_kernel(x, call))
        picks: dict[int, Value | int] = {}
        for at, scale in enumerate(_each_scale(scales, len(call.shape) - 2), 2):
            axis, length = Axis(at, call.shape[at], scale), shape(x)[at]
            is_unscaled = scale is None or (type(scale) is float and scale == 1)
            if isinstance(scale, int | float) and math.log2(scale).is_integer() and scale > 1:
                whole = same_dim(axis.size, length * int(scale))  # and then the division is exact
                picks[at] = int(scale) if whole else P.floor_div(shapes.iota(axis.size), int(scale))
            elif not (is_unscaled and same_dim(axis.size, length)):
                picks[at] = _nearest_positions(axis, length, working, is_exact, channels_last)
        return shapes.reshape(pick(x, picks), call.shape)


def _interpolating(method: Method, *operators: object) -> None:
    @converts(*operators)
    def convert(
        x: Value, _sizes: object, align_corners: bool, *scales: object, call: Call
    ) -> Value:
        aligned = replace(method, coordinates="align_corners") if align_corners else method
        return _resized(x, scales, aligned, call)


_nearest(False, *(getattr(aten, f"upsample_nearest{n}d") for n in (1, 2, 3)))
_nearest(True, *(getattr(aten, f"_upsample_nearest_exact{n}d") for n in (1, 2, 3)))
_interpolating(_LINEAR, aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_interpolating(_CUBIC, aten.upsample_bicubic2d)
_interpolating(_ANTIALIASED_LINEAR, aten._upsample_bilinear2d_aa)
_interpolating(_ANTIALIASED_CUBIC, aten._upsample_bicubic2d_aa)


@converts(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes: Sequence[sampling.Mode] = ("linear", "nearest", "cubic")
    paddings: Sequence[sampling.Padding] = ("zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)
