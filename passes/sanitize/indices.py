"""Replaces Relax's gathers and scatters, which trust their indices, with versions that check them.

Indices may have any integer dtype, and negative ones count from the end.
"""

from tvm import ir

from tessera_tvm.frontends.ops import indexing, scatter, shapes
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.rewrite import rule

_REDUCTIONS = {"update": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _columns(indices: Value) -> list[Value]:
    return [shapes.select(indices, -1, n) for n in range(shape(indices)[-1])]


@rule("gather_elements", required=True)
def guard_gather_elements(call: ir.Call) -> Value:
    x, indices = call.args
    return indexing.gather_elements(x, indices, int(call.attrs.axis))


@rule("gather_nd", required=True)
def guard_gather_nd(call: ir.Call) -> Value:
    x, indices = call.args
    batch = shape(x)[: int(call.attrs.batch_dims)]
    rows = [shapes.iota(size, rank(indices) - 2 - axis) for axis, size in enumerate(batch)]
    return indexing.index(x, rows + _columns(indices))


@rule("index_tensor", required=True)
def guard_index(call: ir.Call) -> Value:
    return indexing.index(call.args[0], list(call.args[1].fields))


@rule("scatter_elements", "scatter_nd", required=True)
def guard_scatter(call: ir.Call) -> Value | None:
    x, indices, updates = call.args
    if call.attrs.reduction not in _REDUCTIONS:
        return None
    reduce = _REDUCTIONS[call.attrs.reduction]
    if hasattr(call.attrs, "axis"):
        return scatter.scatter_elements(x, indices, updates, int(call.attrs.axis), reduce)
    return scatter.index_put(x, _columns(indices), updates, reduce)


@rule("index_put", required=True)
def guard_index_put(call: ir.Call) -> Value:
    x, indices, updates = call.args
    reduce = "sum" if call.attrs.accumulate else None
    return scatter.index_put(x, list(indices.fields), updates, reduce)
