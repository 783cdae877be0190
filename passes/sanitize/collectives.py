"""Replaces the reductions across ranks that the communication backend would get wrong.

The backend adds in an order of its own, rounds narrow floats at every step, may drop a NaN from a
maximum, and lacks some dtypes. In those cases it only moves the terms, and a kernel combines them
in rank order.
"""

from functools import reduce

from tvm import ir

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.collectives import padded
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import collective, group_of, kind_of
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Value, numel
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule

_BACKEND_SUM_DTYPES = ("float32", "float64", "int32", "int64")
_COMBINE = {"sum": P.add, "prod": P.mul, "max": P.maximum, "min": P.minimum}
_BOOL_OPS = {"sum": "max", "prod": "min"}
_SMALL = 4096  # elements; below this, a second round costs more than the traffic that it saves


def _combine_rows(rows: Value, op: str) -> Value:
    dtype = builder.dtype(rows)
    if dtype == "bool":
        rows, op = P.cast(rows, "uint8"), _BOOL_OPS.get(op, op)
    terms = (P.widen(shapes.select(rows, 0, n)) for n in range(int(builder.shape(rows)[0])))
    return P.cast(reduce(_COMBINE[op], terms), dtype)


@rule("tessera.all_reduce", "tessera.reduce_scatter", required=True)
def reduce_in_rank_order(call: ir.Call) -> Value | None:
    op, dtype, group = str(call.attrs["op"]), builder.dtype(call), group_of(call)
    if op == "sum" and dtype in _BACKEND_SUM_DTYPES and context().numerics == "fast":
        return None
    group = group._replace(reason=f"{group.reason}, in rank order", tag=f"{op} {group.tag}".strip())
    count, checked, sizes = len(group.ranks), dims(call.args[2].values), builder.shape(call)
    x, size = shapes.flatten(call.args[0]), numel(sizes)

    def all_gather(part: Value) -> Value:
        return collective("all_gather", part, (count, *builder.shape(part)), dtype, group, checked)

    def reduce_scatter(whole: Value, length: Dim) -> Value:
        splits = [length] * 2 * count
        rows = collective("all_to_all", whole, (count, length), dtype, group, checked, splits)
        return _combine_rows(rows, op)

    if kind_of(call) == "reduce_scatter":
        return shapes.reshape(reduce_scatter(x, size), sizes)
    if count == 2 or not isinstance(size, int) or size <= _SMALL:
        return shapes.reshape(_combine_rows(all_gather(x), op), sizes)
    length = -(-size // count)
    whole = shapes.flatten(all_gather(reduce_scatter(padded(x, 0, count * length), length)))
    return shapes.reshape(shapes.narrow(whole, 0, 0, size), sizes)
