"""Schedule IR's operators for a GPU: products that are computed through shared memory."""

from __future__ import annotations

from typing import Any

from tvm import relax

from tessera_tvm.ir.ops import define
from tessera_tvm.ir.packed import product_type
from tessera_tvm.ir.types import Shape, Value, as_expr
from tessera_tvm.ir.windows import Window

_matmul = define("tiled_matmul", product_type)
_gemv = define("gemv", product_type)
_convolution = define("tiled_conv", product_type)


def _sizes(shape: Shape) -> Any:
    return relax.ShapeExpr([as_expr(size) for size in shape])


def matmul(left: Value, right: Value, shape: Shape, dtype: str, *, transposed: bool) -> Value:
    """`left @ right` of the given shape. If `transposed`, `right` is (..., columns, depth)."""
    return _matmul(left, right, _sizes(shape), dtype=dtype, transposed=transposed)


def gemv(left: Value, right: Value, shape: Shape, dtype: str) -> Value:
    """As a transposed `matmul`, with too few rows to be worth a tile."""
    return _gemv(left, right, _sizes(shape), dtype=dtype)


def convolution(
    image: Value, filters: Value, shape: Shape, dtype: str, window: Window, groups: int
) -> Value:
    """A channels-last convolution, with filters as (output channels, window x input channels)."""
    steps = {"strides": window.strides, "dilation": window.dilation}
    padding = {"before": window.before, "after": window.after}
    return _convolution(
        image,
        filters,
        _sizes(shape),
        dtype=dtype,
        window=window.size,
        groups=groups,
        **steps,
        **padding,
    )
