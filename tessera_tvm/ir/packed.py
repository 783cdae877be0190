"""Schedule IR's operators: products whose right operand is laid out for a register tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax

from tessera_tvm.ir.evaluate import EVALUATORS
from tessera_tvm.ir.ops import define
from tessera_tvm.ir.types import Shape, Value, as_expr, simplify, tensor_type, type_shape
from tessera_tvm.runtime import weight_ops


def _pack_type(call: Any) -> Any:
    *batch, depth, columns = type_shape(call.args[0].ty)
    width = call.attrs["width"]
    panels = simplify((columns + width - 1) // width)
    return tensor_type((*batch, panels, depth, width), str(call.args[0].ty.dtype))


def _join_type(call: Any) -> Any:
    (first, second), axis = (list(type_shape(x.ty)) for x in call.args), int(call.attrs["axis"])
    first[axis] = simplify(first[axis] + second[axis])
    return tensor_type(first, str(call.args[0].ty.dtype))


def product_type(call: Any) -> Any:
    return relax.TensorType(call.args[2], str(call.attrs["dtype"]))


_pack = define("pack", _pack_type)
_matmul = define("packed_matmul", product_type)
_convolution = define("packed_conv", product_type)
join = define("join", _join_type)  # `concat` of two tensors along `axis`, to be read in place
EVALUATORS["tessera.pack"] = lambda call: partial(weight_ops.pack, int(call.attrs["width"]))


def pack(matrix: Value, width: int) -> Value:
    """(..., depth, columns) as (..., panels, depth, width); the last panel ends in zeros."""
    return _pack(matrix, width=width)


def group_of(call: Any) -> int:
    """How many rows of a product's right operand were interleaved, before it was packed."""
    return int(call.attrs["group"])


def matmul(
    left: Value, panels: Value, shape: Shape, dtype: str, *scales: Value, group: int = 1
) -> Value:
    """`left @ right` of the given shape, where `panels` is `pack(right)`.

    With `scales`, packed alike, the two are those of an `int4_matmul`.
    """
    sizes = relax.ShapeExpr([as_expr(size) for size in shape])
    return _matmul(left, panels, sizes, *scales, dtype=dtype, group=group)


def convolution(
    image: Value,
    panels: Value,
    shape: Shape,
    dtype: str,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    group: int = 1,
) -> Value:
    """An unpadded, channels-last convolution.

    `panels` packs the filters as (groups, window x input channels, output channels).
    """
    sizes = relax.ShapeExpr([as_expr(size) for size in shape])
    return _convolution(
        image,
        panels,
        sizes,
        dtype=dtype,
        group=group,
        window=window,
        strides=strides,
        dilation=dilation,
    )
