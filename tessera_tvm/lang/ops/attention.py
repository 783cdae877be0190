"""Attention, in memory that grows with the length and not with its square."""

from __future__ import annotations

import math
from typing import Any

import torch

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir import builder
from tessera_tvm.ir.types import numel
from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import attention
from tessera_tvm.lang.operands import as_tensor, dtype_of, floats, operator, widened
from tessera_tvm.lang.operators import Spec, primitive
from tessera_tvm.lang.ops.elementwise import where
from tessera_tvm.lang.ops.shapes import broadcast_to
from tessera_tvm.lang.scope import mistake
from tessera_tvm.lang.tensors import Tensor, apply, cast
from tessera_tvm.schedules.families.attention import fused_attention

_QUERIES = 512  # whose scores a gradient holds at once


def _result(query: Spec, _key: Spec, value: Spec, *_mask: Spec, **_: Any) -> Spec:
    return Spec(query.dtype, (*query.shape[:-1], value.shape[-1]))


@primitive(_result, axes=attention)
def _flash_attention(
    query: Any, key: Any, value: Any, *masks: Any, scale: float, causal: bool
) -> Any:
    *batch, heads = builder.shape(query)[:-2] or [1]

    def by_position(x: Any) -> Any:
        return shapes.swap_axes(
            shapes.reshape(x, (numel(batch), heads, *builder.shape(x)[-2:])), 1, 2
        )

    def by_head(mask: Any) -> Any:
        sizes = (1, 1, 1, *builder.shape(mask))
        if numel(sizes[:-3]) == 1:
            return shapes.reshape(mask, (1, *sizes[-3:]))
        return shapes.reshape(
            shapes.broadcast_to(mask, (*batch, *sizes[-3:])), (numel(batch), *sizes[-3:])
        )

    operands = *map(by_position, (query, key, value)), *map(by_head, masks)
    result = fused_attention(*operands, scale=scale, causal=causal, zero_empty_rows=True)
    sizes = (*builder.shape(query)[:-1], builder.shape(value)[-1])
    return shapes.reshape(shapes.swap_axes(result, 1, 2), sizes)


@_flash_attention.with_gradients
def _gradients(gradient: Any, *operands: Any, scale: float, causal: bool) -> list[Any]:
    """The weights are computed again, a block of queries at a time."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    gradient, query, key, value, *masks = (x.to(wide) for x in (gradient, *operands))
    length = query.shape[-2]
    starts = range(0, length, _QUERIES) if isinstance(length, int) and length else [0]
    of_queries, of_masks = [], []
    of_key: Any = None
    of_value: Any = None
    for start in starts:
        rows = slice(start, start + _QUERIES) if len(starts) > 1 else slice(None)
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
        for_key, for_value = block.mT @ of_scores, seed.mT @ weights  # transposed
        of_key = for_key if of_key is None else of_key + for_key
        of_value = for_value if of_value is None else of_value + for_value
        of_masks += [
            of_scores.sum_to_size(
                *x.shape[:-2], 1 if x.shape[-2] == 1 else block.shape[-2], x.shape[-1]
            )
            for x in masks
        ]
    found = [torch.cat(of_queries, -2), of_key.mT * scale, of_value.mT]
    found += [torch.cat(of_masks, -2).sum_to_size(mask.shape) for mask in masks]
    return [x.to(operands[0].dtype) for x in found]


def _as_bias(given: Any, dtype: str, scores: tuple[Any, ...]) -> Tensor:
    mask = as_tensor(given)
    if mask.ndim > len(scores) or any(
        a not in (1, b) for a, b in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        message = f"the mask {mask._node.spec} does not fit scores of shape {list(scores)}"
        raise mistake(message, "it must broadcast to (..., queries, keys)")
    if dtype_of(mask) == "bool":
        mask = where(mask, 0.0, -math.inf)
    elif not dtypes.is_inexact(dtype_of(mask)):
        raise dtypes.wrong_dtype(
            f"a mask is bool or a float, not {mask.dtype}", "compare it with 0"
        )
    return broadcast_to(cast(mask, dtype), (*(mask.shape[:-1] or [1]), scores[-1]))


@operator
def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    scale: float | Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k^T + mask) @ v`, for operands of shape (..., length, features).

    Args:
        mask: True where a query may see a key, or floats to add. A query that sees none gives 0.
        causal: Whether query i sees only the keys up to i.
        scale: By default, one over the root of the features.
    """
    q, k, v = floats("flash_attention", q, k, v)
    fits = (
        min(q.ndim, k.ndim) >= 2 and q.shape[:-2] == k.shape[:-2] and k.shape[:-1] == v.shape[:-1]
    )
    if not fits or q.shape[-1] != k.shape[-1] or 0 in k.shape[-2:] or type(q.shape[-1]) is not int:
        given = ", ".join(str(x._node.spec) for x in (q, k, v))
        hint = (
            "use (..., queries, d), (..., keys, d) and (..., keys, e), with a fixed d and some keys"
        )
        raise mistake(f"flash_attention cannot take {given}", hint)
    dtype, scores = dtypes.carrier(dtype_of(q)), (*q.shape[:-1], k.shape[-2])
    masks = [] if mask is None else [_as_bias(mask, dtype, scores)]
    if isinstance(scale, Tensor):  # which may be learned
        q, scale = cast(widened(q) * scale.reshape(()), dtype_of(q)), 1.0
    factor = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return apply(_flash_attention, q, k, v, *masks, scale=factor, causal=bool(causal))
