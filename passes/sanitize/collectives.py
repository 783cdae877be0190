"""Reductions across ranks that the engine cannot be trusted with.

It adds in an order of its own, rounds narrow floats at every step, may drop a NaN from a maximum
and lacks some dtypes. There it only carries the terms, and a kernel combines them in rank order.
"""

from __future__ import annotations

from functools import reduce
from typing import Any

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.collectives import padded
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import collective, group_of, kind_of
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Value, numel
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule

_ENGINE_SUMS = ("float32", "float64", "int32", "int64")
_COMBINE = {"sum": P.add, "prod": P.mul, "max": P.maximum, "min": P.minimum}
_OF_BOOLS = {"sum": "max", "prod": "min"}
_SMALL = 4096  # elements; below this, a second round costs more than the traffic that it saves


def _combined(rows: Value, op: str) -> Value:
    dtype = builder.dtype(rows)
    if dtype == "bool":
        rows, op = P.cast(rows, "uint8"), _OF_BOOLS.get(op, op)
    terms = (P.widen(shapes.select(rows, 0, n)) for n in range(int(builder.shape(rows)[0])))
    return P.cast(reduce(_COMBINE[op], terms), dtype)


@rule("tessera.all_reduce", "tessera.reduce_scatter", required=True)
def reduce_in_rank_order(call: Any) -> Value:
    op, dtype, group = str(call.attrs["op"]), builder.dtype(call), group_of(call)
    if op == "sum" and dtype in _ENGINE_SUMS and context().numerics == "fast":
        return None
    group = group._replace(reason=f"{group.reason}, in rank order", tag=f"{op} {group.tag}".strip())
    count, agreed, sizes = len(group.ranks), dims(call.args[2].values), builder.shape(call)
    x, size = shapes.flatten(call.args[0]), numel(sizes)

    def gathered(part: Value) -> Value:
        return collective("all_gather", part, (count, *builder.shape(part)), dtype, group, agreed)

    def scattered(whole: Value, length: Any) -> Value:
        splits = [length] * 2 * count
        rows = collective("all_to_all", whole, (count, length), dtype, group, agreed, splits)
        return _combined(rows, op)

    if kind_of(call) == "reduce_scatter":
        return shapes.reshape(scattered(x, size), sizes)
    if count == 2 or not isinstance(size, int) or size <= _SMALL:
        return shapes.reshape(_combined(gathered(x), op), sizes)
    length = -(-size // count)
    whole = shapes.flatten(gathered(scattered(padded(x, 0, count * length), length)))
    return shapes.reshape(shapes.narrow(whole, 0, 0, size), sizes)
