"""Matrix products and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tessera_tvm.frontends.ops import linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.table import Call, aten, converts
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value, is_one, numel

converts(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)(
    linalg.matmul
)
converts(aten.linear)(linalg.linear)


@converts(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, *, beta: Any, alpha: Any) -> Value:
    product = linalg.matmul(a, b)
    product = product if alpha == 1 else P.mul(product, alpha)
    if beta == 0:  # even a NaN in the bias is ignored
        return product
    return P.add(product, shapes.align(bias if beta == 1 else P.mul(bias, beta), shape(product)))


@converts(aten.einsum)
def einsum(equation: str, tensors: Sequence[Value], *, path: Any, call: Call) -> Value:
    return linalg.einsum(equation, [P.cast(x, call.dtype) for x in tensors])


@converts(aten.scaled_dot_product_attention)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    call: Call,
) -> Value:
    features = shape(query)[-1]
    if not isinstance(features if scale is None else scale, int | float):
        raise Unsupported("with a symbolic scale")
    if shapes.is_empty(shape(key)):
        raise Unsupported("with no keys")
    *batch, heads, _, _ = (1, *call.shape)[len(call.shape) > 2 :]

    def with_one_batch_axis(x: Value, tail: Sequence[Any]) -> Value:
        return shapes.reshape(shapes.broadcast_to(x, (*batch, *tail)), (numel(batch), *tail))

    def by_position(x: Value, heads: Any) -> Value:
        return shapes.swap_axes(with_one_batch_axis(x, (heads, *shape(x)[-2:])), 1, 2)

    if mask is not None:
        if dtype(mask) == "bool":
            mask = P.where(mask, P.cast(0, call.dtype), -math.inf)
        tail = (1, 1, 1, *shape(mask))[-3:]
        shared = is_one(numel(shape(mask)[:-3]))
        mask = shapes.reshape(mask, (1, *tail)) if shared else with_one_batch_axis(mask, tail)
        mask = P.cast(mask, call.dtype)
    groups = shapes.broadcast_shapes(shape(key)[-3:-2], shape(value)[-3:-2], (1,))[0]
    result = ops.attention(
        by_position(query, heads),
        by_position(key, groups),
        by_position(value, groups),
        mask,
        scale=features**-0.5 if scale is None else float(scale),
        causal=is_causal,
        zero_empty_rows=True,
    )
    return shapes.reshape(shapes.swap_axes(result, 1, 2), call.shape)


@converts(aten.linalg_det, aten.det)
def determinant(x: Value) -> Value:
    return linalg.determinant(x)


@converts(aten.linalg_lu_factor_ex)
def lu_factor(x: Value, *, check_errors: bool) -> tuple[Value, Value, Value]:
    lu, pivots = linalg.lu_factor(x)
    return lu, P.cast(P.add(pivots, 1), "int32"), _first_true(P.eq(linalg.diagonal(lu), 0))


def _first_true(flags: Value) -> Value:
    """LAPACK's status: the position, from 1, of the first flag along the last axis, or 0."""
    size = shape(flags)[-1]
    first = reduce("min", P.where(flags, shapes.iota(size), size), [-1])
    return P.cast(P.where(P.lt(first, size), P.add(first, 1), 0), "int32")
