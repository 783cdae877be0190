"""Interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tessera_tvm.frontends.ops import sampling
from tessera_tvm.frontends.ops.resize import Axis, Method, resize
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value, is_float, same_dim

_NEAREST = Method("nearest", "asymmetric", by_step=True)
_NEAREST_EXACT = Method("nearest", "tf_half_pixel_for_nn", by_step=True)
_LINEAR = Method("linear", by_step=True)
_CUBIC = Method("cubic", by_step=True)
_SMOOTH_LINEAR = replace(_LINEAR, antialias=True, exclude_outside=True)
_SMOOTH_CUBIC = replace(_CUBIC, antialias=True, exclude_outside=True, cubic=-0.5)


def _resized(x: Value, scales: Sequence[Any], method: Method, call: Call) -> Value:
    """`scales` is one list for all the spatial axes, or one argument for each."""
    sizes = call.shape[2:]
    if len(scales) == 1 and not isinstance(scales[0], int | float):
        scales = scales[0] or [None] * len(sizes)
    if method.coordinates == "align_corners":
        scales = [None] * len(sizes)
    axes = [Axis(2 + i, *pair) for i, pair in enumerate(zip(sizes, scales, strict=True))]
    if method.mode == "linear" and not method.antialias:  # PyTorch copies these whatever the scale
        axes = [axis for axis in axes if not same_dim(axis.size, shape(x)[axis.axis])]
    return resize(x, axes, method)


def _nearest(method: Method, *operators: Any) -> None:
    @converts(*operators)
    def convert(x: Value, _sizes: Any, *scales: Any, call: Call) -> Value:
        return _resized(x, scales, method, call)


def _interpolating(method: Method, *operators: Any) -> None:
    @converts(*operators)
    def convert(x: Value, _sizes: Any, align_corners: bool, *scales: Any, call: Call) -> Value:
        if not is_float(dtype(x)):
            raise Unsupported(f"for {dtype(x)}")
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
