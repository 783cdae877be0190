"""The operator `tessera.attention`: its meaning, its reference and its costs."""

import math
from typing import Any

from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, scalar, shape
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_one,
    numel,
    same_dim,
    same_shape,
    tensor_type,
    type_shape,
)
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.family import ShapeOf
from tessera_tvm.schedules.keys import make_key
from tessera_tvm.schedules.plan import typical

FILLED = math.inf  # marks the places in a mask at which `fill` replaces the score


def _result_type(call: ir.Call) -> relax.TensorType:
    query, _, value = (arg.ty for arg in call.args[:3])
    return tensor_type((*type_shape(query)[:3], type_shape(value)[3]), str(query.dtype))


OPERATOR = Operator("attention", _result_type)


def fused_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal: bool = False,
    zero_empty_rows: bool = False,
    zero_nan_rows: bool = False,
    fill: float = 0.0,
) -> Value:
    """Computes `softmax(scale * query @ key^T + mask) @ value` for each batch item and head.

    The operands and the result are (batch, position, head, feature), with equal batch sizes. Keys
    and values may have fewer heads, each of which then serves a run of consecutive query heads.

    Args:
        mask: A float tensor of rank 4 that broadcasts to (batch, head, query, key).
        causal: Hides key j from query i when j > i.
        zero_empty_rows: A query whose scores are all minus infinity gets weights of zero, as in
            PyTorch, instead of the NaN that a softmax gives.
        zero_nan_rows: Every weight that is NaN becomes zero, whatever the cause.
        fill: If not zero, replaces the score, even a NaN, wherever the mask is `FILLED`.
    """
    operands = (query, key, value) if mask is None else (query, key, value, mask)
    rows = {"zero_empty_rows": zero_empty_rows, "zero_nan_rows": zero_nan_rows}
    return OPERATOR(*operands, scale=float(scale), causal=causal, fill=float(fill), **rows)


def parse(*operands: Value, **attributes: Any) -> Value:
    for name, given in attributes.items():
        if type(given) not in ((int, float) if name in ("scale", "fill") else (bool,)):
            raise ValueError(f"{name} cannot be {given!r}")
    query, key, value, *masks = shapes = list(map(shape, operands))
    fits = {len(x) for x in shapes} == {4} and len(set(map(dtype, operands))) == 1
    if fits:
        scores = (query[0], query[2], query[1], key[1])
        pairs = (pair for mask in masks for pair in zip(mask, scores, strict=True))
        fits = same_shape((query[0], query[3], *key[:3]), (key[0], key[3], *value[:3]))
        fits &= same_dim(query[2] % key[2], 0) and all(
            is_one(a) or same_dim(a, b) for a, b in pairs
        )
    if not fits:
        raise ValueError(
            "attention takes (batch, position, head, feature) operands that fit together"
        )
    return fused_attention(*operands, **attributes)


def reference(call: ir.Call) -> Value:
    attrs, (batch, queries, heads, _) = call.attrs, shape(call)

    def by_head(x: Value) -> Value:
        _, length, own, size = shape(x)
        x = R.permute_dims(x, (0, 2, 1, 3))
        if same_dim(own, heads):
            return x
        x = R.reshape(x, (batch, own, 1, length, size))
        x = R.broadcast_to(x, (batch, own, heads // own, length, size))
        return R.reshape(x, (batch, heads, length, size))

    def attend(query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
        wide = dtype(query)
        hidden, zero = scalar(-math.inf, wide), scalar(0, wide)
        scores = R.matmul(by_head(query), R.permute_dims(by_head(key), (0, 1, 3, 2)))
        scores = R.multiply(scores, scalar(attrs["scale"], wide))
        if mask is not None:
            scores = R.add(scores, mask)
            if attrs["fill"]:
                filled = R.equal(mask, scalar(FILLED, wide))
                scores = R.where(filled, scalar(attrs["fill"], wide), scores)
        if attrs["causal"]:
            rows = R.reshape(R.arange(0, queries, 1, "int64"), (queries, 1))
            scores = R.where(R.less(rows, R.arange(0, shape(key)[1], 1, "int64")), hidden, scores)
        scores = emit(scores)
        weights = emit(R.nn.softmax(scores, -1))
        if attrs["zero_nan_rows"]:
            weights = R.where(R.isnan(weights), zero, weights)
        elif attrs["zero_empty_rows"]:
            weights = R.where(R.equal(R.max(scores, -1, keepdims=True), hidden), zero, weights)
        return R.permute_dims(R.matmul(weights, by_head(value)), (0, 2, 1, 3))

    return ops.in_working_dtype(call, attend)


def flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    result, key = shape_of(call.ty), shape_of(call.args[1].ty)
    return 2 * numel(result[:3]) * key[1] * (key[3] + result[3])


def tuning_key(call: ir.Call, target: Target) -> Key:
    op = "attention(causal)" if call.attrs["causal"] else "attention"
    return make_key(op, [type_shape(x.ty) for x in call.args], str(call.args[1].ty.dtype), target)


def elements_read(call: ir.Call, tile_queries: int) -> int:
    """Estimates the loads of self-attention in which each tile reads all keys and values."""
    batch, queries, heads, features = map(typical, type_shape(call.ty))
    return batch * heads * queries * features * (1 + 2 * ix.ceil_div(queries, tile_queries))
