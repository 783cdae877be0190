"""Readies attention, softmax and norms for their kernels, or spells them out where none applies.

Below opt level 2 all are spelled out, which makes those levels a reference for the kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops, packed
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value, is_float, is_one, numel, same_dim, working_dtype
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.cpu.attention import panel_width
from tessera_tvm.schedules.families import family_of

CHOICES = ("softmax_kernel", "norm_kernel", "attention_kernel")

_LONG, _MOST_PIECES = 1 << 17, 64


def _tuned() -> bool:
    return context().opt_level >= 2


def _keeps(choice: str, call: Any) -> bool:
    return _tuned() and context().allows(choice, call.span)


def _widely(call: Any, compute: Callable[..., Value]) -> Value:
    """`compute` on the call's operands, with 16-bit floats rounded only at the end."""
    wide = working_dtype(dtype(call))
    operands = [x if dtype(x) == wide else emit(R.astype(x, wide)) for x in call.args]
    result = compute(*operands)
    return result if wide == dtype(call) else R.astype(result, dtype(call))


@rule("nn.softmax", "nn.log_softmax", required=True)
def spell_out_softmax(call: Any) -> Value:
    axis = call.attrs.axis % rank(call)
    if axis == rank(call) - 1 and _keeps("softmax_kernel", call):
        return None

    def softmax(x: Value) -> Value:
        shifted = emit(R.subtract(x, R.max(x, axis, keepdims=True)))
        weights = emit(R.exp(shifted))
        total = R.sum(weights, axis, keepdims=True)
        if op_name(call) == "nn.softmax":
            return R.divide(weights, total)
        return R.subtract(shifted, R.log(total))

    return _widely(call, softmax)


@rule("nn.layer_norm", "nn.rms_norm", required=True)
def spell_out_norm(call: Any) -> Value:
    axes = [axis % rank(call) for axis in call.attrs.axes]
    if axes == list(range(rank(call) - len(axes), rank(call))) and _keeps("norm_kernel", call):
        return None
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape(call))]

    def spread(affine: Value) -> Value:
        return R.reshape(R.permute_dims(affine, [axes.index(a) for a in sorted(axes)]), sizes)

    def norm(x: Value, gamma: Value, beta: Value = None) -> Value:
        if beta is not None:
            x = emit(R.subtract(x, R.mean(x, axes, keepdims=True)))
        variance = R.mean(R.multiply(x, x), axes, keepdims=True)
        scale = R.rsqrt(R.add(variance, scalar(call.attrs.epsilon, dtype(x))))
        result = R.multiply(R.multiply(x, scale), spread(gamma))
        return result if beta is None else R.add(result, spread(beta))

    return _widely(call, norm)


@rule("sum", "mean", "max", "min")
def split_long_reduction(call: Any) -> Value:
    """Threads share a reduction's results, so one with a single result is done in two steps."""
    (x,) = call.args
    count = numel(shape(x))
    if not (_tuned() and is_one(numel(shape(call))) and isinstance(count, int) and count > _LONG):
        return None
    pieces = next(n for n in range(_MOST_PIECES, 0, -1) if count % n == 0)
    if pieces == 1 or (op_name(call) == "mean" and not is_float(dtype(x))):
        return None
    reduce = getattr(R, op_name(call))
    total = _widely(call, lambda x: reduce(reduce(R.reshape(x, (pieces, count // pieces)), 1)))
    return R.reshape(total, shape(call))


@rule("tessera.attention", required=True)
def spell_out_attention(call: Any) -> Value:
    attrs, (batch, queries, heads, _) = call.attrs, shape(call)
    fits = family_of(call, context().target) is not None
    if rank(call.args[-1]) == 5 or (fits and _keeps("attention_kernel", call)):  # 5: `pack_mask`
        return None

    def by_head(x: Value) -> Value:
        _, length, own, size = shape(x)
        x = R.permute_dims(x, (0, 2, 1, 3))
        if same_dim(own, heads):
            return x
        x = R.reshape(x, (batch, own, 1, length, size))
        x = R.broadcast_to(x, (batch, own, heads // own, length, size))
        return R.reshape(x, (batch, heads, length, size))

    def attend(query: Value, key: Value, value: Value, mask: Value = None) -> Value:
        wide = dtype(query)
        hidden, zero = scalar(-math.inf, wide), scalar(0, wide)
        scores = R.matmul(by_head(query), R.permute_dims(by_head(key), (0, 1, 3, 2)))
        scores = R.multiply(scores, scalar(attrs["scale"], wide))
        if mask is not None:
            scores = R.add(scores, mask)
            if attrs["fill"]:
                filled = R.equal(mask, scalar(ops.FILLED, wide))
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

    return _widely(call, attend)


def _read_in_place(value: Value) -> Value | None:
    """The same value, if it is a view of a concatenation that nothing else needs."""
    call = producer(value, "concat", "reshape", "permute_dims", "broadcast_to")
    if call is None or not rewriter().used_once(value):
        return None
    if op_name(call) != "concat":
        inner = _read_in_place(call.args[0])
        return None if inner is None else with_args(call, inner, *call.args[1:])
    parts, axis = call.args[0].fields, (call.attrs.axis or 0) % rank(call)
    return packed.join(*parts, axis=axis) if len(parts) == 2 and axis < rank(call) - 1 else None


@rule("tessera.attention")
def attend_to_parts(call: Any) -> Value:
    """A cache and the newest keys are never copied into one tensor."""
    if not _tuned() or not isinstance(context().target, CpuTarget):
        return None
    found = [_read_in_place(x) for x in call.args[1:3]]
    if all(x is None for x in found):
        return None
    operands = (old if new is None else new for old, new in zip(call.args[1:], found, strict=False))
    return with_args(call, call.args[0], *operands, *call.args[3:])


@rule("tessera.attention", required=True)
def pack_mask(call: Any) -> Value:
    """On a CPU, attention runs along queries. Layers share a mask's transposed copy."""
    target = context().target
    if len(call.args) < 4 or rank(call.args[3]) == 5 or is_one(shape(call.args[3])[2]):
        return None
    if not isinstance(target, CpuTarget):
        return None
    width = panel_width(call, target)
    mask = packed.pack(R.permute_dims(call.args[3], (0, 1, 3, 2)), width)
    return with_args(call, *call.args[:3], mask)
