"""Tessera's own operators, for meanings that no standard Relax operator has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import ir

from tessera_tvm.ir.types import Value, tensor_type, type_shape

FILLED = math.inf  # in attention's mask, where `fill` replaces the score

InferType = Callable[[Any], Any]


def declare(name: str, infer: InferType) -> Any:
    """Register the pure operator `tessera.<name>`."""
    full = f"tessera.{name}"
    ir.register_op_attr(full, "FPurity", True)
    ir.register_op_attr(full, "FInferType", lambda call, _: infer(call))
    return ir.Op.get(full)


def define(name: str, infer: InferType) -> Callable[..., Value]:
    """As `declare`, but returns `make(*args, **attrs)`."""
    op = declare(name, infer)

    def make(*args: Value, **attrs: Any) -> Value:
        return ir.Call(op, list(args), ir.make_node("ir.DictAttrs", **attrs))

    return make


def _like_first(call: Any) -> Any:
    return call.args[0].ty


def _attention_type(call: Any) -> Any:
    query, _, value = (arg.ty for arg in call.args[:3])
    return tensor_type((*type_shape(query)[:3], type_shape(value)[3]), str(query.dtype))


_attention = define("attention", _attention_type)
_check = define("check", _like_first)
_bitcast = define(
    "bitcast", lambda call: tensor_type(type_shape(call.args[0].ty), str(call.attrs["dtype"]))
)
_libm = define("libm", _like_first)


def attention(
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
    """`softmax(scale * query @ key^T + mask) @ value` for each batch and head.

    The operands and the result are (batch, position, head, feature), with equal batch sizes. Keys
    and values may have fewer heads: each then serves a run of consecutive query heads. `mask` is
    added to the scores, is a float of rank 4, and broadcasts to (batch, head, query, key).
    `causal` hides key j from query i when j > i. A query whose scores are all minus infinity
    has weights of zero if `zero_empty_rows`, as in PyTorch, and NaN otherwise, as in a softmax.
    `zero_nan_rows` gives zeros wherever the softmax is NaN, whatever the cause. A `fill`
    other than zero replaces the score, even one that is NaN, wherever the mask is `FILLED`.
    """
    operands = (query, key, value) if mask is None else (query, key, value, mask)
    rows = {"zero_empty_rows": zero_empty_rows, "zero_nan_rows": zero_nan_rows}
    return _attention(*operands, scale=float(scale), causal=causal, fill=float(fill), **rows)


def check(value: Value, ok: Value, *, code: str, message: str, hint: str) -> Value:
    """`value` itself, once every element of `ok` (bool, same shape) has been found true.

    Otherwise the call fails with `code`. In `message`, "{value}" stands for the first offending
    element, as an integer. Whatever depends on the condition must use the result, not `value`.
    """
    return _check(value, ok, code=code, message=message, hint=hint)


def libm(function: str, *operands: Value) -> Value:
    """A function of C's math library, such as "log1p", on float operands of one shape."""
    return _libm(*operands, function=function)


def bitcast(value: Value, dtype: str) -> Value:
    """The same bits, read as another dtype of the same width."""
    return _bitcast(value, dtype=dtype)
