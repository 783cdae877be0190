"""Relax's gathers and scatters trust their indices. These are the same operators with guards.

Indices may have any width, and negative ones count from the end.
"""

from __future__ import annotations

from typing import Any

from tessera_tvm.frontends.ops import indexing, scatter, shapes
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.rewrite import rule

_REDUCTIONS = {"update": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _columns(indices: Value) -> list[Value]:
    return [shapes.select(indices, -1, n) for n in range(shape(indices)[-1])]


@rule("gather_elements", required=True)
def guard_gather_elements(call: Any) -> Value:
    x, indices = call.args
    return indexing.gather_elements(x, indices, int(call.attrs.axis))


@rule("gather_nd", required=True)
def guard_gather_nd(call: Any) -> Value:
    x, indices = call.args
    batch = shape(x)[: int(call.attrs.batch_dims)]
    rows = [shapes.iota(size, rank(indices) - 2 - axis) for axis, size in enumerate(batch)]
    return indexing.index(x, rows + _columns(indices))


@rule("index_tensor", required=True)
def guard_index(call: Any) -> Value:
    return indexing.index(call.args[0], list(call.args[1].fields))


@rule("scatter_elements", "scatter_nd", required=True)
def guard_scatter(call: Any) -> Value:
    x, indices, updates = call.args
    if call.attrs.reduction not in _REDUCTIONS:
        return None
    reduce = _REDUCTIONS[call.attrs.reduction]
    if hasattr(call.attrs, "axis"):
        return scatter.scatter_elements(x, indices, updates, int(call.attrs.axis), reduce)
    return scatter.index_put(x, _columns(indices), updates, reduce)


@rule("index_put", required=True)
def guard_index_put(call: Any) -> Value:
    x, indices, updates = call.args
    reduce = "sum" if call.attrs.accumulate else None
    return scatter.index_put(x, list(indices.fields), updates, reduce)
