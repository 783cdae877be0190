"""Flash attention and its VJP, which both need memory linear in the sequence length."""

from __future__ import annotations

import math

import torch

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Value, numel
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.axis_rules import attention
from tessera_tvm.lang.errors import dtype_error, shape_error
from tessera_tvm.lang.operands import as_floats, as_tensor, dtype_of, operator, widen
from tessera_tvm.lang.operators import Spec, define
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast
from tessera_tvm.schedules.families.attention import fused_attention

_QUERY_BLOCK = 512  # the VJP holds the scores of this many queries at once


def _infer(query: Spec, _key: Spec, value: Spec, *_mask: Spec, **_: object) -> Spec:
    return Spec(query.dtype, (*query.shape[:-1], value.shape[-1]))


@define(infer=_infer, axes=attention)
def _flash_attention(
    query: Value, key: Value, value: Value, *masks: Value, scale: float, causal: bool
) -> Value:
    """Transposes to the IR's (batch, length, heads, features). Masks keep their heads second."""
    *batch, heads = builder.shape(query)[:-2] or [1]

    def by_position(x: Value) -> Value:
        flat = shapes.reshape(x, (numel(batch), heads, *builder.shape(x)[-2:]))
        return shapes.swap_axes(flat, 1, 2)

    def by_head(mask: Value) -> Value:
        sizes = (1, 1, 1, *builder.shape(mask))
        if numel(sizes[:-3]) == 1:
            return shapes.reshape(mask, (1, *sizes[-3:]))
        spread = shapes.broadcast_to(mask, (*batch, *sizes[-3:]))
        return shapes.reshape(spread, (numel(batch), *sizes[-3:]))

    operands = *map(by_position, (query, key, value)), *map(by_head, masks)
    result = fused_attention(*operands, scale=scale, causal=causal, zero_empty_rows=True)
    sizes = (*builder.shape(query)[:-1], builder.shape(value)[-1])
    return shapes.reshape(shapes.swap_axes(result, 1, 2), sizes)


@_flash_attention.define_vjp
def _vjp(
    gradient: torch.Tensor, *operands: torch.Tensor, scale: float, causal: bool
) -> list[torch.Tensor]:
    """Recomputes the attention weights, one block of queries at a time."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    gradient, query, key, value, *masks = (x.to(wide) for x in (gradient, *operands))
    length = query.shape[-2]
    starts = range(0, length, _QUERY_BLOCK) if isinstance(length, int) and length else [0]
    of_queries, of_masks = [], []
    for start in starts:
        rows = slice(start, start + _QUERY_BLOCK) if len(starts) > 1 else slice(None)
        block, seed = query[..., rows, :], gradient[..., rows, :]
        scores = block @ key.mT * scale
        for mask in masks:
            scores = scores + (mask if mask.shape[-2] == 1 else mask[..., rows, :])
        if causal:
            is_later = torch.arange(key.shape[-2]) > torch.arange(length)[rows, None]
            scores = torch.where(is_later, -math.inf, scores)
        if masks:
            is_empty = scores.amax(-1, True) == -math.inf
            weights = torch.where(is_empty, 0, torch.where(is_empty, 0, scores).softmax(-1))
        else:
            weights = scores.softmax(-1)
        of_weights = seed @ value.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, True))
        of_queries.append(of_scores @ key * scale)
        for_key, for_value = block.mT @ of_scores, seed.mT @ weights  # both are transposed
        if start == 0:
            of_key, of_value = for_key, for_value
        else:
            of_key, of_value = of_key + for_key, of_value + for_value
        for mask in masks:
            height = 1 if mask.shape[-2] == 1 else block.shape[-2]
            of_masks.append(of_scores.sum_to_size(*mask.shape[:-2], height, mask.shape[-1]))
    found = [torch.cat(of_queries, -2), of_key.mT * scale, of_value.mT]
    found += [torch.cat(of_masks, -2).sum_to_size(mask.shape) for mask in masks]
    return [x.to(operands[0].dtype) for x in found]


def _as_bias(mask: Tensor, dtype: str, scores: dims.Shape) -> Tensor:
    """Converts a mask to floats that are added to scores of the given shape."""
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(a not in (1, b) for a, b in sizes):
        message = f"the mask {mask._node.spec} does not fit scores of shape {list(scores)}"
        raise shape_error(message, "it must broadcast to (..., queries, keys)")
    if dtype_of(mask) == "bool":
        mask = where(mask, 0.0, -math.inf)
    elif not dtypes.is_inexact(dtype_of(mask)):
        raise dtype_error(f"a mask is bool or a float, not {mask.dtype}", "compare it with 0")
    return broadcast_to(cast(mask, dtype), (*(mask.shape[:-1] or [1]), scores[-1]))


@operator
def flash_attention(
    q: TensorLike,
    k: TensorLike,
    v: TensorLike,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: float | Tensor | None = None,
) -> Tensor:
    """Computes `softmax(scale * q @ k^T + mask) @ v`, for operands of (..., length, features).

    Args:
        mask: True where a query may see a key, or floats to add. A query that sees none gives 0.
        causal: Whether query i sees only the keys up to i.
        scale: By default, one over the square root of the number of features.
    """
    q, k, v = as_floats("flash_attention", q, k, v)
    fits = min(q.ndim, k.ndim) > 1 and q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1]
    if not fits or q.shape[-1] != k.shape[-1] or 0 in k.shape[-2:] or type(q.shape[-1]) is not int:
        given = ", ".join(str(x._node.spec) for x in (q, k, v))
        hint = "use (..., queries, d), (..., keys, d) and (..., keys, e), with d fixed and keys > 0"
        raise shape_error(f"flash_attention cannot take {given}", hint)
    dtype, scores = dtypes.compute_dtype(dtype_of(q)), (*q.shape[:-1], k.shape[-2])
    masks = [] if mask is None else [_as_bias(as_tensor(mask), dtype, scores)]
    if isinstance(scale, Tensor):  # a learned scale cannot be compiled in
        q, scale = cast(widen(q) * scale.reshape(()), dtype_of(q)), 1.0
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return apply(_flash_attention, q, k, v, *masks, scale=factor, causal=bool(causal))
