"""Matmuls and attention."""

import math
from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import BY_NAME, Call, Converter, converts
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, is_one, numel
from tessera_tvm.schedules.families.attention import fused_attention
from tessera_tvm.schedules.families.grouped_matmul import grouped_matmul

converts(aten.matmul, aten.mm.default, aten.bmm.default)(linalg.matmul)
converts(aten.mv, aten.dot, aten.vdot)(linalg.matmul)
converts(aten.linear)(linalg.linear)


@converts(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(bias: Value, a: Value, b: Value, *, beta: P.Operand, alpha: P.Operand) -> Value:
    y = linalg.matmul(a, b)
    y = y if alpha == 1 else P.mul(y, alpha)
    if beta == 0:  # even a NaN in the bias is ignored
        return y
    return P.add(y, shapes.align(bias if beta == 1 else P.mul(bias, beta), shape(y)))


@converts(aten.bilinear)
def bilinear(x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    result = linalg.einsum("...i,oij,...j->...o", [x, weight, y])
    return result if bias is None else P.add(result, shapes.align(bias, shape(result)))


@converts(aten._grouped_mm)
def grouped_mm(x: Value, weights: Value, ends: Value | None) -> Value:
    """Multiplies each run of rows, up to its `ends`, by its own matrix. Later rows give zeros."""
    if ends is None:
        return linalg.matmul(x, weights)
    if (rank(x), rank(weights)) != (2, 3) or not isinstance(shape(weights)[0], int):
        raise Unsupported("unless a matrix is multiplied by a fixed number of matrices")
    return grouped_matmul(x, weights, indexing.checked(ends, shape(x)[0] + 1, wrap=False))


BY_NAME["transformers::grouped_mm_fallback"] = Converter(grouped_mm)


@converts(aten.einsum)
def einsum(equation: str, tensors: Sequence[Value], *, path: object, call: Call) -> Value:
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
    enable_gqa: bool = True,
    call: Call,
) -> Value:
    features = shape(query)[-1]
    if not isinstance(features if scale is None else scale, int | float):
        root = R.rsqrt(P.cast(features, "float64"))
        query, scale = P.mul(query, P.cast(root if scale is None else scale, call.dtype)), 1.0
    if is_empty(shape(key)):
        raise Unsupported("with no keys")
    *batch, heads, _, _ = (1, *call.shape)[len(call.shape) > 2 :]

    def with_one_batch_axis(x: Value, tail: Sequence[Dim]) -> Value:
        return shapes.reshape(shapes.broadcast_to(x, (*batch, *tail)), (numel(batch), *tail))

    def by_position(x: Value, heads: Dim) -> Value:
        return shapes.swap_axes(with_one_batch_axis(x, (heads, *shape(x)[-2:])), 1, 2)

    if mask is not None:
        if dtype(mask) == "bool":
            mask = P.where(mask, P.cast(0, call.dtype), -math.inf)
        tail = (1, 1, 1, *shape(mask))[-3:]
        shared = is_one(numel(shape(mask)[:-3]))
        mask = shapes.reshape(mask, (1, *tail)) if shared else with_one_batch_axis(mask, tail)
        mask = P.cast(mask, call.dtype)
    groups = shapes.broadcast_shapes(shape(key)[-3:-2], shape(value)[-3:-2], (1,))[0]
    result = fused_attention(
        by_position(query, heads),
        by_position(key, groups),
        by_position(value, groups),
        mask,
        scale=features**-0.5 if scale is None else float(scale),
        causal=is_causal,
        zero_empty_rows=True,
    )
    return shapes.reshape(shapes.swap_axes(result, 1, 2), call.shape)


@converts(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    is_causal: bool,
    attn_mask: Value | None,
    scale: float | None,
    call: Call,
) -> tuple[Value, None]:
    y = attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, call=call)
    return y, None
