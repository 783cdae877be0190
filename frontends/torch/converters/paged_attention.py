"""The converter of `tessera::paged_attention`, which also checks the page table."""

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.table import BY_NAME, Converter
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import constant, dtype, emit, shape, size_tensor
from tessera_tvm.ir.types import Shape, Value, is_float, is_static, same_shape
from tessera_tvm.schedules.families.paged_attention import paged_attention
from tessera_tvm.schedules.families.paged_attention.operator import COUNT, FIRST_PAGE

_HINT = "a row holds a sequence's number of new tokens, its number of cached tokens, and its pages"


def _checked(table: Value, query: Value, pool: Value) -> Value:
    """Checks a page table at run time. The layers of a model share the checks."""
    tokens, (pages, _, slots, _), (_, width) = shape(query)[0], shape(pool), shape(table)
    limits = size_tensor([tokens, (width - FIRST_PAGE) * slots, pages - 1])
    kinds = emit(R.arange(0, width, 1, "int64"))
    highest = R.take(limits, P.minimum(kinds, FIRST_PAGE), 0, mode="clip")
    ok = R.logical_and(P.ge(table, 0), P.le(table, highest))
    message = "the page table holds {value}, which is out of range"
    table = emit(ops.check(table, ok, code="E_ILLEGAL_ADDRESS", message=message, hint=_HINT))
    total = R.sum(R.strided_slice(table, [1], [COUNT], [COUNT + 1], assume_inbound=True), 0)
    ok = R.broadcast_to(R.equal(total, size_tensor([tokens])), shape(table))
    message = "the new tokens of the page table's rows do not add up to those that were given"
    return emit(ops.check(table, ok, code="E_ILLEGAL_ADDRESS", message=message, hint=_HINT))


def _require(name: str, operand: Value | None, wanted: Shape) -> None:
    if operand is not None and not same_shape(shape(operand), wanted):
        raise Unsupported(f"with {name} of shape {list(shape(operand))}, and not {list(wanted)}")


def convert(
    query: Value,
    key: Value | None,
    value: Value | None,
    pool: Value,
    table: Value,
    sinks: Value | None,
    bias: Value | None,
    offset: int,
    kv_heads: int,
    value_size: int,
    scale: float,
    causal: bool,
    window: int,
    chunk: int,
    softcap: float,
) -> Value:
    numbers = offset, kv_heads, value_size, scale, window, chunk, softcap
    sizes = *shape(query)[1:], *shape(pool)[1:], *(() if bias is None else shape(bias))
    if not (is_static(sizes) and all(isinstance(x, int | float) for x in numbers)):
        raise Unsupported("with symbolic heads, features or attributes")
    if [len(shape(x)) for x in (query, pool, table)] != [3, 4, 2] or dtype(table) != "int64":
        raise Unsupported(
            "without a query of rank 3, a pool of rank 4 and an int64 table of rank 2"
        )
    if (key is None) != (value is None) or not (is_float(dtype(query)) and is_float(dtype(pool))):
        raise Unsupported("with only one of key and value, or without floats")
    (tokens, heads, key_size), (_, columns, slots, unit) = shape(query), shape(pool)
    if min(kv_heads, key_size, value_size, slots, unit) < 1 or min(offset, window, chunk) < 0:
        raise Unsupported("with a size of zero or a negative attribute")
    if heads % kv_heads:
        raise Unsupported(f"with {heads} query heads for {kv_heads} heads of keys")
    end = offset + kv_heads * (key_size + value_size)
    if end > columns * unit or any(n % unit for n in (offset, key_size, value_size)):
        raise Unsupported("with keys and values that are not whole columns of the pool")
    _require("keys", key, (tokens, kv_heads, key_size))
    _require("values", value, (tokens, kv_heads, value_size))
    _require("sinks", sinks, (heads,))
    _require("a bias", bias, (heads, 1 if bias is None else shape(bias)[-1] | 1))
    optional = {"key": key, "value": value, "sinks": sinks, "bias": bias}
    column = constant(np.array([offset // unit], np.int64), "column")
    operands = {"query": query, "pool": pool, "table": _checked(table, query, pool)}
    return paged_attention(
        {**operands, "column": column, **optional},
        kv_heads=kv_heads,
        value_size=value_size,
        scale=float(scale),
        causal=causal,
        window=window,
        chunk=chunk,
        softcap=float(softcap),
    )


BY_NAME["tessera::paged_attention"] = Converter(convert)
